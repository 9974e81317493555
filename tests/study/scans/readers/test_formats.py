"""One synthetic scan, saved as each pipeline and each person would save it."""

import gzip
import io
import json

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from feddose.core.errors import InputError
from feddose.study.scans.reading import read_scan_file
from feddose.study.spec.settings import ConnectivitySettings
from feddose.study.tables.regions import read_atlas

IDS = [10, 11, 26, 49, 101, 102]
NAMES = [f"area{n}x" for n in IDS]


def npy(values):
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def mat5(**variables):
    savemat(stream := io.BytesIO(), variables, do_compression=True)
    return stream.getvalue()


def mat73(**variables):
    with h5py.File(stream := io.BytesIO(), "w", userblock_size=512) as file:

        def put(group, name, item):
            if isinstance(item, dict):
                inner = group.create_group(name)
                return [put(inner, key, value) for key, value in item.items()]
            if isinstance(item, str):
                node = group.create_dataset(name, data=np.array([[ord(c)] for c in item], "u2"))
                node.attrs["MATLAB_class"] = np.bytes_("char")
                return node
            if item.dtype == object:
                refs = file.require_group("#refs#")
                cells = [[put(refs, f"{name}{n}", cell).ref] for n, cell in enumerate(item[0])]
                return group.create_dataset(name, data=cells, dtype=h5py.ref_dtype)
            return group.create_dataset(name, data=item.T)

        for name, item in variables.items():
            put(file, name, item)
    return b"MATLAB 7.3 MAT-file".ljust(512) + stream.getvalue()[512:]


def cells(items):
    array = np.empty((1, len(items)), dtype=object)
    for place, item in enumerate(items):
        array[0, place] = item
    return array


def conn(save, values):
    tissue = np.ones((len(values), 1))
    data = [tissue, tissue * np.ones(16), *values.T[:, :, None], tissue]
    return save(data=cells(data), names=cells(["Grey Matter", "CSF", *NAMES, "Effect of rest"]))


def labelled(lab, labels, values, separator="\t"):
    lines = lab.text(values, separator).splitlines(True)
    return "".join(f"{a}{separator}{b}" for a, b in zip(labels, lines, strict=True))


FORMATS = {
    "ABIDE PCP": lambda lab, x: lab.text(x, header=[f"#{n}" for n in IDS]).replace("\n", "\r\n"),
    "C-PAC": lambda lab, x: "#extracted\n#" + lab.text(x, ",", [f"Mean_{n}" for n in IDS]),
    "3dROIstats": lambda lab, x: (
        "\t".join(["File", "Sub-brick", *(f"Mean_{n}  " for n in IDS)])
        + "\n"
        + labelled(lab, [f"rest.nii.gz\t{t}[?]" for t in range(len(x))], x)
    ),
    "3dROIstats -1Dformat": lambda lab, x: (
        "#File\tSub-brick\n#\t" + lab.text(x, header=[f"Mean_{n}" for n in IDS])
    ),
    "netts": lambda lab, x: lab.text(x.T),
    "netts with ids": lambda lab, x: labelled(lab, IDS[::-1], x.T[::-1]),
    "XCP-D": lambda lab, x: lab.text(x[:, ::-1], header=NAMES[::-1]),
    "HALFpipe, gzipped": lambda lab, x: gzip.compress(lab.text(x).encode()),
    "giga_connectome": lambda lab, x: lab.text(x, header=list("012345")),
    "giga_connectome with ids": lambda lab, x: lab.text(x, header=list(map(str, IDS))),
    "DPABI text": lambda lab, x: "".join("".join(f"  {v:.16e}\t" for v in r) + "\n" for r in x),
    "DPABI": lambda lab, x: mat5(ROISignals=x),
    "DPABI 7.3": lambda lab, x: mat73(ROISignals=x),
    "a MATLAB structure": lambda lab, x: mat5(scan={"bold": x.T, "tr": 2.0}),
    "CONN": lambda lab, x: conn(mat5, x),
    "CONN 7.3": lambda lab, x: conn(mat73, x),
    "FSL": lambda lab, x: lab.text(x, "  ").replace("\n", "  \n"),
    "npy": lambda lab, x: npy(x),
    "npy, regions first": lambda lab, x: npy(x.T.astype(np.float32)),
    "npy, padded": lambda lab, x: npy(np.vstack([x, np.zeros((40, 6))])),
    "pandas": lambda lab, x: pd.DataFrame(x).to_csv(),
    "pandas, regions first": lambda lab, x: pd.DataFrame(x.T).to_csv(),
    "pandas, named rows": lambda lab, x: pd.DataFrame(x.T, index=NAMES).to_csv(),
    "pandas, no header": lambda lab, x: pd.DataFrame(x).to_csv(header=False),
    "R": lambda lab, x: (
        " ".join(f'"V{n}"' for n in range(1, 7))
        + "\n"
        + labelled(lab, [f'"{t + 1}"' for t in range(len(x))], x, " ")
    ),
    "a time column": lambda lab, x: lab.text(
        np.c_[np.arange(len(x)) * 0.72, x], ",", ["time", *NAMES]
    ),
    "decimal commas": lambda lab, x: lab.text(x, ";").replace(".", ","),
    "decimal commas and spaces": lambda lab, x: lab.text(x, " ").replace(".", ","),
    "a title, UTF-16": lambda lab, x: ("Subject 12, run 1\n\n" + lab.text(x)).encode("utf-16"),
    "trailing separators": lambda lab, x: lab.text(x, ",", NAMES).replace("\n", ",,\n\n"),
    "a title above a commented header": lambda lab, x: (
        "Run 1\n" + lab.text(x, header=[f"#{n}" for n in IDS])
    ),
    "no last newline": lambda lab, x: lab.text(x).rstrip(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_scan(lab, name):
    values = lab.series()
    scan = lab.scan(lab.write("scan.dat", FORMATS[name](lab, values)), ids=IDS)
    np.testing.assert_array_equal(scan.series, values)
    assert scan.kept_volumes.all() and scan.present_regions.all()


def test_cifti_gives_the_same_scan_and_its_tr_unless_that_is_the_placeholder(lab, cifti):
    file = lab.write("a.ptseries.nii", cifti(lab.series(), NAMES, 2.5))
    scan = lab.scan(file, tr="n/a", ids=IDS)
    np.testing.assert_array_equal(scan.series, lab.series())
    assert scan.tr == 2.5
    lab.write("a.ptseries.nii", cifti(lab.series(), NAMES, 1.0))
    assert lab.scan(file, tr=2, ids=IDS).tr == 2
    with pytest.raises(InputError, match="no TR"):
        lab.scan(file, tr="n/a", ids=IDS)


@pytest.mark.parametrize("save", [mat5, mat73])
def test_conn_takes_each_subjects_tr_from_the_project(lab, save):
    lab.write("conn_x.mat", save(CONN_x={"Setup": {"RT": np.array([[2.0, 3.0]])}}))
    name = "conn_x/results/preprocessing/ROI_Subject002_Condition000.mat"
    assert lab.scan(lab.write(name, conn(save, lab.series())), tr="n/a", ids=IDS).tr == 3


def test_one_of_several_atlases_is_selected_and_never_trimmed(lab):
    values = lab.series(regions=10)
    file = lab.write("ROISignals_a.mat", mat5(ROISignals=values))
    scan = lab.scan(file, '[scans]\nselect = "3-7, 10"')
    np.testing.assert_array_equal(scan.series, values[:, [2, 3, 4, 5, 6, 9]])
    with pytest.raises(InputError, match=r"60 x 10 values, but the atlas has 6.*scans\.select"):
        lab.scan(file)


def test_one_of_several_matrices_must_be_named(lab):
    file = lab.write("a.mat", mat5(raw=lab.series(1), clean=lab.series(2)))
    np.testing.assert_array_equal(lab.scan(file, 'scans.variable = "clean"').series, lab.series(2))
    with pytest.raises(InputError, match=r"'raw', 'clean'.*variable"):
        lab.scan(file)


@pytest.mark.parametrize(
    ("name", "sidecar", "fields"),
    [
        (
            "sub-1_task-rest_seg-4S_stat-mean",
            "sub-1_task-rest_desc-denoised_bold",
            {"RepetitionTime": 1.25},
        ),
        ("sub-1_task-rest_feature-a_atlas-b", None, {"SamplingFrequency": 1.25}),
        (
            "sub-1_run-1_seg-a_desc-denoiseSimple",
            "sub-1_run-1_desc-denoiseSimple_timeseries",
            {"SamplingFrequency": 0.8},
        ),
    ],
    ids=["XCP-D", "HALFpipe", "giga_connectome"],
)
def test_the_tr_comes_from_each_pipelines_sidecar(lab, name, sidecar, fields):
    lab.write(f"{name}_timeseries.json", '{"SamplingFrequency": "TR"}')
    lab.write(f"{sidecar or name + '_timeseries'}.json", json.dumps(fields))
    lab.write("sub-1_task-other_run-2_desc-denoised_bold.json", '{"RepetitionTime": 3}')
    file = lab.write(f"{name}_timeseries.tsv", lab.series())
    assert lab.scan(file, tr="n/a").tr == 1.25
    with pytest.raises(InputError, match=r"2 in participants\.tsv, row 2; 1\.25 in sub-1_.*json"):
        lab.scan(file, tr=2)


def with_value(values, value):
    values[7, 2] = value
    return values


def with_bad_tag(values):
    savemat(stream := io.BytesIO(), {"x": values})
    content = bytearray(stream.getvalue())
    content[-values.nbytes - 8] = 200
    return bytes(content)


REFUSED = {
    "cut off in a row": (lambda lab, x: lab.text(x)[:-25], "line 60 has 4 values.*cut off"),
    "cut off in a number": (lambda lab, x: lab.text(x)[:-4], "middle of a number.*cut off"),
    "cut off at a separator": (lambda lab, x: lab.text(x).rpartition("\t")[0] + "\t", "cut off"),
    "a cut-off array": (lambda lab, x: npy(x)[:-9], "cut off"),
    "a cut-off MATLAB file": (lambda lab, x: mat5(x=x)[:-9], "cut off"),
    "a MATLAB tag that would crash SciPy": (lambda lab, x: with_bad_tag(x), "unknown type 200"),
    "a cut-off gzip": (lambda lab, x: gzip.compress(lab.text(x).encode())[:-9], "cut off"),
    "a word": (
        lambda lab, x: lab.text(with_value(x, np.nan), gap="#DIV/0!"),
        "line 8, column 3 holds '#DIV/0!'",
    ),
    "a word in the first cell": (
        lambda lab, x: lab.text(x, header=NAMES).replace("\n", "\nabout ", 1),
        "line 2, column 1 holds 'about ",
    ),
    "an error that looks like a comment": (
        lambda lab, x: "#DIV/0!" + lab.text(x)[8:],
        "line 1, column 1 holds '#DIV/0!'",
    ),
    "two files joined": (
        lambda lab, x: lab.text(x, header=[f"#{n}" for n in IDS]) * 2,
        "line 62, column 1 holds '#10'",
    ),
    **{
        f"units under {name}": (
            lambda lab, x, top=top: "\t".join(top) + "\n" + lab.text(x, header=["a.u."] * 6),
            "line 2 holds 'a.u.' under the header, like a row of units",
        )
        for name, top in {
            "names": NAMES,
            "ids": [*map(str, IDS)],
            "a commented header": [f"#{n}" for n in IDS],
        }.items()
    },
    "units that differ": (
        lambda lab, x: "\t".join(NAMES) + "\n" + lab.text(x, header=["%", "-"] * 3),
        "line 2 holds '%', '-' under the header, like a row of units",
    ),
    "units in the first column": (
        lambda lab, x: labelled(lab, [f"{v:.3f} %" for v in x[:, 0]], x),
        "line 1, column 1 holds '.* %'",
    ),
    "a total": (lambda lab, x: labelled(lab, [*["a.nii"] * 59, "Total"], x), "line 60 sums up"),
    "one gap": (lambda lab, x: with_value(x, np.nan), "volume 8, region 3 has no value"),
    "infinity": (lambda lab, x: with_value(x, np.inf), "volume 8, region 3 is infinite"),
    "connectivity": (lambda lab, x: np.corrcoef(x.T), "connectivity matrix, not a time series"),
    "a vector": (lambda lab, x: npy(x.ravel()), "holds 360 values"),
    "a stack of scans": (lambda lab, x: npy(np.stack([x, x])), "2 x 60 x 6.*stack = "),
    "objects": (lambda lab, x: npy(x.astype(object)), "real numbers"),
    "a missing column": (lambda lab, x: x[:, 1:], "60 x 5 values, but the atlas has 6"),
    "a dropped, counted column": (
        lambda lab, x: lab.text(x[:, 1:], header=list("01234")),
        "60 x 5",
    ),
    "another atlas": (lambda lab, x: lab.text(x, header=list("abcdef")), "'a', 'b'.*not among"),
    "a region twice": (lambda lab, x: lab.text(x, header=[NAMES[0]] * 6), "more than once"),
    "a web page": (lambda lab, x: "<html>\n<p>Not found</p>\n</html>\n", "no rows of numbers"),
    "nothing": (lambda lab, x: "", "empty"),
    "an annex pointer": (lambda lab, x: "/annex/objects/MD5E-s1--ab.tsv\n", "datalad get"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_name_and_cause(lab, name):
    make, message = REFUSED[name]
    with pytest.raises(InputError, match=f"scan.dat.*{message}"):
        lab.scan(lab.write("scan.dat", make(lab, lab.series())), ids=IDS)


def test_files_that_are_not_what_they_seem(lab):
    (lab.folder / "link.tsv").symlink_to("../.git/annex/objects/ab/MD5E-s1--ab.tsv")
    lab.write("ROI_Subject001_Session001.mat", conn(mat5, lab.series()))
    for name, message in [
        ("link.tsv", "DataLad"),
        ("absent.tsv", "no such file"),
        ("bold.nii.gz", "feddose extract"),
        ("ROI_Subject001_Session001.mat", "before denoising"),
    ]:
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            lab.scan(name)


def test_a_square_file_is_turned_by_its_smoothness_or_by_the_study(lab):
    values, ids = lab.series(volumes=40, regions=40), range(1, 41)
    for saved in values, values.T:
        np.testing.assert_array_equal(lab.scan(lab.write("a.tsv", saved), ids=ids).series, values)
    noise = np.random.default_rng(0).standard_normal((40, 40))
    file = lab.write("a.npy", npy(noise))
    with pytest.raises(InputError, match="either side could be time"):
        lab.scan(file, ids=ids)
    np.testing.assert_array_equal(lab.scan(file, 'scans.rows = "regions"', ids=ids).series, noise.T)


def test_another_atlas_is_not_turned_round_because_its_length_fits(lab):
    with pytest.raises(InputError, match="rows look like volumes, but it has 35 columns"):
        lab.scan(lab.write("a.tsv", lab.series(volumes=40, regions=35)), ids=range(1, 41))


def test_one_file_is_read_for_prediction(lab):
    lab.study()
    options = {"atlas": read_atlas(lab.folder / "regions.tsv"), "settings": ConnectivitySettings()}
    np.testing.assert_array_equal(
        read_scan_file(lab.folder / "p1.tsv", tr=2, **options).series, lab.series(1)
    )
    for tr, message in (None, "--tr"), (0.5, "too short"), (2000, "milliseconds"):
        with pytest.raises(InputError, match=f"p1.tsv: .*{message}"):
            read_scan_file(lab.folder / "p1.tsv", tr=tr, **options)
