"""The lead's study file, which names no participants, and the plan that follows from it."""

import os
from collections.abc import Container, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from feddose.analyses.catalogue import DEFAULT_TASK, find_analysis
from feddose.analyses.running import table_of, with_public_values
from feddose.analyses.task import Resolved
from feddose.cohort.setup import Agreement
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.plan import (
    LEAST_SEALED,
    ExpectedPeople,
    Plan,
    Sealing,
    Tasks,
    open_plan,
)
from feddose.consortium.shared.records import Record, read_toml, require_version, validated
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.options import Table
from feddose.core.wording import at, listed, quote, some, suggestion
from feddose.study.limits import REGIONS
from feddose.study.records import Atlas
from feddose.study.spec.schema import PublicValues
from feddose.study.spec.settings import Settings
from feddose.study.spec.study_file import parse_settings
from feddose.study.tables.participants import beside
from feddose.study.tables.regions import read_atlas
from feddose.study.tables.selection import names_somebody

#: The keys of the lead's file that go into the plan as they are.
_PLAN_KEYS = (
    "name", "purpose", "responsible", "ethics", "retention", "ends", "sites", "seed", "faults",
)  # fmt: skip
_OTHER_KEYS = ("format_version", "regions", "tasks", "sealing", "privacy", "levels", "bounds")

_NO_CHOICE = """\
choose whether the plan is private or exact, under [privacy]. Nothing was sent.
  epsilon = 3   Private. Sites add noise, and need not trust you. It loses some accuracy, and serves
                train, evaluate, validate and associate.
  exact = true  Exact, as if the data were pooled. You, or any site, could rebuild the participants'
                connectivity and diagnoses, so each site's officer must consent."""


class RegionsKey(Record):
    #: The path of the region table, or the number of regions in an atlas without one.
    regions: str | Annotated[int, Field(ge=2, le=REGIONS)]


class PrivacyKeys(Table):
    #: Makes each fit differentially private. Every site pays for it from its ledger.
    epsilon: Annotated[float, Field(strict=True)] | None = None
    #: The guarantee's delta, which is 1e-5 unless it is given.
    delta: Annotated[float, Field(strict=True)] | None = None
    #: How many sites may tell the lead their noise without breaking the guarantee.
    colluding: Annotated[int, Field(ge=1, strict=True)] = 1
    #: How many people you expect over all the sites, for the forecast of what each task will give.
    people: ExpectedPeople | None = None
    #: Asks for exact sums instead, with which the sites trust you and each other as with the data.
    exact: Annotated[bool, Field(strict=True)] = False


class ProtectionKeys(Record):
    #: False turns secure aggregation off, so that the lead sees each site's sums.
    sealing: bool = True
    privacy: PrivacyKeys = PrivacyKeys()


def read_proposal(path: Path, members: Sequence[str], keys: Mapping[str, str]) -> Plan:
    """Make a plan from the lead's study file. ``keys`` are the members' sealing keys."""
    tables = read_toml(path, "a lead's study file")
    require_version(tables, 1, path)
    _require_known_keys(path, tables.keys())
    settings = parse_settings(_only(tables, Settings.model_fields), source=str(path))
    public = validated(PublicValues, _only(tables, PublicValues.model_fields), path)
    tasks = _resolved_tasks(path, tables.get("tasks", {DEFAULT_TASK: {}}), settings, public)
    fields = {
        "name": path.stem,
        "sites": sorted(members),
        "tasks": Tasks({name: task.options for name, task in tasks.items()}),
        "agreement": _agreement(path, tables, tasks, settings),
    }
    if not members:
        raise InputError("The consortium has no site yet. Run feddose consortium admit first.")
    protections = validated(ProtectionKeys, _only(tables, ["sealing", "privacy"]), path)
    plan = validated(Plan, fields | _only(tables, _PLAN_KEYS), path)
    with at(path):
        if plan.has_ended():
            raise InputError(f"ends is {plan.ends}, which has passed. Give a later day.")
        if strangers := [site for site in plan.sites if site not in members]:
            raise InputError(
                f"sites names {some(strangers)}, but the members are {some(members, 20)}."
            )
        if protections.sealing:
            plan = with_sealing(plan, keys)
        plan = _private_or_exact(plan, protections.privacy)
        require_nobody_named(plan)
    return plan


def _only(tables: Mapping[str, object], keys: Container[str]) -> dict[str, object]:
    return {key: value for key, value in tables.items() if key in keys}


def _require_known_keys(path: Path, keys: Set[str]) -> None:
    known = [*_PLAN_KEYS, *_OTHER_KEYS, *Settings.model_fields]
    for key in keys - set(known):
        if key in PrivacyKeys.model_fields:
            raise InputError(f"{path}: move {key} under a line that says [privacy].")
        advice = suggestion(key, known) or " Participants, columns and codes are each site's own."
        raise InputError(f"{path}: a lead's study file has no key {quote(key)}.{advice}")


def _atlas(path: Path, tables: dict[str, object]) -> Atlas:
    """Read the atlas that the key ``regions`` names, or number one of that many regions."""
    if "regions" not in tables:
        raise InputError(
            f'{path}: regions is missing. Add regions = "regions.tsv", or the number of regions.'
        )
    regions = validated(RegionsKey, {"regions": tables["regions"]}, path).regions
    if isinstance(regions, str) and regions.isdecimal() and not beside(path, regions).exists():
        raise InputError(f"{path}: regions is in quotes, so it names a file. Remove the quotes.")
    return (
        Atlas.numbered(regions) if isinstance(regions, int) else read_atlas(beside(path, regions))
    )


def _resolved_tasks(
    path: Path, tables: object, asked: Settings, public: PublicValues
) -> dict[str, Resolved[Table]]:
    """Check each task's table, and read the files that it names."""
    if not (isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
        raise InputError(f"{path}: give each task a table, such as [tasks.{DEFAULT_TASK}].")
    resolved = {}
    with at(path):
        for name, typed in tables.items():
            analysis = find_analysis(name)
            table = with_public_values(analysis.table_type, table_of(analysis, typed, path), public)
            options = validated(analysis.table_type, table, within=("tasks", name))
            resolved[name] = analysis.task().resolve(options, asked)
    return resolved


def _agreement(
    path: Path, tables: dict[str, object], tasks: Mapping[str, Resolved[Table]], asked: Settings
) -> Agreement:
    """Take the atlas and settings from the lead's file, unless a task's file dictates them."""
    for name, task in tasks.items():
        if fixed := task.agreement:
            given = {"regions", *asked.model_fields_set} & tables.keys()
            free = {"reporting", "analysis", *["outcome"] * fixed.outcome.is_number}
            if keys := ", ".join(sorted(given - free)):
                raise InputError(f"{path}: the model to {name} fixes {keys}. Remove that.")
            return fixed
    return Agreement(settings=asked, atlas=_atlas(path, tables))


def with_sealing(plan: Plan, keys: Mapping[str, str]) -> Plan:
    """Add the sites' keys and the sets that the tasks sum over, if the plan has enough sites."""
    if len(plan.sites) < LEAST_SEALED:
        return plan
    if keyless := [site for site in plan.sites if site not in keys]:
        raise InputError(
            f"the lead has no sealing key of {some(keyless, 20)}. Each runs feddose consortium "
            "renew with --new-keys, and you admit its request with --replace."
        )
    sets, least = [plan.sites], plan.faults.quorum
    if held_out := max((each.most_held_out for each in plan.mandates.values()), default=0):
        sets += [tuple(site for site in plan.sites if site != out) for out in plan.sites]
        # Only the sites know their groups, and any may be held out of those that remain.
        least = 1 if held_out > 1 else least and max(least - 1, 1)
    sealing = Sealing(keys={site: keys[site] for site in plan.sites}, sets=sets, any_set_of=least)
    return plan.model_copy(update={"sealing": sealing})


def _private_or_exact(plan: Plan, privacy: PrivacyKeys) -> Plan:
    """Apply the choice under ``[privacy]``, which a plan that sends anything must make."""
    if privacy.exact and privacy.epsilon is not None:
        raise InputError("a plan is private or exact, and [privacy] has both. Keep one.")
    if privacy.people and privacy.epsilon is None:
        raise InputError("people only forecasts what epsilon will give. Give both, or remove it.")
    plan = plan.with_budget(privacy.epsilon, privacy.delta, privacy.colluding)
    if (exact := plan.exact_tasks()) and not privacy.exact:
        if privacy.epsilon is None:
            raise InputError(_NO_CHOICE)
        raise InputError(
            f"{listed(exact)} has no private form, so epsilon cannot cover it. Give it a plan of "
            "its own, with exact = true."
        )
    return plan.model_copy(update={"exact": privacy.exact, "people": privacy.people})


def require_nobody_named(plan: Plan) -> None:
    if any(map(names_somebody, plan.agreement.settings.analysis.only)):
        raise InputError(
            "analysis.only names a person or a file, and every site would read it. List people "
            "under exclude.participants, in their own site's study file."
        )


def without_paths(plan: Plan, lead: LeadFolder) -> Plan:
    """Put a digest in place of each of the lead's paths, and note the path in its folder."""
    tables = {}
    for name, options in plan.tasks.root.items():
        digests = find_analysis(name).task().resolve(options, plan.agreement.settings).digests
        for key, digest in digests.items():
            write_atomically(lead.file_notes / digest, os.fsencode(getattr(options, key)))
        tables[name] = options.model_copy(update=digests)
    return plan.model_copy(update={"tasks": Tasks(tables)})


def with_exposed_sites(plan: Plan, lead: LeadFolder) -> Plan:
    """Name the sites that earlier plans' totals expose. One that joins late cannot know them."""
    exposed = set()
    for path in (*lead.plans.glob("*.json"), *lead.runs.glob("*/plan.json")):
        # A damaged plan, or one of a plug-in that is gone, does not stop a new one.
        with suppress(InputError):
            earlier = open_plan(path)
            if earlier.sealing:
                exposed.update(plan.exposed_by(earlier.sites))
    return plan.model_copy(update={"exposes": tuple(sorted(exposed))})
