"""Warnings about who is in a study: how far its outcome goes with site, sex, age and motion."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from feddose.core.wording import Caution, counted, quote, shareable, some
from feddose.study.cells import number
from feddose.study.checks.within import indicators, ranks, within_groups
from feddose.study.records import Participant
from feddose.study.spec.settings import Groups

#: The columns that the model can see, besides the scan.
PHENOTYPES = ("age", "sex", "iq", "mean_fd")
SCANNER = "scanner"
#: With fewer cases or controls, no column is said to give the diagnosis away.
_LEAST_CLASS = 5
#: A column gives the label away when its values, or their absence, separate the classes this well.
_REVEALING_GAP = 0.5
_REVEALING_AUC = 0.95

#: A confound is worth a warning when it is unlikely by chance, and not negligible.
_NOTABLE_P = 0.01
_NOTABLE_STRENGTH = 0.1
#: Several commands show these warnings, so they name no option.
MAY_REFLECT = "A result that does not allow for it may reflect that."

#: A column that the model sees gives the outcome away from this rank correlation.
_REPEATS_OUTCOME = 0.98
#: With fewer, no rank correlation is taken.
_LEAST_PEOPLE = 5


@dataclass(frozen=True)
class Confound:
    """How strongly the outcome goes with another variable.

    ``strength`` runs from 0 to 1: Cramér's V for a category, else ``|2 AUC - 1|``.
    """

    variable: str
    comparison: str
    strength: float
    p_value: float

    @property
    def notable(self) -> bool:
        return self.p_value < _NOTABLE_P and self.strength >= _NOTABLE_STRENGTH

    def caution(self, subject: str, advice: str = MAY_REFLECT) -> Caution:
        """Return the warning for a prediction. A formula has those of ``omission_warnings``.

        Readers get it without the comparison, which may be of a small group.
        """
        finding = f"{subject} is confounded with {self.variable}"
        return Caution(
            f"{finding}: {self.comparison}. {advice}",
            f"{finding}. {advice}",
            bears_on="prediction",
            lacking="mean_fd" if self.variable == "motion" else self.variable,
        )


def people(rows: Iterable[Participant]) -> list[Participant]:
    """Return one row for each person with a label, however many runs they have."""
    firsts: dict[str, Participant] = {}
    for row in rows:
        if row.label is not None:
            firsts.setdefault(row.participant_id, row)
    return list(firsts.values())


def auc(cases: Sequence[float], controls: Sequence[float]) -> float:
    """Return the chance that a case's value exceeds a control's, ties counting half."""
    ordered = np.sort(controls)
    below = np.searchsorted(ordered, cases, "left") + np.searchsorted(ordered, cases, "right")
    return float(below.mean() / (2 * len(controls)))


def design_warnings(rows: Sequence[Participant], minimum_group: int, groups: Groups) -> list[str]:
    """Warn of small sites, sites of one class, and phenotypes that give the diagnosis away."""
    everyone = people(rows)
    sites: dict[str, Counter[int | None]] = defaultdict(Counter)
    for person in everyone:
        sites[person.site][person.label] += 1
    warnings: list[str] = []
    for site, counts in sorted(sites.items()):
        is_small = counts.total() < 2 * minimum_group
        if len(counts) == 1:
            text = (
                f"Site {quote(site)} has only {groups.cases if counts[1] else groups.controls}, so "
                "the groups cannot be compared there."
                + " Its scanner is confounded with diagnosis."
                * (len(sites) > 1)
            )
            warnings.append(Caution(text, "" if is_small else text, bears_on="diagnosis"))
        if is_small:
            usable = counted(counts.total(), "usable person", "usable people")
            risk = "chance alone can confound so small a site with diagnosis."
            text = (
                f"Site {quote(site)} has only {usable}. Groups under {minimum_group} "
                f"(privacy.minimum_group) are withheld, and {risk}"
            )
            general = f"Site {quote(site)} has few people, and {risk}"
            warnings.append(Caution(text, general, bears_on="prediction"))
    for name, how in revealing_columns(everyone, PHENOTYPES).items():
        finding = f"The column {quote(name)} gives the diagnosis away"
        fix = f'so fill it in for everyone, or drop it with {name} = "" under [columns].'
        text = f"{finding}: {how}. A model may see it, {fix}"
        warnings.append(Caution(text, f"{finding}, and a model may see it.", bears_on="prediction"))
    return warnings


def unused_column_warnings(everyone: Sequence[Participant]) -> list[str]:
    """Warn of columns that give the diagnosis away, though the model does not see them."""
    names = dict.fromkeys(name for person in everyone for name in person.columns)
    standard = {"participant_id", "diagnosis", *PHENOTYPES}
    revealing = revealing_columns(everyone, [name for name in names if name not in standard])
    if not revealing:
        return []
    name, how = next(iter(revealing.items()))
    finding = f"These columns give the diagnosis away: {some(revealing, 30)}."
    fix = "The model does not see them; do not map one to a phenotype under [columns]."
    return [Caution(f"{finding} For {quote(name)}, {how}. {fix}", bears_on="check")]


def revealing_columns(everyone: Sequence[Participant], names: Iterable[str]) -> dict[str, str]:
    """Return the columns that all but state the diagnosis, each with how it does."""
    groups = [[person for person in everyone if person.label == label] for label in (1, 0)]
    if min(map(len, groups)) < _LEAST_CLASS:
        return {}
    revealing = {}
    for name in names:
        cells = [[text for p in group if (text := p.columns.get(name))] for group in groups]
        cases, controls = (len(c) / len(group) for c, group in zip(cells, groups, strict=True))
        values = [[value for value in map(number, texts) if value is not None] for texts in cells]
        if abs(cases - controls) >= _REVEALING_GAP:
            revealing[name] = f"it exists for {cases:.0%} of cases and {controls:.0%} of controls"
        elif min(map(len, values)) >= 2 * _LEAST_CLASS:
            separation = 0.5 + abs(auc(*values) - 0.5)
            if separation >= _REVEALING_AUC:
                revealing[name] = f"its value alone has an AUC of {separation:.2f}"
    return revealing


def confounds(
    everyone: Sequence[Participant], empty_regions: Mapping[str, int], groups: Groups
) -> list[Confound]:
    """Return a row for each variable that varies and is known in both classes."""
    labels = [person.label for person in everyone]
    candidates = [
        _of_category("site", [person.site for person in everyone], labels, groups),
        _of_category("sex", [person.sex for person in everyone], labels, groups),
        _of_number("age", [person.age for person in everyone], labels, groups),
        _of_number("motion", [person.mean_fd for person in everyone], labels, groups),
        _of_number(
            "empty regions", [empty_regions[p.participant_id] for p in everyone], labels, groups
        ),
    ]
    return [confound for confound in candidates if confound]


def scanner_confound(
    rows: Sequence[Participant], scanners: Sequence[str], groups: Groups
) -> Confound | None:
    """Compare the outcome between the scanners of each site that has several.

    ``scanners`` names that of each row's scan. A person counts once at each of theirs.
    """
    outcomes = {
        (row.site, scanner, row.participant_id): value
        for row, scanner in zip(rows, scanners, strict=True)
        if scanner and (value := row.label if row.outcome is None else row.outcome) is not None
    }
    if not outcomes:
        return None
    sites, names, _ = zip(*outcomes, strict=True)
    batches = [*map(repr, zip(sites, names, strict=True))]
    response = ranks([*outcomes.values()])
    if (tested := within_groups(response, indicators(batches), sites)) is None:
        return None
    by_site: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (site, scanner, _), value in outcomes.items():
        by_site[site][scanner].append(value)
    means = {site: sorted((fmean(v), k) for k, v in at.items()) for site, at in by_site.items()}
    site = max(means, key=lambda site: means[site][-1][0] - means[site][0][0])
    (lowest, low), (highest, high) = means[site][0], means[site][-1]
    what, style = ("its mean", ".3g")
    if rows[0].outcome is None:
        what, style = f"the share of {groups.cases}", ".0%"
    comparison = f"{what} is from {lowest:{style}} ({low}) to {highest:{style}} ({high})"
    return Confound(SCANNER, f"at {site}, {comparison}", *tested)


def _of_category(
    variable: str, values: Sequence[str | None], labels: Sequence[int | None], groups: Groups
) -> Confound | None:
    """Test the diagnosis against a category, by Pearson's chi-squared."""
    known = [(value, label) for value, label in zip(values, labels, strict=True) if value]
    levels, places = np.unique([value for value, _ in known], return_inverse=True)
    if len(levels) < 2 or len({label for _, label in known}) < 2:
        return None
    # scipy.stats takes a second to import, which is half of a check from the cache.
    from scipy.special import chdtrc

    table = np.zeros((len(levels), 2))
    np.add.at(table, (places, np.array([label for _, label in known])), 1)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(known)
    statistic = ((table - expected) ** 2 / expected).sum()
    shares = table[:, 1] / table.sum(axis=1)
    low, high = shares.argmin(), shares.argmax()
    return Confound(
        variable,
        f"the share of {groups.cases} is from {shares[low]:.0%} ({levels[low]}) to "
        f"{shares[high]:.0%} ({levels[high]})",
        float(np.sqrt(statistic / len(known))),
        float(chdtrc(len(levels) - 1, statistic)),
    )


def _of_number(
    variable: str, values: Sequence[float | None], labels: Sequence[int | None], groups: Groups
) -> Confound | None:
    """Test the diagnosis against a number, by Mann and Whitney's U."""
    cases, controls = (
        [v for v, label in zip(values, labels, strict=True) if label == wanted and v is not None]
        for wanted in (1, 0)
    )
    if not cases or not controls or len({*cases, *controls}) < 2:
        return None
    strength = abs(2 * auc(cases, controls) - 1)
    return Confound(
        variable,
        f"the mean is {np.mean(cases):.3g} in {groups.cases} and {np.mean(controls):.3g} in "
        f"{groups.controls}",
        strength,
        _mann_whitney(strength, cases, controls),
    )


def _mann_whitney(strength: float, cases: Sequence[float], controls: Sequence[float]) -> float:
    """Return the two-sided p-value by the normal approximation, with ties and continuity."""
    pairs, people = len(cases) * len(controls), len(cases) + len(controls)
    ties = np.unique([*cases, *controls], return_counts=True)[1].astype(float)
    variance = pairs / 12 * (people + 1 - (ties**3 - ties).sum() / (people * (people - 1)))
    return min(math.erfc((strength * pairs - 1) / 2 / math.sqrt(2 * variance)), 1)


def _outcome_by_category(variable: str, pairs: Sequence[tuple[str, float]]) -> Confound | None:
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


def _outcome_by_number(variable: str, pairs: Sequence[tuple[float, float]]) -> Confound | None:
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
    """Return the confounds of a numeric outcome, and the warnings about them.

    ``everyone`` has one row of each person. A strength is the correlation ratio, or Spearman's rho.
    """
    rows, column = [(row, row.outcome or 0.0) for row in everyone], everyone[0].outcome_column
    diagnoses = {1: groups.cases, 0: groups.controls}
    numbers = {
        name: _outcome_by_number(
            title, [(x, y) for row, y in rows if (x := getattr(row, name)) is not None]
        )
        for name, title in (("age", "age"), ("mean_fd", "motion"))
        if name != column
    }
    candidates = [
        _outcome_by_category("site", [(row.site, y) for row, y in rows]),
        _outcome_by_category(
            "diagnosis", [(diagnoses[r.label], y) for r, y in rows if r.label is not None]
        ),
        _outcome_by_category("sex", [(row.sex, y) for row, y in rows if row.sex]),
        *numbers.values(),
        _outcome_by_number(
            "empty regions", [(empty_regions[row.participant_id], y) for row, y in rows]
        ),
    ]
    associations = [each for each in candidates if each]
    advice = {
        "site": "Judge a model by its r within sites.",
        "diagnosis": "Judge a model by its r within each.",
    }
    return associations, [
        *(
            shareable(
                f"The column {quote(name)} all but repeats the outcome. The model and the "
                "confounds control see it, so make it the outcome, or drop it with "
                f'{name} = "" under [columns].',
                bears_on="prediction",
            )
            for name, confound in numbers.items()
            if confound and confound.strength >= _REPEATS_OUTCOME
        ),
        *(
            each.caution("The outcome", advice.get(each.variable, MAY_REFLECT))
            for each in associations
            if each.notable
        ),
    ]
