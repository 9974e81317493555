"""Find brain states, and test the time spent in each."""
