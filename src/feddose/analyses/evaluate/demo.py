"""``feddose demo``: an evaluation of a small synthetic study, which needs no data."""

import itertools
from pathlib import Path

from feddose.analyses.evaluate.options import evaluate
from feddose.core.files import require_free
from feddose.core.paths import user_path
from feddose.core.progress import Progress, silent
from feddose.learning.scoring.results import Results
from feddose.study.simulate import simulate

_METHODS = ("feddose", "feddose-paper", "fedavg", "static-pooled", "confounds")
#: The effect lies within one network, since feddose-paper does not look between networks.
_SCENARIO = {"effect": 0.18, "effect_pair": ("Default", "Default")}


def free_demo_folder() -> Path:
    names = itertools.chain(["feddose-demo"], (f"feddose-demo-{n}" for n in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def demo(out: str | Path | None = None, *, progress: Progress = silent) -> Results:
    """Simulate a small synthetic study in ``out/study`` and evaluate it into ``out/results``."""
    out = free_demo_folder() if out is None else user_path(out)
    require_free(out)
    study = simulate(out / "study", progress=progress, **_SCENARIO)
    # The study is so small that a second thread would only wait for the first.
    return evaluate(study=study, out=out / "results", methods=_METHODS, jobs=1, progress=progress)
