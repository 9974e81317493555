"""What lies where in the lead's folder and in a site's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from feddose.consortium.shared.membership import Consortium, Membership, identity_of
from feddose.consortium.shared.records import read_record
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.locks import require_locks
from feddose.core.paths import StrPath, user_path


@dataclass(frozen=True)
class LeadFolder:
    """The lead's keys, its list of members, its plans and its runs."""

    root: Path

    @classmethod
    def open(cls, path: StrPath) -> Self:
        """Take the folder that a user names, and refuse one that is no lead's."""
        folder = cls(user_path(path))
        folder.consortium()
        require_locks(folder.root)
        return folder

    @property
    def record(self) -> Path:
        return self.root / "consortium.json"

    @property
    def authority(self) -> Path:
        """The folder of the root key, which signs every certificate."""
        return self.root / "authority"

    @property
    def workspace(self) -> Path:
        """The engine's folder for the server."""
        return self.root / "server"

    @property
    def console(self) -> Path:
        """The engine's folder for the lead's own commands to the server."""
        return self.root / "console"

    @property
    def root_certificate(self) -> Path:
        return self.authority / "rootCA.pem"

    @property
    def certificates(self) -> tuple[Path, Path]:
        """The server's certificate, and the lead's own."""
        return self.workspace / "startup" / "server.crt", self.console / "startup" / "client.crt"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def plans(self) -> Path:
        """The folder of every plan that was proposed."""
        return self.root / "plans"

    @property
    def file_notes(self) -> Path:
        """The folder with a note of the path of each file that a plan names by its digest."""
        return self.plans / "files"

    def files(self) -> dict[str, str]:
        """Return the path of each file that a plan names, by its digest."""
        return {note.name: os.fsdecode(note.read_bytes()) for note in self.file_notes.glob("*")}

    def plan(self, digest: str) -> Path:
        return self.plans / f"{digest}.json"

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
    """A site's keys, policy, records and results. ``digest`` is always a plan's hash."""

    root: Path

    @classmethod
    def open(cls, path: StrPath) -> Self:
        """Take the folder that a user names, and refuse one that is no site's."""
        folder = cls(user_path(path))
        folder.membership()
        require_locks(folder.root)
        return folder

    @property
    def record(self) -> Path:
        return self.root / "site.json"

    @property
    def request(self) -> Path:
        """The request for membership, which is the one file to send to the lead."""
        return self.root / "request.json"

    @property
    def pending_keys(self) -> Path:
        """The folder of new private keys, until the lead's admission arrives."""
        return self.root / "key"

    @property
    def workspace(self) -> Path:
        """The only part that the engine knows. All that is private lies outside it."""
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
    def audit_log(self) -> Path:
        return self.root / "audit.jsonl"

    @property
    def error_log(self) -> Path:
        return self.root / "errors.log"

    @property
    def lock(self) -> Path:
        """The lock that is held while a request is answered, and while the policy changes."""
        return self.root / "site.lock"

    @property
    def studies(self) -> Path:
        """The folder with a folder for each plan that was previewed or approved."""
        return self.root / "studies"

    def study(self, digest: str) -> Path:
        return self.studies / digest

    def plan(self, digest: str) -> Path:
        return self.study(digest) / "plan.json"

    def open_runs(self, digest: str) -> Path:
        """Return the folder with the state of each run that has not ended."""
        return self.study(digest) / "runs"

    def closed_runs(self, digest: str) -> Path:
        """Return the folder of runs that have ended, and whose results are yet to be written."""
        return self.study(digest) / "closed"

    def undelivered_runs(self) -> list[Path]:
        """List the closed runs of all plans."""
        return list(self.studies.glob("*/closed/*"))

    def halt(self, digest: str) -> Path:
        """Return the file that, while it exists, stops the site from answering this plan."""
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
