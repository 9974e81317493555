"""Mangled and oversized synthetic files give a message, never a traceback."""

import gzip
import io
import json
import re
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from feddose import check_study
from feddose.study import limits

PIECES = [
    *(bytes([byte]) for byte in b'\t\n\r,;"# .-e0[]={}*/\\\0\xff'),
    b"nan",
    b"1e999",
    b"9" * 30,
]
EDITS = st.lists(
    st.tuples(
        st.one_of(st.integers(0, 200), st.integers(0, 10**4)),
        st.sampled_from([0, 1, 2, 8, 40, 10**6]),
        st.one_of(st.sampled_from(PIECES), st.binary(max_size=4)),
    ),
    min_size=1,
    max_size=4,
)
FILES = [
    "study.toml",
    "participants.tsv",
    "regions.tsv",
    "sub-0_seg-a_timeseries.tsv",
    "sub-0_bold.json",
    "sub-0_outliers.tsv",
    "a.npy",
    "a.mat",
    "a.ptseries.nii",
    "a.netts",
]


@pytest.fixture(scope="module")
def study(module_lab, cifti):
    lab, names = module_lab, [f"area{n}x" for n in range(1, 7)]
    lab.write("sub-0_seg-a_timeseries.tsv", lab.text(lab.series(), header=names))
    lab.write("sub-0_bold.json", '{"RepetitionTime": 2, "FDMean": 0.1, "Manufacturer": "GE"}')
    lab.write("sub-0_outliers.tsv", "framewise_displacement\n1\n" + "0\n" * 59)
    np.save(lab.folder / "a.npy", lab.series(1))
    savemat(lab.folder / "a.mat", {"x": lab.series(2)})
    lab.write("a.ptseries.nii", cifti(lab.series(3), names, 2.0))
    lab.write("a.netts", lab.series(4).T)
    files = [FILES[3], *FILES[6:]]
    rows = [row | {"timeseries": file} for row, file in zip(lab.rows(5), files, strict=True)]
    path = lab.study(rows, "[privacy]\nminimum_group = 1\n[connectivity]\nwindow = 60.0")
    assert check_study(path).problems == []
    return path


#: A problem starts with a file, and then may give a row of it, or the table's row of a scan.
PLACE = re.compile(
    r"(?P<file>/.*?)(, rows? (?P<row>\d+)[^:]*| \(['\"].*?['\"], row (?P<listed>\d+)\))?: ",
    re.DOTALL,
)


def count_lines(path):
    return len(path.read_bytes().splitlines())


def assert_placed(problem, mangled):
    """The problem names a file that can be at fault, and only rows and lines that exist."""
    place = PLACE.match(problem)
    assert place, problem
    file, table = Path(place["file"]), mangled.with_name("participants.tsv")
    if mangled.name not in FILES[:3]:  # The study file and its tables bear on every other file.
        assert mangled.name in problem, problem
    if not file.is_file():  # A mangled path, which the message must call wrong.
        assert mangled.name in FILES[:2], problem
        assert re.search("no such file|a folder|cannot be opened|an image", problem), problem
    if place["row"]:
        assert 1 <= int(place["row"]) <= count_lines(file), problem
    if place["listed"]:
        assert 2 <= int(place["listed"]) <= count_lines(table), problem
    for line in re.findall(r": line (\d+)", problem):
        assert 1 <= int(line) <= count_lines(file), problem


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", FILES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(edits=EDITS)
def test_a_mangled_file_is_read_or_refused_by_place(study, name, edits):
    path = study.with_name(name)
    clean = content = path.read_bytes()
    for place, removed, inserted in edits:
        place %= len(content) + 1
        content = content[:place] + inserted + content[place + removed :]
    path.write_bytes(content)
    try:
        check = check_study(study)
        assert check.problems or check.sites
        for problem in check.problems:
            listed = re.findall(r"^- (.*)", problem, re.MULTILINE)
            for each in listed if re.match(r"\d+ problems:", problem) else [problem]:
                assert_placed(each, path)
    finally:
        path.write_bytes(clean)


CAPPED = """
import json, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from feddose.core.errors import InputError
from feddose.study.scans.readers import read_series
from feddose.study.tables.sheets import read_sheet
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        read_sheet(path, ["id"]) if path.name.startswith("table") else read_series(path)
        messages[path.name] = "accepted"
    except InputError as error:
        messages[path.name] = str(error)
print(json.dumps(messages))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_input_past_each_limit_is_refused_within_two_gigabytes(lab, monkeypatch):
    megabyte = gzip.compress(b"0" * 10**6)
    lab.write("expands.gz", megabyte * 3000)
    with lab.write("large.tsv", "").open("wb") as file:
        file.truncate(10**10)
    lab.write("long.tsv", "3\t4\n" * (limits.VOLUMES + 1))
    lab.write("wide.tsv", ("1\t" * 2001 + "1\n") * 2002)
    lab.write("blank.tsv", "\n" * 10**6)
    with lab.write("claims.npy", "").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    savemat(stream := io.BytesIO(), {})
    packer = zlib.compressobj(1)
    zeros = b"".join(packer.compress(bytes(10**6)) for _ in range(170)) + packer.flush()
    lab.write("expands.mat", stream.getvalue() + np.array([15, len(zeros)], "u4").tobytes() + zeros)
    with h5py.File(stream := io.BytesIO(), "w", userblock_size=512) as file:
        file.create_dataset("x", (10**5, 10**5), "f8", chunks=True)
    lab.write("claims.mat", b"MATLAB 7.3".ljust(512) + stream.getvalue()[512:])
    lab.write("table-long.tsv", "id\n" + "1\n" * (limits.TABLE_ROWS + 1))
    lab.write("table-wide.csv", "id," * 6000 + "\n")
    openpyxl.Workbook().save(book := lab.folder / "table.xlsx")
    with zipfile.ZipFile(book, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("xl/sharedStrings.xml", bytes(limits.TABLE_BYTES))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    messages = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, lab.folder]))
    assert len(messages) == 11
    assert {name: text for name, text in messages.items() if "the limit of" not in text} == {}
