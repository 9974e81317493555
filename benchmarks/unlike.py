"""Which scans a model of ABIDE-I notes as unlike its training scans."""

import tempfile
from pathlib import Path

import numpy as np
from common import arguments, save

from feddose import load_model, predict, train
from feddose.learning.trained import read_model
from feddose.study.load import load_study
from feddose.study.scans.reading import agreed_tr, read_scan_file

SAMPLE = 50


def noted(study, folder, jobs):
    model, agreement = load_model(folder), read_model(folder).agreement
    notes = [each.note for each in predict(model, study, jobs=jobs).scores if each.probability]
    rng, entries = np.random.default_rng(0), load_study(study).entries
    spoilt = {"Scans with shuffled regions": [], "Scans of white noise": []}
    for at in rng.choice(len(entries), SAMPLE, replace=False):
        path, tr = entries[at].file, agreed_tr(entries[at].stated_trs)
        windows = agreement.settings.connectivity
        series = read_scan_file(path, tr=tr, atlas=agreement.atlas, settings=windows).series
        versions = rng.permutation(series, axis=1), rng.standard_normal(series.shape)
        for own, values in zip(spoilt.values(), versions, strict=True):
            own.append(model.score(values, tr=tr).note)
    return {"Training people": notes} | spoilt


if __name__ == "__main__":
    options = arguments(__doc__, ["abide1"])
    study = options.data / "abide1" / "study.toml"
    with tempfile.TemporaryDirectory() as scratch:
        folder = train(study, Path(scratch) / "model", exact=True, jobs=options.jobs)
        for name, notes in noted(study, folder, options.jobs).items():
            save("unlike", name, [sum(map(bool, notes)), len(notes)])
