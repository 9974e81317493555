"""The base of a consortium's small versioned files: JSON, or TOML where people edit them.

Some come from strangers, so each is measured before it is read, and its faults are named by key.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import tomli_w
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from feddose.core.errors import InputError
from feddose.core.files import read_object, write_atomically, write_json
from feddose.core.options import Table
from feddose.core.wording import at, quote, refuse
from feddose.study.files import decode, read_bytes
from feddose.study.limits import MEGABYTE, SETTINGS_BYTES
from feddose.study.spec.study_file import parse_toml


class Record(Table):
    """The content of one file, with the version of its format."""

    format_version: int = 1
    #: The latest version that this release reads.
    latest_version: ClassVar[int] = 1
    #: Whether it is stored with a checksum: it is, if nobody edits it and no hash covers it.
    checksummed: ClassVar[bool] = False

    def write(self, path: Path) -> None:
        if path.suffix == ".toml":
            write_atomically(path, tomli_w.dumps(self.model_dump(exclude_none=True)))
        elif self.checksummed:
            write_json(path, self, private=True)
        else:
            write_atomically(path, self.model_dump_json(indent=1))

    def write_new(self, path: Path) -> None:
        require_new(path)
        self.write(path)


Schema = TypeVar("Schema", bound=BaseModel)
SomeRecord = TypeVar("SomeRecord", bound=Record)


def require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists. Choose another name, or move it away first.")


def read_record(path: Path, schema: type[SomeRecord], what: str) -> SomeRecord:
    """Read and check a record. ``what`` names its kind, such as "a site's policy"."""
    return validated(schema, read_fields(path, schema, what), path)


def read_fields(path: Path, schema: type[Record], what: str) -> dict[str, Any]:
    """Read a record's fields, unchecked but for its version and the keys that it must have."""
    fields = read_toml(path, what) if path.suffix == ".toml" else _read_json(path, what)
    require_version(fields, schema.latest_version, path)
    required = {name for name, field in schema.model_fields.items() if field.is_required()}
    if not required <= fields.keys():
        raise InputError(f"{path}: it is not {what}.")
    return fields


def read_toml(path: Path, what: str) -> dict[str, Any]:
    with at(path):
        text = decode(read_bytes(path, SETTINGS_BYTES))
        try:
            return parse_toml(text)
        except InputError as error:
            raise InputError(f"{error} It should be {what}.") from None


def _read_json(path: Path, what: str) -> dict[str, Any]:
    if path.exists() and not (path.is_file() and path.stat().st_size <= SETTINGS_BYTES):
        limit = SETTINGS_BYTES // MEGABYTE
        raise InputError(f"{path}: it is not {what}, which is a file of at most {limit} MB.")
    return read_object(path, what)


def require_version(fields: dict[str, Any], latest: int, path: Path) -> None:
    if not isinstance(version := fields.get("format_version", 1), int):
        raise InputError(f"{path}: format_version is {quote(version)}. Write it as a bare number.")
    if version not in range(1, latest + 1):
        raise InputError(
            f"{path}: this release reads its format_version up to {latest}. Upgrade FedDOSE."
        )


def validated(
    schema: type[Schema], fields: object, source: object = None, within: tuple[str, ...] = ()
) -> Schema:
    """Check ``fields``, which lie under the keys ``within`` in the file ``source``."""
    try:
        with at(str(source)) if source else nullcontext():
            return schema.model_validate(fields)
    except ValidationError as error:
        place = f"{source}: " if source else ""
        refuse([f"{place}{_problem(each, within)}." for each in error.errors()])
        raise


def _problem(detail: ErrorDetails, within: tuple[str, ...]) -> str:
    key = ".".join(map(str, (*within, *detail["loc"])))
    if detail["type"] == "extra_forbidden":
        return f"the key {key} is unknown"
    reason = detail["msg"].removeprefix("Value error, ")
    return f"{key}: {reason}" if key else reason
