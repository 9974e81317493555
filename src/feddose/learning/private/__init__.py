"""Training under differential privacy. ``docs/privacy.md`` lists what each sum releases."""
