"""Fit a linear model to every edge and network pair."""
