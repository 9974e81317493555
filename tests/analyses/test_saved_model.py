"""A saved model is applied as it is, whoever is selected."""

import numpy as np
import pandas as pd
import pytest

import feddose

SIZE = {"sites": 1, "people_per_site": 60, "regions": 12, "volumes": 80, "effect": 0.6}
#: The cases' brains look this much older than they are.
GAP = 5


def with_patients(folder, seed):
    study = feddose.simulate(folder, outcome="age", seed=seed, **SIZE)
    table, is_case = pd.read_csv(folder / "participants.tsv", sep="\t"), np.arange(60) % 2
    table = table.assign(diagnosis=np.where(is_case, "ill", "well"), age=table.age - GAP * is_case)
    table.to_csv(folder / "participants.tsv", sep="\t", index=False)
    study.write_text(study.read_text() + '[diagnosis]\ncase = ["ill"]\ncontrol = ["well"]\n')
    return study


@pytest.fixture(scope="module", params=["feddose", "combat"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    study, asked = with_patients(folder / "study", 0), {"method": request.param, "jobs": 1}
    return feddose.train(study, folder / "model", only=["diagnosis=well"], exact=True, **asked)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return with_patients(tmp_path_factory.mktemp("new") / "study", 1)


def test_a_persons_score_and_gap_do_not_depend_on_who_else_is_selected(model, new, tmp_path):
    def validated(name, *only):
        feddose.validate(model, new, tmp_path / name, only=only, jobs=1)
        table = pd.read_csv(tmp_path / name / "predictions.tsv", sep="\t", index_col=0)
        return table[["prediction", "corrected_gap"]]

    everybody = validated("all")
    for part in validated("ill", "diagnosis=ill"), validated("young", "age<12"):
        pd.testing.assert_frame_equal(part, everybody.loc[part.index])
    one = everybody.index[0]
    alone = feddose.load_model(model).score(new.parent / "series" / f"{one}.npy", tr=2)
    assert alone.prediction == pytest.approx(everybody.prediction[one], abs=1e-3)


def test_a_model_of_controls_is_adapted_on_controls(model, new, tmp_path):
    done = feddose.adapt(model, new, tmp_path / "adapted", jobs=1)
    assert done.people == 30 and "only people with diagnosis=well" in " ".join(done.warnings)
    asked = ["analysis.only=['diagnosis!=n/a']"]
    assert feddose.adapt(model, new, tmp_path / "both", overrides=asked, jobs=1).people == 60
