"""The two files by which a site becomes a member. Neither holds a private key."""

import hashlib

from pydantic import Base64Bytes

from feddose.consortium.shared.folders import Name
from feddose.consortium.shared.records import Record
from feddose.consortium.shared.sealing import PublicKey
from feddose.core.message import added


class MembershipRequest(Record):
    checksummed = True
    site: Name
    #: The engine's archive of the site's public key.
    request: Base64Bytes
    sealing_key: PublicKey | None = added(None)
    #: Whether ``request`` is the site's present certificate instead, to be given more time.
    renewal: bool = added(False)

    @property
    def code(self) -> str:
        """For the site and the lead to compare by another route than the file's."""
        return hashlib.sha256(self.request + (self.sealing_key or "").encode()).hexdigest()[:32]


class Admission(Record):
    checksummed = True
    site: Name
    #: The engine's archive of the site's certificate, the root's, and the server's address.
    admission: Base64Bytes
    #: Whether ``admission`` is the renewed certificate instead.
    renewal: bool = added(False)
