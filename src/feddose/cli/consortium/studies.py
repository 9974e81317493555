"""The commands that propose, approve and run a study."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feddose.cli.console import (
    DeltaOption,
    DeviceOption,
    EpsilonOption,
    ExactOption,
    OutcomeOption,
    SeedOption,
    SetOption,
    StudyArgument,
    note,
    noting_exclusions,
    noting_warnings,
    progress_bars,
    say,
    say_table,
)
from feddose.cli.consortium.common import (
    ByOption,
    LeadArgument,
    PlanArgument,
    SiteArgument,
    in_bytes,
    require_engine,
    run_progress,
)
from feddose.core.paths import expanded

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan
    from feddose.consortium.shared.runs import RunStatus
    from feddose.consortium.site.spending import Spending


def _print_budget(plan: "Plan", forecasts: Mapping[str, Sequence[str]] | None = None) -> None:
    """Say what a private plan costs, and is likely to give. A site has its own forecasts."""
    from feddose.consortium.shared import notices

    if (guarantee := plan.agreement.guarantee) is None:
        return
    say(f"The whole plan: epsilon {plan.total_epsilon():.3g}.")
    say(
        f"Each fit or analysis: epsilon {guarantee.epsilon:g}, delta {guarantee.delta:g}, even if "
        f"{guarantee.colluding} of the sites collude with the lead."
    )
    for heading, lines in (forecasts or notices.forecasts(plan)).items():
        say("\n  ".join([f"{heading}:", *lines]))


def _print_plan(
    plan: "Plan", warnings: Sequence[str], forecasts: Mapping[str, Sequence[str]] | None = None
) -> None:
    from feddose.consortium.shared.notices import EXACT_RISK, details_of, protection_of

    say(f"Study: {plan.name}\nHash: {plan.digest}\nSites: {', '.join(plan.sites)}")
    statements = {"Purpose": plan.purpose, "Responsible": plan.responsible, "Ends": plan.ends}
    for title, stated in statements.items():
        # On one line, so that the lead's words cannot pass for another line of ours.
        say(f"{title}: {' '.join(str(stated or 'not stated').split())}")
    for task, mandate in plan.mandates.items():
        fits = f"fits of each: {mandate.fits}; " * bool(mandate.fits)
        methods = f"{', '.join(mandate.methods)}; {fits}" * bool(mandate.methods)
        say(f"Task {task}: {methods}{protection_of(plan, task)}")
    if plan.exact_tasks():
        say(f"This plan is exact. {EXACT_RISK}")
    _print_budget(plan, forecasts)
    bands = ", ".join(plan.agreement.settings.reporting.band_names())
    say(f"Regions: {plan.agreement.regions}\nSeed: {plan.seed}\nAge bands: {bands}")
    for line in details_of(plan):
        say(line)
    say(f"{'Sealed' if plan.sealing else 'Unsealed'}, with the code {plan.code}")
    for warning in warnings:
        note(f"Warning: {warning}")


def _print_spending(spending: "Spending | None") -> None:
    if spending is None:
        return
    say(
        f"Epsilon here, at delta {spending.delta:g}: {spending.spent:.3g} spent so far. This plan "
        f"would spend {spending.plan:.3g}, which makes {spending.after:.3g} in all."
    )
    say(f"Left under the cap of {spending.cap:g} after it: one fit at {spending.left:.3g}.")


def _print_run(status: "RunStatus") -> None:
    dropped = [f"Site {site} {reason}, and was dropped." for site, reason in status.dropped.items()]
    for warning in dict.fromkeys([*dropped, *status.warnings]):
        note(f"Warning: {warning}")
    say_table(
        ["Site", "Sent"], ([site, in_bytes(sent)] for site, sent in status.bytes_sent.items())
    )
    say(f"The run was {'sealed' if status.sealed else 'unsealed'}.")
    say(f"Complete after {status.rounds} rounds: {status.out}")


def rehearse(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="A new folder.")],
    outcome: OutcomeOption = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="The method to train.")] = "feddose",
    seed: SeedOption = 0,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = None,
    exact: ExactOption = False,
    overrides: SetOption = None,
    device: DeviceOption = "cpu",
    sealed: Annotated[
        bool, typer.Option("--sealed/--unsealed", help="Whether to use secure aggregation.")
    ] = True,
    transcript: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for every reply, as the lead received it."),
    ] = None,
) -> None:
    """Train as a consortium would, with a process for each site on this machine."""
    arguments: dict[str, Any] = locals() | {"overrides": overrides or ()}
    require_engine()
    from feddose.consortium import rehearsal

    with run_progress() as progress, noting_warnings(), noting_exclusions() as left_out:
        done = rehearsal.rehearse(**arguments, progress=progress, on_plan=_print_budget)
    for line in left_out:
        say(line)
    _print_run(done)


def propose(
    folder: LeadArgument,
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="The lead's study file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="PLAN", help="A new .json file, in place of sending it.")
    ] = None,
    send: Annotated[bool, typer.Option("--send", help="With --out: send it too.")] = False,
) -> None:
    """Lead: turn a study file into a plan, and send it to the sites to approve."""
    require_engine()
    from feddose.consortium import lead
    from feddose.consortium.shared.notices import notices

    plan = lead.propose(folder, study, out, send=send)
    _print_plan(plan, notices(plan))
    if send or out is None:
        say("It reaches each site once that and the server are running. status shows who approves.")


def preview(
    folder: SiteArgument,
    plan: Annotated[
        str | None,
        typer.Argument(metavar="[PLAN]", help="A hash's start, or a file. By default, what waits."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="A new file, for a copy of the page.")
    ] = None,
) -> None:
    """Site: list what a plan would send, and write a page to sign. Nothing is sent."""
    require_engine()
    from feddose.consortium import member
    from feddose.consortium.site.preview import request_rows

    with progress_bars() as progress, noting_exclusions() as left_out:
        previewed = member.preview(folder, plan, out=out, progress=progress)
    warnings = [*previewed.data_warnings, *previewed.warnings]
    _print_plan(previewed.plan, warnings, previewed.forecasts)
    usable, minimum = previewed.people, previewed.minimum_group
    say("\n".join([f"Usable people here: {usable}", *left_out, f"Minimum group: {minimum}"]))
    rows = []
    for reply in previewed.replies:
        fields = [
            f"{name} [{' x '.join(map(str, shape))}]" if shape else name
            for name, shape in reply.fields.items()
        ]
        seen = "the total" if reply.sealed else "this site's" if fields else "no metric"
        size = in_bytes(reply.size)
        rows.append([reply.step, reply.type, seen, str(reply.count), size, ", ".join(fields)])
    say_table(["Step", "Reply", "The lead sees", "Times", "Largest", "Fields"], rows)
    say_table(["Request", "The reply holds", "The lead sees"], request_rows(previewed.plan))
    _print_spending(previewed.spending)
    say("Nothing was sent.")
    say(f"The page to print and sign: {out or previewed.page}")
    named = shlex.join([expanded(folder), expanded(plan or previewed.plan.digest[:16])])
    flags = " --exact" if previewed.plan.exact_tasks() else ""
    if previewed.spending and previewed.spending.needed_cap:
        flags += f" --most-epsilon {previewed.spending.needed_cap:g}"
    say(f"Then: feddose consortium approve {named}{flags} --code CODE --by NAME")


def approve(
    folder: SiteArgument,
    plan: PlanArgument,
    code: Annotated[
        str | None, typer.Option(help="The plan's code, as the other sites read it to you.")
    ] = None,
    exact: Annotated[
        bool,
        typer.Option(
            "--exact",
            help="Consent to an exact plan, from which the lead or another site could rebuild "
            "your participants' connectivity and diagnoses.",
        ),
    ] = False,
    most_epsilon: Annotated[
        float | None,
        typer.Option(
            metavar="E", help="Set this site's cap on epsilon, over all plans. It is 10 at first."
        ),
    ] = None,
    keep_own_results: Annotated[
        bool,
        typer.Option(
            "--keep-own-results",
            help="Leave this site's own estimates and metrics out of the results.",
        ),
    ] = False,
    by: ByOption = None,
) -> None:
    """Site: agree to answer a plan."""
    require_engine()
    from feddose.consortium import member
    from feddose.consortium.shared.folders import SiteFolder

    with progress_bars() as progress:
        approved = member.approve(
            folder,
            plan,
            code=code,
            exact=exact,
            most_epsilon=most_epsilon,
            keep_own_results=keep_own_results,
            by=by,
            progress=progress,
        )
    site = SiteFolder.open(folder)
    warnings, spending = member.assess(site, approved)
    _print_plan(approved, warnings)
    _print_spending(spending)
    say(f"Approved, in {site.policy}")


def run(
    folder: LeadArgument,
    plan: PlanArgument,
    task: Annotated[
        str, typer.Argument(metavar="TASK", help="One of the plan's tasks, such as train.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    results: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With train: a results.json, for the card.")
    ] = None,
) -> None:
    """Lead: run a task of an approved plan."""
    require_engine()
    from feddose.consortium import lead

    with run_progress() as progress:
        done = lead.run(folder, plan, task, out, results=results, progress=progress)
    _print_run(done)


def resume(
    folder: LeadArgument,
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="From status. By default the latest.")
    ] = None,
) -> None:
    """Lead: go on with a stopped run."""
    require_engine()
    from feddose.consortium import lead

    with run_progress() as progress:
        done = lead.resume(folder, run, progress=progress)
    _print_run(done)


def withdraw(
    folder: SiteArgument,
    study: Annotated[
        str | None, typer.Argument(metavar="[HASH]", help="A hash's start. By default, all.")
    ] = None,
    by: ByOption = None,
) -> None:
    """Site: decline a plan or take back its approval, and purge its features and run state."""
    require_engine()
    from feddose.consortium import member

    withdrawn = member.withdraw(folder, study, by=by)
    say("\n".join(f"Withdrawn: {each}" for each in withdrawn) or "This site has no study.")


COMMANDS = rehearse, propose, preview, approve, run, resume, withdraw
