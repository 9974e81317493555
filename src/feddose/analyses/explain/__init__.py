"""``explain``: which connections go with the outcome, and what a model makes of them."""
