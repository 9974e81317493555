"""The commands that found a consortium, join it and keep it running."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated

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

    asked = joining.request(folder, study, site=site, device=device)
    say(f"Site: {asked.site}\nCode: {asked.code}")
    say(f"Send the lead only this file: {folder / joining.REQUEST_FILE}")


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
        bool, typer.Option("--new-keys", help="Site: replace keys that are lost or revoked.")
    ] = False,
) -> None:
    """Both: renew the server's certificates, or ask the lead to renew a site's."""
    require_engine()
    from feddose.consortium import lead
    from feddose.consortium.shared.folders import LeadFolder
    from feddose.consortium.site import joining

    if not LeadFolder(folder).record.exists():
        asked = joining.renew(folder, new_keys=new_keys)
        say(f"Site: {asked.site}\nCode: {asked.code}")
        say(f"Send the lead only this file: {folder / joining.REQUEST_FILE}")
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


def seal(folder: SiteArgument) -> None:
    """Site: make a sealing key, if the site joined without one."""
    require_engine()
    from feddose.consortium.site import joining

    say(f"Send the lead this file, for feddose consortium add-key: {joining.seal(folder)}")


def add_key(
    folder: LeadArgument,
    key: Annotated[Path, typer.Argument(metavar="KEY", help="The site's sealing.json.")],
) -> None:
    """Lead: note a site's sealing key."""
    require_engine()
    from feddose.consortium import lead

    say(f"New plans will hold the key of {lead.add_key(folder, key).site}.")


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
        found = member.check(folder, progress=progress)
    for each in found:
        say(f"{each.subject}: {each.state}. {each.detail}")
    if any(each.state == "failed" for each in found):
        raise typer.Exit(1)


def status(folder: EitherArgument) -> None:
    """Both: list the plans and who has approved them, and the lead's sites and runs."""
    require_engine()
    from feddose.consortium import lead
    from feddose.consortium.shared.folders import SiteFolder

    if SiteFolder(folder).record.exists():
        from feddose.consortium import member

        plans = [[each.digest[:16], each.name, each.state] for each in member.status(folder)]
        say_table(["Plan", "Study", "State"], plans)
        return
    found = lead.status(folder)
    consortium, connected = found.consortium, found.connected
    answering = "does not answer" if connected is None else "is up"
    say(f"The server at {consortium.host}:{consortium.port} {answering}.")
    say(f"Fingerprint: {consortium.fingerprint}")
    ends = {site: held.expires[:10] for site, held in consortium.credentials.items()}
    rows = [
        [site, "yes" if site in (connected or ()) else "no", ends.get(site, "not noted")]
        for site in consortium.sites
    ]
    rows += [[site, "revoked", ""] for site in consortium.shut_out()]
    say_table(["Site", "Connected", "Certificate ends"], rows)
    rows = [
        [
            plan.digest[:16],
            plan.name,
            state,
            ", ".join(k for k in plan.sites if plan.sites[k] == state),
        ]
        for plan in found.plans
        for state in sorted(set(plan.sites.values()))
    ]
    say_table(["Plan", "Study", "State", "At"], rows)
    rows = []
    for each in found.runs:
        remarks = [each.reason, *(f"Dropped {site}." for site in each.dropped)]
        if each.state == "running":
            remarks += [f"Waiting for {site}." for site in each.awaited]
        rows.append([each.run, each.study, each.state, str(each.rounds), " ".join(remarks)])
    say_table(["Run", "Study", "State", "Rounds", "Remarks"], rows)
    for warning in found.warnings:
        note(f"Warning: {warning}")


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

    say(f"A new log has begun. The old one is in {member.new_log(folder, by=by)}")
    for lost in member.lost_records(folder):
        note(f"Warning: {lost}")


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
    seal,
    add_key,
    start,
    check,
    status,
    verify_log,
    new_log,
    new_ledger,
    new_company,
)
