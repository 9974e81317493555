"""The three main calls, on a synthetic study."""

import tempfile
from pathlib import Path

import feddose

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    study = feddose.simulate(folder / "study", sites=3, people_per_site=30, regions=24)

    results = feddose.evaluate(study, folder / "results", protocol="leave-one-site-out")
    auc = results.methods["feddose"].metrics["auc"]
    print(f"AUC at unseen synthetic sites: {auc.value:.2f} ({auc.low:.2f} to {auc.high:.2f})")

    model = feddose.train(study, folder / "model", exact=True)
    new_people = feddose.simulate(folder / "new", sites=1, people_per_site=4, regions=24, seed=1)
    print(feddose.predict(model, new_people))
