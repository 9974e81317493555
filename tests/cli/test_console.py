"""Users' text reaches the terminal as text, in whatever encoding the terminal has."""

import io
import sys

import pytest
import typer

from feddose import cli
from feddose.cli.console import note, progress_bars, say, say_table
from feddose.core.errors import InputError

NAME = "Łódź\x1b]0;x\x07\x9b2J\u202e"


def progress(name):
    with progress_bars() as report:
        report(name, 1, 2)


def refuse(name):
    raise InputError(name)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "ascii"])
@pytest.mark.parametrize(
    "show",
    [say, note, lambda name: say_table([name], [[name]]), progress, refuse, typer.echo, print],
)
def test_no_control_is_obeyed_and_no_letter_crashes(monkeypatch, show, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(cli, "make_app", lambda asked: lambda prog_name: (show(NAME), sys.exit()))
    with pytest.raises(SystemExit):
        cli.main()
    shown = stream.buffer.getvalue().decode(encoding)
    assert r"\x1b]0;x\x07\x9b2J\u202e" in shown
    assert ("Łódź" if encoding == "utf-8" else r"\u0141") in shown
    assert shown.replace("\n", "").isprintable()
