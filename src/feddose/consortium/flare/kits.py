"""Keys, certificates and start-up kits, made by FLARE's own commands.

Each private key is made where it will be used, and only signing requests travel.
"""

import io
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from feddose.consortium.flare import certificates
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.membership import Credential, is_identity_of, new_identity
from feddose.core.errors import InputError
from feddose.core.wording import quote

#: The root certificate tells consortia apart, so a site can ask to join without knowing a name.
_PROJECT = "feddose"
#: FLARE wants an e-mail address. This domain is reserved never to exist.
LEAD_USER = "lead@feddose.invalid"
_ORGANISATION = "feddose"


@contextmanager
def _scratch(beside: Path) -> Iterator[Path]:
    """Yield a temporary folder, on the disk and under the permissions of the keys' own place."""
    with tempfile.TemporaryDirectory(prefix=".keys-", dir=beside) as folder:
        yield Path(folder).absolute()


def _nvflare(scratch: Path, *arguments: str | Path) -> dict[str, Any]:
    """Run one of FLARE's commands, and return what it reports."""
    words = [str(each.absolute() if isinstance(each, Path) else each) for each in arguments]
    finished = subprocess.run(
        [sys.executable, "-m", "nvflare.cli", *words, "--output", "json"],
        cwd=scratch,
        # FLARE keeps notes of these commands under the home folder.
        env=os.environ | {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    try:
        outcome = json.loads(finished.stdout.strip().rpartition("\n")[2])
    except ValueError:
        outcome = {"message": finished.stderr.strip().rpartition("\n")[2]}
    if finished.returncode or "data" not in outcome:
        raise InputError(f"FLARE's {arguments[0]} command says: {outcome.get('message')}")
    return dict(outcome["data"])


def _request(scratch: Path, keys: Path, **participant: str) -> bytes:
    definition = scratch / "participant.yaml"
    participants = [participant | {"org": _ORGANISATION}]
    definition.write_text(json.dumps({"name": _PROJECT, "participants": participants}))
    made = _nvflare(scratch, "cert", "request", "--participant", definition, "--out", keys)
    return Path(made["request_zip"]).read_bytes()


def _sign(scratch: Path, authority: Path, request: bytes) -> tuple[bytes, dict[str, Any]]:
    asked, signed = scratch / "member.request.zip", scratch / "member.signed.zip"
    asked.write_bytes(request)
    options = "--ca-dir", authority, "--profile", authority / "profile.yaml", "--out", signed
    facts = _nvflare(scratch, "cert", "approve", asked, *options)
    return signed.read_bytes(), facts


def _install(scratch: Path, keys: Path, signed: bytes, fingerprint: str, kit: Path) -> None:
    archive = scratch / "member.signed.zip"
    archive.write_bytes(signed)
    options = "--request-dir", keys, f"--fingerprint={fingerprint}", "-w", scratch / "kits"
    made = _nvflare(scratch, "package", archive, *options)
    shutil.move(made["output_dir"], kit)


def create_authority(lead: LeadFolder, host: str, port: int) -> str:
    """Make the root, the server's kit and the lead's. Returns the root's fingerprint."""
    lead.authority.mkdir(mode=0o700)
    profile = lead.authority / "profile.yaml"
    server = {"host": host, "fed_learn_port": port, "admin_port": port}
    connection = {"scheme": "http", "connection_security": "mtls", "server": server}
    profile.write_text(json.dumps({"name": _PROJECT, **connection}))
    with _scratch(lead.root) as scratch:
        root = _nvflare(scratch, "cert", "init", "--profile", profile, "-o", lead.authority)
    fingerprint = str(root["rootca_fingerprint_sha256"])

    def equip(kit: Path, participant: dict[str, str]) -> None:
        with _scratch(lead.root) as scratch:
            request = _request(scratch, scratch / "key", **participant)
            signed, _ = _sign(scratch, lead.authority, request)
            _install(scratch, scratch / "key", signed, fingerprint, kit)

    participants = {
        lead.workspace: {"name": host, "type": "server"},
        lead.console: {"name": LEAD_USER, "type": "admin", "role": "lead"},
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(equip, participants, participants.values()))
    return fingerprint


def request_site(folder: SiteFolder, name: str) -> bytes:
    """Make a site's private key, and return the archive that asks for its certificate."""
    with _scratch(folder.root) as scratch:
        return _request(scratch, folder.pending_keys, name=new_identity(name), type="client")


def sign_site(lead: LeadFolder, name: str, request: bytes) -> tuple[bytes, Credential]:
    """Sign a site's request, and return the archive to send back, with its credential."""
    with _scratch(lead.root) as scratch:
        signed, facts = _sign(scratch, lead.authority, request)
    # The archive, not the file around it, says what is asked for: perhaps a lead's certificate.
    if facts["cert_type"] != "client" or not is_identity_of(name, facts["name"]):
        raise InputError(f"it asks for another certificate than that of the site {quote(name)}.")
    with zipfile.ZipFile(io.BytesIO(signed)) as archive:
        certificate = certificates.parse(archive.read(f"{facts['name']}.crt"))
    return signed, certificates.credential(certificate)


def install_site(folder: SiteFolder, signed: bytes, fingerprint: str) -> None:
    """Install a site's start-up kit, in place of any earlier kit and its key."""
    with _scratch(folder.root) as scratch:
        kit = scratch / "kit"
        _install(scratch, folder.pending_keys, signed, fingerprint, kit)
        client = json.loads((kit / "startup" / "fed_client.json").read_bytes())["client"]
        if client["connection_security"] != "mtls":
            raise InputError("it is for a connection without mutual TLS. Ask the lead for another.")
        if folder.workspace.exists():
            folder.workspace.rename(scratch / "replaced")
        kit.rename(folder.workspace)
