"""A synthetic consortium in which one site has series, and the others matrices."""

import numpy as np
import pytest

import feddose
from feddose.core.errors import InputError
from feddose.learning.trained import read_model


@pytest.mark.filterwarnings("ignore::feddose.core.errors.StudyWarning")
def test_sites_mix_kinds_and_no_total_holds_one_sites_windows(
    make_direct, synthetic_study, as_matrices, tmp_path
):
    study = as_matrices(synthetic_study, "mixed", {"site02": "correlation", "site03": "fisher-z"})
    direct = make_direct(tmp_path, study)
    with pytest.raises(InputError, match=r"no dynamics.*in a consortium is the lead's"):
        direct.propose()
    direct.propose("[model]\ndynamic = false")
    run = direct.run()
    assert (run.status().reason, run.status().sealed) == ("", True)
    setup = read_model(run.result).model.setup
    assert setup.mean[0].any()
    assert not setup.mean[1:].any()
    simulated = feddose.train(study, tmp_path / "simulated", exact=True, jobs=1)
    ours, theirs = (
        [each.probability for each in feddose.predict(model, synthetic_study, jobs=1).scores]
        for model in (run.result, simulated)
    )
    assert np.ptp(ours) > 0.1
    assert ours == pytest.approx(theirs, abs=1e-3)
