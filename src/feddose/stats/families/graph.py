"""The connectome as a whole, which shows whether many edges move together."""

import numpy as np

from feddose.cohort.holding import SiteData
from feddose.cohort.setup import Agreement
from feddose.core.message import Array
from feddose.federation.state import Memory
from feddose.stats.families import Connectome, Family
from feddose.stats.families.edges import Edges, EdgeTable
from feddose.stats.rows import Row

MEAN = "mean connectivity"


class Graph(Family):
    about = "the mean of all connections"
    name, title = "graph", "Whole brain"
    definition = "Mean connectivity was the mean of all the edges."

    def labels(self, connectome: Connectome) -> dict[str, list[str]]:
        return {"measure": [MEAN], "region": [""]}

    def in_words(self, row: Row) -> dict[str, str]:
        return {"Measure": row.measure}

    def size(self, agreement: Agreement) -> int:
        return 1

    def table(self, site: SiteData, memory: Memory) -> Array:
        if self not in site.derived:
            chunks = self.people(site).chunks(Edges(measure=self.measure).size(site.agreement))
            edges = (EdgeTable(c, self.measure)[np.arange(len(c)), :] for _, c in chunks)
            means = [np.nanmean(each, axis=1, dtype=np.float64) for each in edges]
            site.derived[self] = np.concatenate(means)[:, None]
        return np.asarray(site.derived[self])


FAMILY = Graph
