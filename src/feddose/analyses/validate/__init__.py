"""``validate``: a finished model, scored unchanged on other people."""
