"""What a number to predict goes with: site, diagnosis, sex, age, motion and empty regions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from feddose.study.cautions import shareable
from feddose.study.checks.confounding import MAY_REFLECT, Confound
from feddose.study.problems import quote
from feddose.study.records import Participant
from feddose.study.spec.groups import Groups

#: A column that the model sees gives the outcome away from this rank correlation.
_TWIN = 0.98
_LEAST_PEOPLE = 5


def _of_category(variable: str, pairs: Sequence[tuple[str, float]]) -> Confound | None:
    from scipy import stats

    groups = defaultdict(list)
    for level, value in pairs:
        groups[level].append(value)
    values, means = (
        np.array([value for _, value in pairs]),
        {k: np.mean(v) for k, v in groups.items()},
    )
    if not 1 < len(groups) < len(values) or not np.ptp(values):
        return None
    between = sum(len(groups[k]) * (mean - values.mean()) ** 2 for k, mean in means.items())
    share = min(between / values.var() / len(values), 1)
    (low, lowest), *_, (high, highest) = sorted(means.items(), key=lambda item: item[1])
    # The test of a one-way analysis of variance, in terms of the share that it explains.
    p_value = stats.beta.sf(share, (len(groups) - 1) / 2, (len(values) - len(groups)) / 2)
    comparison = f"its mean is from {lowest:.3g} ({low}) to {highest:.3g} ({high})"
    return Confound(variable, comparison, float(np.sqrt(share)), float(p_value))


def _of_number(variable: str, pairs: Sequence[tuple[float, float]]) -> Confound | None:
    from scipy import stats

    if len(pairs) < _LEAST_PEOPLE or not np.ptp(pairs, axis=0).all():
        return None
    rho, p_value = stats.spearmanr([x for x, _ in pairs], [y for _, y in pairs])
    return Confound(
        variable, f"their rank correlation is {rho:.2f}", abs(float(rho)), float(p_value)
    )


def number_findings(
    everyone: Sequence[Participant], empty_regions: Mapping[str, int], groups: Groups
) -> tuple[list[Confound], list[str]]:
    """From one row of each person. A strength is the correlation ratio, or Spearman's rho."""
    rows, column = [(row, row.outcome or 0.0) for row in everyone], everyone[0].outcome_column
    diagnoses = {1: groups.cases, 0: groups.controls}
    numbers = {
        name: _of_number(
            title, [(own, y) for row, y in rows if (own := getattr(row, name)) is not None]
        )
        for name, title in (("age", "age"), ("mean_fd", "motion"))
        if name != column
    }
    candidates = [
        _of_category("site", [(row.site, y) for row, y in rows]),
        _of_category(
            "diagnosis", [(diagnoses[r.label], y) for r, y in rows if r.label is not None]
        ),
        _of_category("sex", [(row.sex, y) for row, y in rows if row.sex]),
        *numbers.values(),
        _of_number("empty regions", [(empty_regions[row.participant_id], y) for row, y in rows]),
    ]
    found = [each for each in candidates if each]
    advice = {
        "site": "Judge a model by its r within sites.",
        "diagnosis": "Judge a model by its r within each.",
    }
    return found, [
        *(
            shareable(
                f"The column {quote(name)} all but repeats the outcome. The model and the "
                "confounds control see it, so make it the outcome, or drop it with "
                f'{name} = "" under [columns].'
            )
            for name, own in numbers.items()
            if own and own.strength >= _TWIN
        ),
        *(
            each.caution("The outcome", advice.get(each.variable, MAY_REFLECT))
            for each in found
            if each.notable
        ),
    ]
