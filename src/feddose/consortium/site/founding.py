"""A new site's first files, and its sealing key."""

from feddose.consortium.shared.folders import Membership, SiteFolder
from feddose.consortium.shared.sealing import SealingKey
from feddose.consortium.site.audit import AuditLog
from feddose.consortium.site.policy import Policy
from feddose.core.files import read_checked, write_checked
from feddose.federation.masks import new_private_key, public_key


def found_site(folder: SiteFolder, membership: Membership, minimum_group: int) -> None:
    """Write the files of a site that has approved nothing yet."""
    folder.root.mkdir(parents=True, exist_ok=True)
    folder.root.chmod(0o700)
    membership.write_new(folder.record)
    Policy(minimum_group=minimum_group).write_new(folder.policy)
    AuditLog(folder.audit_log).create()


def own_key(folder: SiteFolder) -> SealingKey:
    """The public half of the site's sealing key, which is made if there is none yet."""
    if not folder.sealing_key.exists():
        write_checked(folder.sealing_key, new_private_key())
    key = public_key(read_checked(folder.sealing_key)).hex()
    return SealingKey(site=folder.membership().site, key=key)
