"""The files of an export. People are read and written a few at a time."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feddose.analyses.export.harmonisation import FittedPeople, Harmonisation
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.core.files import format_table, write_atomically, writing
from feddose.core.message import Array
from feddose.federation.state import Memory
from feddose.stats.families.edges import EdgeTable
from feddose.stats.families.network_pairs import NetworkPairs
from feddose.stats.formula import STANDARD_LEVELS
from feddose.stats.least_squares import ratio
from feddose.study.cells import column_key

#: With two networks and a measure, that is within the 63 letters of a name in MATLAB.
_LONGEST_LABEL = 22
_DECIMALS = 7


def _labels(networks: Sequence[str]) -> list[str]:
    """The networks as parts of names that R and MATLAB take as they are."""
    plain = (unicodedata.normalize("NFKD", name) for name in networks)
    labels = [re.sub("[^A-Za-z0-9]", "", name)[:_LONGEST_LABEL] for name in plain]
    distinct = all(labels) and len(set(labels)) == len(labels)
    return labels if distinct else [f"Network{at}" for at, _ in enumerate(labels, 1)]


@dataclass(frozen=True)
class Tables:
    """Writes the files of single people, which stay where their scans are."""

    agreement: Agreement
    family: NetworkPairs
    network_names: Sequence[str]
    harmonisation: Harmonisation | None
    #: A site that was the only one in the fit, and so has nothing to be brought into line with.
    unchanged: str | None = None

    def write(self, folder: Path, sites: Sequence[tuple[SiteData, Memory]]) -> None:
        """Write these sites' people into a folder that nobody reads until it is whole."""
        header = ["participant_id", "site", *self._write_keys(folder)]
        people = [each.participant for site, _ in sites for each in site.people.members]
        shape, rows = (len(people), len(edges_of(self.agreement.regions).between)), iter(people)
        with (
            writing(folder),
            (folder / "edges.npy").open("wb") as array,
            (folder / "people.tsv").open("wb") as table,
        ):
            layout = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(array, layout)
            table.write(format_table(header, ()).encode())
            for edges, measures in (chunk for site in sites for chunk in self._chunks(*site)):
                array.write(edges.astype("<f4").tobytes())
                for values, row in zip(measures.round(_DECIMALS).tolist(), rows, strict=False):
                    table.write(format_table([row.participant_id, row.site, *values], ()).encode())
        columns = [self._covariates(site) for site, _ in sites]
        covariates = (row for of_site in columns for row in zip(*of_site.values(), strict=True))
        write_atomically(folder / "covariates.tsv", format_table(list(columns[0]), covariates))

    def _write_keys(self, folder: Path) -> list[str]:
        """Write the tables that say what each column is, and return ``people.tsv``'s measures."""
        regions, names = self.agreement.atlas.regions, self.network_names
        labels, ids = _labels(names), np.array([each.id for each in regions], dtype=object)
        pairs = [
            (f"{measure.replace(' ', '_')}_{labels[a]}_{labels[b]}", measure, names[a], names[b])
            for measure in self.family.measures(self.agreement)
            for a, b in self.family.pairs.ends
        ]
        of_regions = (
            (each.id, each.name, names[network], *(each.position or [None] * 3))
            for each, network in zip(regions, self.family.networks, strict=True)
        )
        ends = zip(*ids[np.array(np.triu_indices(len(ids), 1))], strict=True)
        for name, table in {
            "pairs": format_table(["column", "measure", "network_a", "network_b"], pairs),
            "regions": format_table(["id", "name", "network", "x", "y", "z"], of_regions),
            "edges": format_table(["region_a", "region_b"], ends),
        }.items():
            write_atomically(folder / f"{name}.tsv", table)
        return [column for column, *_ in pairs]

    def _edges(self, site: SiteData, chosen: Array) -> Iterator[tuple[Array, Array]]:
        """The chosen people's places and edges (people x edges), a few at a time."""
        table, rows = EdgeTable(site.people, self.family.measure), np.flatnonzero(chosen)
        for span, _ in site.people.take(rows).chunks(self.agreement.regions**2):
            yield rows[span], table[rows[span], :]

    def _dynamics(self, site: SiteData, memory: Memory) -> Array:
        """The pairs' measures after ``strength`` (people x measures x pairs)."""
        people, pairs = len(site.people), len(self.family.pairs)
        if not self.family.dynamic:
            return np.zeros((people, 0, pairs))
        return self.family.table(site, memory).reshape(people, -1, pairs)[:, 1:].copy()

    def _strengths(self, edges: Array) -> Array:
        """The mean (people x pairs) of each pair's edges, as they are written."""
        layout, pairs = edges_of(self.agreement.regions), self.family.pairs
        whole = np.full((len(edges), len(layout)), np.nan)
        whole[:, layout.between] = edges
        return ratio(pairs.sums(np.nan_to_num(whole)), pairs.sums(np.isfinite(whole)))

    def _chunks(self, site: SiteData, memory: Memory) -> Iterator[tuple[Array, Array]]:
        """A few people's edges and pairs' measures at a time, harmonised if that was asked."""
        shared, dynamics = self.harmonisation, self._dynamics(site, memory)
        chunks = self._edges(site, np.ones(len(site.people), dtype=bool))
        if shared and site.name != self.unchanged:
            fit = FittedPeople(site, shared.fit_on, shared.design.formula)
            x, fitted = fit.matrix(shared.design), fit.people
            harmonise = shared.edges.harmoniser(
                (x[rows], y) for rows, y in self._edges(site, fitted)
            )
            chunks = ((rows, harmonise(y, x[rows])) for rows, y in chunks)
            for at, y in enumerate(dynamics.swapaxes(0, 1)):
                y[:] = shared.dynamics[at].harmoniser([(x[fitted], y[fitted])])(y, x)
        for rows, edges in chunks:
            yield edges, np.hstack([self._strengths(edges), dynamics[rows].reshape(len(rows), -1)])

    def _covariates(self, site: SiteData) -> dict[str, Sequence[object]]:
        members, diagnoses = site.people.members, dict(enumerate(STANDARD_LEVELS["diagnosis"]))
        rows = [each.participant for each in members]
        columns: dict[str, Sequence[object]] = {
            "participant_id": [row.participant_id for row in rows],
            "site": [row.site for row in rows],
            "diagnosis": [None if row.label is None else diagnoses[row.label] for row in rows],
            "age": site.people.covariate("age").tolist(),
            "sex": [row.sex for row in rows],
            "mean_fd": site.people.covariate("mean_fd").tolist(),
            "family": [row.family for row in rows],
        }
        if shared := self.harmonisation:
            formula = shared.design.formula
            fit = FittedPeople(site, shared.fit_on, formula)
            columns["fitted"] = fit.people.astype(int).tolist()
            taken = set(map(column_key, columns))
            for name, values in zip(formula.variables, fit.values.T.tolist(), strict=True):
                if column_key(name) not in taken:
                    levels = dict(enumerate(formula.levels.get(name, ())))
                    columns[name] = [levels.get(value, value) for value in values]
        return columns
