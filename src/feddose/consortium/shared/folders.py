"""What lies where in the lead's folder and in a site's."""

import hashlib
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from feddose.consortium.shared.records import Record, read_record
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.message import added
from feddose.core.options import Table

MOST_SITES = 100
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]


def identity_of(site: str) -> str:
    """A site's name in certificates, paths and commands, where its own text would not be safe."""
    return f"site-{hashlib.sha256(site.encode()).hexdigest()[:24]}"


def new_identity(site: str) -> str:
    """Each key has a name of its own, so that shutting a name out shuts out one key."""
    return f"{identity_of(site)}-{secrets.token_hex(6)}"


def is_identity_of(site: str, identity: str) -> bool:
    return re.fullmatch(f"{identity_of(site)}(-[0-9a-f]{{12}})?", identity) is not None


class Credential(Table):
    identity: str
    #: The SHA-256 of the public key.
    key: str
    expires: str


class Revocation(Table):
    site: Name
    identity: str
    sealing_key: str | None
    time: str


class Consortium(Record):
    checksummed = True
    host: str
    port: int
    #: Of the consortium's root certificate.
    fingerprint: str
    sites: tuple[Name, ...] = ()
    #: The server's own port, where a router forwards ``port`` to another.
    listen_port: int | None = added(None)
    #: Version 1 noted none.
    credentials: dict[Name, Credential] = added({})
    revoked: tuple[Revocation, ...] = added(())

    def identities(self) -> dict[str, str]:
        """The name in each member's certificate."""
        noted = {site: held.identity for site, held in self.credentials.items()}
        return {site: noted.get(site, identity_of(site)) for site in self.sites}

    def shut_out(self) -> list[str]:
        """The sites that were revoked, and have no new key."""
        return sorted({ended.site for ended in self.revoked} - set(self.sites))


class Membership(Record):
    checksummed = True
    site: Name
    study: str
    #: ``--set`` strings for the study file.
    overrides: tuple[str, ...] = ()
    device: str = "cpu"
    #: Seeds the randomness that the coordinator must not be able to replay.
    secret: str


@dataclass(frozen=True)
class LeadFolder:
    root: Path

    @property
    def record(self) -> Path:
        return self.root / "consortium.json"

    @property
    def authority(self) -> Path:
        return self.root / "authority"

    @property
    def workspace(self) -> Path:
        return self.root / "server"

    @property
    def console(self) -> Path:
        return self.root / "console"

    @property
    def root_certificate(self) -> Path:
        return self.authority / "rootCA.pem"

    @property
    def certificates(self) -> tuple[Path, Path]:
        return self.workspace / "startup" / "server.crt", self.console / "startup" / "client.crt"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def plans(self) -> Path:
        """Each that was proposed."""
        return self.root / "plans"

    @property
    def file_paths(self) -> Path:
        """Where each file lies that a plan names by its digest: one note for each."""
        return self.plans / "files"

    def files(self) -> dict[str, str]:
        return {note.name: os.fsdecode(note.read_bytes()) for note in self.file_paths.glob("*")}

    def sealing_key(self, site: str) -> Path:
        return self.root / "sealing" / f"{identity_of(site)}.json"

    def consortium(self) -> Consortium:
        if not self.record.is_file():
            raise InputError(
                f"{self.root} is not a lead's folder. Name the one that "
                "feddose consortium create made."
            )
        return read_record(self.record, Consortium, "a consortium's record")


@dataclass(frozen=True)
class SiteFolder:
    """All that is private lies outside ``workspace``, the only part that the engine knows."""

    root: Path

    @property
    def record(self) -> Path:
        return self.root / "site.json"

    @property
    def key(self) -> Path:
        return self.root / "key"

    @property
    def workspace(self) -> Path:
        return self.root / "client"

    @property
    def root_certificate(self) -> Path:
        return self.workspace / "startup" / "rootCA.pem"

    @property
    def certificate(self) -> Path:
        return self.workspace / "startup" / "client.crt"

    @property
    def pages(self) -> Path:
        return self.root / "pages"

    @property
    def inbox(self) -> Path:
        return self.root / "inbox"

    @property
    def policy(self) -> Path:
        return self.root / "policy.toml"

    @property
    def sealing_key(self) -> Path:
        return self.root / "sealing.key"

    @property
    def partners(self) -> Path:
        return self.root / "company"

    @property
    def audit_log(self) -> Path:
        return self.root / "audit.jsonl"

    @property
    def error_log(self) -> Path:
        return self.root / "errors.log"

    @property
    def lock(self) -> Path:
        """Held while a request is answered, and while the policy changes."""
        return self.root / "site.lock"

    def study(self, digest: str) -> Path:
        return self.root / "studies" / digest

    def plan(self, digest: str) -> Path:
        return self.study(digest) / "plan.json"

    def states(self, digest: str) -> Path:
        return self.study(digest) / "runs"

    def closed(self, digest: str) -> Path:
        """Runs that have ended, and whose results the site has yet to write."""
        return self.study(digest) / "closed"

    def halt(self, digest: str) -> Path:
        """While it exists, the site answers nothing of this plan."""
        return self.study(digest) / "halted.txt"

    def results(self, run: str) -> Path:
        return self.root / "results" / run

    def membership(self) -> Membership:
        if not self.record.is_file():
            raise DamagedFileError(
                f"{self.root} is not a site's folder. Name the one that "
                "feddose consortium request made, which has site.json."
            )
        try:
            return read_record(self.record, Membership, "a site's record")
        except InputError as error:
            raise DamagedFileError(str(error)) from None
