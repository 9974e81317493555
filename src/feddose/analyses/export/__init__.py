"""Write each person's edges, for R, MATLAB or Python."""
