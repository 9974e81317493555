"""Synthetic series that fit the atlas's count, but are not all brain signals."""

import numpy as np
import pytest

from feddose.study.scans.scan import scan_from_array
from feddose.study.scans.signals import signal_notes


def put(values, column):
    values[:, 2] = column
    return values


def motion(units):
    return np.random.default_rng(1).standard_normal((60, 6)).cumsum(axis=0) * units


SPOILT = {
    "a count, a clock or a marker under '2'": lambda x: put(x, np.linspace(1, -1, 60) ** 3),
    "a marker under '2'": lambda x: put(x, np.arange(60) // 30),
    "the global signal under '2'": lambda x: put(x, np.delete(x, 2, axis=1).mean(axis=1)),
    "a copy of another column under '15', '16'": lambda x: np.tile(x[:, :15], 2),
    "its six columns look like head motion": lambda x: motion(0.01),
    "its last six columns look like head motion": lambda x: np.c_[
        x, motion(np.repeat([0.05, 0.001], 3))
    ],
    "transposed": lambda x: x.T,
}


def notes_of(values):
    return signal_notes(scan_from_array(values, tr=2), list(map(str, range(values.shape[1]))))


@pytest.mark.parametrize("words", SPOILT)
def test_what_is_no_brain_signal_is_named(lab, words):
    (note,) = notes_of(SPOILT[words](lab.series(regions=30)))
    assert words in note


def test_labelled_regions_and_regions_like_the_rest_are_no_head_motion(lab):
    values = np.c_[lab.series(), motion(np.repeat([0.05, 0.001], 3))]
    for header, warned in (None, True), ([f"area{n}x" for n in range(1, 13)], False):
        scan = lab.scan(lab.write("a.tsv", lab.text(values, header=header)), ids=range(1, 13))
        assert any("head motion" in note for note in scan.notes) == warned
    smooth = lab.series(volumes=200, regions=60).cumsum(axis=0)
    assert not notes_of((smooth - smooth.mean(axis=0)) / smooth.std(axis=0) / 5 + 0.4)


@pytest.mark.parametrize("regions", [2, 6, 12, 30])
@pytest.mark.parametrize(("scale", "level"), [(1, 0), (0.01, 0), (20, 10_000)])
def test_sound_series_raise_no_doubt_in_any_units(lab, regions, scale, level):
    for seed in range(20):
        values = lab.series(seed, regions=regions)
        assert not notes_of((values - values.mean(axis=0)) * scale + level)
