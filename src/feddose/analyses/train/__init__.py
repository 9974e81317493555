"""Train one model on all of a study, and save it."""
