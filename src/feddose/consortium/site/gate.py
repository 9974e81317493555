"""The one way into a site and out of it: bytes in, policy, the site's step, the log, bytes out."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import Any

from filelock import FileLock

from feddose.cohort.holding import Cohort, SiteData
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import (
    PHRASES,
    Answer,
    Close,
    Greet,
    Introduce,
    Refusal,
    RefusedError,
    RunName,
    largest_message,
)
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.approval import approved_plan
from feddose.consortium.site.audit import ANSWERED, AuditLog, LogEntry, Parcel
from feddose.consortium.site.delivery import compare_at_home, deliver, has_ended, set_aside
from feddose.consortium.site.errors import HALTED, halting_on_failure, note_error, refusal_of
from feddose.consortium.site.holdings import (
    note_holdings,
    own_site_data,
    read_own_cohort,
    require_answerable,
    require_same_people,
    under_policy,
)
from feddose.consortium.site.inspection import (
    inspect,
    may_leave,
    require_consent,
    require_terms,
    typed,
)
from feddose.consortium.site.policy import Approval, Policy, read_policy
from feddose.consortium.site.run_state import RunState, RunStore
from feddose.consortium.site.seal import Seal, require_policy
from feddose.consortium.site.spending import LedgerView
from feddose.core.compute import one_thread_each
from feddose.core.errors import DamagedFileError
from feddose.core.message import Message
from feddose.core.wire import PROTOCOL_VERSION, OtherProtocolError, checked, decode, encode, unpack
from feddose.federation.coordinator import check_reply
from feddose.federation.request import Done, Request, Withheld
from feddose.federation.simulation import Site
from feddose.federation.state import Address
from feddose.federation.summing import Summand
from feddose.learning.setup import AskSpread
from feddose.study.limits import MEGABYTE


def _summand(request: Request[Any], digest: str, site: Site, seal: Seal, run: RunState) -> Message:
    """Computed once. A request that comes again gets the same bytes, from disk."""
    if stored := run.stored_reply(digest):
        return decode(stored, [Summand])
    reply = seal.close(request, site.handle(request), digest)
    if isinstance(reply, Summand):
        run.store_reply(digest, encode(reply))
    return reply


class Gate:
    def __init__(self, folder: SiteFolder) -> None:
        self._folder, self._log = folder, AuditLog(folder.audit_log)
        self._plans: dict[str, Plan] = {}
        self._seals: dict[str, Seal] = {}
        self._cohorts: dict[str, Cohort] = {}
        #: By the plan and the minimum group. Each keeps its spools from round to round.
        self._data: dict[tuple[str, int], SiteData] = {}
        #: Results to write once the reply is logged, and those that are being written.
        self._due: list[Callable[[], None]] = []
        self._deliveries: list[Thread] = []

    def answer(self, body: bytes) -> Answer:
        """Never raises: a failure stays in the site's own log, and a fixed phrase leaves."""
        try:
            with FileLock(self._folder.lock), one_thread_each():
                reply = self._logged_reply(body)
                while self._due:
                    (delivery := Thread(target=self._due.pop())).start()
                    self._deliveries.append(delivery)
        except Exception as error:
            # Nothing that the audit log lacks may leave.
            note_error(self._folder)
            reply = encode(refusal_of(error))
        return Answer(hashlib.sha256(body).hexdigest(), reply)

    def wait(self) -> None:
        """Until the site's own results of every ended run are written."""
        while self._deliveries:
            self._deliveries.pop().join()

    def _logged_reply(self, body: bytes) -> bytes:
        # Before any work, so that nothing is computed or paid for that could not be logged.
        self._log.summary()
        kind, name, protocol = "unread", None, None
        try:
            # Read for each request, so that a withdrawal takes effect at once.
            policy = read_policy(self._folder)
            kind, fields, name = self._read(body, policy)
            if name is None or name.study not in policy.studies:
                raise RefusedError("study")
            reply = self._reply(kind, fields, hashlib.sha256(body).hexdigest(), name, policy)
        except OtherProtocolError as error:
            note_error(self._folder)
            # In the sender's own protocol, so that it can read why.
            reply, protocol = Refusal(reason="unknown"), error.version
        except Exception as error:
            note_error(self._folder)
            reply = refusal_of(error)
        content = encode(reply, protocol)
        entry = LogEntry(
            study=name.study if name else None,
            run=name.run if name else None,
            request=Parcel.of(kind, body),
            reply=Parcel.of(reply.wire_name, content),
            outcome=PHRASES[reply.reason] if isinstance(reply, Refusal) else ANSWERED,
        )
        self._log.append(entry)
        return content

    def _read(self, body: bytes, policy: Policy) -> tuple[str, object, RunName | None]:
        for digest in policy.studies.keys() - self._plans.keys():
            # One study's damaged plan does not stop the others.
            with suppress(DamagedFileError):
                self._plans[digest] = approved_plan(self._folder, digest)
        current = [plan for plan in self._plans.values() if not plan.is_outdated]
        if len(body) > max(map(largest_message, current), default=MEGABYTE):
            raise RefusedError("size")
        kind, fields = unpack(body, PROTOCOL_VERSION)
        # The name goes into the log.
        if not re.fullmatch(r"[A-Za-z_]\w{0,99}", kind, re.ASCII):
            raise RefusedError("unknown")
        return kind, fields, RunName.parse(checked(Address, fields.get("at")).run)

    def _reply(
        self, kind: str, fields: object, digest: str, name: RunName, policy: Policy
    ) -> Message:
        if name.study not in self._plans:
            self._plans[name.study] = approved_plan(self._folder, name.study)
        plan, approval = self._plans[name.study], policy.studies[name.study]
        if plan.is_outdated:
            raise RefusedError("outdated")
        if name.task not in plan.tasks.names():
            raise RefusedError("study", "The request was refused for its task.")
        require_consent(plan, name.task, policy, exact=approval.exact)
        task = plan.task(name.task)
        inspect(request := typed(kind, fields, task), task, plan, approval)
        require_terms(plan, policy)
        require_policy(plan, policy, code_checked=approval.code_checked)
        if self._folder.halt(name.study).exists():
            raise RefusedError("halted", HALTED)
        account = LedgerView(self._folder, plan, name, policy)
        account.admit(request)
        state = self._folder.states(name.study) / name.run
        begins = isinstance(request, Greet) and not state.exists()
        self._require_rounds(plan, name, approval, begins=begins)
        if isinstance(request, Close) and has_ended(self._folder, name):
            return Done()
        if name.study not in self._seals:
            self._seals[name.study] = Seal(self._folder, plan)
        seal, cohort = self._seals[name.study], self._cohort(name.study, plan, policy)
        data = self._site(plan, cohort)
        if begins and task.mandate().is_exact:
            require_answerable(plan, cohort, data)
        run = RunState(state, opening=isinstance(request, Greet))
        match request:
            case Greet():
                adds = task.mandate().is_exact and data.is_large_enough
                return seal.greeting(run.nonce, data.minimum_group if adds else 1)
            case Introduce():
                seal.meet(request)
                return Done()
            case Close():
                set_aside(self._folder, name, state, request)
                delivery = partial(deliver, self._folder, name, plan, cohort, data)
                if task.mandate().is_exact:
                    delivery()
                else:
                    # How long the results take depends on the people, so no reply waits for them.
                    self._due.append(delivery)
                return Done()
        if not may_leave(request, plan, approval):
            return Withheld()
        site = Site(data, RunStore(state))
        if request.summed:
            seal.check(request, run.nonce, policy)
        with halting_on_failure(self._folder, name.study):
            if request.summed:
                if isinstance(request, AskSpread):
                    compare_at_home(request, site, state)
                reply = _summand(request, digest, site, seal, run)
            else:
                check_reply(request, reply := site.handle(request), plan.agreement)
        account.pay(request, reply)
        return reply

    def _require_rounds(
        self, plan: Plan, name: RunName, approval: Approval, *, begins: bool
    ) -> None:
        left = approval.most_rounds - self._log.summary().answered.get(name.study, 0)
        # A private run that stops halfway has spent its budget for nothing.
        if begins and plan.is_private(name.task) and left < plan.rounds(name.task):
            raise RefusedError(
                "unfinishable",
                f"A run of {name.task} takes {plan.rounds(name.task)} rounds, and most_rounds in "
                f"{self._folder.policy} leaves {max(left, 0)}. Raise it.",
            )
        if left <= 0:
            raise RefusedError("rounds")

    def _site(self, plan: Plan, cohort: Cohort) -> SiteData:
        key = plan.digest, cohort.minimum_group
        if key not in self._data or self._data[key].people is not cohort.people:
            self._data[key] = own_site_data(self._folder.membership(), cohort)
        return self._data[key]

    def _cohort(self, digest: str, plan: Plan, policy: Policy) -> Cohort:
        if digest not in self._cohorts:
            self._cohorts[digest] = read = read_own_cohort(self._folder.membership(), plan)
            note_holdings(self._folder, digest, read.people, approved=False, readings=read.readings)
        cohort = self._cohorts[digest]
        try:
            require_same_people(self._folder, plan, cohort.people)
        except RefusedError:
            del self._cohorts[digest]
            raise
        return under_policy(cohort, policy)
