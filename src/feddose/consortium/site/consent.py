"""Whether a site lets anything exact leave. By default it does not."""

from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.notices import EXACT_RISK
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.policy import Policy


def require_consent(plan: Plan, task: str, policy: Policy, *, exact: bool) -> None:
    """``exact`` is the officer's consent to this plan. What the plan calls itself does not count:
    a task is exact if it asks anything that no guarantee covers."""
    if plan.task(task).is_exact():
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
