"""An officer's statement in place of a ledger or a ``company`` that no backup can restore."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import RefusedError
from feddose.consortium.shared.plan import Plan
from feddose.consortium.site.audit import AuditLog, LogEntry, Parcel
from feddose.consortium.site.ledger import (
    OPENED,
    Charge,
    Ledger,
    ledger_path,
    ledger_to_spend,
    noisy_replies,
    stored_ledger,
    write_ledger,
)
from feddose.consortium.site.partners import (
    Partners,
    read_partners,
    stored_partners,
    write_partners,
)
from feddose.consortium.site.policy import read_policy
from feddose.consortium.site.watermarks import read_watermarks, sealed_plans
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.files import write_atomically
from feddose.federation.noise import epsilon_of, rho_of

#: Epsilons are shown to three digits, so one that is copied may be this much too low.
_SHOWN_ROUNDING = 1.005


def _record(folder: SiteFolder, path: Path, outcome: str, by: str) -> None:
    """Log the statement with the hash of what is left of the record, and keep that beside it."""
    left = path.read_bytes() if path.is_file() else b""
    entry = LogEntry(request=Parcel.of(path.name.title(), left), outcome=outcome, by=by)
    AuditLog(folder.audit_log).append(entry)
    if left:
        kept = path.with_name(f"{path.name}-until-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
        write_atomically(kept, left, private=True)


def _stated_rho(folder: SiteFolder, epsilon: float, delta: float) -> float:
    """Never less than the surviving records show."""
    if isinstance(epsilon, bool) or not 0 <= epsilon < math.inf:
        raise InputError(f"--spent is {epsilon!r}. Give an epsilon of 0 or more, such as 3.")
    known = read_watermarks(folder).spent or 0
    with suppress(DamagedFileError):
        known = max(known, stored_ledger(folder).spent())
    if epsilon * _SHOWN_ROUNDING < (least := epsilon_of(known, delta)):
        raise InputError(
            f"The site's records show that it has spent epsilon {least:.3g} or more, at delta "
            f"{delta:g}. Give --spent at least that."
        )
    if not epsilon and noisy_replies(folder):
        raise InputError(f"{folder.audit_log} shows private replies, so --spent must be over 0.")
    return max(rho_of(epsilon, delta), known) if epsilon else 0


def restate_ledger(folder: SiteFolder, epsilon: float, by: str) -> None:
    """Private plans must be approved again, since the statement does not say which had run."""
    with FileLock(folder.lock):
        with suppress(RefusedError):
            ledger_to_spend(folder)
            raise InputError(f"{ledger_path(folder)} is not lost, so nothing was changed.")
        policy = read_policy(folder)
        rho = _stated_rho(folder, epsilon, policy.delta)
        outcome = f"stated epsilon {epsilon:g} as spent, at delta {policy.delta:g}, {OPENED}"
        _record(folder, ledger_path(folder), outcome, by)
        unpaid = {
            digest: approval.model_copy(update={"most_rho": 0})
            for digest, approval in policy.studies.items()
            if approval.most_rho
        }
        policy.model_copy(update={"studies": policy.studies | unpaid}).write(folder.policy)
        covered = dict.fromkeys(noisy_replies(folder), Charge(study="", run="", rho=0))
        stated = Ledger(charges=covered).with_charge("stated", Charge(study="", run="", rho=rho))
        write_ledger(folder, stated)


def restate_partners(folder: SiteFolder, withdrawn: Sequence[Plan], by: str) -> None:
    """Every plan counts as answered, which is the stricter reading."""
    with FileLock(folder.lock):
        with suppress(DamagedFileError):
            read_partners(folder)
            raise InputError(f"{folder.partners} is not lost, so nothing was changed.")
        plans, left = [*sealed_plans(folder), *withdrawn], Partners()
        with suppress(DamagedFileError):
            left = stored_partners(folder)
        sets = {*left.approved, *left.answered, *(tuple(sorted(plan.sites)) for plan in plans)}
        named = ", ".join(sorted({plan.digest[:16] for plan in plans})) or "none"
        _record(folder, folder.partners, f"stated the sealed plans that it approved: {named}", by)
        write_partners(folder, Partners(approved=tuple(sorted(sets)), answered=tuple(sorted(sets))))
