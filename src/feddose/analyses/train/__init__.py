"""``train``: one model, trained on everybody."""
