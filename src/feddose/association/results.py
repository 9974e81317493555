"""The schema of ``association.json``. ``docs/guides/associate.md`` defines each column."""

from typing import Literal

from pydantic import Field

from feddose.linear.connectome import Measure
from feddose.linear.fit import LEVEL
from feddose.linear.formula import Formula
from feddose.message import Arrays, Message, added
from feddose.study.records import Atlas
from feddose.study.spec.settings import Settings


class PairResult(Message):
    """One term, for one measure of one network pair. A joint test has no estimate."""

    network_a: str
    network_b: str
    measure: str
    term: str
    people: int
    estimate: float | None
    standard_error: float | None
    low: float | None
    high: float | None
    effect: float | None
    statistic: float | None
    freedom: float | None
    p_value: float | None
    p_corrected: float | None
    q_value: float | None
    sites: float | None = None
    i_squared: float | None = None
    tau_squared: float | None = None
    cochran_q: float | None = None
    heterogeneity_p: float | None = None
    random_estimate: float | None = None
    random_standard_error: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.p_corrected is not None and self.p_corrected <= LEVEL


#: The columns of numbers that edges and pairs share.
NUMBERS = tuple(PairResult.model_fields)[5:]


class TermSummary(Message):
    term: str
    #: The edges that were tested, and those that pass the false discovery rate and Holm's rule.
    edges: int
    edges_by_q: int
    edges_by_holm: int
    #: The median over the edges.
    freedom: float | None
    i_squared: float | None
    #: Why the term has no estimate, if the rule on small groups withholds it.
    withheld: str = added("")


class StatedDesign(Message):
    """A formula, with the mean and the standard deviation of each of its parts, as a paper would
    print them. A level's mean is its share. ``None`` marks one that is withheld."""

    formula: Formula
    centres: tuple[float | None, ...]
    scales: tuple[float | None, ...]


class Association(Message):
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
    excluded: dict[str, int | None] = added({})
    #: Each site that added anybody. Its number of people is known only on one machine.
    sites: dict[str, int | None]
    #: Whether any people were relatives, which too is known only on one machine.
    relatives: bool | None = None
    terms: tuple[TermSummary, ...]
    #: Term by term, and within each the clearest first.
    network_pairs: tuple[PairResult, ...]
    #: Too long for JSON. ``edges.tsv`` holds these (terms x edges), in ``triu_indices(N, 1)``'s
    #: order, and ``site_effects.tsv`` each site's (terms x measures * pairs).
    edges: Arrays = Field(default_factory=dict, exclude=True)
    by_site: dict[str, Arrays] = Field(default_factory=dict, exclude=True)
    warnings: tuple[str, ...]
    versions: dict[str, str]
    command: str

    @property
    def significant(self) -> list[PairResult]:
        return [row for row in self.network_pairs if row.is_significant]

    def pairs_found(self, term: str) -> int:
        """How many pairs are significant by any measure."""
        return len({(r.network_a, r.network_b) for r in self.significant if r.term == term})

    def place(self, row: PairResult) -> tuple[int, int]:
        """Of a row, in a site's arrays."""
        count = len(self.network_names)
        a, b = (self.network_names.index(name) for name in (row.network_a, row.network_b))
        pair = a * count - a * (a + 1) // 2 + b
        term = [each.term for each in self.terms].index(row.term)
        return term, self.measures.index(row.measure) * count * (count + 1) // 2 + pair
