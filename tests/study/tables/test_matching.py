"""Whose synthetic file is whose."""

import pytest

from feddose.study.tables.matching import find_scans, match_ids


def matched(lab, pattern, ids, names):
    for seed, name in enumerate(names):
        lab.write(name, lab.series(seed))
    matches = match_ids(ids, find_scans(lab.folder, pattern, ids))
    return {name: [path.name for path in paths] for name, paths in matches.files.items()}


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        ("sub-{id}*.tsv", {"1": "sub-1_rest.tsv", "12": "sub-12_rest.tsv"}),
        ("*{id}.tsv", {"A1": "x_A1.tsv", "BA1": "x_BA1.tsv"}),
        ("{id}_*.tsv", {"A": "A_rest.tsv", "A_1": "A_1_rest.tsv"}),
        ("*_{id}.tsv", {"UM_1": "x_UM_1.tsv", "1": "x_1.tsv"}),
        ("sub-{id}.tsv", {"NDAR_INV1": "sub-NDARINV1.tsv", "01-002": "sub-01002.tsv"}),
    ],
)
def test_each_person_gets_the_file_with_their_whole_id(lab, pattern, owners):
    files = matched(lab, pattern, list(owners), owners.values())
    assert files == {name: [file] for name, file in owners.items()}


def test_punctuation_never_gives_a_file_to_another_person(lab):
    assert matched(lab, "{id}.tsv", ["1-12"], ["11-2.tsv"]) == {}
    assert match_ids(["1-12", "11-2"], {"112": []}).collisions


def test_an_unnumbered_file_is_dropped_only_if_it_is_the_runs_again(lab):
    runs = ["1_run-1_x.tsv", "1_run-2_x.tsv"]
    assert len(matched(lab, "{id}_*x.tsv", ["1"], [*runs, "1_x.tsv"])["1"]) == 3
    lab.write("1_x.tsv", lab.series(volumes=120))
    assert matched(lab, "{id}_*x.tsv", ["1"], []) == {"1": runs}
