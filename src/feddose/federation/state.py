"""What a site remembers between rounds, keyed so that a repeated request gives the same reply."""

import hashlib
import json
from pathlib import Path
from typing import Protocol

from feddose.cohort.splits import Count, Split
from feddose.core.files import read_checked, write_checked
from feddose.core.message import Arrays, Message
from feddose.core.migrations import address_as_hashed
from feddose.core.wire import decode_fields, encode_fields

_STATE_VERSION = 3


class Address(Message):
    """Which step of which fit a request belongs to."""

    run: str
    method: str
    split: Split
    round: Count = 0
    #: How many sites were dropped before this fit began.
    dropped: Count = 0

    @property
    def fit_key(self) -> str:
        """Names the fit, whatever the round. An evaluation's finished folds are stored under it."""
        fields = address_as_hashed(self.model_dump(mode="json", exclude={"round"}))
        fit = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
        return hashlib.sha256(fit.encode()).hexdigest()[:32]


class Store(Protocol):
    def rounds(self, fit: str) -> list[int]: ...

    def load(self, fit: str, round_: int) -> Arrays: ...

    def save(self, fit: str, round_: int, state: Arrays) -> None: ...

    def drop(self, fit: str, round_: int) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self._states: dict[str, dict[int, Arrays]] = {}

    def rounds(self, fit: str) -> list[int]:
        return list(self._states.get(fit, ()))

    def load(self, fit: str, round_: int) -> Arrays:
        return self._states[fit][round_]

    def save(self, fit: str, round_: int, state: Arrays) -> None:
        self._states.setdefault(fit, {})[round_] = state

    def drop(self, fit: str, round_: int) -> None:
        del self._states[fit][round_]


class FolderStore:
    """State that outlives the process. An index lists it, so that a lost file is missed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder / f"v{_STATE_VERSION}", folder / "index"

    def _path(self, fit: str, round_: int) -> Path:
        return self._folder / fit / f"{round_}.state"

    def _listed(self) -> dict[str, list[int]]:
        begun = self._index.exists() or self._folder.exists()
        return dict(json.loads(read_checked(self._index))) if begun else {}

    def _list(self, listed: dict[str, list[int]]) -> None:
        write_checked(self._index, json.dumps(listed).encode())

    def rounds(self, fit: str) -> list[int]:
        return self._listed().get(fit, [])

    def load(self, fit: str, round_: int) -> Arrays:
        return decode_fields(read_checked(self._path(fit, round_)))

    def save(self, fit: str, round_: int, state: Arrays) -> None:
        if not (listed := self._listed()):
            self._list(listed)
        write_checked(self._path(fit, round_), encode_fields(state))
        self._list(listed | {fit: sorted({*listed.get(fit, ()), round_})})

    def drop(self, fit: str, round_: int) -> None:
        listed = self._listed()
        self._list(listed | {fit: [each for each in listed[fit] if each != round_]})
        self._path(fit, round_).unlink(missing_ok=True)


class Memory:
    """A site's state, as one request may see and change it."""

    def __init__(self, store: Store, address: Address) -> None:
        self._store, self._address = store, address

    def _last_round(self) -> int | None:
        rounds = self._store.rounds(self._address.fit_key)
        return max((each for each in rounds if each < self._address.round), default=None)

    def recall(self) -> Arrays:
        """The state of this fit before this round."""
        last = self._last_round()
        return {} if last is None else self._store.load(self._address.fit_key, last)

    def keep(self, state: Arrays) -> None:
        """Set the state after this round. The one before stays, in case the round is repeated."""
        fit, needed = self._address.fit_key, (self._last_round(), self._address.round)
        self._store.save(fit, self._address.round, state)
        for each in self._store.rounds(fit):
            if each not in needed:
                self._store.drop(fit, each)

    def final(self, split: Split, method: str | None = None) -> Arrays:
        """The last state of this run's fit on another split, by this method or the one named."""
        other = {"split": split, "method": method or self._address.method}
        fit = self._address.model_copy(update=other).fit_key
        rounds = self._store.rounds(fit)
        return self._store.load(fit, max(rounds)) if rounds else {}
