"""Convex heads, fitted from sums of gradients."""
