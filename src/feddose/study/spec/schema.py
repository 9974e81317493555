"""The part of the study file that is a site's own: paths, columns, codes and exclusions."""

import re
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from feddose.core.options import Codes, Range, Table
from feddose.study.cells import UNITS, code, unit_named
from feddose.study.limits import VOLUMES
from feddose.study.spec.settings import Positive

FORMAT_VERSION = 1

#: What each row of a series file holds.
Rows: TypeAlias = Literal["volumes", "regions"]
ColumnKind: TypeAlias = Literal["number", "factor"]
#: What a scan's file holds.
Kind: TypeAlias = Literal["series", "correlation", "fisher-z"]

Text = Annotated[str, Field(min_length=1, max_length=4096)]


def _require_disjoint(**groups: tuple[str, ...]) -> None:
    owners: dict[str, str] = {}
    for group, codes in groups.items():
        for item in codes:
            if (owner := owners.setdefault(code(item), group)) != group:
                raise ValueError(f"{item!r} is under both {owner} and {group}; keep it in one")


class Columns(Table):
    """The standard columns of the participants table. Give your own heading where it differs, or
    ``""`` to ignore an optional column."""

    #: Required. Repeat the id for a person's runs and visits.
    participant_id: str | None = None
    #: Required, except to predict or where the study file sets ``site``.
    site: str | None = None
    #: A code that is listed under ``[diagnosis]``.
    diagnosis: str | None = None
    #: The path of the scan, unless ``[scans]`` says where it is. A row without one is left out.
    timeseries: str | None = None
    #: The repetition time in seconds, unless a sidecar or ``scans.tr`` gives it.
    tr: str | None = None
    #: The path of a column of flags, with 1 at each censored volume.
    outliers: str | None = None
    #: Years, from 0 to 120. ``89+`` is read as 89, and bands such as ``22-25`` as a factor.
    age: str | None = None
    #: A word, or a code that is listed under ``[sex]``.
    sex: str | None = None
    #: From 10 to 250.
    iq: str | None = None
    #: Head motion, as mean framewise displacement in millimetres.
    mean_fd: str | None = None
    #: The scanner's maker.
    scanner_vendor: str | None = None
    #: A further column that identifies the scanner. By default it is any with a heading such as
    #: ``scanner``, ``scanner_model`` or ``DeviceSerialNumber``. It keeps its own heading.
    scanner: str | None = None
    #: In tesla.
    field_strength: str | None = None
    #: In seconds.
    echo_time: str | None = None
    #: In degrees.
    flip_angle: str | None = None
    #: The id that relatives share. By default it is a column that is plainly one, by its heading
    #: and its values.
    family: str | None = None


class Diagnosis(Table):
    """What each code in the diagnosis column means. A code in no list is an error where a
    diagnosis is needed."""

    #: The codes of the cases, such as ``["ASD"]``.
    case: Codes = ()
    #: The codes of the controls.
    control: Codes = ()
    #: The codes of people to leave out. ``"n/a"`` stands for a missing value.
    exclude: Codes = ()

    @model_validator(mode="after")
    def _disjoint(self) -> Self:
        _require_disjoint(case=self.case, control=self.control, exclude=self.exclude)
        return self


class Sex(Table):
    """Codes besides ``F``, ``female``, ``M``, ``male``, ``other`` and the like. Numbers must be
    listed, unless a sidecar's ``Levels`` call them male and female."""

    #: The codes for female.
    female: Codes = ()
    #: The codes for male.
    male: Codes = ()
    #: The codes that count as a missing value.
    unknown: Codes = ()

    @model_validator(mode="after")
    def _disjoint(self) -> Self:
        _require_disjoint(female=self.female, male=self.male, unknown=self.unknown)
        return self


class Units(Table):
    """The unit of any column. A standard column is converted from it, and other columns are not."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Text]

    #: Years, months, weeks or days.
    age: str | None = None
    #: Millimetres, micrometres, centimetres or metres.
    mean_fd: str | None = None
    #: Tesla or millitesla.
    field_strength: str | None = None
    #: Seconds or milliseconds.
    echo_time: str | None = None
    #: Degrees or radians.
    flip_angle: str | None = None
    #: Seconds or milliseconds.
    tr: str | None = None

    @field_validator(*UNITS)
    @classmethod
    def _known(cls, word: str | None, info: ValidationInfo) -> str | None:
        column = info.field_name or ""
        if word is not None and unit_named(column, word) is None:
            raise ValueError(f"give one of {', '.join(UNITS[column])}")
        return word and unit_named(column, word)


def _for_every_file(given: object) -> object:
    """Take one value for a table whose only key, ``*``, matches everything."""
    return given if isinstance(given, dict) else {"*": given}


class Scans(Table):
    """Where the scans are, and how to read them."""

    #: A pattern that finds the scans, such as ``"series/sub-{participant_id}_*.tsv"``.
    files: Text | None = None
    #: One file that holds a scan for each row of the participants table, in the order of the rows.
    stack: Text | None = None
    #: What a file holds: ``"series"`` (the default), or a matrix of ``"correlation"`` or
    #: ``"fisher-z"``. It may be given by site, as in ``{ NYU = "correlation" }``.
    kind: Annotated[dict[str, Kind], BeforeValidator(_for_every_file)] = Field(default_factory=dict)
    #: Declares that the matrices are shrunk estimates, such as Ledoit and Wolf's.
    shrunk: Annotated[bool, Field(strict=True)] = False
    #: The visit whose scans are used, such as ``{ session_id = "ses-baseline" }``.
    visit: dict[str, Codes] = Field(default_factory=dict)
    #: The repetition time in seconds. Give one number, or a table whose keys are sites or file
    #: names with ``*``. Matrices need none.
    tr: Annotated[dict[str, Positive], BeforeValidator(_for_every_file)] = Field(
        default_factory=dict
    )
    #: What each row of a time series holds, where the files do not show it.
    rows: Rows | None = None
    #: The regions to keep, counted from 1, such as ``"1-90, 117"``.
    select: Text | None = None
    #: The variable of a MATLAB file that holds several matrices, such as ``"scan.bold"``.
    variable: Text | None = None

    def kind_at(self, site: str) -> Kind:
        """Return what a site's files hold."""
        kinds = {code(key): kind for key, kind in self.kind.items()}
        return kinds.get(code(site), kinds.get("*", "series"))

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.files and self.stack:
            raise ValueError("files and stack each say where the scans are; keep one")
        return self

    @field_validator("files")
    @classmethod
    def _one_placeholder(cls, files: str | None) -> str | None:
        if files is not None and len(set(re.findall(r"\{[^{}]+\}", files))) not in (1, 2):
            raise ValueError(
                "mark the id's place with one column's name, {participant_id}, and the visit's "
                "with at most one other"
            )
        return files

    @field_validator("select")
    @classmethod
    def _valid_ranges(cls, select: str | None) -> str | None:
        if select is not None:
            selected_places(select)
        return select


def selected_places(select: str) -> list[int]:
    """Return the places, from 0, of the columns that ``"1-90, 117"`` counts from 1."""
    places: set[int] = set()
    for part in select.split(","):
        span = re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part)
        if not span or not 1 <= int(span[1]) <= int(span[2] or span[1]) <= VOLUMES:
            raise ValueError('count columns from 1, in ranges such as "1-116" or "1-90, 117"')
        places.update(range(int(span[1]) - 1, int(span[2] or span[1])))
    return sorted(places)


class Exclude(Table):
    """Who is left out. A missing value excludes nobody."""

    #: These sites. A name that is not in the table is an error.
    sites: Codes = ()
    #: These people, by id. An id that is not in the table is an error.
    participants: Codes = ()
    #: These scans, by a file's name or the end of its path, in which ``*`` is any text. One that
    #: matches no scan is an error.
    scans: Codes = ()
    #: Scans with more head motion than this, in millimetres.
    mean_fd_above: Positive | None = None
    #: Scans that are shorter than this after censoring. A time series always needs one window.
    seconds_below: Positive | None = None
    #: People younger than this, in years.
    age_below: Positive | None = None
    #: People older than this, in years.
    age_above: Positive | None = None
    #: Scans in which more than this share of the regions is empty.
    empty_share_above: Annotated[float, Field(ge=0, le=1)] = 0.6


class Privacy(Table):
    #: The fewest people on whom a written figure may rest. A site with fewer adds nothing.
    minimum_group: Annotated[int, Field(ge=1, le=100_000)] = 5
    #: Makes ``train`` and ``evaluate`` differentially private. A site that sets it refuses a plan
    #: that promises less.
    epsilon: Annotated[float, Field(gt=0, strict=True)] | None = None
    #: The guarantee's delta, which is 1e-5 unless it is given.
    delta: Annotated[float, Field(gt=0, lt=1, strict=True)] | None = None
    #: Lets ``train``, ``adapt`` and ``export`` save files that are as sensitive as the data. It is
    #: no consent to a consortium's exact plan.
    exact: Annotated[bool, Field(strict=True)] = False

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if self.exact and self.epsilon is not None:
            raise ValueError(
                "a run is private or exact, and it has both epsilon and exact. Remove one, from "
                "the command or from [privacy]"
            )
        return self


class PublicValues(Table):
    """What a private formula must know of its columns without looking at anybody."""

    #: The levels of a factor, in order, as in ``levels.hand = ["R", "L"]``.
    levels: dict[str, Codes] = Field(default_factory=dict)
    #: With epsilon: the public range of a number in a formula, as in ``bounds.score = [0, 60]``.
    #: The standard columns have one already.
    bounds: dict[str, Range] = Field(default_factory=dict)


class SiteSchema(PublicValues):
    #: A newer version than the program's is refused.
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    #: The study's name in reports. By default it is the folder's.
    name: Text | None = None
    #: The path of the participants table.
    participants: Text
    #: The path of the region table.
    regions: Text | None = None
    #: The site of the rows that name none.
    site: Text | None = None
    columns: Columns = Columns()
    diagnosis: Diagnosis = Diagnosis()
    sex: Sex = Sex()
    units: Units = Units()
    #: A column's own codes for a missing value, as in ``gaps.income = [777, 999]``.
    gaps: dict[str, Codes] = Field(default_factory=dict)
    #: Values that only look like such codes, or like slips, as in ``true_values.score = [99]``.
    true_values: dict[str, Codes] = Field(default_factory=dict)
    #: The mark before the decimals, ``"."`` or ``","``, where a number such as 1,250 leaves it
    #: open. It may be given by column, as in ``decimal_mark.dose = "."``.
    decimal_mark: Annotated[dict[str, Literal[".", ","]], BeforeValidator(_for_every_file)] = Field(
        default_factory=dict
    )
    #: Whether a column is a ``"number"`` or a ``"factor"``, as in ``types.scanner = "factor"``.
    types: dict[str, ColumnKind] = Field(default_factory=dict)
    scans: Scans = Scans()
    exclude: Exclude = Exclude()
    privacy: Privacy = Privacy()
    #: The options of an analysis, under ``[tasks.NAME]`` as in a plan.
    tasks: dict[str, dict[str, Any]] = Field(default_factory=dict)
