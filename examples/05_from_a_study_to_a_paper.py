"""From a synthetic study to the reports that a paper is written from.

Name a new folder to keep them: ``python 05_from_a_study_to_a_paper.py paper``.
"""

import sys
import tempfile
from pathlib import Path

import feddose

SMALL = {"regions": 12, "volumes": 100, "people_per_site": 50, "effect": 0.3}
# Fewer rounds and folds than usual, so that the example is quick.
QUICK = ["training.rounds=1"]

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
    study = feddose.simulate(folder / "study", sites=2, **SMALL)

    results = feddose.evaluate(
        study,
        folder / "evaluation",
        methods=["feddose", "local"],
        folds=2,
        adjust_for=["mean_fd"],
        subgroups=["scanner_vendor"],
        permutations=200,
        learning_curve=True,
        overrides=QUICK,
    )
    ours = results.methods["feddose"]
    print(f"AUC on synthetic people: {ours.metrics['auc'].value:.2f}")
    print(f"Rank correlation with head motion: {ours.dependence['mean_fd'].rho.value:+.2f}")
    print(f"Against shuffled labels: p = {results.permutation_test.p_value:.3f}")

    model = feddose.train(
        study, folder / "model", exact=True, adjust_for=["mean_fd"], overrides=QUICK
    )
    # Another synthetic study's third site has a name, and a scanner, that the model never saw.
    other = feddose.simulate(folder / "other", sites=3, seed=1, confounding=0.5, **SMALL)
    outside = feddose.validate(model, other, folder / "validation", only=["site=site03"])
    print(f"AUC elsewhere: {outside.methods['feddose'].metrics['auc'].value:.2f}")

    done = feddose.adapt(
        model, other, folder / "adapted", overrides=["analysis.only=['site=site03']"]
    )
    print(f"Brier score there, by step: { {k: round(v.brier, 3) for k, v in done.trials.items()} }")
    print(*sorted(folder.glob("*/report.html")), sep="\n")
