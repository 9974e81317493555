"""Run the evaluations behind docs/evidence.md. ``evidence_page.py`` then writes its tables."""

import shutil

from common import BASELINES, RESULTS, WORK, arguments

import feddose
from feddose.core.files import write_atomically

FEDERATED = ("feddose", "feddose-paper", *BASELINES)
CONTROLS = ("centralised", "local", "static-pooled", "static-federated", "combat", "confounds")
EVERY = (*FEDERATED, *CONTROLS)
RIVALS = ("feddose", "static-pooled")
#: The paper's method and its rival, the plainest baseline, and the pooled control.
ELSEWHERE = ("feddose", "feddose-paper", "fedgmkd", "fedavg", "static-pooled", "confounds")
UNSEEN = {"methods": ELSEWHERE, "protocol": "leave-one-site-out"}
EVALUATIONS = {
    "abide1-kfold": {"methods": EVERY},
    "abide1-repeats": {"methods": RIVALS, "seed": 1, "repeats": 3},
    "abide1-unseen": UNSEEN,
    "abide1-vendor": {"methods": ELSEWHERE, "hold_out_by": "scanner_vendor"},
    "adhd200-kfold": {"methods": EVERY},
    "adhd200-repeats": {"methods": RIVALS, "seed": 1, "repeats": 3},
    "adhd200-unseen": UNSEEN,
}
BULKY = {"fits": (), "roc": ()}

if __name__ == "__main__":
    options = arguments(__doc__, EVALUATIONS)
    for name in options.parts:
        study, out = options.data / name.split("-")[0] / "study.toml", WORK / name
        if (out / "results.json").exists():
            shutil.rmtree(out)
        results = feddose.evaluate(study, out, jobs=options.jobs, **EVALUATIONS[name])
        trimmed = {
            "methods": {key: own.model_copy(update=BULKY) for key, own in results.methods.items()},
            "confounds": results.confounds.model_copy(update=BULKY),
            "command": "",
            # The warnings about duplicate scans name people.
            "warnings": (),
        }
        write_atomically(
            RESULTS / f"{name}.json", results.model_copy(update=trimmed).model_dump_json()
        )
