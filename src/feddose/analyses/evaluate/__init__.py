"""``evaluate``: cross-validation, by folds or by whole sites."""
