"""What a model gives away, in plain words for the report, the card and the command line."""

from feddose.cohort.setup import Guarantee, guarantee_in_words
from feddose.learning.scoring.results import Leakage

AS_SENSITIVE = (
    "This model is as sensitive as the data: it can give away who trained it, and their "
    "diagnoses or scores. To publish a model, train the default method with --epsilon."
)
_CLEAR, _SOME = 0.75, 0.6


def sharing_in_words(guarantee: Guarantee | None) -> str:
    return f"This model is {guarantee_in_words(guarantee)}." if guarantee else AS_SENSITIVE


def leak_in_words(leakage: Leakage, *, private: bool) -> str:
    auc = leakage.membership_auc
    measured = (
        f"Someone with the model and a person's scan and outcome tells its training people from "
        f"others with an AUC of {auc:.2f}, where 0.5 is chance and 1 is certainty."
    )
    if private:
        return f"{measured} The guarantee, not this one attack, is what limits a cleverer attacker."
    if auc >= _SOME:
        how = "gives away" if auc >= _CLEAR else "hints at"
        return f"{measured} So the model {how} who took part: share it only as you would the scans."
    return (
        f"{measured} This simple attack finds little, but a cleverer one may, and nothing limits "
        "it: share the model only as you would the scans."
    )
