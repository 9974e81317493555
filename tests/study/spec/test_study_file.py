import subprocess
import sys

import pytest

from feddose.core.errors import InputError
from feddose.study.load import load_study
from feddose.study.spec.study_file import parse_settings


def test_a_minimal_study_has_every_default(lab):
    study = load_study(lab.study(ids=None))
    assert (study.name, study.minimum_group) == (lab.folder.name, 5)
    assert study.settings == parse_settings({"reporting": {"case_name": "ASD"}}, source="defaults")
    assert [entry.participant.label for entry in study.entries] == [1, 0, 1, 0]


def test_overrides_are_toml_values_or_else_text(lab):
    overrides = ["training.rounds=10", "model.site_weights=uniform", "privacy.minimum_group = 1"]
    study = load_study(
        lab.study(tables="[training]\nrounds = 3\nbatch_size = 8"), overrides=overrides
    )
    assert (study.settings.training.rounds, study.settings.training.batch_size) == (10, 8)
    assert (study.settings.model.site_weights, study.minimum_group) == ("uniform", 1)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("[conectivity]\nwindow = 30", "Did you mean 'connectivity'"),
        ("[connectivity]\nwindwo = 30", "'connectivity.windwo'. Did you mean 'window'"),
        ("window = 30", r"belongs under \[connectivity\]"),
        ("[training]\nname = 'x'", "belongs above the first"),
        ("[training]\nrounds = 0", "training.rounds is '0'.*greater than or equal to 1"),
        ("[connectivity]\nwindow = inf", "finite"),
        ("training = 3", "must be a table"),
        ("format_version = 2\nnovelty = 1", "format_version is 2.*Upgrade"),
        ("name = ABIDE", "not valid TOML.*line 3"),
        ("name =\xa0'a'", "line 3.*no-break spaces"),
        ("name = " + "[" * 5000, "not valid TOML"),
        ("a" + ".a" * 10**5 + " = 1", "line 3 has a dotted key past the limit"),
        ("[a" + " . 'b.' . \"c\"" * 10**4 + "]", "dotted key past the limit"),
        ("x = { a" + ".1" * 10**5 + " = 1 }", "dotted key past the limit"),
        ("[exclude]\nsex = 'F'", "No rule of that name.*exclude.participants"),
        ("[exclude]\ndiagnosis = 'x'", r"No rule of that name.*exclude under \[diagnosis\]"),
        ("[units]\nage = 'ms'", "units.age is 'ms': give one of years, months"),
        ("[sex]\nfemale = [1]\nmale = ['1.0']", "under both female and male"),
        ("[scans]\nfiles = '*.tsv'", "mark the id's place"),
        ("[scans]\nselect = '9-2'", "count columns from 1"),
        ("[exclude]\nsites = ['AA']", "exclude.sites lists 'AA'.*Did you mean 'A'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_the_file_and_the_cure(lab, tables, message):
    with pytest.raises(InputError, match=f"study.toml: .*{message}"):
        load_study(lab.study(tables=tables))


def test_a_mistake_in_an_override_is_not_blamed_on_the_file():
    tables = {"training": {"rounds": 3}}
    with pytest.raises(InputError, match=r"^--set: .*Did you mean 'rounds'"):
        parse_settings(tables, ["training.round=2"], source="consortium.toml")
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_settings(tables, ["rounds"], source="consortium.toml")
    assert tables == {"training": {"rounds": 3}}


def test_shared_settings_hold_no_path():
    with pytest.raises(InputError, match=r"consortium\.toml: unknown key 'participants'"):
        parse_settings({"participants": "a.tsv"}, source="consortium.toml")


def test_prediction_needs_no_diagnosis_or_site(lab):
    rows = [{key: row[key] for key in ("participant_id", "timeseries", "tr")} for row in lab.rows()]
    path = lab.study(rows, diagnosis="")
    assert {e.participant.label for e in load_study(path, need_diagnosis=False).entries} == {None}
    with pytest.raises(InputError, match=r"no column is named 'site'.*'diagnosis'"):
        load_study(path)


def test_the_case_code_is_never_guessed(lab):
    with pytest.raises(InputError, match=r"say which codes mean a case.*'ASD', 'control'"):
        load_study(lab.study(diagnosis=""))


def test_loading_and_screening_import_no_heavy_library():
    code = (
        "import sys, feddose.study.checks.screen\n"
        "print(*{'torch', 'pandas', 'scipy', 'nibabel'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
