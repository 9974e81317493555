"""Making a site's folder and keys, and becoming a member."""

import base64
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from feddose.consortium.flare import certificates, kits
from feddose.consortium.flare.processes import process_lock
from feddose.consortium.flare.route import server_of
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.membership import Admission, Membership, MembershipRequest
from feddose.consortium.shared.records import read_record, validated
from feddose.consortium.site.audit import AuditLog
from feddose.consortium.site.policy import Policy
from feddose.core.compute import check_device
from feddose.core.errors import InputError
from feddose.core.files import new_folder, require_free, write_atomically, write_checked
from feddose.core.locks import require_locks
from feddose.core.paths import user_path
from feddose.core.wording import at, quote, some
from feddose.federation.masks import new_private_key, public_key
from feddose.study.load import load_study


def request(
    folder: str | Path,
    study: str | Path,
    *,
    site: str | None = None,
    overrides: Sequence[str] = (),
    device: str = "cpu",
) -> MembershipRequest:
    """Make a site's folder and private key, and ``request.json`` in it, to send to the lead.

    ``site`` is needed only if the participants table holds several.
    """
    folder, study = user_path(folder), user_path(study)
    require_free(folder)
    require_locks(folder)
    check_device(device)
    loaded = load_study(study, overrides=overrides, need_diagnosis="optional")
    names = sorted({entry.participant.site for entry in loaded.entries})
    if site is None and len(names) == 1:
        site = names[0]
    if site not in names:
        raise InputError(f"{study} holds the sites {some(names, 20)}. Name one with --site.")
    fields = {
        "site": site,
        "study": str(loaded.path.absolute()),
        "overrides": overrides,
        "device": device,
        "secret": secrets.token_hex(32),
    }
    membership = validated(Membership, fields, study)
    with new_folder(folder) as staging:
        staged = SiteFolder(staging)
        sealing_key = create_site(staged, membership, loaded.minimum_group)
        archive = base64.b64encode(kits.request_site(staged, membership.site))
        asked = MembershipRequest(site=membership.site, request=archive, sealing_key=sealing_key)
        asked.write(staged.request)
    folder.chmod(0o700)
    return asked


def create_site(folder: SiteFolder, membership: Membership, minimum_group: int) -> str:
    """Write the files of a site that has approved nothing, and return its public sealing key."""
    folder.root.mkdir(parents=True, exist_ok=True)
    folder.root.chmod(0o700)
    membership.write_new(folder.record)
    Policy(minimum_group=minimum_group).write_new(folder.policy)
    AuditLog(folder.audit_log).create()
    return _new_sealing_key(folder.sealing_key)


def _new_sealing_key(path: Path) -> str:
    write_checked(path, private_key := new_private_key())
    return public_key(private_key).hex()


def _pending_sealing_key(folder: SiteFolder) -> Path:
    return folder.pending_keys / folder.sealing_key.name


def renew(folder: str | Path, *, new_keys: bool = False) -> MembershipRequest:
    """Write ``request.json`` again, to ask for more time on the site's certificate.

    ``new_keys`` asks for a replacement instead: after a loss, a theft or a revocation, or for a
    site that joined without a sealing key. The present keys serve until ``join``. The policy, the
    audit log and the ledger stay.
    """
    site = SiteFolder.open(folder)
    name = site.membership().site
    if new_keys:
        shutil.rmtree(site.pending_keys, ignore_errors=True)
        archive = base64.b64encode(kits.request_site(site, name))
        sealing_key = _new_sealing_key(_pending_sealing_key(site))
        asked = MembershipRequest(site=name, request=archive, sealing_key=sealing_key)
    elif not site.workspace.is_dir():
        raise InputError(f"{site.root} has not joined yet, so it has no certificate to renew.")
    else:
        certificates.read(site.certificate)
        certificate = base64.b64encode(site.certificate.read_bytes())
        asked = MembershipRequest(site=name, request=certificate, renewal=True)
    asked.write(site.request)
    return asked


def join(folder: str | Path, admission: str | Path, *, fingerprint: str | None = None) -> str:
    """Install the lead's admission, if its root has this fingerprint. Returns the server.

    After ``renew``, the root must be the one that the site has, and needs no fingerprint.
    """
    site, admission = SiteFolder.open(folder), user_path(admission)
    name, has_joined = site.membership().site, site.workspace.exists()
    given = read_record(admission, Admission, "an admission from feddose consortium admit")
    if has_joined and not (given.renewal or site.pending_keys.exists()):
        raise InputError(
            f"{site.root} has joined already. Another consortium needs another folder."
        )
    if has_joined:
        known = certificates.fingerprint(certificates.read(site.root_certificate))
        if fingerprint and fingerprint.upper() != known:
            raise InputError(f"{site.root} has joined the consortium {known}, not {fingerprint}.")
        fingerprint = known
    if fingerprint is None:
        raise InputError("Give --fingerprint, as the lead told it by another route than the file.")
    with at(admission):
        if given.site != name:
            raise InputError(f"it admits {quote(given.site)}, and this site is {quote(name)}.")
        if given.renewal:
            _install_renewal(site, given.admission)
        else:
            with process_lock(site, "Stop it, join, and start it again."):
                _install_keys(site, given.admission, fingerprint)
    return "{}:{}".format(*server_of(site))


def _install_renewal(site: SiteFolder, content: bytes) -> None:
    certificate = certificates.parse(content)
    new, old = map(certificates.credential, (certificate, certificates.read(site.certificate)))
    is_ours = certificates.is_issued_by(certificate, certificates.read(site.root_certificate))
    if not is_ours or (new.identity, new.key) != (old.identity, old.key):
        raise InputError("it does not renew this site's certificate. Ask the lead for another.")
    write_atomically(site.certificate, content)


def _install_keys(site: SiteFolder, admission: bytes, fingerprint: str) -> None:
    kits.install_site(site, admission, fingerprint)
    if (pending := _pending_sealing_key(site)).exists():
        # Whoever took the old keys may have taken this secret too.
        site.membership().model_copy(update={"secret": secrets.token_hex(32)}).write(site.record)
        pending.replace(site.sealing_key)
    shutil.rmtree(site.pending_keys)
