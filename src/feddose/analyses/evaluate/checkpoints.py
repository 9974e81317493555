"""Finished folds on disk, so that an interrupted evaluation goes on where it stopped."""

import hashlib
from pathlib import Path
from typing import Literal

from feddose.analyses.evaluate.probe import ProbeCounts
from feddose.cohort.holding import Cohort
from feddose.connectivity.cache import CachedSummary
from feddose.connectivity.summary import Features, MeanOfRuns
from feddose.core.compute import code_version
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import read_checked, write_atomically, write_checked
from feddose.core.message import Arrays, Message
from feddose.core.wire import MalformedMessageError, decode_stored, encode
from feddose.core.wording import counted
from feddose.federation.state import Address
from feddose.learning.scoring.results import FitRecord, Protocol
from feddose.study.spec.settings import Settings

_FINGERPRINT = "fingerprint"


class FinishedFold(Message):
    format_version: Literal[1] = 1
    #: Which code computed it. The first release did not say.
    code: str = ""
    record: FitRecord
    #: Each site's last state, which holds its held-out logits.
    states: dict[str, Arrays]
    probe: dict[str, ProbeCounts]


def _content_keys(features: Features) -> list[str]:
    if isinstance(features, MeanOfRuns):
        return [key for run in features.runs for key in _content_keys(run)]
    if isinstance(features, CachedSummary):
        return [features.path.name]
    raise TypeError("Only an evaluation of cached features can be resumed.")


def _fingerprint(cohort: Cohort, protocol: Protocol, settings: Settings) -> bytes:
    """Of all that a fold's result depends on. Methods and repeats may be added on resuming."""
    settled = (
        cohort.agreement.model_copy(update={"settings": settings}).model_dump_json(
            exclude={"settings": {"reporting": {"case_name", "control_name"}}}
        ),
        protocol.model_dump_json(exclude={"methods", "repeats"}),
        cohort.minimum_group,
    )
    digest = hashlib.sha256(repr(settled).encode())
    for person in cohort.people.members:
        row = person.participant
        identity = row.participant_id, row.site, row.label, person.family
        digest.update(repr((identity, _content_keys(person.features))).encode())
        digest.update(b"" if person.outcome is None else repr(person.outcome).encode())
        digest.update(person.covariates.tobytes())
    return digest.hexdigest().encode()


class Checkpoints:
    """Each fold has a checksum, and the fingerprint. Version 1 wrote neither, and no suffix."""

    def __init__(self, folder: Path, cohort: Cohort, protocol: Protocol) -> None:
        settings = cohort.agreement.settings
        self._folder, self._fingerprint = folder, _fingerprint(cohort, protocol, settings)
        self._of_other_code = self._damaged = 0
        marker = folder / _FINGERPRINT
        self._marked = marker.exists() and marker.read_bytes() == self._fingerprint
        if marker.exists() and not self._marked and not any(folder.glob("*.fold")):
            # Version 1 gave the same command other defaults. Its folds come with a warning.
            first = _fingerprint(cohort, protocol, settings.with_first_defaults())
            self._marked = marker.read_bytes() == first
        if marker.exists() and not self._marked and not any(map(self._own, folder.glob("*.fold"))):
            raise InputError(
                f"{folder.parent} holds an unfinished evaluation of other data or settings. "
                "Repeat that command to finish it, or choose another --out."
            )

    def _own(self, path: Path) -> bytes:
        """Empty, unless the file is whole and of this evaluation."""
        try:
            fingerprint, _, content = read_checked(path).partition(b" ")
        except DamagedFileError:
            return b""
        return content if fingerprint == self._fingerprint else b""

    def load(self, address: Address) -> FinishedFold | None:
        path, old = self._folder / f"{address.fit_key}.fold", self._folder / address.fit_key
        if not (path.exists() or (self._marked and old.exists())):
            return None
        try:
            content = self._own(path) if path.exists() else old.read_bytes()
            fold = decode_stored(content, [FinishedFold])
        except MalformedMessageError:
            self._damaged += 1
            return None
        self._of_other_code += fold.code != code_version()
        return fold

    def warnings(self) -> list[str]:
        found = []
        if self._damaged:
            found.append(
                f"This evaluation was resumed, and computed {counted(self._damaged, 'fold')} "
                "again, whose checkpoint was damaged."
            )
        if self._of_other_code:
            found.append(
                f"This evaluation was resumed, and {counted(self._of_other_code, 'fold')} came "
                "from another version of FedDOSE or its libraries. For one version's results, run "
                "it again with a new --out."
            )
        return found

    def save(self, address: Address, fold: FinishedFold) -> None:
        write_atomically(self._folder / _FINGERPRINT, self._fingerprint)
        path = self._folder / f"{address.fit_key}.fold"
        write_checked(path, self._fingerprint + b" " + encode(fold))
