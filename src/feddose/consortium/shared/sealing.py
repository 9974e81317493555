"""A plan's secure aggregation, or sealing: the sites' keys, and the sets that may be summed."""

import hashlib
import json
from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from feddose.consortium.shared.folders import MOST_SITES, Name
from feddose.consortium.shared.records import Record
from feddose.core.errors import InputError
from feddose.core.options import Table

#: The sites in a masked sum. With two, each could take its own share from the total.
LEAST_SEALED = 3
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def in_fours(digest: str) -> str:
    """The first 128 bits, to read aloud."""
    return "-".join(digest[at : at + 4] for at in range(0, 32, 4))


class SealingKey(Record):
    """A site's public key, on its way to the lead and then in the lead's folder."""

    checksummed = True
    site: Name
    key: PublicKey


class Sealing(Table):
    keys: dict[Name, PublicKey]
    sets: Annotated[tuple[tuple[Name, ...], ...], Field(max_length=MOST_SITES + 1)]
    #: Where the sets cannot be known beforehand: any set of this many sites, or more.
    any_set_of: Annotated[int, Field(ge=1)] | None = None

    @property
    def code(self) -> str:
        """128 bits for the sites to compare among themselves, so that no key can be swapped."""
        return in_fours(hashlib.sha256(json.dumps(sorted(self.keys.items())).encode()).hexdigest())

    def allows(self, sites: Collection[str]) -> bool:
        if self.any_set_of is not None and len(set(sites)) >= self.any_set_of:
            return True
        return set(sites) in map(set, self.sets)

    def allows_contributors(self, sites: Collection[str], idle: Collection[str]) -> bool:
        """Sites with nobody to add hide no one, so those who are left must be enough."""
        left = set(sites) - set(idle)
        return len(left) >= LEAST_SEALED or not left or self.allows(left)

    def check(self, sites: Collection[str]) -> None:
        if set(self.keys) != set(sites) or len(set(self.keys.values())) < len(self.keys):
            raise InputError("its sealing needs one key for each site, all different.")
        if len(sites) < LEAST_SEALED or not all(set(each) <= set(sites) for each in self.sets):
            raise InputError(f"its sealing needs {LEAST_SEALED} sites, and sets of those sites.")
