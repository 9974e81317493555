"""The schema of ``association.json``, and its rows and warnings from the fits."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import ConfigDict, Field

from feddose.cohort.disclosure import (
    as_printed,
    each_unless_few,
    shareable_counts,
    shareable_parts,
    unless_few,
)
from feddose.cohort.setup import Agreement
from feddose.core.message import Array, Arrays, Message, Result
from feddose.core.wording import quote, some
from feddose.stats.families import Connectome, Family, Measure, listed_families
from feddose.stats.fit import Centred, Fit, withheld_warnings
from feddose.stats.formula import Formula
from feddose.stats.rows import LEVEL, Row, clearest_first
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings


class TermSummary(Message):
    """One term, over all the edges."""

    term: str
    #: The edges that were tested, and those that pass the false discovery rate and Holm's rule.
    edges: int
    edges_by_q: int
    edges_by_holm: int
    #: The medians of the edges' degrees of freedom, and of their I squared.
    freedom: float | None
    i_squared: float | None
    #: Why the term has no estimate, if the rule on small groups withholds it.
    withheld: str = ""


class StatedDesign(Message):
    """A formula, with the mean and the standard deviation of each of its parts, as a paper would
    print them. A level's mean is its share. ``None`` marks one that is withheld."""

    formula: Formula
    centres: tuple[float | None, ...]
    scales: tuple[float | None, ...]


#: Of the edges' numbers, in the result that each site is sent. They fill over half a message.
_MOST_SENT = 80_000_000


class Association(Result):
    """Each family's rows are a field under the family's name, as ``network_pairs`` is."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, tuple[Row, ...]]

    format_version: Literal[1] = 1
    study: str
    seed: int
    permutations: int
    measure: Measure
    design: StatedDesign
    settings: Settings
    atlas: Atlas
    #: The networks' names and measures, and each region's place among the names.
    network_names: tuple[str, ...]
    measures: tuple[str, ...]
    networks: tuple[int, ...]
    people: int
    #: Those who lack a column of the formula. In a file it is ``None`` where they are few.
    left_out: int | None
    #: The scans that the study leaves out, by kind, where they are on one machine.
    excluded: dict[str, int | None] = Field(default_factory=dict)
    #: Each site that added anybody. Its number of people is known only on one machine.
    sites: dict[str, int | None]
    #: Whether any people were relatives, which too is known only on one machine.
    relatives: bool | None = None
    terms: tuple[TermSummary, ...]
    #: Term by term, and within each the clearest first.
    network_pairs: tuple[Row, ...]
    #: Too long for JSON: ``edges.tsv`` holds them. Each column is (terms x edges), in the order of
    #: ``triu_indices(N, 1)``.
    edges: Arrays = Field(default_factory=dict, exclude=True)
    #: By family and then by site, each (terms x responses). They too are in tables alone.
    site_estimates: dict[str, dict[str, Arrays]] = Field(default_factory=dict, exclude=True)
    versions: dict[str, str]
    command: str

    @property
    def connectome(self) -> Connectome:
        agreement = Agreement(settings=self.settings, atlas=self.atlas)
        return Connectome(agreement, self.measure, self.networks, self.network_names)

    @property
    def families(self) -> list[Family]:
        """Those whose rows it holds."""
        return [kind.of(self.connectome) for kind in listed_families() if hasattr(self, kind.name)]

    def rows(self, family: str, term: str | None = None) -> list[Row]:
        """A family's rows, of one term or of all."""
        return [row for row in getattr(self, family) if term in (None, row.term)]

    def tested(self, family: Family) -> int:
        """How many responses a family has. Several measures of one count once."""
        labels = dict(family.labels(self.connectome))
        labels.pop("measure", None)
        return len(set(zip(*labels.values(), strict=True))) or 1

    def finding_counts(self, term: str) -> list[int]:
        """For each of the ``families``, how many of those ``tested`` go with a term."""
        rows = (self.rows(family.name, term) for family in self.families)
        findings = ([r.labels | {"measure": ""} for r in each if r.is_significant] for each in rows)
        return [len({tuple(labels.values()) for labels in each}) for each in findings]

    @property
    def significant(self) -> list[Row]:
        """The significant rows of the network pairs."""
        return [row for row in self.network_pairs if row.is_significant]

    @property
    def by_site(self) -> dict[str, Arrays]:
        """Each site's estimates for the network pairs."""
        return self.site_estimates.get("network_pairs", {})

    def shareable(self, minimum_group: int) -> Self:
        counts = {
            "sites": shareable_counts(self.sites, minimum_group),
            "left_out": unless_few(self.left_out, minimum_group),
            "excluded": each_unless_few(self.excluded, minimum_group),
        }
        return super().shareable(minimum_group).model_copy(update=counts)

    def for_sites(self) -> Self:
        if sum(each.size for each in self.edges.values()) <= _MOST_SENT:
            return self
        warning = "edges.tsv is too large to send to the sites. Ask the lead for it."
        return self.model_copy(update={"edges": {}}).with_warnings(warning)


#: With fewer degrees of freedom, and under a fifth of the people, a few of them carry a term.
_FEW_DF = 20


def _median(values: Array) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None


def family_rows(fit: Fit, labels: Mapping[str, Sequence[str]]) -> tuple[Row, ...]:
    """The rows of the responses that enough people have: term by term, the clearest first."""
    named = {
        response: {label: texts[response] for label, texts in labels.items()}
        for response in np.flatnonzero(fit.people).tolist()
    }
    return tuple(
        row
        for test in range(len(fit.tests))
        for row in clearest_first(fit.row(test, at, **names) for at, names in named.items())
    )


def term_summaries(edges: Fit) -> tuple[TermSummary, ...]:
    columns = edges.table
    return tuple(
        TermSummary(
            term=term,
            edges=np.isfinite(columns["p_value"][at]).sum(),
            edges_by_q=(columns["q_value"][at] <= LEVEL).sum(),
            edges_by_holm=(columns["p_corrected"][at] <= LEVEL).sum(),
            freedom=_median(columns["freedom"][at]),
            i_squared=_median(columns["i_squared"][at]),
            withheld=edges.withheld.get(term, ""),
        )
        for at, term in enumerate(edges.tests)
    )


def stated_design(centred: Centred, withheld: Collection[str], minimum: int) -> StatedDesign:
    """The design as it is written, under the rule on small groups.

    A number whose estimate is ``withheld`` has no mean, which one person would dominate.
    """
    design, parts = centred.design, centred.design.formula.parts
    shown = np.array([name not in withheld for name, _ in parts])
    for factor in design.formula.levels:
        places = [at for at, (name, _) in enumerate(parts) if name == factor]
        sizes = (centred.people * np.array(design.centres)[places]).round()
        levels = shareable_parts(np.append(sizes, centred.people - sizes.sum()), minimum)
        # The other levels' shares would give the reference's.
        shown[places] = levels[:-1] & levels[-1] | (sizes == 0)

    def stated(values: Sequence[float]) -> list[float | None]:
        return [as_printed(v) if given else None for v, given in zip(values, shown, strict=True)]

    centres, scales = stated(design.centres), stated(design.scales)
    return StatedDesign(formula=design.formula, centres=centres, scales=scales)


def model_warnings(centred: Centred, terms: Sequence[TermSummary]) -> Iterator[str]:
    """About the terms that are withheld, untested or carried by a few, and about the formula."""
    formula = centred.design.formula
    yield from withheld_warnings({each.term: each.withheld for each in terms if each.withheld})
    if untested := [each.term for each in terms if not (each.edges or each.withheld)]:
        yield (
            f"There is no test of {some(untested)}. Within sites, too few people differ in it from "
            "the others to give it a standard error."
        )
    for each in terms:
        if each.freedom and each.freedom < min(_FEW_DF, centred.people / 5):
            yield (
                f"A few people carry the term {quote(each.term)}: it has {each.freedom:.1f} "
                f"degrees of freedom among {centred.people:,} people. Its tests allow for that, so "
                "they can find only a large effect."
            )
    if lower := formula.lower_names:
        yield (
            f"The formula has a product or a power without {some(lower)}. Columns are centred "
            "before they are multiplied, so this is not the model that R would fit. Add them."
        )
