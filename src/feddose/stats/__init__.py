"""One linear model from sums: least squares with an intercept for each site, on many responses.

Shape names: P columns of the design, F responses, G families of K people, B resamples.
The responses are an array's last axis. Where they all have the same people, whatever depends on
the design alone has a last axis of one.
"""
