"""Synthetic files whose columns are not all regions, or whose labels could mislead."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from feddose.core.errors import InputError
from feddose.study.records import Atlas
from feddose.study.scans.align import Aligner
from feddose.study.scans.in_memory import series_of
from feddose.study.spec.schema import Scans

NAMES = [f"area{n}x" for n in range(1, 7)]
CLOCK = np.round(np.arange(60) * 0.8133, 2)


def afni(lab, values, header):
    rows = lab.text(values).splitlines()
    lines = [f"rest.nii\t{t}[?]\t{row}" for t, row in enumerate(rows)]
    return "\n".join(["\t".join(["File", "Sub-brick", *header]), *lines, ""])


def one_d_format(lab, values, header):
    rows = lab.text(values).splitlines()
    lines = [f"#rest.nii\t{t}[?]\n\t\t\t{row}" for t, row in enumerate(rows)]
    return "\n".join(["#File\tSub-brick", "\t\t#\t" + "  \t".join(header), *lines, ""])


def beside(values, others):
    return np.stack([values, others], axis=2).reshape(len(values), -1)


def each(*patterns):
    return [pattern.format(name) for name in NAMES for pattern in patterns]


FILES = {
    "-1Dformat": lambda lab, x: one_d_format(lab, x, [f"Mean_{n}" for n in range(1, 7)]),
    "-1Dformat with names": lambda lab, x: one_d_format(lab, x, each("Mean_{}")),
    "-nzmean": lambda lab, x: afni(lab, beside(x, x + 1), each("Mean_{}", "NZMean_{}")),
    "-nomeanout": lambda lab, x: afni(lab, beside(x**2, x), each("NZcount_{}", "NZMean_{}")),
    "a suffix": lambda lab, x: lab.text(beside(x**2, x), header=each("{}_std", "{}_mean")),
    "a bare mean": lambda lab, x: lab.text(beside(x, x**2), header=each("{}", "{}_sd")),
    "XCP-D's hash": lambda lab, x: lab.text(x, header=each("{}_hash-0a1b2c3d+4e5f6a7b")),
    "confounds": lambda lab, x: lab.text(
        np.c_[x[:, :2] ** 2, x, x[:, 0] ** 3], header=["GlobSig", "csf", *NAMES, "rot_x_power2"]
    ),
    "a rounded clock last": lambda lab, x: lab.text(np.c_[x, CLOCK]),
    "a count within": lambda lab, x: lab.text(np.insert(x, 3, np.arange(60), axis=1)),
    "a clock by any name": lambda lab, x: lab.text(np.c_[x, CLOCK], header=[*NAMES, "Zeit"]),
    "places with a point": lambda lab, x: lab.text(np.vstack([np.arange(6), x])),
    "an index saved twice": lambda lab, x: pd.DataFrame(x).reset_index().to_csv(),
}


@pytest.mark.parametrize("ids", [range(1, 7), None], ids=["table", "no table"])
@pytest.mark.parametrize("name", FILES)
def test_only_the_regions_means_are_read(lab, name, ids):
    scan = lab.scan(lab.write("a.1D", FILES[name](lab, lab.series())), ids=ids)
    np.testing.assert_array_equal(scan.series, lab.series())
    assert not scan.seams


def test_what_is_left_out_is_named(lab):
    lab.scan(lab.write("a.tsv", FILES["confounds"](lab, lab.series())))
    assert "left out: 'GlobSig', 'csf', 'rot_x_power2'" in lab.screen().warnings[0]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (each("Sigma_{}"), "another statistic than the mean"),
        ([f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"], "head motion"),
    ],
)
@pytest.mark.parametrize("ids", [range(1, 7), None])
def test_a_file_without_regions_is_refused(lab, header, cause, ids):
    with pytest.raises(InputError, match=cause):
        lab.scan(lab.write("a.tsv", lab.text(lab.series(), header=header)), ids=ids)


def test_a_nuisance_signal_that_the_table_lists_stays_with_a_warning(lab):
    names = ["CSF", *NAMES[1:]]
    lab.scan(lab.write("a.tsv", lab.text(lab.series(), header=names[::-1])), ids=None)
    lab.table([{"id": n, "name": name} for n, name in enumerate(names, 1)], "regions.tsv")
    study = lab.folder / "study.toml"
    study.write_text('regions = "regions.tsv"\n' + study.read_text())
    np.testing.assert_array_equal(lab.screen().scans[0].result.series, lab.series()[:, ::-1])
    assert "The atlas lists 'CSF'" in lab.screen().warnings[0]


def test_a_header_from_zero_gives_places_and_never_ids(lab):
    values = lab.series(regions=12)
    file = lab.write("a.csv", pd.DataFrame(values).to_csv(index=False))
    with pytest.raises(InputError, match="60 x 12 values, but the atlas has 13"):
        lab.scan(file, ids=range(13))
    np.testing.assert_array_equal(lab.scan(file, ids=range(11, -1, -1)).series, values)
    selected = lab.scan(file, 'scans.select = "3-8"', ids=range(7, 1, -1))
    np.testing.assert_array_equal(selected.series, values[:, 2:8])


@pytest.mark.parametrize("labels", ["012345", "123456", [f"ROI_{n}" for n in range(1, 7)]])
def test_moved_counting_labels_are_put_back_for_an_atlas_without_names(lab, labels):
    moved = pd.DataFrame(lab.series(), columns=list(labels)).iloc[:, [3, 1, 2, 0, 5, 4]]
    aligned = Aligner(Atlas.numbered(6)).align(series_of(moved), Scans())
    np.testing.assert_array_equal(aligned, lab.series())


def test_repeated_names_match_in_the_tables_order_alone(lab):
    names = ["a", "b", "c", "b", "d", "a"]
    lab.scan(lab.write("a.tsv", lab.series()))
    lab.table([{"id": n, "name": name} for n, name in enumerate(names, 1)], "regions.tsv")
    lab.write("a.tsv", lab.text(lab.series(), header=names))
    np.testing.assert_array_equal(lab.screen().scans[0].result.series, lab.series())
    lab.write("a.tsv", lab.text(lab.series(), header=sorted(names)))
    with pytest.raises(InputError, match="more than once"):
        lab.screen()


@pytest.mark.parametrize("ids", [range(1, 25), None])
@pytest.mark.parametrize("turned", [False, True])
def test_time_is_found_before_regions_are_selected(lab, ids, turned):
    values = lab.series(volumes=70, regions=30)
    file = lab.write("a.netts", values.T if turned else values)
    scan = lab.scan(file, 'scans.select = "1-24"', ids=ids)
    np.testing.assert_array_equal(scan.series, values[:, :24])
    with pytest.raises(InputError, match=r"30 regions, but scans\.select asks for 50"):
        lab.scan(file, 'scans.select = "27-50"', ids=ids)


def test_a_selection_from_noise_needs_the_way_round(lab):
    file = lab.write("a.netts", np.random.default_rng(0).standard_normal((40, 70)))
    with pytest.raises(InputError, match="either side could be time"):
        lab.scan(file, 'scans.select = "1-6"')


def test_conns_networks_are_read_only_where_the_table_lists_them(lab):
    values = lab.series(regions=9)
    names = [f"networks.DefaultMode.N{n} (1,5,-3)" for n in "abc"] + each("atlas.{}")
    data = np.empty((1, 9), dtype=object)
    data[0] = list(values.T[:, :, None])
    savemat(lab.folder / "a.mat", {"data": data, "names": np.array([names], dtype=object)})
    np.testing.assert_array_equal(lab.scan("a.mat", ids=None).series, values[:, 3:])
    for count in 3, 9:
        np.testing.assert_array_equal(
            lab.scan("a.mat", ids=names[:count]).series, values[:, :count]
        )
