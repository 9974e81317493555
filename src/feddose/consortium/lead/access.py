"""Founding a consortium, who belongs to it, and for how long."""

import base64
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from feddose.consortium.flare import certificates, kits
from feddose.consortium.flare.admission import connected_since
from feddose.consortium.shared.folders import LeadFolder
from feddose.consortium.shared.membership import (
    MOST_SITES,
    Admission,
    Consortium,
    Credential,
    MembershipRequest,
    Revocation,
    SealingKey,
)
from feddose.consortium.shared.records import read_record, require_new
from feddose.core.errors import InputError
from feddose.core.files import new_folder, require_writable, write_atomically
from feddose.core.locks import require_locks
from feddose.core.paths import user_path
from feddose.core.wording import at, quote, some

if TYPE_CHECKING:
    from feddose.consortium.shared.plan import Plan

_HOST = re.compile(r"(?=.{1,64}$)[a-z0-9]([a-z0-9.-]*[a-z0-9])?", re.IGNORECASE)
#: How long ``revoke`` waits to see the server close the site's connections.
_SECONDS_TO_CLOSE = 5.0
_GET_NEW_KEYS = "The site runs feddose consortium renew with --new-keys."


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
    for number in (port, listen_port):
        if number is not None and not 1 <= number <= 65_535:
            raise InputError(f"The port is {number}. Give one from 1 to 65535.")
    require_locks(folder := user_path(folder))
    with new_folder(folder) as staging:
        lead = LeadFolder(staging)
        root = kits.create_authority(lead, host, port)
        consortium = Consortium(host=host, port=port, fingerprint=root, listen_port=listen_port)
        consortium.write(lead.record)
    folder.chmod(0o700)
    return consortium


def admit(
    folder: str | Path, request: str | Path, out: str | Path, *, replace: bool = False
) -> MembershipRequest:
    """Sign a site's request, and write the admission to send back. Returns what was signed.

    ``replace`` allows a new key for a site that has or had one, and shuts the old key out.
    """
    lead, request, out = LeadFolder.open(folder), user_path(request), user_path(out)
    asked = read_record(request, MembershipRequest, "a request from feddose consortium request")
    site, members = asked.site, lead.consortium().sites
    require_new(out)
    require_writable(out)
    if site not in members and len(members) >= MOST_SITES:
        raise InputError(f"The consortium has {MOST_SITES} sites, which is the limit.")
    with at(request):
        signed, credential = _sign(lead, asked)
    with _changing(lead) as consortium:
        old_sealing_key = sealing_keys(lead).get(site)
        with at(request):
            replaces = _is_replacement(consortium, asked, credential, old_sealing_key)
            if replaces and not replace:
                raise InputError(
                    f"{quote(site)} was admitted before, with another key. If the site confirms "
                    "this request's code, admit it with --replace, which shuts the old key out. "
                    f"The code is {asked.code}."
                )
        if replaces and site in consortium.sites:
            consortium = _with_revoked(consortium, site, old_sealing_key)
        changes = {
            "sites": tuple(sorted({*consortium.sites, site})),
            "credentials": consortium.credentials | {site: credential},
        }
        # In this order, an interrupted call can be repeated, and no old sealing key outlives it.
        if replaces:
            lead.sealing_key(site).unlink(missing_ok=True)
        consortium.model_copy(update=changes).write(lead.record)
        if not asked.renewal:
            SealingKey(site=site, key=asked.sealing_key).write(lead.sealing_key(site))
    Admission(site=site, admission=base64.b64encode(signed), renewal=asked.renewal).write_new(out)
    return asked


def _sign(lead: LeadFolder, asked: MembershipRequest) -> tuple[bytes, Credential]:
    """Return what the site will install, and the credential of its new certificate."""
    if asked.renewal:
        renewed = certificates.renewed(lead, certificates.parse(asked.request))
        return renewed, certificates.credential(certificates.parse(renewed))
    if asked.sealing_key is None:
        raise InputError(f"it has no sealing key, as an earlier release made it. {_GET_NEW_KEYS}")
    return kits.sign_site(lead, asked.site, asked.request)


def _is_replacement(
    consortium: Consortium, asked: MembershipRequest, new: Credential, old_sealing_key: str | None
) -> bool:
    """Whether the site has or had another key. It raises for a key that can never be admitted."""
    site = asked.site
    for revoked in consortium.revoked:
        if new.identity == revoked.identity or (
            asked.sealing_key and asked.sealing_key == revoked.sealing_key
        ):
            day = revoked.time[:10]
            raise InputError(f"its key was revoked on {day}, and stays so. {_GET_NEW_KEYS}")
    old = consortium.credentials.get(site)
    if asked.renewal:
        if old is None or old.identity != new.identity or old.key not in (None, new.key):
            raise InputError(
                f"it would renew a key that is not the site {quote(site)}'s. {_GET_NEW_KEYS}"
            )
        return False
    if old is None:
        return any(revoked.site == site for revoked in consortium.revoked)
    is_repeated = (old.identity, old.key) == (new.identity, new.key)
    if is_repeated and old_sealing_key in (None, asked.sealing_key):
        return False
    if new.identity == old.identity or asked.sealing_key == old_sealing_key:
        raise InputError(
            f"{quote(site)} is a member, and a replacement needs new keys. {_GET_NEW_KEYS}"
        )
    return True


def revoke(folder: str | Path, site: str) -> Revocation:
    """Shut a site's key out for good, at once, whether or not the server is running."""
    lead = LeadFolder.open(folder)
    with _changing(lead) as consortium:
        if site not in consortium.sites:
            raise InputError(
                f"{quote(site)} is not a member. The members are: "
                f"{some(consortium.sites, 20) or 'none'}."
            )
        consortium = _with_revoked(consortium, site, sealing_keys(lead).get(site))
        consortium.write(lead.record)
        lead.sealing_key(site).unlink(missing_ok=True)
    revocation, deadline = consortium.revoked[-1], time.monotonic() + _SECONDS_TO_CLOSE
    while revocation.identity in connected_since(lead) and time.monotonic() < deadline:
        time.sleep(0.05)
    return revocation


def _with_revoked(consortium: Consortium, site: str, sealing_key: str | None) -> Consortium:
    credentials = dict(consortium.credentials)
    revocation = Revocation(
        site=site,
        identity=credentials.pop(site).identity,
        sealing_key=sealing_key,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    changes = {
        "sites": tuple(each for each in consortium.sites if each != site),
        "credentials": credentials,
        "revoked": (*consortium.revoked, revocation),
    }
    return consortium.model_copy(update=changes)


def renew(folder: str | Path) -> datetime:
    """Renew the server's certificate and the lead's own. Returns their new end.

    Restart the server afterwards. The sites need do nothing.
    """
    lead = LeadFolder.open(folder)
    with _changing(lead):
        for path in lead.certificates:
            with at(path):
                write_atomically(path, certificates.renewed(lead, certificates.read(path)))
    return certificates.read(path).not_valid_after_utc


@contextmanager
def _changing(lead: LeadFolder) -> Iterator[Consortium]:
    """Yield the list of members, which no other command changes meanwhile."""
    with FileLock(lead.record.with_suffix(".lock")):
        yield lead.consortium()


def sealing_keys(lead: LeadFolder) -> dict[str, str]:
    """Return the members' public keys for secure aggregation, by site."""
    paths = {site: lead.sealing_key(site) for site in lead.consortium().sites}
    return {
        site: read_record(path, SealingKey, "a site's sealing key").key
        for site, path in paths.items()
        if path.exists()
    }


def require_current(consortium: Consortium, plan: "Plan") -> None:
    """Spare the lead a run that the sites would refuse, or that a revoked key could unmask."""
    if plan.has_ended():
        raise InputError(f"it ended on {plan.ends}, so the sites refuse it. Propose a new plan.")
    shut_out = [site for site in consortium.shut_out() if site in plan.sites]
    if strangers := set(plan.sites) - {*consortium.sites, *shut_out}:
        raise InputError(f"{some(sorted(strangers))} must be admitted first.")
    if shut_out and len(plan.sites) - len(shut_out) < (plan.faults.quorum or len(plan.sites)):
        raise InputError(f"the access of {some(shut_out)} was revoked. Propose a plan without it.")
    replaced = {each.sealing_key for each in consortium.revoked if each.site not in shut_out}
    keys = plan.sealing.keys if plan.sealing else {}
    if stale := [site for site, key in keys.items() if key in replaced]:
        raise InputError(f"the keys of {some(stale)} have been replaced. Propose it again.")
