"""A row is a visit. All the people are synthetic."""

import pytest

from feddose.cohort.holding import read_cohort
from feddose.cohort.variables import column_of, confound, selected, spelled_out
from feddose.consortium.site.holdings import fingerprint
from feddose.core.errors import InputError
from feddose.core.wording import for_readers
from feddose.federation.describe import Description, _group
from feddose.learning.scoring.results import Protocol
from feddose.study.load import load_study
from feddose.study.spec.settings import Subgroups

MERGED = "several visits (sessions) are averaged"


def visits(lab, values=("ses-a", "ses-b"), folders=None, heading="visit", files="*", **columns):
    """Three people with two visits. Each of ``columns`` has a value for each visit."""
    rows = []
    for person in range(3):
        for at, (value, folder) in enumerate(zip(values, folders or values, strict=True)):
            name = f"in/p{person}/{folder}/run-1.tsv"
            lab.write(name, lab.series(10 * person + at))
            row = {"participant_id": f"p{person}", "site": "A", "diagnosis": "ASD", "tr": 2}
            visit_cells = {key: cells[at] for key, cells in columns.items()}
            rows.append(
                row | {heading: value} | visit_cells | ({} if files else {"timeseries": name})
            )
    pattern = f"scans.files = 'in/{{participant_id}}/{files}/*.tsv'" if files else ""
    return lab.study(rows, pattern)


def chosen(path, *overrides):
    return selected(load_study(path, overrides=overrides))


def folders(study):
    return [entry.file.parent.name for entry in study.entries]


@pytest.mark.parametrize("how", ["scans.visit={{{}='{}'}}", "analysis.only=['{}={}']"])
@pytest.mark.parametrize(
    ("heading", "values", "on_disk", "files"),
    [
        ("session_id", ["ses-baseline", "ses-year2"], None, "ses-*"),
        ("eventname", ["year_1_arm_1", "year_2_arm_1"], ["ses-year1Arm1", "ses-year2Arm1"], "*"),
        ("visit", ["1.0", "2"], ["ses-01", "ses-02"], "**"),
        ("wave", ["V1", "V10"], ["session_1", "session_10"], "*"),
        ("timepoint", ["1", "2"], ["T1", "T2"], "*"),
        ("phase", ["post 2", "post"], ["scan_post_2", "scan_post"], "*"),
        ("month", ["6", "60"], ["m06", "m60"], "m{month}"),
        ("month", ["ses-0", "ses-1"], ["ses-0", "ses-1"], "{month}"),
        ("visit", ["a", "b"], ["x", "y"], None),
    ],
)
def test_choosing_a_visit_chooses_its_scans(lab, how, heading, values, on_disk, files):
    path = visits(lab, values, on_disk, heading, files, age=[9, 11])
    for at in (0, 1):
        study = chosen(path, how.format(heading, values[at]))
        assert folders(study) == [(on_disk or values)[at]] * 3
        assert {entry.participant.age for entry in study.entries} == {[9, 11][at]}
        assert "averaged" not in " ".join(study.warnings)
    assert MERGED in " ".join(chosen(path).warnings)


def test_a_missed_visit_does_not_get_another_s_scan(lab):
    path = visits(lab)
    (lab.folder / "in/p0/ses-a/run-1.tsv").unlink()
    lab.write("in/p1/ses-c/run-1.tsv", lab.series(99))
    study = chosen(path, "scans.visit={visit='ses-a'}")
    assert folders(study) == ["ses-a"] * 2
    assert [(each.participant_id, each.kind) for each in study.excluded] == [("p0", "no scan")]
    assert "in/p1/ses-c/run-1.tsv" in " ".join(study.warnings)


@pytest.mark.parametrize(("values", "on_disk"), [("01", ["ses-1", "ses-2"]), ("ab", "xy")])
def test_files_that_no_row_names_are_not_guessed_at(lab, values, on_disk):
    path = visits(lab, values, on_disk)
    with pytest.raises(InputError, match="'visit' changes between the rows that share a scan"):
        chosen(path, f"analysis.only=['visit={values[1]}']")


def test_a_chosen_visit_is_never_the_mean_of_several_sessions(lab):
    with pytest.raises(InputError, match="all the files of 3 people to be averaged"):
        chosen(visits(lab, "01", ["ses-1", "ses-2"]), "scans.visit={visit='1'}")


def test_files_that_may_be_runs_of_a_chosen_visit_are_warned_of(lab):
    study = chosen(visits(lab, "ab", "xy"), "scans.visit={visit='b'}")
    assert len(study.entries) == 6
    assert "all the files of 3 people to be averaged" in " ".join(study.warnings)


@pytest.mark.parametrize("kept", [1, 2])
@pytest.mark.parametrize(
    ("heading", "cell", "folder", "files"),
    [
        ("session_id", "ses-d{:04}", "ses-d{:04}", "*"),
        ("mr", "ses-d{:04}", "ses-d{:04}", "*"),
        ("visit", "{}", "ses-{:04}", "*"),
        ("session", "2011-{:04}", "ses-2011{:04}", "*"),
        ("visit", "day {}", "scan_day{:04}", "*"),
        ("day", "{}", "d{:04}", "d{day}"),
    ],
)
def test_everybody_may_have_their_own_labels_of_sessions(lab, heading, cell, folder, files, kept):
    rows = []
    for person in range(60):
        days = 3 * person + 1, 3 * person + 700
        for day in days * bool(person):  # The first person's scans are absent.
            lab.write(f"in/p{person}/{folder.format(day)}/scan.tsv", str(day))
        row = {"participant_id": f"p{person}", "site": "A", "diagnosis": "ASD"}
        rows += [row | {heading: cell.format(day), "x": day} for day in days[:kept]]
    study = load_study(lab.study(rows, f"scans.files = 'in/{{participant_id}}/{files}/*.tsv'"))
    assert len(study.entries) == 59 * kept
    assert all(each.file.read_text() == each.participant.columns["x"] for each in study.entries)


def test_averaging_visits_is_a_doubt_only_for_a_model_that_predicts(lab):
    (warning,) = chosen(visits(lab, score=[2, 5], hand="LL")).using(["score", "hand"]).warnings
    assert MERGED in warning and warning.bears_on == "prediction"


def test_sessions_under_one_row_are_warned_of_and_runs_are_not(lab):
    assert MERGED in " ".join(chosen(visits(lab, "aa", ["ses-1", "ses-2"], "arm")).warnings)
    runs = visits(lab, "12", heading="run", files=None, mean_fd=[0.1, 0.3])
    study = chosen(runs, "analysis.adjust_for=['mean_fd']")
    assert not study.warnings
    assert confound(read_cohort(study).people, "mean_fd") == pytest.approx([0.2] * 3)


@pytest.mark.parametrize("files", ["*", None])
def test_a_column_that_changes_is_not_read_from_one_visit(lab, files):
    path = visits(lab, files=files, score=[2, 5], drug=["no", "yes"], hand="Ll")
    study = chosen(path, "analysis.adjust_for=['score']")
    assert "'score' changes between the visits or runs of 3 people" in study.warnings[-1]
    assert "runs of some people" in for_readers(study.warnings[-1:])[0]
    people = read_cohort(study).people
    assert confound(people, "score").tolist() == [3.5] * 3
    assert column_of(people, "hand").places(["L"]).tolist() == [0] * 3
    for read in (
        lambda: confound(people, "drug"),
        lambda: spelled_out(Subgroups(column="score"), people),
    ):
        with pytest.raises(InputError, match="changes between the visits of 3 people"):
            read()
    study = chosen(path, "analysis.only=['drug=yes']")
    assert folders(study) == ["ses-b"] * 3
    assert "only some visits or runs of 3 people" in study.warnings[-1]


def test_sites_are_held_out_by_a_column_of_all_visits_in_any_spelling(lab):
    people = read_cohort(chosen(visits(lab, coil=["32 ch", "32 CH"], magnet=["old", "new"]))).people
    assert _group(people, "A", "Coil") == "32 ch"
    with pytest.raises(InputError, match="2 different values of 'magnet'"):
        _group(people, "A", "magnet")
    sites = {"A": Description(group="GE"), "B": Description(group="ge"), "C": Description()}
    splits = Protocol.of(hold_out_by="vendor").splits(sites)
    assert [split.held_out_sites for _, split in splits] == [("C",), ("A", "B")]


def test_a_site_notices_a_change_in_a_later_visits_row(lab):
    def digest(*scores):
        return fingerprint(read_cohort(chosen(visits(lab, score=scores))).people, ["score"])

    assert digest(1, 1) != digest(1, 2) != digest(1, 3)


def test_rows_that_share_a_scan_must_agree_in_a_column_that_is_used(lab):
    path = visits(lab, "ab", "xx", score=[2, 5])
    with pytest.raises(InputError, match="'p0' has '2', '5'"):
        confound(read_cohort(chosen(path)).people, "score")
    assert len(chosen(path, "analysis.only=['score>1']").entries) == 3


def test_a_missing_value_is_filled_from_another_visit_only_if_it_never_changes(lab):
    path = visits(lab, age=[9, 11], score=[2, 5], hand=["", "L"])
    table = lab.folder / "participants.tsv"
    table.write_text(table.read_text().replace("9\t2\t", "\t\t", 1))
    study = chosen(path, "scans.visit={visit='ses-a'}", "analysis.adjust_for=['score']")
    row = study.entries[0].participant
    assert (row.age, row.columns["score"], row.columns["hand"]) == (None, None, "L")
    assert sum("stays missing" in warning for warning in study.warnings) == 2


def test_a_diagnosis_may_change_at_a_visit_that_is_not_chosen(lab):
    path = visits(lab, diagnosis=["control", "ASD"])
    with pytest.raises(InputError, match="both a case and a control"):
        chosen(path)
    study = chosen(path, "analysis.only=['visit=ses-b']")
    assert [entry.participant.label for entry in study.entries] == [1] * 3
