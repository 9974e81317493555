"""The cache of reading gives what reading gives, whatever has changed since."""

import json
import os

import numpy as np
import pytest
from scipy import stats

from feddose.cohort.holding import read_cohort
from feddose.core.errors import InputError
from feddose.study.checks.confounds import _of_category, _of_number
from feddose.study.checks.screen import screen
from feddose.study.load import load_study
from feddose.study.scans import reading
from feddose.study.spec.settings import Groups

HEADER = "\t".join(f"region{at}" for at in "abcdef")


def write_scan(path, seed):
    values = np.random.default_rng(seed).uniform(1, 2, (60, 6))
    np.savetxt(path, values, "%.4f", "\t", header=HEADER, comments="")


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Without a region table, so that the regions are found from the scans too."""
    monkeypatch.setenv("FEDDOSE_CACHE", str(tmp_path / "cache"))
    rows = ["participant_id\tsite\tdiagnosis\ttimeseries"]
    for at in range(3):
        write_scan(tmp_path / f"sub-{at}_timeseries.tsv", at)
        (tmp_path / f"sub-{at}_timeseries.json").write_text('{"RepetitionTime": 2.0}')
        rows.append(f"{at}\tA\t{at % 2}\tsub-{at}_timeseries.tsv")
    (tmp_path / "participants.tsv").write_text("\n".join(rows))
    text = 'participants = "participants.tsv"\n[diagnosis]\ncase = ["1"]\ncontrol = ["0"]'
    (tmp_path / "study.toml").write_text(text)
    return tmp_path / "study.toml"


def read(study, *overrides):
    def whole(scan):
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in vars(scan).items()}

    screening = screen(load_study(study, overrides=overrides), whole)
    return screening.atlas, screening.scans, screening.excluded, screening.warnings


def test_a_second_reading_parses_nothing_and_gives_the_same(study, monkeypatch):
    first = read(study)
    monkeypatch.setattr("feddose.study.scans.readers._read", lambda *_, **__: 1 / 0)
    assert read(study) == first


def other_numbers(folder):
    before = (path := folder / "sub-0_timeseries.tsv").stat()
    write_scan(path, 9)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


CHANGES = {
    "numbers, at the same size and date": other_numbers,
    "its sidecar": lambda at: (at / "sub-0_timeseries.json").write_text('{"RepetitionTime": 2.5}'),
    "a new sidecar": lambda at: (at / "sub-0_bold.json").write_text(json.dumps({"FDMean": 0.3})),
    "a new mask": lambda at: (at / "sub-0_outliers.tsv").write_text("outlier\n1\n" + "0\n" * 59),
    "a setting": lambda at: (at / "study.toml").write_text(
        (at / "study.toml").read_text() + "\n[scans]\ntr = 2.001"
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_that_has_changed_is_taken_for_the_old(study, monkeypatch, change):
    before = read(study)
    CHANGES[change](study.parent)
    after = read(study)
    monkeypatch.setenv("FEDDOSE_CACHE", str(study.parent / "empty"))
    assert before != after == read(study)


def test_a_file_that_changes_while_it_is_read_is_not_stored_as_the_old_one(study, monkeypatch):
    path, honest = study.with_name("sub-0_timeseries.tsv"), reading.read_series
    content = path.read_bytes()

    def changing(*arguments):
        write_scan(path, 9)
        return honest(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(reading, "read_series", changing)
        changed = read(study)
    path.write_bytes(content)
    assert read(study) != changed


def test_a_damaged_or_unwritable_cache_costs_only_time(study, monkeypatch):
    first, entries = read(study), sorted(study.with_name("cache").rglob("*.scan"))
    assert {entry.stat().st_mode & 0o777 for entry in entries} == {0o600}
    contents = [entry.read_bytes() for entry in entries]
    for entry, other in zip(entries, contents[1:] + contents[:1], strict=True):
        entry.write_bytes(other)
    assert read(study) == first
    monkeypatch.setenv("FEDDOSE_CACHE", str(study))
    assert read(study) == first


def test_a_cache_that_is_deleted_in_mid_run_is_named(study):
    people = read_cohort(load_study(study)).people
    for entry in study.with_name("cache").rglob("*.f32"):
        entry.unlink()
    with pytest.raises(InputError, match="was deleted during the run"):
        people.read(1)


@pytest.mark.parametrize("seed", range(5))
def test_the_tests_for_confounds_are_scipys(seed):
    rng = np.random.default_rng(seed)
    labels, values = rng.integers(2, size=40), rng.integers(4, size=40)
    ranked = stats.mannwhitneyu(values[labels == 1], values[labels == 0])
    assert _of_number("", values.tolist(), labels.tolist(), Groups()).p_value == pytest.approx(
        ranked.pvalue
    )
    table = stats.chi2_contingency(stats.contingency.crosstab(values, labels).count, False)
    confound = _of_category("", [*map(str, values)], labels.tolist(), Groups())
    assert confound.p_value == pytest.approx(table.pvalue)


def test_what_is_not_portable_is_computed_here_from_scans_that_workers_read(lab, monkeypatch):
    lab.study(lab.rows(20))
    monkeypatch.setattr("feddose.core.workers._PROCESSES_FROM", 0)
    seen = []
    screen(load_study(lab.folder / "study.toml"), seen.append, jobs=2, portable=False)
    alone = {scan.result.series.tobytes() for scan in lab.screen().scans}
    assert len(seen) == 20 and {scan.series.tobytes() for scan in seen} == alone
