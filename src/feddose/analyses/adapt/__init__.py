"""``adapt``: a trained model fitted to a new site, on that site's own machine."""
