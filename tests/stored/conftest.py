"""Comparisons with stored files, and runs of a stored consortium in the working directory."""

from pathlib import Path
from unittest import mock

import pytest

from feddose.consortium import member
from feddose.consortium.flare import certificates
from feddose.consortium.lead.conduct import conduct
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.plan import open_plan
from feddose.consortium.site.gate import Gate
from feddose.core.wire import PROTOCOL_VERSION


class Calls:
    def __init__(self):
        self.gates = {path.name: Gate(SiteFolder(path)) for path in Path().glob("site0?")}

    def call(self, site, body, seconds):
        return self.gates[site].answer(body)

    def is_gone(self, site):
        return False

    def is_closed(self):
        return False


@pytest.fixture
def carried_out():
    def carry_out(run):
        run.update(state="starting", attempt="test", timeout=60)
        conduct(run, "test", Calls())
        return run.status()

    return carry_out


@pytest.fixture
def proposed_again():
    def propose_again(name, **changes):
        """The stored plan's study under today's protocol, with every site's approval."""
        path = Path(f"again-{name}")
        plan = open_plan(Path(name))
        plan = plan.model_copy(update={"protocol_version": PROTOCOL_VERSION, **changes})
        plan.write(path)
        for site in Path().glob("site0?"):
            with mock.patch.object(member, "dry_run", return_value=[]):
                member.preview(site, path)
            member.approve(site, path, code=plan.code, exact=bool(plan.exact_tasks()))
        return plan

    return propose_again


@pytest.fixture
def new_keys():
    def new_keys(site):
        """The upgrade step. No stored folder has the engine's keys, so the lead's are made here."""
        from feddose.consortium import lead

        hub = LeadFolder(Path("lead"))
        if not hub.authority.exists():
            lead.create("new lead", host="hub.invalid")
            for path in Path("new lead").iterdir():
                if not (hub.root / path.name).exists():
                    hub.root.mkdir(exist_ok=True)
                    path.rename(hub.root / path.name)
        member.renew(site, new_keys=True)
        lead.admit("lead", f"{site}/request.json", f"{site}.json", replace=True)
        root = certificates.fingerprint(certificates.read(hub.root_certificate))
        member.join(site, f"{site}.json", fingerprint=root)

    return new_keys


@pytest.fixture
def holds():
    def holds(opened, stored):
        """Whether every stored value is there. Later releases may add keys."""
        if isinstance(stored, dict):
            return all(key in opened and holds(opened[key], item) for key, item in stored.items())
        if isinstance(stored, list):
            return len(opened) == len(stored) and all(map(holds, opened, stored))
        return opened == stored

    return holds
