"""Find the brain networks that go with the outcome."""
