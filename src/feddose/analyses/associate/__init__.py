"""``associate``: any linear model on every edge and network pair."""
