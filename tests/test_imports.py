"""Commands that train nothing do not wait for PyTorch."""

import feddose
from feddose.learning.catalogue import LINEAR, find_method
from feddose.learning.methods.feddose import FedDOSE, PrivateFedDOSE

SCRIPT = """
import sys
import feddose

study, model, out = sys.argv[1:]
feddose.check_study(study)
feddose.predict(model, study)
feddose.validate(model, study, f"{out}/validated")
feddose.adapt(model, study, f"{out}/adapted")
print("torch" in sys.modules)
"""


def test_checking_and_scoring_import_no_pytorch(tmp_path, run_python):
    study = feddose.simulate(tmp_path / "study", sites=2, people_per_site=30, regions=12)
    model = feddose.train(study, tmp_path / "model", exact=True, method="static-federated")
    done = run_python("-c", SCRIPT, study, model, tmp_path)
    assert done.stdout == "False\n", done.stderr


def test_the_methods_that_are_scored_without_their_class_are_linear(make_cohort):
    linear = {kind.scores for kind in (FedDOSE, PrivateFedDOSE, find_method("static-pooled"))}
    for name, channels in LINEAR.items():
        method = find_method(name)(make_cohort().agreement)
        assert type(method).scores in linear and method.channels == channels
