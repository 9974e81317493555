"""``states``: recurring states of connectivity, and the time spent in each."""
