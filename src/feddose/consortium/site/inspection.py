"""Whether a plan and a request are ones that the site agreed to."""

from typing import Any

from feddose.analyses.task import Task
from feddose.consortium.shared.messages import (
    FORMALITIES,
    RefusedError,
    largest_message,
    largest_reply,
)
from feddose.consortium.shared.notices import EXACT_RISK
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.policy import Approval, Policy
from feddose.core.message import UnfitError, require
from feddose.core.wire import checked
from feddose.core.wording import quote
from feddose.federation.request import Request


def require_consent(plan: Plan, task: str, policy: Policy, *, exact: bool) -> None:
    """``exact`` is the officer's consent to this plan. What the plan calls itself does not count:
    a task is exact if it asks anything that no guarantee covers."""
    if plan.task(task).mandate().is_exact:
        if policy.require_guarantee:
            raise RefusedError(
                "guarantee", f"The policy has require_guarantee, and the task {task} has none."
            )
        if not exact:
            raise RefusedError(
                "exact",
                f"The plan is exact. {EXACT_RISK} To consent to that, read the page that preview "
                "writes, and approve with --exact. Or ask the lead for a plan with epsilon.",
            )
    guarantee, least = plan.agreement.guarantee, min(policy.least_colluding, len(plan.sites) - 1)
    if guarantee and plan.is_private(task) and guarantee.colluding < least:
        raise RefusedError(
            "guarantee",
            f"The plan's noise allows for {guarantee.colluding} colluding sites, and the policy "
            f"has least_colluding = {policy.least_colluding}.",
        )


def consent_warnings(plan: Plan, policy: Policy) -> list[str]:
    """What the site's policy refuses of a plan, whatever its officer consents to."""
    found = []
    for task in plan.tasks.names():
        try:
            require_consent(plan, task, policy, exact=True)
        except RefusedError as error:
            found.append(f"{error} This site will refuse the plan.")
    return list(dict.fromkeys(found))


def require_terms(plan: Plan, policy: Policy) -> None:
    if plan.has_ended():
        raise RefusedError(
            "ended",
            f"The plan ended on {plan.ends}, by this machine's clock. Ask the lead for a new one.",
        )
    demands = {
        "purpose": ("require_purpose", policy.require_purpose),
        "responsible": ("require_responsible", policy.require_responsible),
        "ends": ("require_end", policy.require_end),
    }
    unmet = {
        key: rule for key, (rule, is_on) in demands.items() if is_on and not getattr(plan, key)
    }
    if unmet:
        raise RefusedError(
            "terms",
            f"The policy has {' and '.join(unmet.values())}. Ask the lead for a plan whose study "
            f"file gives {' and '.join(unmet)}.",
        )


def terms_warnings(plan: Plan, policy: Policy) -> list[str]:
    try:
        require_terms(plan, policy)
    except RefusedError as error:
        return [f"This site will refuse the plan. {error}"]
    return []


def typed(name: str, fields: object, task: Task[Any, Any]) -> Request[Any]:
    """Only a type that the task lists is so much as built."""
    listed = {kind.wire_name: kind for kind in (*task.mandate().request_types, *FORMALITIES)}
    if name not in listed:
        raise RefusedError("type", f"The task {task.name} does not ask {quote(name)}.")
    return checked(listed[name], fields)


def inspect(request: Request[Any], task: Task[Any, Any], plan: Plan, approval: Approval) -> None:
    """Raise ``RefusedError`` unless this task of the plan may ask this."""
    mandate = task.mandate()
    try:
        require(set(mandate.methods) <= set(approval.methods), "task's methods", "method")
        if type(request) in FORMALITIES:
            request.check(mandate.allowed)
        else:
            mandate.admit(request)
    except UnfitError as error:
        raise RefusedError(error.reason, str(error)) from None
    # The whole list, so that a run which would be refused halfway does not begin.
    for kind in mandate.request_types:
        if not (kind.optional or approval.lists(kind.wire_name)):
            raise RefusedError(
                "type",
                f"The task {task.name} asks {kind.wire_name}, which this site's approval does not "
                "list under requests. To allow it, preview the plan and approve it again.",
            )
    if largest_reply(request, plan.agreement) > largest_message(plan):
        raise RefusedError("size", "The request was refused for the size of its reply.")


def may_leave(request: Request[Any], plan: Plan, approval: Approval) -> bool:
    """Whether the reply goes into a sum, says nothing of people, or was agreed to go apart."""
    agreed = plan.site_by_site_requests() if approval.apart is None else approval.apart
    name = request.wire_name
    if approval.lists(name) and (not request.tells_of_one_site() or name in agreed):
        return True
    if request.optional:
        return False
    raise RefusedError("apart", f"The policy does not list {name} under apart.")
