"""Protocols, metrics and their intervals, all from what sites report."""
