"""A site's side of the guarantee: what a private task may ask, and what its replies cost."""

import hashlib
import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from feddose.consortium.shared.messages import FORMALITIES, Greet, RefusedError, RunName
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.policy import Policy
from feddose.consortium.site.records import ROUNDING, Charge, Ledger, SiteRecords, cost
from feddose.core.message import Message
from feddose.core.wire import encode
from feddose.federation.noise import epsilon_of, rho_of
from feddose.federation.private import AskHeadCount, PrivateRequest
from feddose.federation.request import Done, Request
from feddose.federation.summing import Summand
from feddose.learning.private.requests import KeepScores

#: The requests whose replies depend on nobody's data.
_FREE_REQUESTS: tuple[type[Request[Any]], ...] = (*FORMALITIES, AskHeadCount, KeepScores)


def _cap_in_rho(policy: Policy) -> float:
    return rho_of(policy.most_epsilon, policy.delta)


class Account:
    """The ledger as one request finds it, while the site's lock is held."""

    def __init__(self, records: SiteRecords, plan: Plan, name: RunName, policy: Policy) -> None:
        self._records, self._plan, self._name, self._policy = records, plan, name, policy
        self._is_private = plan.is_private(name.task)
        self._ledger = records.ledger_to_spend() if self._is_private else records.read(Ledger)

    def admit(self, request: Request[Any]) -> None:
        """Refuse what the guarantee does not cover, and a new run that could not be paid for."""
        if not self._is_private:
            return
        says_nothing = request.guards_itself and request.reply_type is Done
        if not (says_nothing or isinstance(request, (PrivateRequest, *_FREE_REQUESTS))):
            raise RefusedError("form", f"A private task may not ask {request.wire_name}.")
        name = self._name
        has_begun = any(charge.run == name.run for charge in self._ledger.charges.values())
        if isinstance(request, Greet) and not has_begun:
            whole_run = Charge(study=name.study, run=name.run, rho=self._plan.rho(name.task))
            self._require_affordable(self._ledger.with_charge("", whole_run))

    def pay(self, request: Request[Any], reply: Message) -> None:
        """Charge a noisy reply. It is on disk when this returns, and only then may that leave."""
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
        charged = self._ledger.with_charge(digest, charge)
        self._require_affordable(charged)
        self._records.write(charged)

    def _require_affordable(self, ledger: Ledger) -> None:
        """Refuse a ledger past the site's cap, the plan's approval, or the task's part of that."""
        if ledger.spent() > _cap_in_rho(self._policy) * ROUNDING:
            raise RefusedError("budget")
        study, task = self._name.study, self._name.task
        plan_limit = (self._policy.studies[study].most_rho or 0) * ROUNDING
        charges = [charge for charge in ledger.charges.values() if charge.study == study]
        # ``most_rho`` is what the plan had cost when it was approved, and one run of each task.
        before_approval = bisect_right(
            range(1, len(charges) + 1),
            plan_limit - self._plan.total_rho(),
            key=lambda count: cost(charges[:count]),
        )
        task_limit = _task_cost(charges[:before_approval], task) + self._plan.rho(task)
        if cost(charges) > plan_limit or _task_cost(charges, task) > task_limit * ROUNDING:
            raise RefusedError("spent")


def _task_cost(charges: list[Charge], task: str) -> float:
    names = (RunName.parse(f"{each.study}/{each.run}") for each in charges)
    # A run whose name cannot be read counts against every task.
    return cost(
        each for each, name in zip(charges, names, strict=True) if not name or name.task == task
    )


@dataclass(frozen=True)
class Spending:
    """What a plan would cost a site, as epsilons at ``delta``. Unlike rho, they do not add up."""

    delta: float
    #: Before this plan, of this plan alone with each task run once, and after it.
    spent: float
    plan: float
    after: float
    cap: float
    #: The epsilon of the largest single fit that the cap would still allow after this plan.
    left: float
    #: If this plan would pass the cap: a round cap that it would not pass.
    needed_cap: float | None


def spending_on(records: SiteRecords, plan: Plan, policy: Policy) -> Spending:
    spent, rho, cap = records.ledger_to_spend().spent(), plan.total_rho(), _cap_in_rho(policy)
    left = max(cap - spent - rho, 0)
    after = epsilon_of(spent + rho, policy.delta)
    passes_cap = rho > 0 and spent + rho > cap * ROUNDING
    return Spending(
        delta=policy.delta,
        spent=epsilon_of(spent, policy.delta),
        plan=epsilon_of(rho, policy.delta),
        after=after,
        cap=policy.most_epsilon,
        left=left and epsilon_of(left, policy.delta),
        needed_cap=math.ceil(10 * after) / 10 if passes_cap else None,
    )


def cap_warnings(spending: Spending | None) -> list[str]:
    """Say why the site could not pay for a plan, if it could not."""
    if spending is None or spending.needed_cap is None:
        return []
    return [
        f"This plan would take the site to epsilon {spending.after:.3g}, past its cap of "
        f"{spending.cap:g}. Ask the lead for a cheaper plan, or raise the cap by approving with "
        f"--most-epsilon {spending.needed_cap:g}."
    ]
