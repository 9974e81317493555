"""A site's policy: which studies it answers, and how far. Only the site writes it."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from feddose.cohort.setup import DEFAULT_DELTA, MEANINGFUL_EPSILON
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.records import Record, read_record
from feddose.core.migrations import migrate_policy
from feddose.core.options import Table


class Approval(Table):
    #: The study's name.
    name: str
    #: A task is refused unless all its methods are listed.
    methods: tuple[str, ...]
    #: The most requests to answer, at first enough to run each task about three times. It counts
    #: all runs, so that starting afresh gains the lead nothing.
    most_rounds: Annotated[int, Field(ge=0)]
    #: The replies that the lead may see under this site's name. If it is not set, those that the
    #: plan needs.
    apart: tuple[str, ...] | None = None
    #: The types of request that were on the signed page. No other is answered.
    requests: tuple[str, ...] = ()
    #: Whether the sites' keys were confirmed by the plan's code.
    code_checked: bool = False
    #: Whether the officer consented to this plan's exact results, by ``approve --exact``.
    exact: Annotated[bool, Field(strict=True)] = False
    #: What a private plan may spend over all its runs. Each approval sets it to the cost so far,
    #: plus one run of each task.
    most_rho: Annotated[float, Field(ge=0)] | None = None


class Policy(Record):
    #: The fewest people on whom a written figure may rest. With fewer usable people, the site adds
    #: nothing to an exact sum. It is at first the study file's value, or 5.
    minimum_group: Annotated[int, Field(ge=1)]
    #: Refuse unsealed plans, and any sum over fewer than three sites.
    require_sealing: bool = False
    #: Refuse a plan that states no purpose.
    require_purpose: bool = False
    #: Refuse a plan that names no responsible person.
    require_responsible: bool = False
    #: Refuse a plan that has no last day.
    require_end: bool = False
    #: Refuse every exact plan, even with ``approve --exact``.
    require_guarantee: bool = False
    #: The cap on the privacy ledger, over all runs and plans. It does not limit exact plans.
    most_epsilon: Annotated[float, Field(gt=0)] = MEANINGFUL_EPSILON
    #: The delta at which the cap and the ledger are read.
    delta: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_DELTA
    #: Refuse a private plan whose noise allows for fewer sites than this to collude with the lead.
    least_colluding: Annotated[int, Field(ge=1)] = 1
    #: Each approval, by the hash of its plan, which fixes the settings, folds and age bands.
    studies: dict[str, Approval] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return migrate_policy(fields)

    def with_approvals(self, approvals: dict[str, Approval]) -> "Policy":
        return self.model_copy(update={"studies": approvals})


def read_policy(folder: SiteFolder) -> Policy:
    return read_record(folder.policy, Policy, "a site's policy, which has a minimum_group")
