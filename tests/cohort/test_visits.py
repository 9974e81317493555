import pytest

from feddose.cohort.people import People
from feddose.cohort.visits import Visits
from feddose.study.records import Participant, UsableScan


def scan(name, session=None, columns=(), **facts):
    row = Participant(name, "A", None, columns=dict(columns), **facts)
    return UsableScan(row, 2.0, name, object(), session)


@pytest.mark.parametrize(
    ("first", "second", "averaged", "apart"),
    [
        ({"mean_fd": 0.1}, {"mean_fd": 0.2}, 1, 1),
        ({"columns": {"run": "1"}}, {"columns": {"run": "2"}}, 1, 1),
        ({"session": "1"}, {"session": "2"}, 1, 2),
        ({"age": 20}, {"age": 21}, 1, 2),
        ({"columns": {"score": "1.0"}}, {"columns": {"score": "1"}}, 1, 1),
        ({"scanner_vendor": "GE"}, {"scanner_vendor": "Siemens"}, 2, 2),
    ],
)
def test_runs_share_a_row_and_a_scanner_belongs_to_a_scan(first, second, averaged, apart):
    people = People.from_scans([scan("a", **first), scan("a", **second), scan("b", **first)])
    for is_apart, rows in (False, averaged), (True, apart):
        visits = Visits.of(people, apart=is_apart)
        assert visits.person.tolist() == [0] * rows + [1]
        assert [len(row.scans) for row in visits.rows.members] == [2 // rows] * rows + [1]
        assert visits.batch.tolist() == ([0, 1, 0] if averaged == 2 else [0] * (rows + 1))


def test_a_column_of_the_formula_tells_even_runs_apart():
    people = People.from_scans([scan("a", columns={"run": run}) for run in "12"])
    assert len(Visits.of(people, ["Run"], apart=True).rows) == 2
