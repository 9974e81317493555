"""``feddose consortium start``: the server or a site, until it is stopped."""

from pathlib import Path

from feddose.consortium.flare.certificates import expiry_warnings, require_valid
from feddose.consortium.flare.processes import running
from feddose.consortium.flare.route import ShutOutError, knock, route_of
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.site.audit import AuditLog, BrokenLogError
from feddose.core.errors import DamagedFileError, FederationError, InputError, warn
from feddose.core.locks import require_locks
from feddose.core.paths import user_path
from feddose.core.signals import terminations_as_exits


def start(folder: str | Path) -> None:
    """Run the server of a lead's folder, or the site of a site's, until Ctrl-C or SIGTERM."""
    lead, site = LeadFolder(user_path(folder)), SiteFolder(user_path(folder))
    if not (lead.record.is_file() or site.record.is_file()):
        raise InputError(f"{folder} is neither a lead's folder nor a site's.")
    started = lead if lead.record.is_file() else site
    require_locks(started.root)
    is_joined_site = started is site and site.workspace.is_dir()
    warnings = [*_route_warnings(site), *_log_warnings(site)] if is_joined_site else []
    warn([*warnings, *expiry_warnings(started)])
    if is_joined_site and site.undelivered_runs():
        # Late, since it brings the numerical code.
        from feddose.consortium.site.runs import deliver_leftovers

        deliver_leftovers(site)
    with terminations_as_exits(), running(started) as process:
        code = process.wait()
    raise FederationError(f"The engine ended with status {code}. Its output above says why.")


def _route_warnings(site: SiteFolder) -> list[str]:
    """A server that is down may come back, so only what waiting cannot mend is an error."""
    require_valid(site)
    route_of(site)
    try:
        knock(site)
    except (ShutOutError, DamagedFileError):
        raise
    except InputError as error:
        return [f"{error} The site keeps trying."]
    return []


def _log_warnings(site: SiteFolder) -> list[str]:
    """The site still connects, so that the lead is told why it answers nothing."""
    try:
        AuditLog(site.audit_log).verify()
    except BrokenLogError as error:
        return [str(error)]
    return []
