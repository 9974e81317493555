"""``predict``: a saved model's score for each person."""
