"""``feddose states`` as a user meets it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import feddose
from feddose import InputError

QUICK = {"states": 3, "permutations": 50, "jobs": 1}


def table(path):
    return pd.read_csv(path, sep="\t")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One scan has a single window, and one network's name is markup."""
    folder = tmp_path_factory.mktemp("states") / "study"
    study = feddose.simulate(folder, sites=3, people_per_site=14, regions=12, states=3, seconds=500)
    np.save(path := folder / "series/synthetic-site01-001.npy", np.load(path)[:34])
    (regions := folder / "regions.tsv").write_text(regions.read_text().replace("Limbic", "<b>$x^$"))
    for path in study, folder / "participants.tsv":
        path.write_text(path.read_text().replace('"case"', '"ASD"').replace("\tcase\t", "\tASD\t"))
    return study


@pytest.fixture(scope="module")
def first(study):
    return feddose.states(study, out := study.parent.with_name("first"), **QUICK), out


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study.parent, tmp_path / "study") / study.name


def test_it_writes_each_persons_rows_and_counts_who_was_too_short(study, first):
    found, out = first
    people, tests = table(out / "people.tsv"), table(out / "tests.tsv")
    assert (found.people, found.too_short, found.tests.people, len(people)) == (41, 1, 41, 123)
    assert table(out / "excluded.tsv").participant_id.tolist() == ["synthetic-site01-001"]
    np.testing.assert_allclose(people.groupby("participant_id").occupancy.sum(), 1)
    exits = people.filter(like="transitions_to_").sum(axis=1)
    np.testing.assert_allclose(people.dwell_seconds, people.exposure_seconds / exits[exits > 0])
    ours, truth = (
        each.pivot(index="participant_id", columns="state", values="occupancy")
        for each in (people, table(study.with_name("truth.tsv")))
    )
    assert np.corrcoef(ours.T, truth.loc[ours.index].T)[:3, 3:].max(axis=1).min() > 0.85
    assert len(tests) == 24 and set(tests.term) == {"diagnosis", "age", "sex", "mean_fd"}
    assert (tests.p_corrected >= tests.p_value).all()
    assert tests.contrast[:3].tolist() == ["ASD - control", "per unit of age", "female - male"]
    assert set(table(out / "figures/groups.tsv").group) == {"ASD", "control"}
    assert np.load(out / "matrices.npy").shape == (3, 12, 12)
    assert (out / "people.tsv").stat().st_mode & 0o077 == 0
    page = (out / "report.html").read_text()
    assert "A few people were left out" in page and "ASD - control" in page


def test_saved_states_give_the_same_people_the_same_rows_in_their_own_windows(
    first, copy, tmp_path
):
    found, out = first
    # The saved networks and windows count, and not the study's.
    regions = table(path := copy.with_name("regions.tsv"))
    regions.assign(network="Other").to_csv(path, sep="\t", index=False)
    again = feddose.states(
        copy, tmp_path / "out", against=out, overrides=["connectivity.window=30"]
    )
    assert (tmp_path / "out/people.tsv").read_text() == (out / "people.tsv").read_text()
    assert again.saved == found.saved and all(each.repeatability > 0.99 for each in again.states)
    with pytest.raises(InputError, match="3 states were saved"):
        feddose.states(copy, tmp_path / "other", against=out, states=4)
    other = feddose.simulate(tmp_path / "wider", sites=1, people_per_site=6, regions=18, states=2)
    with pytest.raises(InputError, match="regions"):
        feddose.states(other, tmp_path / "other", against=out / "states.json", jobs=1)


def test_a_selection_keeps_each_persons_rows_and_a_new_site_is_not_centred_on_it(study, tmp_path):
    def rows(name, **options):
        feddose.states(study, tmp_path / name, formula="", **QUICK, **options)
        return table(tmp_path / name / "people.tsv").set_index(["participant_id", "state"])

    fitted = rows("fit", only=["site!=site03", "sex=M"])
    whole = rows("whole", against=tmp_path / "fit")
    pd.testing.assert_frame_equal(whole.loc[fitted.index], fitted)
    cases = rows("cases", against=tmp_path / "whole", only=["diagnosis=ASD", "site!=site03"])
    pd.testing.assert_frame_equal(whole.loc[cases.index], cases)
    with pytest.raises(InputError, match=r"'site03', and the mean of those with diagnosis=ASD"):
        rows("refused", against=tmp_path / "fit", only=["diagnosis=ASD"])
    with pytest.raises(InputError, match="once without --only"):
        rows("refused", against=tmp_path / "fit", only=["age>9"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 11.0}, "fails its checksum"),
        ({"format_version": 3}, "upgrade feddose"),
        ({"sha256": None}, "has no checksum"),
    ],
)
def test_damaged_states_are_refused(study, first, tmp_path, change, message):
    saved = json.loads((first[1] / "states.json").read_text()) | change
    (tmp_path / "states.json").write_text(json.dumps({k: v for k, v in saved.items() if v}))
    with pytest.raises(InputError, match=message):
        feddose.states(study, tmp_path / "out", against=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 3}, "no private form"),
        ({"overrides": ["scans.kind=correlation"]}, "matrices, which have no dynamics"),
        ({"states": 1}, "states is .*1"),
        ({"formula": "diagnosis + height"}, "height"),
        ({"formula": "diagnosis", "test": ["age"]}, "--test.*'age' is none of the terms"),
        ({"overrides": ["tasks.states.count=3"]}, "unknown key"),
        ({"overrides": ["connectivity.window=300"]}, "long enough for brain states"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(study, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        feddose.states(study, tmp_path / "out", jobs=1, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("kept", "terms"), [(["age", "sex"], "age + sex"), ([], "")])
def test_one_site_with_no_diagnosis_and_no_networks_has_states_too(copy, tmp_path, kept, terms):
    people = table(path := copy.with_name("participants.tsv"))
    people[["participant_id", "timeseries", "tr", *kept]][28:].to_csv(path, sep="\t", index=False)
    copy.write_text('participants = "participants.tsv"\nsite = "A"\n[tasks.states]\nstates = 2')
    found = feddose.states(copy, tmp_path / "out", jobs=1)
    assert (len(found.states), found.tests.formula) == (2, terms)
    assert found.saved.network_names[0] == "Module 1"
    assert "between sites" not in (tmp_path / "out/report.html").read_text()
    assert len(table(tmp_path / "out/tests.tsv")) == 3 * len(kept)


def test_the_command_repeats_the_call_on_two_cores_without_pytorch(
    study, first, run_python, tmp_path
):
    script = "import sys, atexit, feddose.cli as cli\n"
    script += "atexit.register(lambda: print('torch' in sys.modules))\ncli.main()"
    options = "--states", 3, "--permutations", 50, "--jobs", 2
    done = run_python("-c", script, "states", study, "--out", tmp_path / "out", *options)
    assert done.returncode == 0, done.stderr
    assert "vary more than stationary Gaussian noise" in done.stdout
    assert done.stdout.endswith("False\n")
    for name in "people.tsv", "tests.tsv", "states.json":
        assert (tmp_path / "out" / name).read_text() == (first[1] / name).read_text()
    assert "&lt;b&gt;$x^$" in (tmp_path / "out/figures/states.svg").read_text()
