"""What a plan lets the lead see, in plain words."""

from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.sealing import LEAST_SEALED
from feddose.core.wording import some
from feddose.federation.noise import epsilon_of
from feddose.learning.private.budget import budget_warnings

EXACT_RISK = (
    "The lead, or another site, could rebuild the participants' brain connectivity and diagnoses."
)


def _cause_and_fix(plan: Plan) -> str:
    keys = (
        "runs feddose consortium seal FOLDER and sends the lead the file that it names. The lead "
        "runs feddose consortium add-key FOLDER FILE, and proposes the plan again."
    )
    if len(plan.sites) < LEAST_SEALED:
        return f"Sealing needs {LEAST_SEALED} sites. To seal it, admit more, and propose it again."
    if plan.protocol_version == 1:
        return f"The plan is from a release without sealing. To seal it, each site {keys}"
    if plan.without_keys:
        return f"There is no sealing key of {some(plan.without_keys, 20)}. To seal it, each {keys}"
    return (
        f"To seal it, the lead proposes it without sealing = false, for {LEAST_SEALED} or more "
        "sites that have enough people to contribute."
    )


def why_unsealed(plan: Plan) -> str:
    """Empty for a sealed plan, and for one that sends nothing."""
    if plan.sealing or not plan.requests():
        return ""
    noise = ", so each adds all the noise" if plan.agreement.guarantee else ""
    return (
        "This is unsealed: without secure aggregation, the lead sees each site's sums "
        f"apart{noise}. {_cause_and_fix(plan)}"
    )


def _of_sets(plan: Plan) -> list[str]:
    if not plan.sealing:
        return list(filter(None, [why_unsealed(plan)]))
    found, least = [], plan.sealing.any_set_of
    if fewer := [each for each in plan.sealing.sets if set(each) != set(plan.sites)]:
        left_out = sorted({site for each in fewer for site in set(plan.sites) - set(each)})
        found.append(f"This plan also allows sums that leave out a site: {some(left_out, 20)}.")
    if least is not None and least < len(plan.sites):
        found.append(f"This plan allows a sum over any {least} or more of its sites.")
    if found:
        found[-1] += (
            " By subtraction, the lead gets the set-up sums of a site that is left out, and with "
            "altered software any of its sums. Approving the plan is consent to that."
        )
    smallest = min([least or len(plan.sites), *map(len, plan.sealing.sets)])
    if smallest < LEAST_SEALED:
        found.append(f"Some of its sums may be over fewer than {LEAST_SEALED} sites, and unsealed.")
    return found


def _of_guarantee(plan: Plan) -> list[str]:
    guarantee, settings = plan.agreement.guarantee, plan.agreement.settings
    return budget_warnings(guarantee, settings, None, plan.total_epsilon()) if guarantee else []


def protection_of(plan: Plan, task: str) -> str:
    guarantee = plan.agreement.guarantee
    if guarantee is None or not plan.is_private(task):
        return "exact, with no privacy guarantee" if task in plan.exact_tasks() else "sends nothing"
    return f"private, at epsilon {epsilon_of(plan.rho(task), guarantee.delta):.3g} for each run"


def cuts_of(plan: Plan) -> list[str]:
    """Each way in which the plan selects, divides or weights a site's people by a column."""
    analysis, reporting = plan.agreement.settings.analysis, plan.agreement.settings.reporting
    outcome = plan.agreement.settings.outcome
    lines = {
        "Outcome": [outcome.column] if outcome.column else [],
        "Its public range": [f"{end:g}" for end in outcome.range or ()],
        "Only": analysis.only,
        "Adjusted for": analysis.adjust_for,
        **{f"Subgroups by {each.column}": each.names() for each in reporting.subgroups},
        "Permutations": [str(reporting.permutations)] * bool(reporting.permutations),
        "Learning curve": ["a quarter", "a half"] * reporting.learning_curve,
        **{k: [own] for each in plan.mandates.values() for k, own in each.details.items()},
    }
    return [f"{title}: {', '.join(own)}" for title, own in lines.items() if own]


def notices(plan: Plan) -> list[str]:
    """Each way in which the lead can get more than the totals of all the plan's sites."""
    found = _of_sets(plan) + _of_guarantee(plan)
    if plan.exposes:
        found.append(
            "The lead has an earlier plan for nearly the same sites. One plan's totals less the "
            f"other's would show the lead the sums of {some(plan.exposes, 20)}, masked or not. "
            "Approve only if they agree."
        )
    found += dict.fromkeys(notice for each in plan.mandates.values() for notice in each.notices)
    return found
