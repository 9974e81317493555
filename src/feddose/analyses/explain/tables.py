"""The tables of ``explain``, whose rows its figures and its report show too."""

from collections.abc import Iterable, Sequence

import numpy as np

from feddose.analyses.explain.result import (
    EdgeEffects,
    Explanation,
    Finding,
    StratumEdge,
    StratumEffect,
)
from feddose.connectivity.edges import edges_of
from feddose.core.files import format_table
from feddose.core.message import Array
from feddose.report.drawing import records, short
from feddose.stats.families.network_pairs import MEASURES, STRENGTH
from feddose.stats.rows import LEVEL


def least_p(row: StratumEffect) -> float:
    """The lesser of a stratum's p-values: of its effect, and of its difference from the others."""
    return min(row.p_value, row.difference_p or 1)


def _clearest_first(rows: Iterable[StratumEffect]) -> list[StratumEffect]:
    return sorted(rows, key=lambda row: (row.p_value, -abs(row.z)))


def stratum_rows(explanation: Explanation) -> list[StratumEffect]:
    """Each pair's static measure in each stratum."""
    return _clearest_first(row for row in explanation.strata if row.measure == STRENGTH)


def local_rows(explanation: Explanation) -> list[StratumEffect]:
    """Those of the ``stratum_rows`` that are significant, or that differ from the others."""
    return sorted((row for row in stratum_rows(explanation) if least_p(row) <= LEVEL), key=least_p)


def proper_parts(explanation: Explanation, rows: Iterable[StratumEffect]) -> list[StratumEffect]:
    """The rows of strata that are not everybody. Those would repeat an effect with another p."""
    return [row for row in rows if row.people < explanation.people]


def ranked_edges(table: EdgeEffects) -> Array:
    """The places of the edges that have an effect, the largest first."""
    order = np.argsort(-np.abs(table.effects[0]), kind="stable")
    ranked: Array = order[np.isfinite(table.effects[0, order])]
    return ranked


def edge_rows(
    explanation: Explanation, table: EdgeEffects, chosen: Array
) -> tuple[list[str], Iterable[Sequence[object]]]:
    """The header and the cells of ``edges.tsv``, for the edges at these places."""
    regions, edges = explanation.atlas.regions, edges_of(explanation.regions)
    labels: dict[str, list[str | None]] = {
        "region": [region.id for region in regions],
        "name": [region.name for region in regions],
        "network": [explanation.network_names[at] for at in explanation.networks],
    }
    columns: dict[str, list[object]] = {
        f"{title}_{end}": [texts[at] for at in places[chosen].tolist()]
        for title, texts in labels.items()
        for end, places in (("a", edges.rows), ("b", edges.columns))
    }
    numbers = {"effect": table.effects[0], "stability": table.stability}
    numbers |= {"agreement": table.agreement, "pattern": table.pattern}
    for measure, effects in zip(MEASURES[1:], table.effects[1:], strict=False):
        numbers[f"{measure.split()[0]}_effect"] = effects
    columns |= {name: values[chosen].round(4).tolist() for name, values in numbers.items()}
    for name, values in {"p_value": table.p_values, "q_value": table.q_values}.items():
        columns[name] = [*map(short, values[chosen].tolist())]
    for name, values in {"low": table.low, "high": table.high}.items():
        columns[name] = values[chosen].round(4).tolist()
    for name, values in {
        "estimate": table.estimates,
        "standard_error": table.standard_errors,
    }.items():
        columns[name] = [*map(short, values[chosen].tolist())]
    return list(columns), zip(*columns.values(), strict=True)


def tables(explanation: Explanation) -> dict[str, str]:
    """Each file's text, by its name."""
    regions, couplings = explanation.atlas.regions, explanation.couplings
    by_stratum = ["kind", "stratum", *StratumEffect.model_fields]
    times = len(couplings[0].difference[0]) if couplings else 0
    files = {
        "network_pairs": records(Finding.model_fields, explanation.network_pairs),
        "pair_measures": records(Finding.model_fields, explanation.findings),
        "strata": records(by_stratum, stratum_rows(explanation)),
        "strata_measures": records(by_stratum, _clearest_first(explanation.strata)),
        "strata_edges": records(StratumEdge.model_fields, explanation.strata_edges),
        "coupling": (
            ["kind", "stratum", "region", *(f"time_{at + 1}" for at in range(times))],
            [
                [each.kind, each.stratum, region.id, *course]
                for each in couplings
                for region, course in zip(regions, each.difference, strict=True)
            ],
        ),
        "attention": (
            ["kind", "stratum", "module", "controls", "cases"],
            [
                [each.kind, each.stratum, module, *map(short, shares)]
                for each in couplings
                for module, shares in each.attention.items()
            ],
        ),
    }
    texts = {f"{name}.tsv": format_table(*table) for name, table in files.items()}
    if edges := explanation.edges:
        texts["edges.tsv"] = format_table(*edge_rows(explanation, edges, ranked_edges(edges)))
    return texts
