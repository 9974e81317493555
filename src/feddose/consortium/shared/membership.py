"""Who belongs to a consortium: the lead's list, a site's own note, and the files of joining."""

import hashlib
import re
import secrets
from typing import Annotated, Any

from pydantic import Base64Bytes, Field, model_validator

from feddose.consortium.shared.records import Record
from feddose.core.migrations import migrate_members
from feddose.core.options import Table

MOST_SITES = 100
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
#: The public half of a site's key for secure aggregation, in hexadecimal.
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def identity_of(site: str) -> str:
    """Name a site in certificates, paths and commands, where its own text would not be safe."""
    return f"site-{hashlib.sha256(site.encode()).hexdigest()[:24]}"


def new_identity(site: str) -> str:
    """Name a site's new key. No two keys share a name, so shutting a name out shuts out one key."""
    return f"{identity_of(site)}-{secrets.token_hex(6)}"


def is_identity_of(site: str, identity: str) -> bool:
    return re.fullmatch(f"{identity_of(site)}(-[0-9a-f]{{12}})?", identity) is not None


class Credential(Table):
    """What the lead notes of a certificate. The first release noted neither its key nor its end."""

    #: The name in the certificate.
    identity: str
    #: The SHA-256 of the public key.
    key: str | None
    expires: str | None


class Revocation(Table):
    """A site's keys that are shut out for good."""

    site: Name
    identity: str
    sealing_key: str | None
    time: str


class Consortium(Record):
    """The lead's record of its server's address and of its members."""

    checksummed = True
    host: str
    port: int
    #: The fingerprint of the consortium's root certificate.
    fingerprint: str
    sites: tuple[Name, ...] = ()
    #: The server's own port, where a router forwards ``port`` to another.
    listen_port: int | None = None
    credentials: dict[Name, Credential] = Field(default_factory=dict)
    revoked: tuple[Revocation, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return migrate_members(fields)

    def identities(self) -> dict[str, str]:
        """Return the name in each member's certificate, by site."""
        return {site: self.credentials[site].identity for site in self.sites}

    def shut_out(self) -> list[str]:
        """Name the sites that were revoked, and have no new key."""
        return sorted({revocation.site for revocation in self.revoked} - set(self.sites))


class SealingKey(Record):
    """A member's public key for secure aggregation, in the lead's folder."""

    checksummed = True
    site: Name
    key: PublicKey


class Membership(Record):
    """A site's own record of its name and of where its data is."""

    checksummed = True
    site: Name
    #: The path of the site's study file.
    study: str
    #: ``--set`` strings for the study file.
    overrides: tuple[str, ...] = ()
    device: str = "cpu"
    #: Seeds the randomness that the coordinator must not be able to replay.
    secret: str


class MembershipRequest(Record):
    """What a site sends the lead in order to join. It holds no private key."""

    checksummed = True
    site: Name
    #: The engine's archive of the site's public key.
    request: Base64Bytes
    #: Only a renewal has none.
    sealing_key: PublicKey | None = None
    #: Whether ``request`` is the site's present certificate instead, to be given more time.
    renewal: bool = False

    @property
    def code(self) -> str:
        """The code that the site and the lead compare, by another route than the file's."""
        return hashlib.sha256(self.request + (self.sealing_key or "").encode()).hexdigest()[:32]


class Admission(Record):
    """The lead's answer to a request. It holds no private key."""

    checksummed = True
    site: Name
    #: The engine's archive of the site's certificate, the root's, and the server's address.
    admission: Base64Bytes
    #: Whether ``admission`` is the renewed certificate instead.
    renewal: bool = False
