"""Participants tables as people save and type them. All are synthetic."""

import re

import openpyxl
import pytest

from feddose.core.errors import InputError
from feddose.study.load import load_study


def people(path):
    return [entry.participant for entry in load_study(path).entries]


def facts(path):
    return [(p.participant_id, p.site, p.label, p.age, p.sex) for p in people(path)]


SAVED_AS = {
    "commas": lambda t: t.replace("\t", ","),
    "semicolons and decimal commas": lambda t: t.replace("\t", ";").replace(".5", ",5"),
    "quoted": lambda t: re.sub(r"[^\t\n]+", r'"\g<0>"', t).replace("\t", ","),
    "aligned with spaces": lambda t: t.replace("\t", "   "),
    "BOM": lambda t: t.encode("utf-8-sig"),
    "Latin-1": lambda t: t.encode("latin-1"),
    "UTF-16": lambda t: t.encode("utf-16"),
    "CRLF": lambda t: t.replace("\n", "\r\n"),
    "bare CR": lambda t: t.replace("\n", "\r"),
    "title": lambda t: "Cohort, by site; exported 2024\n\n" + t,
    "Excel's separator line": lambda t: "sep=;\n" + t.replace("\t", ";"),
    "empty rows and columns": lambda t: t.replace("\n", "\t\t\n\t\t\n"),
    "padded": lambda t: t.replace("\t", " \t\xa0"),
    "headings in capitals": lambda t: t.replace("participant_id", "Participant ID").replace(
        "age", "AGE "
    ),
    "codes in other cases": lambda t: t.replace("ASD", "asd").replace("\tF", "\tfemale"),
    "a heading with a standard word in it": lambda t: t.replace("\n", "\t7\n").replace(
        "\t7", "\tfull scale IQ", 1
    ),
    "rows reversed": lambda t: "".join(t.splitlines(True)[:1] + t.splitlines(True)[:0:-1]),
    "joined to itself": lambda t: t + t,
    "Windows paths": lambda t: t.replace("\tp", "\t.\\p"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_saved_otherwise_gives_the_clean_result(lab, form):
    path = lab.study([row | {"site": "Zürich"} for row in lab.rows()])
    clean = facts(path)
    assert clean[0] == ("p0", "Zürich", 1, 10.5, "F")
    lab.write("participants.tsv", SAVED_AS[form]((lab.folder / "participants.tsv").read_text()))
    assert facts(path) == clean
    assert all(entry.file.is_file() for entry in load_study(path).entries)


@pytest.mark.parametrize(("site", "encoding"), [("Москва", "utf-8"), ("É", "cp1252")])
def test_a_short_name_keeps_its_letters(lab, site, encoding):
    path = lab.study([row | {"site": site} for row in lab.rows()])
    lab.write("participants.tsv", (lab.folder / "participants.tsv").read_text().encode(encoding))
    assert {person.site for person in people(path)} == {site}


def test_a_workbook_is_read_from_the_sheet_that_holds_the_table(lab):
    rows = lab.rows()
    clean = facts(path := lab.study(rows))
    book = openpyxl.Workbook()
    book.active.append(["Notes on the cohort"])
    sheet = book.create_sheet()
    for line in [["Cohort"], [], list(rows[0]), *(list(row.values()) for row in rows)]:
        sheet.append(line)
    book.save(lab.folder / "participants.tsv")
    assert facts(path) == clean
    book.copy_worksheet(sheet)
    book.save(lab.folder / "participants.tsv")
    with pytest.raises(InputError, match="could each be the table"):
        load_study(path)


@pytest.mark.parametrize(
    ("cell", "age"), [("-9999", None), ("-999.0", None), ("N/A", None), ("", None), ("89+", 89)]
)
def test_codes_for_a_gap_are_never_numbers(lab, cell, age):
    assert people(lab.study([lab.rows()[0] | {"age": cell}]))[0].age == age


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": "150"}, "row 3: age is '150'.*years"),
        ({"age": "1_0"}, "row 3: age is '1_0'"),
        ({"tr": "-2"}, "row 3: tr is '-2'"),
        ({"sex": "1"}, r"row 3: sex is '1'.*\[sex\]"),
        ({"diagnosis": "pending"}, "row 3: the diagnosis 'pending'.*exclude"),
        ({"diagnosis": ""}, "row 3: the diagnosis 'n/a'"),
        ({"site": ""}, "row 3: site is empty"),
        ({"participant_id": "p0"}, "rows 2 and 3: 'p0' is both a case and a control"),
        ({"participant_id": "P0", "site": "B"}, "is at two sites.*put the site before each id"),
        ({"sex": "M\textra"}, "row 3: 8 cells under a header of 7"),
        ({"site": '"A'}, "row 3 has a quotation mark"),
    ],
)
def test_a_bad_cell_is_refused_by_row(lab, change, message):
    rows = lab.rows()
    rows[1] |= change
    with pytest.raises(InputError, match=f"participants.tsv.*{message}"):
        load_study(lab.study(rows))


def test_a_table_cut_off_in_a_row_is_refused_by_name(lab):
    path = lab.study()
    lab.write("participants.tsv", (lab.folder / "participants.tsv").read_text()[:-12])
    with pytest.raises(InputError, match=r"participants\.tsv, row 5: .*cut off"):
        load_study(path)


def test_own_columns_and_number_codes(lab):
    rows = [
        {"ID": n, "DX": dx, "Gender": sex, "timeseries": file, "age": "young"}
        for n, (dx, sex, file) in enumerate(
            [("0", 0, "a"), ("3.0", 1, "b"), ("Pending", 1, "c"), ("1", 0, "no_filename")]
        )
    ]
    tables = """site = "Lab"
        columns = { participant_id = "ID", diagnosis = "DX", sex = "Gender", age = "" }
        sex = { female = 0, male = 1 }
        diagnosis = { case = [1, 2, 3], control = [0], exclude = ["pending"] }"""
    path = lab.study(rows, tables, diagnosis="")
    assert facts(path) == [("0", "Lab", 0, None, "F"), ("1", "Lab", 1, None, "M")]
    assert [item.kind for item in load_study(path).excluded] == ["excluded diagnosis", "no scan"]


def test_a_site_in_two_letter_cases_is_one_site(lab):
    rows = [
        row | {"site": site} for row, site in zip(lab.rows(3), ["NYU", "nyu", "NYU"], strict=True)
    ]
    assert {person.site for person in people(lab.study(rows))} == {"NYU"}


def by_pattern(lab, ids, on_disk):
    for name in on_disk:
        lab.write(f"out/sub-{name}/sub-{name}_run-1.tsv", lab.series())
    rows = [{"participant_id": name, "site": "A", "diagnosis": "ASD"} for name in ids]
    return load_study(lab.study(rows, '[scans]\nfiles = "out/**/sub-{participant_id}_*.tsv"'))


def test_an_id_spelt_otherwise_on_disk_is_matched_and_said_so(lab):
    study = by_pattern(lab, ["10042", "sub-7", "8"], ["0010042", "7", "9"])
    assert [e.file.name for e in study.entries] == ["sub-0010042_run-1.tsv", "sub-7_run-1.tsv"]
    assert "'10042' and '0010042'" in study.warnings[0]
    assert "sub-9_run-1.tsv" in study.warnings[1]
    assert [(item.participant_id, item.kind) for item in study.excluded] == [("8", "no scan")]


@pytest.mark.parametrize(("ids", "on_disk"), [(["42"], ["042", "0042"]), (["42", "042"], ["0042"])])
def test_ids_that_collide_are_refused(lab, ids, on_disk):
    with pytest.raises(InputError, match="whose scan is whose is unclear"):
        by_pattern(lab, ids, on_disk)


def test_ids_that_differ_in_zeros_on_both_sides_stay_apart(lab):
    study = by_pattern(lab, ["1", "01"], ["1", "01"])
    assert [entry.file.parent.name for entry in study.entries] == ["sub-01", "sub-1"]


def stacked(lab, rows, tables=""):
    rows = [{key: row[key] for key in row if key != "timeseries"} for row in rows]
    return lab.study(rows, f'scans.stack = "all.mat"\n{tables}')


def test_each_row_keeps_its_place_in_a_stack(lab):
    p0, p1, p2, p3 = lab.rows()
    study = load_study(stacked(lab, [p3, p1, p0, p0, p2], 'exclude.participants = ["p1"]'))
    layers = [(entry.participant.participant_id, entry.layer) for entry in study.entries]
    assert layers == [("p0", (2, 5)), ("p0", (3, 5)), ("p2", (4, 5)), ("p3", (0, 5))]
    assert {entry.file for entry in study.entries} == {lab.folder / "all.mat"}
    assert not study.warnings


@pytest.mark.parametrize("row", ["", "\t\t\t\t\t", "# p9 withdrew"])
def test_a_stack_is_refused_where_a_row_names_nobody(lab, row):
    path = stacked(lab, lab.rows())
    table = lab.folder / "participants.tsv"
    table.write_text(table.read_text().replace("p2\t", f"{row}\np2\t"))
    with pytest.raises(InputError, match="row 4: it names nobody"):
        load_study(path)


@pytest.mark.parametrize("name", ["p1.tsv", "p1*", "./p1.*", "{folder}/p1.tsv"])
def test_a_single_scan_is_left_out_by_its_name(lab, name):
    rows = lab.rows()
    rows[1] = rows[0] | {"timeseries": "p1.tsv"}
    name = name.format(folder=lab.folder.name)
    study = load_study(lab.study(rows, f'exclude.scans = ["{name}", "p3.tsv"]'))
    assert [entry.file.name for entry in study.entries] == ["p0.tsv", "p2.tsv"]
    assert [(each.participant_id, each.reason[:13]) for each in study.excluded] == [
        ("p0", "only the scan"),
        ("p3", "p3.tsv is und"),
    ]
    with pytest.raises(InputError, match=r"'1\.tsv', which matches no scan.*'p1\.tsv'"):
        load_study(lab.study(rows, 'exclude.scans = ["1.tsv"]'))


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ("", ["scanner", "DeviceSerialNumber"]),
        ('columns.scanner = "Room"', ["room"]),
        ('columns.scanner = ""', []),
        ('columns.site = "scanner"', ["DeviceSerialNumber"]),
    ],
)
def test_further_columns_name_the_scanner_and_keep_their_headings(lab, tables, expected):
    more = {"scanner": "Trio", "DeviceSerialNumber": "12", "room": "east", "scanner_noise": "3"}
    study = load_study(lab.study([row | more for row in lab.rows()], tables))
    assert [each.name for each in study.columns if each.role == "scanner"] == expected
    assert all(study.entries[0].participant.columns[name] == more[name] for name in expected)
