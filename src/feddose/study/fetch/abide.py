"""ABIDE-I from the Preprocessed Connectomes Project, and the table that both ABIDEs share."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.progress import Progress
from feddose.core.wording import quote
from feddose.study import limits
from feddose.study.cells import code
from feddose.study.fetch.gather import (
    Gathered,
    ListedPerson,
    at_sites,
    for_each_scan,
    measure,
    obtain,
    obtain_phenotypes,
    whole_number,
)
from feddose.study.fetch.sources import Source, Verify
from feddose.study.files import read_bytes
from feddose.study.init.atlases import public_atlas
from feddose.study.public_data import (
    ABIDE1_SCANNERS,
    ABIDE_SEX,
    Scanner,
    abide1_prefix,
)
from feddose.study.scans.readers import read_series
from feddose.study.tables.regions import read_atlas

ABIDE1_ADDRESS = "https://s3.amazonaws.com/fcp-indi/data/Projects/ABIDE_Initiative"
ABIDE1_TABLE = "Phenotypic_V1_0b_preprocessed1.csv"

COLUMNS = "SUB_ID", "SITE_ID", "DX_GROUP", "FILE_ID", "AGE_AT_SCAN", "SEX", "FIQ", "func_mean_fd"
_DIAGNOSES = {"1": "ASD", "2": "control"}
_SAMPLES = 10


def listed_person(
    record: dict[str, str], name: str, site: str, file: str, scanner: Scanner
) -> ListedPerson:
    if code(record["DX_GROUP"]) not in _DIAGNOSES:
        raise InputError(
            f"the phenotype table has DX_GROUP {quote(record['DX_GROUP'])} for {name}."
        )
    return ListedPerson(
        participant_id=name,
        site=site,
        diagnosis=_DIAGNOSES[code(record["DX_GROUP"])],
        timeseries=file,
        scanner=scanner,
        age=measure(record["AGE_AT_SCAN"]),
        sex=ABIDE_SEX.get(code(record["SEX"])),
        iq=measure(record["FIQ"], low=10),
        mean_fd=measure(record["func_mean_fd"]),
    )


def gather_abide1(
    source: Source,
    out: Path,
    *,
    variant: tuple[str, str, str],
    sites: Sequence[str],
    table: Path | None,
    progress: Progress,
) -> Gathered:
    """``variant`` is the pipeline, the strategy and the atlas."""
    pipeline, strategy, atlas = variant
    people = []
    for record in obtain_phenotypes(source, ABIDE1_TABLE, out, COLUMNS, table):
        stem, prefix = record["FILE_ID"], abide1_prefix(record["FILE_ID"])
        if stem and not (prefix and re.fullmatch(r"\w+", stem, re.ASCII)):
            raise InputError(f"the phenotype table has the unknown FILE_ID {quote(stem)}.")
        name = f"{whole_number(record['SUB_ID'], 'SUB_ID'):07d}"
        file = f"Outputs/{pipeline}/{strategy}/rois_{atlas}/{stem}_rois_{atlas}.1D" if stem else ""
        scanner = ABIDE1_SCANNERS[prefix] if prefix else Scanner(None)
        people.append(listed_person(record, name, record["SITE_ID"], file, scanner))
    people = at_sites(people, sites)
    listed = [person for person in people if person.timeseries]
    present = for_each_scan(
        lambda p: obtain(source, [p.timeseries], out / p.timeseries, read_series), listed, progress
    )
    gathered = split_by_presence(f"ABIDE-I, {atlas}, {pipeline}, {strategy}", listed, present)
    if unprocessed := len(people) - len(listed):
        gathered.notes.append(f"The table lists {unprocessed} people who were never preprocessed.")
    if gathered.people and atlas in ("cc200", "aal"):
        files = [out / person.timeseries for person in gathered.people[:_SAMPLES]]
        resources = _resources(source, out, atlas)
        gathered.atlas = public_atlas(resources, files[0], [read_series(file) for file in files])
    return gathered


def _resources(source: Source, out: Path, atlas: str) -> list[Path]:
    """The atlas's image and names, if they can be had. A study does without them."""
    image = out / "Resources" / f"{atlas}_roi_atlas.nii.gz"
    wanted: list[tuple[Path, Verify]] = [(image, _verify_gzip)]
    if atlas == "aal":
        wanted.append((image.with_name("aal_labels.csv"), read_atlas))
    found = []
    for target, verify in wanted:
        with suppress(InputError):
            if obtain(source, [f"Resources/{target.name}"], target, verify):
                found.append(target)
    return found


def _verify_gzip(path: Path) -> None:
    read_bytes(path, limits.DOWNLOAD_BYTES)


def split_by_presence(
    name: str, people: Sequence[ListedPerson], present: Sequence[bool | None]
) -> Gathered:
    pairs = list(zip(people, present, strict=True))
    return Gathered(
        name=name,
        case="ASD",
        people=[person for person, there in pairs if there],
        without_scan=[person.participant_id for person, there in pairs if not there],
    )
