"""From the held-out scores that fits leave at the sites to metrics, intervals and warnings.

``tally`` and ``noisy`` hold what a site sends. ``base.Scoring`` is all that depends on the kind of
outcome, ``diagnosis`` and ``number`` are its two kinds, and ``metrics.scoring_of`` chooses one.
"""
