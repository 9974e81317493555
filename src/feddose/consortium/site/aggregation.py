"""A site's side of secure aggregation: its key, the sums that it answers, and its masks."""

from typing import Any

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import Greeting, Introduce, Mislisted, RefusedError
from feddose.consortium.shared.plan import LEAST_SEALED, Plan
from feddose.consortium.site.policy import Policy
from feddose.consortium.site.records import Company, SiteRecords
from feddose.core.files import read_checked
from feddose.core.message import Message
from feddose.federation.masks import Keyring, public_key
from feddose.federation.request import Request, Withheld
from feddose.federation.summing import summand_of
from feddose.learning.catalogue import find_method

_GET_NEW_KEYS = "run feddose consortium renew with --new-keys"


def read_keyring(folder: SiteFolder, plan: Plan) -> Keyring | None:
    """Pair the site's private key with a sealed plan's keys, and refuse any that are unsafe."""
    if plan.sealing is None:
        return None
    if not folder.sealing_key.exists():
        raise RefusedError(
            "key",
            f"{folder.sealing_key} is missing. Restore it from a backup, or {_GET_NEW_KEYS}, and "
            "ask for a new plan.",
        )
    site, private_key = folder.membership().site, read_checked(folder.sealing_key)
    if plan.sealing.keys.get(site) != public_key(private_key).hex():
        raise RefusedError(
            "key",
            "The plan's sealing key for this site is not this site's own, so whoever holds that "
            "key could read its sums. Ask the lead for a new plan. If that has the wrong key too, "
            f"{_GET_NEW_KEYS}.",
        )
    public_keys = {name: bytes.fromhex(key) for name, key in plan.sealing.keys.items()}
    try:
        return Keyring(site, private_key, public_keys)
    except ValueError:
        raise RefusedError("key", "The plan has a sealing key that protects nothing.") from None


class SecureAggregation:
    """One site's part in the sums of one plan. Under an unsealed plan it masks nothing."""

    def __init__(self, folder: SiteFolder, records: SiteRecords, plan: Plan) -> None:
        self._records, self._plan, self._site = records, plan, folder.membership().site
        self._keyring = read_keyring(folder, plan)

    def greeting(self, nonce: str, minimum_group: int) -> Greeting:
        consents = self._keyring.consents(self._plan.digest) if self._keyring else {}
        return Greeting(nonce=nonce, consents=consents, minimum_group=minimum_group)

    def verify_consents(self, request: Introduce) -> None:
        """Check the other sites' proofs that they approved the plan, and note who did."""
        digest = self._plan.digest
        for peer, proof in request.consents.items():
            if not (self._keyring and self._keyring.has_consented(peer, digest, proof)):
                raise RefusedError("key", f"The proof that {peer} approved this plan is false.")
        self._records.note_consents(digest, request.consents)

    def check_sum(self, request: Request[Any], nonce: str, policy: Policy) -> None:
        """Refuse a sum over sites that the plan does not list, or under an earlier run's masks."""
        among, plan, sealing = request.among, self._plan, self._plan.sealing
        sites = set(among.sites)
        is_named_once = self._site in sites and len(sites) == len(among.sites)
        if not (is_named_once and set(among.idle) <= sites <= set(plan.sites)):
            raise RefusedError("set")
        if sealing is None:
            return
        fits_alone = len(sites) == 1 and find_method(request.at.method).alone
        if not (fits_alone or sealing.allows(sites)):
            raise RefusedError("set")
        contributors = sites - set(among.idle)
        too_few = policy.require_sealing and 0 < len(contributors) < LEAST_SEALED
        if too_few or not (fits_alone or sealing.allows_contributors(sites, among.idle)):
            raise RefusedError("unsealed", f"The sum is of only {len(contributors)} sites.")
        company, left_out = self._records.read(Company), set(plan.sites) - sites
        if exposed := company.exposed_without_consent(plan.digest, left_out):
            raise RefusedError("consent", f"The sum leaves out {', '.join(sorted(exposed))}.")
        if among.nonces.get(self._site) != nonce or set(among.nonces) != sites:
            raise RefusedError("nonce")

    def masked(self, request: Request[Any], reply: Message, request_digest: str) -> Message:
        """Return what leaves in place of ``reply``.

        The masks follow from ``request_digest``, and the request's bytes name the plan, the run,
        the address, the sites and their nonces.
        """
        among, is_idle = request.among, isinstance(reply, Withheld)
        quantities = request.quantities(self._plan.agreement)
        if self._keyring is None or len(among.sites) == 1:
            return reply if is_idle else summand_of(request, reply, quantities)
        # Without this site's masks the others' replies stay noise, so the lead cannot count it
        # among the three unless it really adds people.
        if is_idle != (self._site in among.idle):
            return Mislisted(idle=is_idle)
        summand = summand_of(request, reply, quantities)
        self._keyring.mask(summand.words, among.sites, request_digest)
        self._records.note_answered(among.sites)
        return summand
