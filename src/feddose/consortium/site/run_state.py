"""What a site keeps of one run, so that no mask and no noise ever covers two different values."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.records import Record
from feddose.core.compute import code_version
from feddose.core.errors import DamagedFileError
from feddose.core.files import read_checked, write_checked
from feddose.core.message import Arrays
from feddose.federation.state import FolderStore


class _RunRecord(Record):
    #: Every mask depends on it, so masks are new once this record is gone, whatever else is not.
    nonce: str
    code: str
    #: The digests of the sums that were answered.
    answered: tuple[str, ...] = ()


@contextmanager
def _damage_ends_the_run() -> Iterator[None]:
    try:
        yield
    except (DamagedFileError, ValidationError) as error:
        raise RefusedError("damaged", str(error)) from None


class RunStore(FolderStore):
    """The methods' state in one run."""

    def rounds(self, fit: str) -> list[int]:
        with _damage_ends_the_run():
            return super().rounds(fit)

    def load(self, fit: str, round_: int) -> Arrays:
        with _damage_ends_the_run():
            return super().load(fit, round_)


class RunState:
    def __init__(self, folder: Path, *, opening: bool) -> None:
        self.folder, self._path = folder, folder / "run"
        if not self._path.exists():
            if not opening:
                raise RefusedError("run")
            if any(folder.glob("*/*")):
                raise RefusedError("damaged", f"{self._path} is missing.")
            self._save(_RunRecord(nonce=secrets.token_hex(16), code=code_version()))
        with _damage_ends_the_run():
            self._record = _RunRecord.model_validate_json(read_checked(self._path))
        if self._record.code != code_version():
            raise RefusedError("version")

    def _save(self, record: _RunRecord) -> None:
        write_checked(self._path, record.model_dump_json().encode())
        self._record = record

    @property
    def nonce(self) -> str:
        return self._record.nonce

    def stored_reply(self, request: str) -> bytes | None:
        """The reply that this request got before. A damaged one is never computed again."""
        if request not in self._record.answered:
            return None
        with _damage_ends_the_run():
            return read_checked(self.folder / "replies" / request)

    def store_reply(self, request: str, reply: bytes) -> None:
        """It is on disk when this returns, and only then may it leave."""
        write_checked(self.folder / "replies" / request, reply)
        self._save(self._record.model_copy(update={"answered": (*self._record.answered, request)}))
