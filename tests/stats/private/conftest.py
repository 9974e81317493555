import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from feddose.federation import noise


@pytest.fixture(scope="session")
def studies():
    """The synthetic studies of ``benchmarks/private_association.py``, and its way to run one."""
    folder = Path(__file__).parents[3] / "benchmarks"
    sys.path.insert(0, str(folder))
    try:
        return SimpleNamespace(**runpy.run_path(folder / "private_association.py"))
    finally:
        sys.path.remove(str(folder))


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(noise, "draw", lambda s, size: np.rint(rng.normal(0, s, size)).astype(int))
