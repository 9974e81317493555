"""``check``: a study read whole, and the page that shows what was read."""
