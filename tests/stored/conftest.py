"""Comparisons with stored files, and runs of a stored consortium in the working directory."""

from pathlib import Path

import pytest

from feddose.consortium.lead.conduct import conduct
from feddose.consortium.shared.folders import SiteFolder
from feddose.consortium.site.gate import Gate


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
def holds():
    def holds(opened, stored):
        """Whether every stored value is there. Later releases may add keys."""
        if isinstance(stored, dict):
            return all(key in opened and holds(opened[key], own) for key, own in stored.items())
        if isinstance(stored, list):
            return len(opened) == len(stored) and all(map(holds, opened, stored))
        return opened == stored

    return holds
