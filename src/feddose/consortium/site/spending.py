"""A site's side of the guarantee: what a private task may ask, and what its replies cost."""

import hashlib
import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import Close, Greet, Introduce, RefusedError, RunName
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.ledger import (
    ROUNDING,
    Charge,
    Ledger,
    cost,
    ledger_to_spend,
    read_ledger,
    write_ledger,
)
from feddose.consortium.site.policy import Policy
from feddose.core.message import Message
from feddose.core.wire import encode
from feddose.federation.noise import epsilon_of, rho_of
from feddose.federation.request import Request
from feddose.federation.summing import Summand
from feddose.learning.private.budget import least_people
from feddose.learning.private.requests import AskHeadCount, KeepScores, PrivateRequest

#: Their replies depend on nobody's data.
_FREE = (Greet, Introduce, Close, AskHeadCount, KeepScores)


def _cap(policy: Policy) -> float:
    return rho_of(policy.most_epsilon, policy.delta)


class LedgerView:
    """The ledger as one request finds it. The site's lock is held."""

    def __init__(self, folder: SiteFolder, plan: Plan, name: RunName, policy: Policy) -> None:
        self._folder, self._plan, self._name, self._policy = folder, plan, name, policy
        self._ledger = (ledger_to_spend if plan.is_private(name.task) else read_ledger)(folder)

    def admit(self, request: Request[Any]) -> None:
        """Refuse what the guarantee does not cover, and a new run that could not be paid for."""
        plan, name = self._plan, self._name
        if not plan.is_private(name.task):
            return
        if not isinstance(request, (PrivateRequest, *_FREE)):
            raise RefusedError("form", f"A private task may not ask {request.wire_name}.")
        begun = any(each.run == name.run for each in self._ledger.charges.values())
        if isinstance(request, Greet) and not begun:
            whole = Charge(study=name.study, run=name.run, rho=plan.rho(name.task))
            self._require_affordable(self._ledger.with_charge("", whole))

    def pay(self, request: Request[Any], reply: Message) -> None:
        """The charge is on disk when this returns, and only then may the reply leave."""
        if not (isinstance(request, PrivateRequest) and isinstance(reply, Summand)):
            return
        digest = hashlib.sha256(encode(reply)).hexdigest()
        if digest in self._ledger.charges:
            return
        charge = Charge(
            study=self._name.study,
            run=self._name.run,
            rho=request.noise(self._plan.agreement).rho,
            **request.at.split.model_dump(include={"repeat", "folds", "fold"}),
        )
        after = self._ledger.with_charge(digest, charge)
        self._require_affordable(after)
        write_ledger(self._folder, after)

    def _require_affordable(self, ledger: Ledger) -> None:
        if ledger.spent() > _cap(self._policy) * ROUNDING:
            raise RefusedError("budget")
        study, task = self._name.study, self._name.task
        approved = (self._policy.studies[study].most_rho or 0) * ROUNDING
        charges = [each for each in ledger.charges.values() if each.study == study]
        # ``most_rho`` is what the plan had cost when it was approved, and one run of each task.
        earlier = bisect_right(
            range(1, len(charges) + 1),
            approved - self._plan.total_rho(),
            key=lambda count: cost(charges[:count]),
        )
        allowed = _task_cost(charges[:earlier], task) + self._plan.rho(task)
        if cost(charges) > approved or _task_cost(charges, task) > allowed * ROUNDING:
            raise RefusedError("spent")


def _task_cost(charges: list[Charge], task: str) -> float:
    names = (RunName.parse(f"{each.study}/{each.run}") for each in charges)
    # A run whose name cannot be read counts against every task.
    return cost(
        each for each, name in zip(charges, names, strict=True) if not name or name.task == task
    )


@dataclass(frozen=True)
class Spending:
    """Epsilons at the policy's ``delta``. They do not add up as their costs in rho do."""

    delta: float
    #: Before this plan, of this plan alone with each task run once, and after it.
    spent: float
    plan: float
    after: float
    cap: float
    #: Of the largest single fit that the cap would still allow after this plan.
    left: float
    #: If this plan would pass the cap: a round one that it would not.
    needed_cap: float | None


def spending_on(folder: SiteFolder, plan: Plan, policy: Policy) -> Spending:
    spent, rho, cap = ledger_to_spend(folder).spent(), plan.total_rho(), _cap(policy)
    left = max(cap - spent - rho, 0)
    after = epsilon_of(spent + rho, policy.delta)
    passes = rho > 0 and spent + rho > cap * ROUNDING
    return Spending(
        delta=policy.delta,
        spent=epsilon_of(spent, policy.delta),
        plan=epsilon_of(rho, policy.delta),
        after=after,
        cap=policy.most_epsilon,
        left=left and epsilon_of(left, policy.delta),
        needed_cap=math.ceil(10 * after) / 10 if passes else None,
    )


def past_cap(spending: Spending | None) -> str:
    """Why the site could not pay for a plan, if it could not."""
    if spending is None or spending.needed_cap is None:
        return ""
    return (
        f"This plan would take the site to epsilon {spending.after:.3g}, past its cap of "
        f"{spending.cap:g}. Ask the lead for a cheaper plan, or raise the cap by approving with "
        f"--most-epsilon {spending.needed_cap:g}."
    )


def size_warnings(plan: Plan, head_count: int) -> list[str]:
    """Before a run, a site knows its own head count alone."""
    guarantee = plan.agreement.guarantee
    if guarantee is None or head_count * len(plan.sites) >= least_people(guarantee):
        return []
    return [
        f"If the other sites are no larger than this one, epsilon {guarantee.epsilon:g} is too "
        f"small to learn much: it needs some {least_people(guarantee):,} people in all."
    ]
