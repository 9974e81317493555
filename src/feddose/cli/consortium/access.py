"""The commands that found a consortium, join it and keep it running."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feddose.cli.console import (
    DeviceOption,
    StudyArgument,
    note,
    progress_bars,
    say,
    say_table,
)
from feddose.cli.consortium.common import (
    LeadArgument,
    NewArgument,
    SiteArgument,
    in_bytes,
    require_engine,
)
from feddose.core.errors import InputError
from feddose.core.paths import user_path

if TYPE_CHECKING:
    from feddose.consortium.lead import Status
    from feddose.consortium.shared.membership import MembershipRequest

EitherArgument = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="The lead's folder, or a site's.")
]
StatedByOption = Annotated[str, typer.Option(metavar="NAME", help="Who states it, for the log.")]


def create(
    folder: NewArgument,
    host: Annotated[str, typer.Option(help="The server's name, as the sites reach it.")],
    port: Annotated[int, typer.Option(help="The one port, as the sites reach it.")] = 8002,
    listen_port: Annotated[
        int | None, typer.Option(help="This machine's port, if a router forwards --port to it.")
    ] = None,
) -> None:
    """Lead: found a consortium."""
    require_engine()
    from feddose.consortium import lead

    made = lead.create(folder, host=host, port=port, listen_port=listen_port)
    say(f"Fingerprint: {made.fingerprint}")
    note("Give each site the fingerprint by another route than its admission.")


def request(
    folder: NewArgument,
    study: StudyArgument,
    site: Annotated[str | None, typer.Option(help="Which site, if the table has several.")] = None,
    device: DeviceOption = "cpu",
) -> None:
    """Site: make a private key, and a request for membership."""
    require_engine()
    from feddose.consortium.site import joining

    _print_request(joining.request(folder, study, site=site, device=device), folder)


def _print_request(asked: "MembershipRequest", folder: Path) -> None:
    from feddose.consortium.shared.folders import SiteFolder

    say(f"Site: {asked.site}\nCode: {asked.code}")
    say(f"Send the lead only this file: {SiteFolder(folder).request}")


def admit(
    folder: LeadArgument,
    requests: Annotated[
        list[Path], typer.Argument(metavar="REQUEST...", help="Each site's request.json.")
    ],
    out: Annotated[
        Path, typer.Option(help="A new file for the admission, or for several a new folder.")
    ],
    replace: Annotated[
        bool, typer.Option("--replace", help="Take a new key for this site, and shut the old out.")
    ] = False,
) -> None:
    """Lead: approve the requests of one or more sites."""
    require_engine()
    from feddose.consortium import lead

    for number, each in enumerate(requests, 1):
        admission = out / f"admission-{number}.json" if len(requests) > 1 else out
        asked = lead.admit(folder, each, admission, replace=replace)
        say(f"Site: {asked.site}\nCode: {asked.code}")
        say(f"If the site reads you the same code, send it {admission}")
    if replace:
        note("Its old key is shut out. Propose each sealed plan again, for the new sealing key.")


def revoke(
    folder: LeadArgument,
    site: Annotated[str, typer.Argument(metavar="SITE", help="Its name, as status shows it.")],
) -> None:
    """Lead: shut a site out at once."""
    require_engine()
    from feddose.consortium import lead

    say(f"{lead.revoke(folder, site).site} is shut out. New plans leave it out.")


def renew(
    folder: EitherArgument,
    new_keys: Annotated[
        bool,
        typer.Option("--new-keys", help="Site: replace keys that are lost, missing or revoked."),
    ] = False,
) -> None:
    """Both: renew the server's certificates, or ask the lead to renew a site's."""
    require_engine()
    from feddose.consortium import lead
    from feddose.consortium.shared.folders import LeadFolder
    from feddose.consortium.site import joining

    if not LeadFolder(user_path(folder)).record.exists():
        _print_request(joining.renew(folder, new_keys=new_keys), folder)
    elif new_keys:
        raise InputError(
            "--new-keys is for a site. If the lead's are stolen, create a new consortium."
        )
    else:
        say(f"Renewed until {lead.renew(folder):%Y-%m-%d}. Now restart the server.")


def join(
    folder: SiteArgument,
    admission: Annotated[Path, typer.Argument(metavar="ADMISSION", help="The file from admit.")],
    fingerprint: Annotated[
        str | None,
        typer.Option(help="The consortium's fingerprint, from the lead. Not needed after renew."),
    ] = None,
    then_start: Annotated[
        bool, typer.Option("--start", help="Then check the site and run it, until it is stopped.")
    ] = False,
) -> None:
    """Site: install the lead's admission."""
    require_engine()
    from feddose.consortium.site import joining

    say(f"Joined. This site will dial {joining.join(folder, admission, fingerprint=fingerprint)}")
    if then_start:
        # The site starts whatever fails, since the server may not be up yet.
        with suppress(typer.Exit):
            check(folder)
        start(folder)


def start(folder: EitherArgument) -> None:
    """Both: run the server, or a site, until it is stopped."""
    require_engine()
    from feddose.consortium import service

    with warnings.catch_warnings():
        # The call never returns, so each is shown as it comes.
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        service.start(folder)


def check(folder: SiteArgument) -> None:
    """Site: test the certificate, the route, the clock and the data."""
    require_engine()
    from feddose.consortium import member

    with progress_bars() as progress:
        lines = member.check(folder, progress=progress)
    for line in lines:
        say(f"{line.subject}: {line.state}. {line.detail}")
    if any(line.state == "failed" for line in lines):
        raise typer.Exit(1)


def status(folder: EitherArgument) -> None:
    """Both: list the plans and who has approved them, and the lead's sites and runs."""
    require_engine()
    from feddose.consortium import lead
    from feddose.consortium.shared.folders import SiteFolder

    if SiteFolder(user_path(folder)).record.exists():
        from feddose.consortium import member

        plans = [[each.digest[:16], each.name, each.state] for each in member.status(folder)]
        say_table(["Plan", "Study", "State"], plans)
        return
    current = lead.status(folder)
    _print_sites(current)
    _print_plans(current)
    _print_runs(current)
    for warning in current.warnings:
        note(f"Warning: {warning}")


def _print_sites(current: "Status") -> None:
    consortium, connected = current.consortium, current.connected
    answering = "does not answer" if connected is None else "is up"
    say(f"The server at {consortium.host}:{consortium.port} {answering}.")
    say(f"Fingerprint: {consortium.fingerprint}")
    rows = []
    for site in consortium.sites:
        expires = consortium.credentials[site].expires
        is_connected = "yes" if site in (connected or ()) else "no"
        rows.append([site, is_connected, expires[:10] if expires else "not noted"])
    rows += [[site, "revoked", ""] for site in consortium.shut_out()]
    say_table(["Site", "Connected", "Certificate ends"], rows)


def _print_plans(current: "Status") -> None:
    rows = []
    for plan in current.plans:
        for state in sorted(set(plan.sites.values())):
            sites = [site for site in plan.sites if plan.sites[site] == state]
            rows.append([plan.digest[:16], plan.name, state, ", ".join(sites)])
    say_table(["Plan", "Study", "State", "At"], rows)


def _print_runs(current: "Status") -> None:
    rows = []
    for run in current.runs:
        remarks = [run.reason, *(f"Dropped {site}." for site in run.dropped)]
        if run.state == "running":
            remarks += [f"Waiting for {site}." for site in run.awaited]
        rows.append([run.run, run.study, run.state, str(run.rounds), " ".join(remarks)])
    say_table(["Run", "Study", "State", "Rounds", "Remarks"], rows)


def verify_log(folder: SiteArgument) -> None:
    """Site: check that the audit log is whole."""
    require_engine()
    from feddose.consortium import member

    summary = member.verify_log(folder)
    say(f"The log is whole: {summary.entries} entries, {in_bytes(summary.bytes_sent)} sent.")
    say(f"SHA-256 of its last line: {summary.digest or 'none'}")


def new_log(
    folder: SiteArgument,
    by: Annotated[str, typer.Option(metavar="NAME", help="Who decided, for the new log.")],
) -> None:
    """Site: set aside an audit log that fails verification, and answer again."""
    require_engine()
    from feddose.consortium import member
    from feddose.consortium.shared.folders import SiteFolder
    from feddose.consortium.site.records import SiteRecords

    say(f"A new log has begun. The old one is in {member.new_log(folder, by=by)}")
    for loss in SiteRecords(SiteFolder.open(folder)).losses():
        note(f"Warning: {loss}")


def new_ledger(
    folder: SiteArgument,
    spent: Annotated[
        float, typer.Option(metavar="EPSILON", help="Over all plans, at the policy's delta.")
    ],
    by: StatedByOption,
) -> None:
    """Site: state what was spent, in place of a lost ledger."""
    require_engine()
    from feddose.consortium import member

    member.new_ledger(folder, spent=spent, by=by)
    say(f"The ledger begins at epsilon {spent:g}. To pay for a private plan, approve it again.")


def new_company(
    folder: SiteArgument,
    by: StatedByOption,
    withdrawn: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PLAN]...", help="Each sealed plan that the site has withdrawn."),
    ] = None,
) -> None:
    """Site: rebuild a lost record of the sites with which this one was summed."""
    require_engine()
    from feddose.consortium import member

    member.new_company(folder, withdrawn or (), by=by)
    say("The record is rebuilt from the approved plans and from those that you named.")


COMMANDS = (
    create,
    request,
    admit,
    join,
    revoke,
    renew,
    start,
    check,
    status,
    verify_log,
    new_log,
    new_ledger,
    new_company,
)
