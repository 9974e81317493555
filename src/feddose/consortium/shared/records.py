"""The small versioned files of a consortium: JSON, or TOML where people edit them."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import tomli_w
from pydantic import BaseModel, ValidationError

from feddose.core.errors import InputError
from feddose.core.files import verified, write_atomically, write_json
from feddose.core.options import Table
from feddose.core.wording import at, quote, refuse
from feddose.study.files import decode, read_bytes
from feddose.study.limits import SETTINGS_BYTES
from feddose.study.spec.study_file import parse_toml

Schema = TypeVar("Schema", bound=BaseModel)


class Record(Table):
    format_version: int = 1
    #: The latest version that this release reads.
    latest_version: ClassVar[int] = 1
    #: For a record that nobody edits, and that no hash or signature covers.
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


SomeRecord = TypeVar("SomeRecord", bound=Record)


def require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists. Choose another name, or move it away first.")


def read_tables(path: Path, what: str, *, toml: bool, latest: int = 1) -> dict[str, Any]:
    with at(path):
        text = decode(read_bytes(path, SETTINGS_BYTES))
        try:
            tables = parse_toml(text) if toml else json.loads(text)
        except InputError as error:
            raise InputError(f"{error} It should be {what}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not {what}, or is damaged: {error}.") from None
        if not isinstance(tables, dict):
            raise InputError(f"it is not {what}.")
    tables = tables if toml else verified(tables, path)
    if not isinstance(version := tables.get("format_version", 1), int):
        raise InputError(f"{path}: format_version is {quote(version)}. Write it as a bare number.")
    if version not in range(1, latest + 1):
        raise InputError(
            f"{path}: this release reads its format_version up to {latest}. Upgrade FedDOSE."
        )
    return tables


def validated(
    schema: type[Schema], tables: object, source: object = None, within: tuple[str, ...] = ()
) -> Schema:
    """``within`` are the keys under which the tables lie."""
    try:
        with at(str(source)) if source else nullcontext():
            return schema.model_validate(tables)
    except ValidationError as error:
        place = f"{source}: " if source else ""
        refuse([f"{place}{_problem(each, within)}." for each in error.errors()])
        raise


def _problem(detail: Any, within: tuple[str, ...]) -> str:
    key = ".".join(map(str, (*within, *detail["loc"])))
    if detail["type"] == "extra_forbidden":
        return f"the key {key} is unknown"
    reason = str(detail["msg"]).removeprefix("Value error, ")
    return f"{key}: {reason}" if key else reason


def read_fields(path: Path, schema: type[Record], what: str) -> dict[str, Any]:
    """Read a record's fields, unchecked but for its version and the keys that it must have."""
    tables = read_tables(path, what, toml=path.suffix == ".toml", latest=schema.latest_version)
    required = [name for name, field in schema.model_fields.items() if field.is_required()]
    if not all(name in tables for name in required):
        raise InputError(f"{path}: it is not {what}.")
    return tables


def read_record(path: Path, schema: type[SomeRecord], what: str) -> SomeRecord:
    """``what`` completes "it is not ...", for a file of another kind."""
    return validated(schema, read_fields(path, schema, what), path)
