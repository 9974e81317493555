"""Synthetic folders that can be read in two ways."""

import numpy as np
import pytest

from feddose.core.errors import InputError
from feddose.study.init import init_study
from feddose.study.load import load_study


def write(lab, template, people=range(1, 9), regions=8):
    for n in people:
        name = template.format(n=n, next=n + 1, job=7000 + 13 * n, site="AB"[n % 2])
        lab.write(f"out/{name}", lab.series(list(name.encode()), 12, regions))


def init(lab, **options):
    table = lab.table([{"id": n, "group": "ASD"} for n in range(1, 9)], "people.tsv")
    new = init_study(lab.folder / "out", table, out=lab.folder, tr=2, **options)
    files = [
        (int(e.participant.participant_id), e.file.relative_to(lab.folder / "out").as_posix())
        for e in load_study(new.path, need_diagnosis=False).entries
    ]
    return new, files


@pytest.mark.parametrize(
    "template",
    [
        "clinic-{n:03d}_job-{job}.tsv",
        "{job}_{n}_2024.tsv",
        "sub-{n}_job-{next}.tsv",
        "p{n}_run-{next}.tsv",
        "{job}/{n}/{n}_series.tsv",
        "{site}/cc200/{n}.tsv",
        "{n}/atlas3.tsv",
        "P{n}/cc2/P{n}.tsv",
    ],
)
def test_other_numbers_in_a_name_are_not_the_id(lab, template):
    write(lab, template)
    assert init(lab)[1] == [
        (n, template.format(n=n, next=n + 1, job=7000 + 13 * n, site="AB"[n % 2]))
        for n in range(1, 9)
    ]


@pytest.mark.parametrize("people", [range(1, 9), range(6, 14)])
def test_two_numbers_that_could_be_the_id_are_left_to_the_user(lab, people):
    for job, n in enumerate(people, start=2):
        write(lab, f"clinic-{{n}}_job-{job}.tsv", [n])
    with pytest.raises(
        InputError, match=r"(?s)could be the id.*clinic-\{participant_id\}.*--match"
    ):
        init(lab)
    assert not (lab.folder / "study.toml").exists()
    files = init(lab, match="clinic-{id}_*.tsv")[1]
    assert files[0] == (people[0], f"clinic-{people[0]}_job-2.tsv")


@pytest.mark.parametrize(
    "templates",
    [
        ("raw/{n}.tsv", "clean/{n}.tsv"),
        ("raw3/{n}.tsv", "clean3/{n}.tsv"),
        ("{n}/raw3/{n}.tsv", "{n}/clean3/{n}.tsv"),
        ("{n}/raw/{n}.tsv", "{n}/clean/{n}.tsv"),
        ("{site}/raw/{n}.tsv", "{site}/clean/{n}.tsv"),
        ("{n}_{job}_raw.tsv", "{n}_{job}_clean.tsv"),
        ("{n}_clean100.tsv", "{n}_clean300.tsv"),
    ],
)
def test_sets_that_fit_alike_are_shown_and_never_mixed(lab, templates):
    write(lab, templates[0], range(1, 8)), write(lab, templates[1])
    with pytest.raises(InputError, match=r"(?s)several sets.*8 people.*7 people"):
        init(lab)
    files = init(lab, match="clean300" if "300" in templates[1] else "clean")[1]
    assert [n for n, _ in files] == list(range(1, 9))
    assert not any("raw" in name or "clean100" in name for _, name in files)


@pytest.mark.parametrize("match", ["ses-b", "run-2"])
def test_a_session_or_run_that_was_asked_for_is_the_only_one_taken(lab, match):
    for session, run in "a1", "a2", "b1", "b2":
        write(lab, f"sub-{{n}}_ses-{session}_task-rest_run-{run}_seg-a_timeseries.tsv", [1])
    assert [match in name for _, name in init(lab, match=match)[1]] == [True, True]


def test_folders_that_share_a_copy_are_one_set(lab):
    write(lab, "boys/{n}.tsv", range(1, 6)), write(lab, "children/{n}.tsv", range(6, 9))
    lab.write("out/children/5.tsv", (lab.folder / "out/boys/5.tsv").read_bytes())
    assert [n for n, _ in init(lab)[1]] == list(range(1, 9))


def test_a_scan_in_a_set_passed_over_is_not_called_missing(lab):
    write(lab, "a/{n}.tsv", range(1, 7)), write(lab, "b/{n}.tsv", [6, 7])
    write(lab, "c/unknown.tsv", [0])
    new, files = init(lab)
    assert len(files) == 6
    assert "Left out, having no scan: '8'." in new.notes
    assert "Passed over: b/{participant_id}.tsv (2 people, 12 x 8 values)" in new.notes
    assert any("c/unknown.tsv" in note for note in new.notes)
    assert "leaves out '7'" in new.to_do[-1]


@pytest.mark.parametrize("motion", ["motions/{n}/motions.txt", "rp_{n}.txt", "{n}_motion.tsv"])
def test_motion_is_never_taken_for_regions(lab, motion):
    write(lab, motion, regions=6)
    with pytest.raises(InputError, match="no set of files looks like"):
        init(lab)
    write(lab, "atlas/{n}_confounds.csv", range(1, 5))
    new, files = init(lab)
    assert files[0] == (1, "atlas/1_confounds.csv")
    assert "like nuisance" in new.to_do[-1]
    assert any(note.startswith("Passed over") for note in new.notes)


def test_motion_is_known_by_its_values_whatever_its_name(lab):
    for n in range(1, 9):
        walk = np.random.default_rng(n).standard_normal((60, 6)).cumsum(axis=0)
        lab.write(f"out/params/{n}.txt", walk * np.repeat([0.02, 0.0004], 3))
    write(lab, "atlas/{n}.txt", range(1, 5))
    assert init(lab)[1][0] == (1, "atlas/1.txt")


def test_a_pattern_that_would_take_in_other_files_is_refused(lab):
    write(lab, "{n}_{job}.tsv"), write(lab, "{n}_motion.tsv", regions=6)
    with pytest.raises(InputError, match=r"would also give 1_motion\.tsv to '1'"):
        init(lab)


def test_an_nda_download_is_matched_by_the_column_that_names_the_files(lab):
    rows = [
        "subjectkey\tsrc_subject_id\tinterview_age\tgroup",
        "The global identifier\tThe lab's own identifier\tAge in months\tStudy group",
        *(f"NDAR_INV{n}X\tlab{n}\t{100 + 8 * n}\tASD" for n in (1, 2)),
    ]
    write(lab, "sub-NDARINV{n}X_task-rest_seg-a_stat-mean_timeseries.tsv", [1, 2])
    table = lab.write("subjects.txt", "\n".join(rows))
    new = init_study(lab.folder / "out", table, out=lab.folder, tr=2)
    first = load_study(lab.edit(new.path, ["ASD"], ["TD"])).entries[0]
    assert (first.participant.participant_id, first.participant.age) == ("lab1", 9)
    assert first.file.name.startswith("sub-NDARINV1X")
