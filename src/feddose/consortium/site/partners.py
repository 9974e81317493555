"""With whom this site has been summed. It outlasts plans, since the lead keeps old totals too."""

from collections.abc import Collection
from contextlib import suppress

from pydantic import Field

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.records import Record
from feddose.consortium.site.audit import AuditLog
from feddose.consortium.site.watermarks import note_watermarks, read_watermarks
from feddose.core.errors import DamagedFileError
from feddose.core.files import read_checked, write_checked
from feddose.core.wording import in_a_command, some

#: Begins the audit log's line on approving a sealed plan, which shows that this record must exist.
SEALED = "approved, code"


class Partners(Record):
    #: The sets of sites of the sealed plans that were approved, and of the sums that were answered.
    approved: tuple[tuple[str, ...], ...] = ()
    answered: tuple[tuple[str, ...], ...] = ()
    #: By a plan's hash, the other sites that have proved that they approved it.
    consents: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.approved) + len(self.answered)


def stored_partners(folder: SiteFolder) -> Partners:
    """The file as it is, though it may be an older copy."""
    return Partners.model_validate_json(read_checked(folder.partners))


def read_partners(folder: SiteFolder) -> Partners:
    """Empty only at a site that has never approved a sealed plan."""
    reached, log = read_watermarks(folder).sets_of_sites, AuditLog(folder.audit_log)
    if not (folder.partners.exists() or reached or log.mentions(f'"{SEALED}')):
        return Partners()
    with suppress(DamagedFileError):
        if (partners := stored_partners(folder)).size >= reached:
            return partners
    raise DamagedFileError(
        f"{folder.partners} is damaged or missing, or is an older copy. Restore its latest copy "
        f"from a backup, or run feddose consortium new-company {in_a_command(folder.root)} "
        "--by NAME."
    )


def write_partners(folder: SiteFolder, partners: Partners) -> None:
    write_checked(folder.partners, partners.model_dump_json().encode())
    note_watermarks(folder, sets_of_sites=partners.size)


def _update(folder: SiteFolder, before: Partners, **changes: object) -> None:
    if (after := before.model_copy(update=changes)) != before:
        write_partners(folder, after)


def _with(sets: tuple[tuple[str, ...], ...], sites: Collection[str]) -> tuple[tuple[str, ...], ...]:
    return tuple(sorted({*sets, tuple(sorted(sites))}))


def note_approved(folder: SiteFolder, plan: Plan) -> None:
    partners = read_partners(folder)
    if plan.sealing:
        _update(folder, partners, approved=_with(partners.approved, plan.sites))


def note_answered(folder: SiteFolder, sites: Collection[str]) -> None:
    partners = read_partners(folder)
    _update(folder, partners, answered=_with(partners.answered, sites))


def note_consents(folder: SiteFolder, plan: str, sites: Collection[str]) -> None:
    partners = read_partners(folder)
    known = tuple(sorted({*partners.consents.get(plan, ()), *sites}))
    _update(folder, partners, consents=partners.consents | {plan: known})


def exposed_without_consent(folder: SiteFolder, plan: str, left_out: Collection[str]) -> set[str]:
    """Those left out of a sum who were in an earlier one, and never showed that they agree."""
    partners = read_partners(folder)
    summed_before = {site for each in partners.answered for site in each}
    return set(left_out) & summed_before - set(partners.consents.get(plan, ()))


def differences(folder: SiteFolder, plan: Plan) -> list[str]:
    """What this plan's totals, less those of earlier plans, would reveal."""
    partners = read_partners(folder)
    exposed = {tuple(plan.exposed_by(each)) for each in (*partners.approved, *partners.answered)}
    return [
        "This site was summed with another set of sites before. One total less the other would "
        f"show the lead the sums of {some(sites)}. Approve only if they agree."
        + " The plan does not tell them so."
        * (not set(sites) <= set(plan.exposes))
        for sites in sorted(filter(None, exposed))
    ]
