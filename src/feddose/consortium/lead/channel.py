"""The lead's channel over anything that carries bytes. It checks replies, and keeps the journal.

The coordinator is deterministic, so replaying the journal brings it back to where it stopped.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import safetensors.numpy

from feddose.consortium.shared.membership import identity_of
from feddose.consortium.shared.messages import PHRASES, Answer, Mislisted, Refusal, largest_reply
from feddose.consortium.shared.plan import LEAST_SEALED, Plan
from feddose.core.errors import DamagedFileError, FederationError
from feddose.core.files import read_checked, write_atomically, write_checked
from feddose.core.message import Arrays, Message, arrays_in
from feddose.core.wire import (
    PROTOCOL_VERSION,
    MalformedMessageError,
    OtherProtocolError,
    decode,
    encode,
)
from feddose.core.wording import some
from feddose.federation.coordinator import Fault
from feddose.federation.request import Among, Quantities, Request, Withheld
from feddose.federation.summing import Summand, Total

#: Takes each site its request, and yields the answers as they come, or a fault for silence.
Carrier: TypeAlias = Callable[[Mapping[str, bytes]], Iterable[tuple[str, Answer | Fault]]]
#: In bytes, of a file's name.
_LONGEST_NAME = 255


class Round(Message):
    """All that the coordinator learnt in one round, as the journal keeps it."""

    format_version: Literal[2] = 2
    #: By site: the digest of its request, the size of what it sent, and any fault.
    requests: dict[str, str] = {}  # noqa: RUF012
    sizes: dict[str, int]
    faults: dict[str, str]
    #: The bytes of each collected reply.
    replies: Arrays = {}  # noqa: RUF012
    #: Of a sum: its fixed-point words, the sites that added people, and their replies' labels.
    total: Arrays = {}  # noqa: RUF012
    contributors: tuple[str, ...] = ()
    labels: tuple[tuple[str, ...], ...] = ()


class Journal:
    """A run's finished rounds, with a file for each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.round"

    def _count(self) -> int:
        """Count the rounds written. Sites keep no state from which a lost one could be redone."""
        try:
            return int(read_checked(self._folder / "count"))
        except DamagedFileError:
            return 0

    def read(self, number: int) -> Round | None:
        """Read a finished round, or return ``None`` if the run has not come so far."""
        if not self._path(number).exists() and number >= self._count():
            return None
        try:
            return decode(read_checked(self._path(number)), [Round])
        except (DamagedFileError, MalformedMessageError):
            raise FederationError(
                f"The checkpoint {self._path(number)} is damaged, missing or another release's. "
                "Start a new run."
            ) from None

    def write(self, number: int, finished: Round) -> None:
        write_checked(self._path(number), encode(finished))
        write_checked(self._folder / "count", b"%d" % (number + 1), durable=False)


def _folder_name(site: str) -> str:
    is_safe = "/" not in site and site.strip(".") and len(site.encode()) <= _LONGEST_NAME
    return site if is_safe else identity_of(site)


def write_transcript(folder: Path, site: str, request: Message, reply: Message) -> None:
    """Save a reply, with its arrays as tensors and all else in the file's metadata."""
    site_folder = folder / _folder_name(site)
    arrays = reply.words if isinstance(reply, Summand) else {}
    arrays = arrays or {".".join(map(str, place)): array for place, array in arrays_in(reply)}
    metadata = {
        "format_version": "1",
        "request": request.wire_name,
        "reply": reply.wire_name,
        "open": json.dumps(reply.model_dump(exclude={"words"}), default=lambda array: None),
    }
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    number = sum(1 for _ in site_folder.glob("*.safetensors"))
    content = safetensors.numpy.save(tensors, metadata)
    write_atomically(site_folder / f"{number:04d}.safetensors", content, private=True)


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def _decode_reply(request: Request[Any], body: bytes) -> Message | Fault:
    expected: list[type[Message]] = [Summand, Mislisted] if request.summed else [request.reply_type]
    expected += [Withheld, Refusal]
    try:
        reply = decode(body, expected)
    except OtherProtocolError as error:
        return Fault(
            f"speaks protocol {error.version} and the lead {PROTOCOL_VERSION}, so they must "
            "install the same release of FedDOSE"
        )
    except MalformedMessageError as error:
        return Fault.unusable(request, error)
    return Fault(PHRASES[reply.reason]) if isinstance(reply, Refusal) else reply


@dataclass
class JournalledChannel:
    """Asks the sites each round, unless the journal has it already."""

    plan: Plan
    carrier: Carrier
    journal: Journal
    transcript: Path | None = None
    #: Each site's nonce, from its greeting.
    nonces: dict[str, str] = field(default_factory=dict)
    rounds: int = 0
    bytes_sent: Counter[str] = field(default_factory=Counter)
    #: Whether a site was silent in the last round that was asked.
    met_silence: bool = False
    #: Who had nobody to add to the last sealed sum, and so probably has none for the next.
    _idle: frozenset[str] = frozenset()
    #: The last round, until the coordinator has accepted it.
    _unwritten: Round | None = None

    @property
    def sites(self) -> Sequence[str]:
        return self.plan.sites

    def _round(self, digests: dict[str, str], ask: Callable[[], Round]) -> Round:
        """Replay the next round, or ``ask`` it. ``digests`` are of each site's request."""
        # Only now is it known that the coordinator accepted the last round. One that stopped the
        # run is never written, so it is asked again, and no site is ever two rounds ahead.
        if self._unwritten:
            self.journal.write(self.rounds - 1, self._unwritten)
            self._unwritten = None
        finished = self.journal.read(self.rounds)
        if finished is None:
            self.met_silence = False
            finished = self._unwritten = ask().model_copy(update={"requests": digests})
        elif finished.requests != digests:
            raise FederationError(
                f"Round {self.rounds + 1} is not what it was before the run stopped, so the "
                "software or the machine has changed. Start a new run."
            )
        self.rounds += 1
        self.bytes_sent.update(dict(sorted(finished.sizes.items())))
        return finished

    def _replies(
        self, requests: Mapping[str, Request[Any]], bodies: Mapping[str, bytes]
    ) -> Iterator[tuple[str, Message | Fault, bytes]]:
        """Yield each site with its checked reply and that reply's bytes, as they come."""
        digests = {body: _digest(body) for body in set(bodies.values())}
        for site, answer in self.carrier(bodies):
            if isinstance(answer, Fault):
                self.met_silence = True
                yield site, answer, b""
            elif answer.request != digests[bodies[site]]:
                yield site, Fault("sent a stale reply, which answers another request"), b""
            elif len(answer.body) > (limit := largest_reply(requests[site], self.plan.agreement)):
                fault = Fault(f"sent a reply of {len(answer.body):,} bytes, over {limit:,}")
                yield site, fault, b""
            else:
                reply = _decode_reply(requests[site], answer.body)
                if self.transcript and isinstance(reply, Message):
                    write_transcript(self.transcript, site, requests[site], reply)
                yield site, reply, answer.body

    def exchange(self, requests: Mapping[str, Request[Any]]) -> Mapping[str, Message | Fault]:
        """Send each site its request, and return the replies site by site."""
        bodies = {site: encode(request) for site, request in requests.items()}

        def ask() -> Round:
            replies, faults, sizes = {}, {}, {}
            for site, reply, body in self._replies(requests, bodies):
                sizes[site] = len(body)
                if isinstance(reply, Fault):
                    faults[site] = reply.reason
                else:
                    replies[site] = np.frombuffer(body, np.uint8)
            return Round(replies=replies, faults=faults, sizes=sizes)

        finished = self._round({site: _digest(body) for site, body in bodies.items()}, ask)
        decoded = {
            site: _decode_reply(requests[site], body.tobytes())
            for site, body in finished.replies.items()
        }
        return decoded | {site: Fault(reason) for site, reason in finished.faults.items()}

    def add(self, request: Request[Any], quantities: Quantities) -> Total:
        """Send the sites one request, and return the total of their replies."""
        sites = request.among.sites
        digests = dict.fromkeys(sites, _digest(encode(request)))
        finished = self._round(digests, lambda: self._ask_sum(request, quantities))
        if not finished.faults:
            self._idle = frozenset(sites) - set(finished.contributors)
        return Total(
            finished.total,
            list(finished.contributors),
            set(finished.labels),
            finished.sizes,
            finished.faults,
        )

    def _ask_sum(self, request: Request[Any], quantities: Quantities) -> Round:
        """Ask for a sum, and once more if a site was wrongly listed as idle or as not idle."""
        sites, sealing = request.among.sites, self.plan.sealing
        masked = sealing is not None and len(sites) > 1
        idle, sizes = self._idle.intersection(sites) if masked else frozenset(), Counter[str]()
        if sealing and not sealing.allows_contributors(sites, idle):
            idle = frozenset()
        for _ in range(2):
            nonces = {site: self.nonces[site] for site in sites} if sealing else {}
            among = Among(sites=sites, idle=tuple(sorted(idle)), nonces=nonces)
            asked = request.model_copy(update={"among": among})
            total, mislisted = self._gather(asked, quantities, sizes)
            if total.faults or not mislisted:
                break
            idle ^= mislisted
            if sealing and not sealing.allows_contributors(sites, idle):
                raise FederationError(_too_few(request, set(sites) - idle))
        else:
            total.faults = dict.fromkeys(mislisted, "changed its word on whether it has people")
        if total.is_noise and not total.faults:
            raise FederationError(
                f"The run stopped: the masks of round {self.rounds + 1} did not cancel, so its "
                "total is noise. The sites were not all sent the same request, or one sent a "
                "false reply."
            )
        return Round(
            faults=total.faults,
            sizes=sizes,
            total={} if total.faults else total.words,
            contributors=tuple(sorted(total.contributors)),
            labels=tuple(sorted(total.labels)),
        )

    def _gather(
        self, request: Request[Any], quantities: Quantities, sizes: Counter[str]
    ) -> tuple[Total, frozenset[str]]:
        """Add up the replies as they come, keeping none, and name the mislisted sites."""
        sites, total, mislisted = request.among.sites, Total.before(request, quantities), set()
        requests, bodies = dict.fromkeys(sites, request), dict.fromkeys(sites, encode(request))
        for site, reply, body in self._replies(requests, bodies):
            sizes[site] += len(body)
            if isinstance(reply, Fault):
                total.faults[site] = reply.reason
            elif isinstance(reply, Mislisted):
                mislisted.add(site)
            elif isinstance(reply, Summand):
                try:
                    total.add(site, reply, contributes=site not in request.among.idle)
                except MalformedMessageError as error:
                    total.faults[site] = Fault.unusable(request, error).reason
        return total, frozenset(mislisted)


def _too_few(request: Request[Any], contributors: set[str]) -> str:
    return (
        f"The run stopped: only {some(sorted(contributors))} can add people to "
        f"{request.wire_name}, and a sealed sum needs {LEAST_SEALED} sites. Add sites or "
        "people, or propose the plan with sealing = false, for each site to approve."
    )
