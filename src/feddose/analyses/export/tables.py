"""The files of an export. People are read and written a few at a time."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feddose.analyses.export.harmonisation import Harmonisation, SiteFit
from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.connectivity.edges import edges_of
from feddose.core.files import format_table, write_atomically, writing
from feddose.core.message import Array
from feddose.federation.state import Memory
from feddose.stats.connectome import EdgeTable, NetworkPairs
from feddose.stats.formula import STANDARD_LEVELS
from feddose.stats.least_squares import ratio
from feddose.study.cells import column_key

#: With two networks and a measure, that is within the 63 letters of a name in MATLAB.
_LONGEST_LABEL = 22
_DECIMALS = 7


def _labels(networks: Sequence[str]) -> list[str]:
    """Parts of names that R and MATLAB take as they are."""
    plain = (unicodedata.normalize("NFKD", name) for name in networks)
    labels = [re.sub("[^A-Za-z0-9]", "", name)[:_LONGEST_LABEL] for name in plain]
    distinct = all(labels) and len(set(labels)) == len(labels)
    return labels if distinct else [f"Network{at}" for at, _ in enumerate(labels, 1)]


@dataclass(frozen=True)
class Tables:
    agreement: Agreement
    measures: NetworkPairs
    network_names: Sequence[str]
    harmonisation: Harmonisation | None
    #: A site that was the only one in the fit, and so has nothing to be brought into line with.
    unchanged: str | None = None

    def write(self, folder: Path, sites: Sequence[tuple[SiteData, Memory]]) -> None:
        """Into a folder that nobody reads until it is whole."""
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
                for own, row in zip(measures.round(_DECIMALS).tolist(), rows, strict=False):
                    table.write(format_table([row.participant_id, row.site, *own], ()).encode())
        columns = [self._covariates(site) for site, _ in sites]
        covariates = (row for own in columns for row in zip(*own.values(), strict=True))
        write_atomically(folder / "covariates.tsv", format_table(list(columns[0]), covariates))

    def _write_keys(self, folder: Path) -> list[str]:
        """What each column is. It returns the names of those of ``people.tsv``."""
        regions, names = self.agreement.atlas.regions, self.network_names
        labels, ids = _labels(names), np.array([each.id for each in regions], dtype=object)
        pairs = [
            (f"{measure.replace(' ', '_')}_{labels[a]}_{labels[b]}", measure, names[a], names[b])
            for measure in self.measures.names(self.agreement)
            for a, b in self.measures.pairs.ends
        ]
        of_regions = (
            (each.id, each.name, names[network], *(each.position or [None] * 3))
            for each, network in zip(regions, self.measures.networks, strict=True)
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
        table, rows = EdgeTable(site.people, self.measures.measure), np.flatnonzero(chosen)
        for span, _ in site.people.take(rows).chunks(self.agreement.regions**2):
            yield rows[span], table[rows[span], :]

    def _dynamics(self, site: SiteData, memory: Memory) -> Array:
        """(people x the measures after ``strength`` x pairs)."""
        people, pairs = len(site.people), len(self.measures.pairs)
        if not self.measures.dynamic:
            return np.zeros((people, 0, pairs))
        return self.measures.table(site, memory).reshape(people, -1, pairs)[:, 1:].copy()

    def _strengths(self, edges: Array) -> Array:
        """The mean of each pair's edges, as they are written."""
        layout, pairs = edges_of(self.agreement.regions), self.measures.pairs
        whole = np.full((len(edges), len(layout)), np.nan)
        whole[:, layout.between] = edges
        return ratio(pairs.sums(np.nan_to_num(whole)), pairs.sums(np.isfinite(whole)))

    def _chunks(self, site: SiteData, memory: Memory) -> Iterator[tuple[Array, Array]]:
        """Some people's edges, and their pairs' measures."""
        shared, dynamics = self.harmonisation, self._dynamics(site, memory)
        chunks = self._edges(site, np.ones(len(site.people), dtype=bool))
        if shared and site.name != self.unchanged:
            fit = SiteFit(site, shared.fit_on, shared.design.formula)
            x, fitted = fit.matrix(shared.design), fit.people
            own = shared.edges.harmoniser((x[rows], y) for rows, y in self._edges(site, fitted))
            chunks = ((rows, own(y, x[rows])) for rows, y in chunks)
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
            fit = SiteFit(site, shared.fit_on, formula)
            columns["fitted"] = fit.people.astype(int).tolist()
            taken = set(map(column_key, columns))
            for name, values in zip(formula.variables, fit.values.T.tolist(), strict=True):
                if column_key(name) not in taken:
                    levels = dict(enumerate(formula.levels.get(name, ())))
                    columns[name] = [levels.get(value, value) for value in values]
        return columns
