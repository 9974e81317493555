"""A package for each analysis, and what they share. No analysis imports another."""
