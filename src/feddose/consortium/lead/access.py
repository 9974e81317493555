"""Founding a consortium, who belongs to it, and for how long."""

import base64
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from feddose.consortium.flare import certificates, kits
from feddose.consortium.flare.admission import connected_since
from feddose.consortium.shared.folders import (
    MOST_SITES,
    Consortium,
    Credential,
    LeadFolder,
    Revocation,
)
from feddose.consortium.shared.invitations import Admission, MembershipRequest
from feddose.consortium.shared.records import read_record, require_new
from feddose.consortium.shared.sealing import LEAST_SEALED, Sealing, SealingKey
from feddose.core.errors import InputError
from feddose.core.files import new_folder, require_writable, write_atomically
from feddose.core.wording import at, quote, some

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan

_WHAT = "a key from feddose consortium seal"


def add_key(folder: str | Path, key: str | Path) -> SealingKey:
    """Note the sealing key of a site that joined without one. It counts in plans from now on."""
    lead, given = LeadFolder(Path(folder)), read_record(Path(key), SealingKey, _WHAT)
    if given.site not in lead.consortium().sites:
        raise InputError(f"{key}: the site {quote(given.site)} must be admitted first.")
    given.write(lead.sealing_key(given.site))
    return given


def known_keys(lead: LeadFolder) -> dict[str, str]:
    paths = {site: lead.sealing_key(site) for site in lead.consortium().sites}
    return {
        k: read_record(path, SealingKey, _WHAT).key for k, path in paths.items() if path.exists()
    }


def sealed(plan: "Plan", keys: Mapping[str, str]) -> "Plan":
    """The plan with its sites' keys and the sets that its tasks need, if it can be sealed."""
    if len(plan.sites) < LEAST_SEALED:
        return plan
    if missing := tuple(site for site in plan.sites if site not in keys):
        return plan.model_copy(update={"without_keys": missing})
    sets, least = [plan.sites], plan.faults.quorum
    if held_out := max((each.most_held_out for each in plan.mandates.values()), default=0):
        sets += [tuple(site for site in plan.sites if site != out) for out in plan.sites]
        # Only the sites know their groups, and any may be held out of those that remain.
        least = 1 if held_out > 1 else least and max(least - 1, 1)
    own = {site: keys[site] for site in plan.sites}
    return plan.model_copy(update={"sealing": Sealing(keys=own, sets=sets, any_set_of=least)})


if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan

_HOST = re.compile(r"(?=.{1,64}$)[a-z0-9]([a-z0-9.-]*[a-z0-9])?", re.IGNORECASE)
#: In seconds: how long ``revoke`` waits to see the server close the site's connections.
_CLOSING = 5.0


def create(
    folder: str | Path, *, host: str, port: int = 8002, listen_port: int | None = None
) -> Consortium:
    """Found a consortium, whose sites will dial ``host`` and ``port``.

    ``listen_port`` is this machine's port, if a router forwards ``port`` to another.
    """
    if not _HOST.fullmatch(host):
        raise InputError(
            f"The host {quote(host)} is not a DNS name or IPv4 address of at most 64 characters. "
            "Give it without a scheme or port, as the sites will reach it."
        )
    for each in (port, listen_port):
        if each is not None and not 1 <= each <= 65_535:
            raise InputError(f"The port is {each}. Give one from 1 to 65535.")
    with new_folder(Path(folder)) as staging:
        lead = LeadFolder(staging)
        root = kits.found(lead, host, port)
        consortium = Consortium(host=host, port=port, fingerprint=root, listen_port=listen_port)
        consortium.write(lead.record)
    Path(folder).chmod(0o700)
    return consortium


@contextmanager
def _changing(lead: LeadFolder) -> Iterator[Consortium]:
    lead.consortium()
    with FileLock(lead.record.with_suffix(".lock")):
        yield lead.consortium()


def _without(consortium: Consortium, site: str, sealing_key: str | None) -> Consortium:
    ended = Revocation(
        site=site,
        identity=consortium.identities()[site],
        sealing_key=sealing_key,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    changes = {
        "sites": tuple(each for each in consortium.sites if each != site),
        "credentials": {k: held for k, held in consortium.credentials.items() if k != site},
        "revoked": (*consortium.revoked, ended),
    }
    return consortium.model_copy(update=changes)


def _is_second_key(
    consortium: Consortium, asked: MembershipRequest, new: Credential, sealing_key: str | None
) -> bool:
    """Raises for a key that cannot be admitted even as a replacement."""
    site, anew = asked.site, "The site runs feddose consortium renew with --new-keys."
    for ended in consortium.revoked:
        if new.identity == ended.identity or (
            asked.sealing_key and asked.sealing_key == ended.sealing_key
        ):
            raise InputError(f"its key was revoked on {ended.time[:10]}, and stays so. {anew}")
    current, held = consortium.identities().get(site), consortium.credentials.get(site)
    if asked.renewal:
        if new.identity != current or (held and held.key != new.key):
            raise InputError(f"it would renew a key that is not the site {quote(site)}'s. {anew}")
        return False
    same = held and (held.identity, held.key) == (new.identity, new.key)
    if same and sealing_key in (None, asked.sealing_key):
        return False
    if new.identity == current or (current and sealing_key and sealing_key == asked.sealing_key):
        raise InputError(f"{quote(site)} is a member, and a replacement needs new keys. {anew}")
    return current is not None or any(ended.site == site for ended in consortium.revoked)


def admit(
    folder: str | Path, request: str | Path, out: str | Path, *, replace: bool = False
) -> MembershipRequest:
    """Sign a site's request, and write the admission to send back. Returns what was signed.

    ``replace`` allows a new key for a site that has or had one, and shuts the old key out.
    """
    lead, request, out = LeadFolder(Path(folder)), Path(request), Path(out)
    members = lead.consortium().sites
    asked = read_record(request, MembershipRequest, "a request from feddose consortium request")
    site = asked.site
    require_new(out)
    require_writable(out)
    if site not in members and len(members) >= MOST_SITES:
        raise InputError(f"The consortium has {MOST_SITES} sites, which is the limit.")
    with at(request):
        if asked.renewal:
            signed = certificates.renewed(lead, certificates.parse(asked.request))
            new = certificates.credential(certificates.parse(signed))
        else:
            signed, new = kits.sign_site(lead, site, asked.request)
    with _changing(lead) as consortium:
        sealing_key = known_keys(lead).get(site)
        with at(request):
            second = _is_second_key(consortium, asked, new, sealing_key)
            if second and not replace:
                raise InputError(
                    f"{quote(site)} was admitted before, with another key. If the site confirms "
                    "this request's code, admit it with --replace, which shuts the old key out. "
                    f"The code is {asked.code}."
                )
        if second and site in consortium.sites:
            consortium = _without(consortium, site, sealing_key)
        changes = {
            "sites": tuple(sorted({*consortium.sites, site})),
            "credentials": consortium.credentials | {site: new},
        }
        # In this order, an interrupted call can be repeated, and no old sealing key outlives it.
        if second:
            lead.sealing_key(site).unlink(missing_ok=True)
        consortium.model_copy(update=changes).write(lead.record)
        if asked.sealing_key and not asked.renewal:
            SealingKey(site=site, key=asked.sealing_key).write(lead.sealing_key(site))
    Admission(site=site, admission=base64.b64encode(signed), renewal=asked.renewal).write_new(out)
    return asked


def revoke(folder: str | Path, site: str) -> Revocation:
    """Shut a site's key out for good, at once, whether or not the server is running."""
    lead = LeadFolder(Path(folder))
    with _changing(lead) as consortium:
        if site not in consortium.sites:
            raise InputError(
                f"{quote(site)} is not a member. The members are: "
                f"{some(consortium.sites, 20) or 'none'}."
            )
        after = _without(consortium, site, known_keys(lead).get(site))
        after.write(lead.record)
        lead.sealing_key(site).unlink(missing_ok=True)
    ended, deadline = after.revoked[-1], time.monotonic() + _CLOSING
    while ended.identity in connected_since(lead) and time.monotonic() < deadline:
        time.sleep(0.05)
    return ended


def require_current(consortium: Consortium, plan: "Plan") -> None:
    """Spare the lead a run that the sites would refuse, or that a revoked key could unmask."""
    if plan.has_ended():
        raise InputError(f"it ended on {plan.ends}, so the sites refuse it. Propose a new plan.")
    gone = [site for site in consortium.shut_out() if site in plan.sites]
    if strangers := set(plan.sites) - {*consortium.sites, *gone}:
        raise InputError(f"{some(sorted(strangers))} must be admitted first.")
    if gone and len(plan.sites) - len(gone) < (plan.faults.quorum or len(plan.sites)):
        raise InputError(f"the access of {some(gone)} was revoked. Propose a plan without it.")
    old = {ended.sealing_key for ended in consortium.revoked if ended.site not in gone}
    if stale := [s for s, key in (plan.sealing.keys if plan.sealing else {}).items() if key in old]:
        raise InputError(f"the keys of {some(stale)} have been replaced. Propose it again.")


def renew(folder: str | Path) -> datetime:
    """Renew the server's certificate and the lead's own. Returns their new end.

    Restart the server afterwards. The sites need do nothing.
    """
    lead = LeadFolder(Path(folder))
    with _changing(lead):
        for path in lead.certificates:
            with at(path):
                write_atomically(path, certificates.renewed(lead, certificates.read(path)))
    return certificates.read(path).not_valid_after_utc
