"""The linear model under differential privacy, from sums of one bounded row for each person.

The batches and the covariates are taken out of the tested columns and out of the responses, each by
noisy releases. An error in either then matters only by its product with the other's, whose variance
is known. The last release is the sum of their residuals' products, and the one after it gives its
variance. ``rows`` and ``requests`` are a site's side, and ``fit`` and ``inference`` the lead's.
"""
