"""An evaluation's results as they are written, under the rule on small groups."""

from typing import Any

from feddose.cohort.disclosure import as_printed, few, unless_few
from feddose.evaluation.results import Characteristic, Flow, Results
from feddose.federation.describe import shareable_sites
from feddose.message import Message

_SMALL_SITE = "site under its minimum group"


def _with_rounded_means(value: Any) -> Any:
    if isinstance(value, Characteristic):
        mean, deviation = as_printed(value.mean), as_printed(value.deviation)
        return Characteristic(people=value.people, mean=mean, deviation=deviation)
    if isinstance(value, Message):
        changed = {
            name: own for name, field in value if (own := _with_rounded_means(field)) != field
        }
        return value.model_copy(update=changed)
    if isinstance(value, dict):
        return {key: _with_rounded_means(each) for key, each in value.items()}
    return tuple(map(_with_rounded_means, value)) if isinstance(value, tuple) else value


def _shareable_flow(flow: Flow, described: int, minimum: int) -> Flow:
    """``described`` are the people of the sites that reach their minimum group."""
    usable, left_out = flow.usable, dict(flow.left_out)
    if few(usable - described, minimum):
        usable, left_out[_SMALL_SITE] = described, usable - described
    left_out = {kind: unless_few(count, minimum) for kind, count in left_out.items()}
    scans = None if None in left_out.values() else unless_few(flow.scans_left_out, minimum)
    return Flow(usable=usable, left_out=left_out, scans_left_out=scans)


def shareable_results(results: Results, minimum: int) -> Results:
    described = sum(site.people or 0 for site in results.sites.values())
    rounded: Results = _with_rounded_means(results)
    changes = {
        "sites": shareable_sites(results.sites, minimum),
        "flow": results.flow and _shareable_flow(results.flow, described, minimum),
        "minimum_group": minimum,
    }
    return rounded.model_copy(update=changes)
