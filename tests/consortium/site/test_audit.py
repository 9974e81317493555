import hashlib
import json

import pytest

from feddose.consortium.site.audit import AuditLog, LogEntry, Parcel
from feddose.core.errors import InputError


def entry(number, event="answered"):
    request, reply = Parcel.of("Ask", b"?" * number), Parcel.of("Reply", b"!" * 10)
    return LogEntry(study="abc", request=request, reply=reply, event=event, outcome=event)


@pytest.fixture
def path(tmp_path):
    log = AuditLog(tmp_path / "audit.jsonl")
    log.create()
    for number in range(5):
        log.append(entry(number, "answered" if number else "refused"))
    return tmp_path / "audit.jsonl"


def test_a_whole_log_verifies_and_describes_each_message(path):
    summary = AuditLog(path).verify()
    assert (summary.entries, summary.bytes_sent, summary.answered) == (5, 50, {"abc": 4})
    described = json.loads(path.read_text().splitlines()[3])["request"]
    assert described == {"type": "Ask", "size": 3, "sha256": hashlib.sha256(b"???").hexdigest()}


def edited(lines, at):
    return [
        line.replace(b'"size":10', b'"size":11') if n == at else line
        for n, line in enumerate(lines)
    ]


@pytest.mark.parametrize(
    "alter",
    [
        lambda lines: edited(lines, 0),
        lambda lines: edited(lines, 2),
        lambda lines: edited(lines, 4),
        lambda lines: lines[:-1],
        lambda lines: lines[1:],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: [lines[1], lines[0], *lines[2:]],
        lambda lines: [*lines, lines[-1]],
        lambda lines: [*lines[:-1], lines[-1][:40]],
        lambda lines: [],
    ],
)
def test_an_edited_or_shortened_log_fails(path, alter):
    path.write_bytes(b"".join(alter(path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(InputError, match="fails verification"):
        AuditLog(path).verify()


def test_a_shortened_log_takes_no_more_entries(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="shortened"):
        AuditLog(path).append(entry(9))


def test_a_crash_between_a_line_and_its_record_loses_nothing(path):
    log, end = AuditLog(path), path.with_suffix(".end.json")
    before = end.read_bytes()
    log.append(entry(5))
    end.write_bytes(before)
    assert log.verify().entries == 6
    log.append(entry(6))
    assert log.verify().entries == 7


def test_a_line_that_a_full_disk_cut_off_is_no_entry(path):
    path.write_bytes(path.read_bytes() + b'{"format_version":1,"prev')
    AuditLog(path).append(entry(5))
    assert AuditLog(path).verify().entries == 6


def test_a_log_that_is_edited_in_use_takes_no_more_entries(path):
    log = AuditLog(path)
    log.append(entry(5))
    (copy := path.with_name("copy")).write_bytes(
        path.read_bytes().replace(b'"size":0', b'"size":9')
    )
    copy.replace(path)
    with pytest.raises(InputError, match="line 2"):
        log.append(entry(6))


@pytest.mark.parametrize(
    ("outcome", "event", "records"),
    [
        ("answered", "answered", ()),
        ("has not approved this study", "refused", ()),
        ("received, to wait for the officer", "received", ()),
        ("approved", "approved", ()),
        ("approved, unsealed, with a ledger", "approved", ("ledger",)),
        ("approved, code confirmed, with consent to exact results", "approved", ("company",)),
        ("withdrawn", "withdrawn", ()),
        ("began a new log, since the one in X fails verification", "began_log", ()),
        ("stated epsilon 3 as spent, at delta 1e-05, with a ledger", "restated", ("ledger",)),
    ],
)
def test_an_entry_of_format_1_gets_its_event_from_its_english(outcome, event, records):
    stored = {"format_version": 1, "request": dict(Parcel.of("Plan", b"")), "outcome": outcome}
    opened = LogEntry.model_validate_json(json.dumps(stored))
    assert (opened.event, opened.records) == (event, records)
