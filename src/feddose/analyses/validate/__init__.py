"""Score a saved model, unchanged, on another study."""
