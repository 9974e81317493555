"""One linear model from sums: least squares with an intercept for each site, on many responses.

``formula`` says what is fitted, ``responses`` to what, and ``families`` holds the responses of a
connectome. ``fit`` is the coordinator's side and ``requests`` a site's. ``rows`` is what they give.

Shapes are named P for the design's columns, F for the responses, S for the sites, B for the
resamples, and G for clusters of K people. The responses are an array's last axis. Where they all
have the same people, whatever depends on the design alone has a last axis of one.
"""
