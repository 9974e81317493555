"""Cross-validate one or more methods on a study."""
