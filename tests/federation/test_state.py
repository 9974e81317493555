from feddose.cohort.splits import Split
from feddose.federation.state import Address


def test_a_fit_keeps_the_name_under_which_earlier_releases_stored_its_folds():
    folded = Address(run="simulation", method="feddose", split=Split(seed=1, folds=5, fold=2))
    held_out = Split(seed=0, held_out_sites=("Łódź",), blind=True, quarters=2)
    later = Address(run="r", method="m", split=held_out, dropped=1, round=7)
    assert [folded.fit_key, later.fit_key] == [
        "e1c364d8d658b7e6800bb1a87e6df023",
        "adc2a45954179eef2355af8cc101b8c1",
    ]
