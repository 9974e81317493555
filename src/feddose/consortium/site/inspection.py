"""Whether a site's policy accepts a plan, and whether a request is one that the site approved."""

from collections.abc import Iterable, Iterator
from typing import Any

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

#: Each rule of a policy that demands a statement from the lead, with the plan's key for it.
_STATEMENT_RULES = {
    "require_purpose": "purpose",
    "require_responsible": "responsible",
    "require_end": "ends",
}


def require_acceptable(
    plan: Plan, policy: Policy, *, exact: bool, code_checked: bool, task: str | None = None
) -> None:
    """Raise ``RefusedError`` unless the site may answer the whole plan, or its one ``task``.

    ``exact`` is the officer's consent to exact results, and ``code_checked`` says that they have
    compared the plan's code with the other sites.
    """
    tasks = plan.tasks.names() if task is None else [task]
    for objection in _objections(plan, policy, tasks, exact=exact, code_checked=code_checked):
        raise objection


def refusal_warnings(plan: Plan, policy: Policy) -> list[str]:
    """Say why the site refuses a plan, whatever its officer consents to."""
    objections = _objections(plan, policy, plan.tasks.names(), exact=True, code_checked=True)
    return list(dict.fromkeys(f"This site will refuse the plan. {each}" for each in objections))


def _objections(
    plan: Plan, policy: Policy, tasks: Iterable[str], *, exact: bool, code_checked: bool
) -> Iterator[RefusedError]:
    for task in tasks:
        yield from _privacy_objections(plan, policy, task, exact=exact)
    if plan.has_ended():
        yield RefusedError(
            "ended",
            f"The plan ended on {plan.ends}, by this machine's clock. Ask the lead for a new one.",
        )
    unmet = {
        rule: key
        for rule, key in _STATEMENT_RULES.items()
        if getattr(policy, rule) and not getattr(plan, key)
    }
    if unmet:
        yield RefusedError(
            "unstated",
            f"The policy has {' and '.join(unmet)}. Ask the lead for a plan whose study file "
            f"gives {' and '.join(unmet.values())}.",
        )
    if policy.require_sealing and plan.sealing is None:
        yield RefusedError("unsealed", "The policy has require_sealing, and the plan is unsealed.")
    if plan.sealing and not code_checked:
        yield RefusedError(
            "code",
            "The plan is sealed, which protects nothing if the lead swapped the keys. Get its code "
            "from the other sites, by another route than the lead, and give --code.",
        )


def _privacy_objections(
    plan: Plan, policy: Policy, task: str, *, exact: bool
) -> Iterator[RefusedError]:
    # What the plan calls itself does not count: a task is exact if no guarantee covers it.
    if plan.mandates[task].is_exact:
        if policy.require_guarantee:
            yield RefusedError(
                "guarantee", f"The policy has require_guarantee, and the task {task} has none."
            )
        if not exact:
            yield RefusedError(
                "exact",
                f"The plan is exact. {EXACT_RISK} To consent to that, read the page that preview "
                "writes, and approve with --exact. Or ask the lead for a plan with epsilon.",
            )
    guarantee, least = plan.agreement.guarantee, min(policy.least_colluding, len(plan.sites) - 1)
    if guarantee and plan.is_private(task) and guarantee.colluding < least:
        yield RefusedError(
            "guarantee",
            f"The plan's noise allows for {guarantee.colluding} colluding sites, and the policy "
            f"has least_colluding = {policy.least_colluding}.",
        )


def build_request(wire_name: str, fields: object, plan: Plan, task: str) -> Request[Any]:
    """Build a request from a message's fields. A type that the task does not list is not built."""
    listed = {kind.wire_name: kind for kind in (*plan.mandates[task].request_types, *FORMALITIES)}
    if wire_name not in listed:
        raise RefusedError("type", f"The task {task} does not ask {quote(wire_name)}.")
    return checked(listed[wire_name], fields)


def require_approved(request: Request[Any], plan: Plan, task: str, approval: Approval) -> None:
    """Raise ``RefusedError`` unless this task of the plan may ask this."""
    mandate = plan.mandates[task]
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
        if not (kind.optional or kind.wire_name in approval.requests):
            raise RefusedError(
                "type",
                f"The task {task} asks {kind.wire_name}, which this site's approval does not "
                "list under requests. To allow it, preview the plan and approve it again.",
            )
    if largest_reply(request, plan.agreement) > largest_message(plan):
        raise RefusedError("size", "The request was refused for the size of its reply.")


def may_leave(request: Request[Any], plan: Plan, approval: Approval) -> bool:
    """Whether the reply goes into a sum, says nothing of people, or may go under the site's name.

    A request that the task cannot do without is refused instead.
    """
    site_by_site = plan.site_by_site_requests() if approval.apart is None else approval.apart
    name = request.wire_name
    if name in approval.requests and (not request.tells_of_one_site() or name in site_by_site):
        return True
    if request.optional:
        return False
    raise RefusedError("apart", f"The policy does not list {name} under apart.")
