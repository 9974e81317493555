"""One synthetic file with everybody's scans, in each form that MATLAB and NumPy give it."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from feddose.core.errors import InputError
from feddose.study.checks import screen
from feddose.study.init import init_study
from feddose.study.load import load_study

PEOPLE = 8
IDS = [f"p{n}" for n in (7, 3, 5, 1, 8, 2, 6, 4)]


def cells(items, shape=(-1, 1)):
    array = np.empty(len(items), dtype=object)
    for place, item in enumerate(items):
        array[place] = item
    return array.reshape(shape)


def save(path, content):
    if path.suffix == ".mat":
        savemat(path, content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        np.savez(path, *content) if isinstance(content, list) else np.savez(path, **content)


def study(lab, name, content, kind="series", ids=IDS, more="", regions=range(1, 7)):
    save(lab.folder / name, content)
    rows = [{"participant_id": name, "site": "A", "diagnosis": "ASD", "tr": 2} for name in ids]
    return lab.study(rows, f'[scans]\nstack = "{name}"\nkind = "{kind}"\n{more}', regions)


def scans_of(lab, kind="series", regions=6):
    series = [lab.series(n, regions=regions) for n in range(PEOPLE)]
    return series if kind == "series" else [np.corrcoef(each.T) for each in series]


def assert_in_order(screening, expected, ids=IDS):
    read = {s.participant.participant_id: s.result for s in screening.scans}
    assert read.keys() == set(ids)
    for name, values in zip(ids, expected, strict=True):
        scan = read[name]
        np.testing.assert_allclose(scan.series if scan.matrix is None else scan.matrix, values)


FORMS = {
    "MATLAB, people last": ("s.mat", lambda x: {"all": np.stack(x, 2), "age": np.ones(PEOPLE)}),
    "MATLAB, people first": ("s.mat", lambda x: {"group": {"all": np.stack(x)}}),
    "a column of cells": ("s.mat", lambda x: {"all": cells(x)}),
    "a row of cells, turned": ("s.mat", lambda x: {"all": cells([v.T for v in x], (1, -1))}),
    "structures": (
        "s.mat",
        lambda x: {"s": np.array([*zip(x, IDS, strict=True)], [("scan", "O"), ("id", "O")])},
    ),
    "its own ids": ("s.mat", lambda x: {"all": np.stack(x[::-1], 2), "subjects": cells(IDS[::-1])}),
    "npy, people first": ("s.npy", np.stack),
    "npy, people last": ("s.npy", lambda x: np.stack(x, 2)),
    "npz with ids": ("s.npz", lambda x: {"fc": np.stack(x[::-1]), "ids": IDS[::-1]}),
    "npz of arrays": ("s.npz", list),
    "npz by id": ("s.npz", lambda x: dict(zip(IDS[::-1], x[::-1], strict=True))),
}


@pytest.mark.parametrize("kind", ["series", "correlation"])
@pytest.mark.parametrize("form", FORMS)
def test_each_row_gets_its_own_scan(lab, form, kind):
    name, pack = FORMS[form]
    scans = scans_of(lab, kind)
    for regions in range(1, 7), None:
        assert_in_order(lab.screen(study(lab, name, pack(scans), kind, regions=regions)), scans)


@pytest.mark.parametrize("in_cells", [False, True])
def test_matlabs_hdf5_files_list_their_sides_backwards(lab, in_cells):
    scans = scans_of(lab)
    path = study(lab, "s.mat", {})
    with h5py.File(lab.folder / "s.mat", "w", userblock_size=512) as file:
        refs = [file.create_dataset(f"#refs#/{n}", data=x.T).ref for n, x in enumerate(scans)]
        content = {"data": [refs], "dtype": h5py.ref_dtype}
        file.create_dataset("all", **(content if in_cells else {"data": np.stack(scans, 2).T}))
    with (lab.folder / "s.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_in_order(lab.screen(path), scans)


def test_conns_matrices_of_all_subjects_are_a_stack(lab):
    scans, names = scans_of(lab, "correlation"), [f"area{n}x" for n in range(6, 0, -1)]
    z = np.arctanh(np.stack(scans, 2)[::-1, ::-1] - np.eye(6)[:, :, None])
    z = np.concatenate([z, np.ones((6, 1, PEOPLE))], axis=1)
    content = {"Z": z, "SE": z * 0, "names": cells(names), "names2": cells([*names, "CSF"])}
    assert_in_order(lab.screen(study(lab, "results.mat", content, "fisher-z")), scans)


@pytest.mark.parametrize("axis", [0, 2])
def test_as_many_people_as_regions_are_told_by_symmetry(lab, axis):
    scans = scans_of(lab, "correlation", PEOPLE)
    path = study(lab, "s.npy", np.stack(scans, axis), "correlation", regions=None)
    assert_in_order(lab.screen(path), scans)


@pytest.mark.parametrize("kind", ["series", "correlation"])
@pytest.mark.parametrize("form", ["MATLAB, people last", "a column of cells", "npy, people first"])
def test_a_wrong_count_is_an_error(lab, form, kind):
    name, pack = FORMS[form]
    with pytest.raises(InputError, match=rf"{name}: it holds.*8.* the table has 7 rows"):
        lab.screen(study(lab, name, pack(scans_of(lab, kind)), kind, IDS[:7]))


def test_an_exclusion_or_an_empty_cell_shifts_nobody(lab):
    scans = scans_of(lab)
    content = {"all": cells([*scans[:2], np.zeros((0, 0)), *scans[3:]])}
    screening = lab.screen(study(lab, "s.mat", content, more='[exclude]\nparticipants = ["p7"]'))
    assert_in_order(screening, [scans[1], *scans[3:]], [IDS[1], *IDS[3:]])
    assert {each.participant_id for each in screening.excluded} == {"p7", "p5"}


def test_cells_of_people_by_visits_follow_the_tables_ids(lab):
    scans = scans_of(lab)
    content = {"BOLD": cells(scans, (4, 2))}
    for ids in np.repeat(list("abcd"), 2), list("abcd") * 2:
        read = lab.screen(study(lab, "s.mat", content, ids=ids)).scans
        np.testing.assert_array_equal([scan.result.series for scan in read], scans)
    for ids, cause in (IDS, "its rows or its columns"), (IDS[:4], "4 x 2 scans.*4 rows"):
        with pytest.raises(InputError, match=cause):
            lab.screen(study(lab, "s.mat", content, ids=ids))


def test_the_file_is_read_once_and_each_layer_is_cached_apart(lab, monkeypatch):
    scans, calls, honest = scans_of(lab), [], screen.read_stack
    monkeypatch.setattr(screen, "read_stack", lambda *given: calls.append(1) or honest(*given))
    before = lab.screen(study(lab, "s.npy", np.stack(scans), regions=None)).cached
    assert (len(calls), len(set(before))) == (1, 2 * PEOPLE)
    scans[3] = lab.series(99)
    after = lab.screen(study(lab, "s.npy", np.stack(scans), regions=None))
    assert len(set(after.cached) - set(before)) == 2
    assert_in_order(after, scans)


def test_a_layer_can_be_read_again_to_be_shown(lab):
    scans = scans_of(lab)
    loaded = load_study(study(lab, "s.npy", np.stack(scans)))
    scan, reading, _ = screen.survey(loaded, id).reread(0, loaded.schema.scans)
    np.testing.assert_array_equal([scan.series, reading.values], [scans[IDS.index("p1")]] * 2)


def test_init_proposes_a_stack_and_leaves_its_order_to_be_confirmed(lab):
    scans = scans_of(lab, "correlation")
    table = lab.table([{"id": name, "group": "ASD"} for name in IDS], "people.tsv")
    file = lab.write("stack/all_mats.mat", "")
    save(file, {"all": np.stack(scans, 2)})
    new = init_study(file.parent, table, out=lab.folder)
    assert "order of the table's rows" in new.to_do[-1]
    with pytest.raises(InputError):
        lab.screen(lab.edit(new.path, ["ASD"], ["TD"]))
    new.path.write_text(new.path.read_text().replace("# stack =", "stack ="))
    assert_in_order(lab.screen(), scans)
    save(file, FORMS["its own ids"][1](scans))
    named = init_study(file, table, out=lab.folder / "named.toml")
    assert_in_order(lab.screen(lab.edit(named.path, ["ASD"], ["TD"])), scans)
    save(file, {"all": np.stack(scans[1:], 2)})
    with pytest.raises(InputError, match="holds 7 scans, but the table has 8 rows"):
        init_study(file.parent, table, out=lab.folder / "short.toml")
