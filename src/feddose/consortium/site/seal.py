"""A site's side of secure aggregation: its key, the sums that it answers, and its masks."""

import re
from typing import Any

from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.shared.messages import Greeting, Introduce, RefusedError, Standing
from feddose.consortium.shared.plan import Plan
from feddose.consortium.shared.sealing import LEAST_SEALED, Sealing
from feddose.consortium.site import partners
from feddose.consortium.site.founding import own_key
from feddose.consortium.site.policy import Policy
from feddose.core.errors import InputError
from feddose.core.files import read_checked
from feddose.core.message import Message
from feddose.federation.masks import Keyring
from feddose.federation.request import Request, Withheld
from feddose.federation.summing import summand_of
from feddose.learning.catalogue import find_method


def _keyring(folder: SiteFolder, sealing: Sealing) -> Keyring:
    site = folder.membership().site
    if not folder.sealing_key.exists():
        raise RefusedError(
            "key",
            f"{folder.sealing_key} is missing. Restore it from a backup, or send the lead the file "
            "from feddose consortium seal, and ask for a new plan.",
        )
    if sealing.keys.get(site) != own_key(folder).key:
        raise RefusedError(
            "key",
            "The plan's sealing key for this site is not this site's own, so whoever holds that "
            "key could read its sums. Ask the lead for a new plan. If that has the wrong key too, "
            "send the lead the file from feddose consortium seal.",
        )
    public = {name: bytes.fromhex(key) for name, key in sealing.keys.items()}
    try:
        return Keyring(site, read_checked(folder.sealing_key), public)
    except ValueError:
        raise RefusedError("key", "The plan has a sealing key that protects nothing.") from None


def require_code(plan: Plan, code: str) -> None:
    given, own = (re.sub(r"[\W_]", "", each).lower() for each in (code, plan.code))
    if given != own:
        raise InputError(
            f"The plan's code is {plan.code}, which is not the one given. If that was typed "
            f"rightly, the sites hold different {'keys' if plan.sealing else 'plans'}: do not "
            "approve, and tell them." + " This plan is unsealed." * (plan.sealing is None)
        )


def require_policy(plan: Plan, policy: Policy, *, code_checked: bool) -> None:
    if policy.require_sealing and plan.sealing is None:
        raise RefusedError("unsealed", "The policy has require_sealing, and the plan is unsealed.")
    if plan.sealing and not code_checked:
        raise RefusedError(
            "code",
            "The plan is sealed, which protects nothing if the lead swapped the keys. Get its code "
            "from the other sites, by another route than the lead, and give --code.",
        )


class Seal:
    """Of one plan at one site. Under an unsealed plan it masks nothing."""

    def __init__(self, folder: SiteFolder, plan: Plan) -> None:
        self._folder, self._plan, self._site = folder, plan, folder.membership().site
        self._digest = plan.digest
        self._keyring = _keyring(folder, plan.sealing) if plan.sealing else None

    def greeting(self, nonce: str, minimum_group: int) -> Greeting:
        consents = self._keyring.consents(self._digest) if self._keyring else {}
        return Greeting(nonce=nonce, consents=consents, minimum_group=minimum_group)

    def meet(self, request: Introduce) -> None:
        for peer, proof in request.consents.items():
            if not (self._keyring and self._keyring.has_consented(peer, self._digest, proof)):
                raise RefusedError("key", f"The proof that {peer} approved this plan is false.")
        partners.note_consents(self._folder, self._digest, request.consents)

    def check(self, request: Request[Any], nonce: str, policy: Policy) -> None:
        """Refuse a sum over sites that the plan does not list, or under an earlier run's masks."""
        among, sealing = request.among, self._plan.sealing
        sites = set(among.sites)
        named = self._site in sites and len(sites) == len(among.sites)
        if not (named and set(among.idle) <= sites <= set(self._plan.sites)):
            raise RefusedError("set")
        if sealing is None:
            return
        alone = len(sites) == 1 and find_method(request.at.method).alone
        if not (alone or sealing.allows(sites)):
            raise RefusedError("set")
        contributors = sites - set(among.idle)
        few = policy.require_sealing and 0 < len(contributors) < LEAST_SEALED
        if few or not (alone or sealing.allows_contributors(sites, among.idle)):
            raise RefusedError("unsealed", f"The sum is of only {len(contributors)} sites.")
        left_out = set(self._plan.sites) - sites
        if exposed := partners.exposed_without_consent(self._folder, self._digest, left_out):
            raise RefusedError("consent", f"The sum leaves out {', '.join(sorted(exposed))}.")
        if among.nonces.get(self._site) != nonce or set(among.nonces) != sites:
            raise RefusedError("nonce")

    def close(self, request: Request[Any], reply: Message, digest: str) -> Message:
        """What leaves in place of ``reply``. ``digest`` is of the request's bytes, which name the
        plan, the run, the address, the sites and their nonces."""
        among, idle = request.among, isinstance(reply, Withheld)
        quantities = request.quantities(self._plan.agreement)
        if self._keyring is None or len(among.sites) == 1:
            return reply if idle else summand_of(request, reply, quantities)
        # Without this site's masks the others' replies stay noise, so the lead cannot count it
        # among the three unless it really adds people.
        if idle != (self._site in among.idle):
            return Standing(idle=idle)
        summand = summand_of(request, reply, quantities)
        self._keyring.mask(summand.words, among.sites, digest)
        partners.note_answered(self._folder, among.sites)
        return summand
