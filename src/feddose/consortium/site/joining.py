"""Making a site's folder and keys, and becoming a member."""

import base64
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from feddose.consortium.flare import certificates, kits
from feddose.consortium.flare.processes import alone
from feddose.consortium.flare.route import server_of
from feddose.consortium.shared.folders import Membership, SiteFolder
from feddose.consortium.shared.invitations import Admission, MembershipRequest
from feddose.consortium.shared.records import read_record, validated
from feddose.consortium.site.founding import found_site, own_key
from feddose.core.compute import check_device
from feddose.core.errors import InputError
from feddose.core.files import new_folder, require_free, write_atomically, write_checked
from feddose.core.wording import at, quote, some
from feddose.federation.masks import new_private_key, public_key
from feddose.study.load import load_study

REQUEST_FILE = "request.json"
SEALING_FILE = "sealing.json"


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
    folder = Path(folder)
    require_free(folder)
    check_device(device)
    loaded = load_study(Path(study), overrides=overrides)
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
        found_site(SiteFolder(staging), membership, loaded.minimum_group)
        archive = kits.request_site(SiteFolder(staging), membership.site)
        key = own_key(SiteFolder(staging)).key
        asked = MembershipRequest(
            site=membership.site, request=base64.b64encode(archive), sealing_key=key
        )
        asked.write(staging / REQUEST_FILE)
    folder.chmod(0o700)
    return asked


def renew(folder: str | Path, *, new_keys: bool = False) -> MembershipRequest:
    """Write ``request.json`` again, to ask for more time on the site's certificate.

    ``new_keys`` asks for a replacement instead, after a loss, a theft or a revocation. The
    present keys serve until ``join``. The policy, the audit log and the ledger stay.
    """
    own = SiteFolder(Path(folder))
    site = own.membership().site
    if new_keys:
        shutil.rmtree(own.key, ignore_errors=True)
        archive, key = kits.request_site(own, site), new_private_key()
        write_checked(own.key / own.sealing_key.name, key)
        asked = MembershipRequest(
            site=site, request=base64.b64encode(archive), sealing_key=public_key(key).hex()
        )
    elif not own.workspace.is_dir():
        raise InputError(f"{folder} has not joined yet, so it has no certificate to renew.")
    else:
        certificates.read(own.certificate)
        present = base64.b64encode(own.certificate.read_bytes())
        asked = MembershipRequest(site=site, request=present, renewal=True)
    asked.write(own.root / REQUEST_FILE)
    return asked


def _install_renewal(own: SiteFolder, content: bytes) -> None:
    new, old = certificates.parse(content), certificates.read(own.certificate)
    given, held = certificates.credential(new), certificates.credential(old)
    ours = certificates.is_issued_by(new, certificates.read(own.root_certificate))
    if not ours or (given.identity, given.key) != (held.identity, held.key):
        raise InputError("it does not renew this site's certificate. Ask the lead for another.")
    write_atomically(own.certificate, content)


def _install_keys(own: SiteFolder, admission: bytes, fingerprint: str) -> None:
    kits.install_site(own, admission, fingerprint)
    if (pending := own.key / own.sealing_key.name).exists():
        # Whoever took the old keys may have taken this secret too.
        own.membership().model_copy(update={"secret": secrets.token_hex(32)}).write(own.record)
        pending.replace(own.sealing_key)
    shutil.rmtree(own.key)


def join(folder: str | Path, admission: str | Path, *, fingerprint: str | None = None) -> str:
    """Install the lead's admission, if its root has this fingerprint. Returns the server.

    After ``renew``, the root must be the one that the site has, and needs no fingerprint.
    """
    own, admission = SiteFolder(Path(folder)), Path(admission)
    site, joined = own.membership().site, own.workspace.exists()
    given = read_record(admission, Admission, "an admission from feddose consortium admit")
    if joined and not (given.renewal or own.key.exists()):
        raise InputError(f"{folder} has joined already. Another consortium needs another folder.")
    if joined:
        known = certificates.fingerprint(certificates.read(own.root_certificate))
        if fingerprint and fingerprint.upper() != known:
            raise InputError(f"{folder} has joined the consortium {known}, not {fingerprint}.")
        fingerprint = known
    if fingerprint is None:
        raise InputError("Give --fingerprint, as the lead told it by another route than the file.")
    with at(admission):
        if given.site != site:
            raise InputError(f"it admits {quote(given.site)}, and this site is {quote(site)}.")
        if given.renewal:
            _install_renewal(own, given.admission)
        else:
            with alone(own, "Stop it, join, and start it again."):
                _install_keys(own, given.admission, fingerprint)
    return "{}:{}".format(*server_of(own))


def seal(folder: str | Path) -> Path:
    """Give a site that joined without one a sealing key. Returns the file to send to the lead."""
    own = SiteFolder(Path(folder))
    own.membership()
    own_key(own).write(own.root / SEALING_FILE)
    return own.root / SEALING_FILE
