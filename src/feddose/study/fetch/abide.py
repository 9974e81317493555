"""ABIDE-I from the Preprocessed Connectomes Project, and ABIDE-II from the DCAN derivatives.

DCAN's ``motion_data`` has a mask for each FD threshold from 0 to 0.5 mm, over all runs end to end.
Each also removes the first ``skip`` volumes of every run (DCAN-Labs/dcan_bold_processing,
``subject_power_2014_FD_only_parse_BIDS.m``).
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.files import format_table, write_atomically
from feddose.core.progress import Progress
from feddose.core.wording import at, counted, quote, reading_as, some
from feddose.study import limits
from feddose.study.atlases import public_atlas
from feddose.study.cells import code
from feddose.study.fetch.phenotypes import (
    Gathered,
    ListedPerson,
    at_sites,
    number_within,
    obtain_phenotypes,
    whole_number,
)
from feddose.study.fetch.sources import Source, Verify, for_each_scan, obtain
from feddose.study.files import read_bytes
from feddose.study.public_data import (
    ABIDE1_SCANNERS,
    ABIDE2_SCANNERS,
    ABIDE_SEX,
    Scanner,
    abide1_prefix,
)
from feddose.study.scans.discovery import discover_atlas, outline
from feddose.study.scans.readers import read_series
from feddose.study.scans.readers.matlab import read_variables
from feddose.study.spec.schema import Scans
from feddose.study.tables.regions import read_atlas

ABIDE1_ADDRESS = "https://s3.amazonaws.com/fcp-indi/data/Projects/ABIDE_Initiative"
ABIDE1_TABLE = "Phenotypic_V1_0b_preprocessed1.csv"

_COLUMNS = "SUB_ID", "SITE_ID", "DX_GROUP", "FILE_ID", "AGE_AT_SCAN", "SEX", "FIQ", "func_mean_fd"
_DIAGNOSES = {"1": "ASD", "2": "control"}
#: So many scans are read to learn the regions.
_SAMPLES = 10

#: In millimetres. By default the pipeline fits its regression on the volumes below this.
FD_THRESHOLD = 0.3

ABIDE2_ADDRESS = "https://fcp-indi.s3.amazonaws.com/data/Projects/ABIDE2/Derivatives/DCAN"
ABIDE2_TABLE = "ABIDEII_Composite_Phenotypic.csv"
ABIDE2_TABLE_ADDRESS = (
    f"https://fcon_1000.projects.nitrc.org/indi/abide2/release/phenotypic_data/{ABIDE2_TABLE}"
)

#: The sites that the bucket spells otherwise than the table.
_BUCKET_SITES = {"OILH_2": "ONRC_2", "ETH_1": "ETHZ_1"}
_GORDON = "task-rest_bold_atlas-Gordon2014FreeSurferSubcortical_desc-filtered_timeseries"
_SERIES = f"{_GORDON}.ptseries.nii"
_MASK = "task-rest_desc-filtered_motion_mask.mat"


def _listed_person(
    record: dict[str, str], name: str, site: str, file: str, scanner: Scanner
) -> ListedPerson:
    """Return the person of a row of either collection's phenotype table."""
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
        age=number_within(record["AGE_AT_SCAN"]),
        sex=ABIDE_SEX.get(code(record["SEX"])),
        iq=number_within(record["FIQ"], low=10),
        mean_fd=number_within(record["func_mean_fd"]),
    )


def _split_by_presence(
    name: str, people: Sequence[ListedPerson], present: Sequence[bool | None]
) -> Gathered:
    pairs = list(zip(people, present, strict=True))
    return Gathered(
        name=name,
        case="ASD",
        people=[person for person, there in pairs if there],
        without_scan=[person.participant_id for person, there in pairs if not there],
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
    """Fetch ABIDE-I into ``out``. ``variant`` is the pipeline, the strategy and the atlas."""
    pipeline, strategy, atlas = variant
    people = []
    for record in obtain_phenotypes(source, ABIDE1_TABLE, out, _COLUMNS, table):
        stem, prefix = record["FILE_ID"], abide1_prefix(record["FILE_ID"])
        if stem and not (prefix and re.fullmatch(r"\w+", stem, re.ASCII)):
            raise InputError(f"the phenotype table has the unknown FILE_ID {quote(stem)}.")
        name = f"{whole_number(record['SUB_ID'], 'SUB_ID'):07d}"
        file = f"Outputs/{pipeline}/{strategy}/rois_{atlas}/{stem}_rois_{atlas}.1D" if stem else ""
        scanner = ABIDE1_SCANNERS[prefix] if prefix else Scanner(None)
        people.append(_listed_person(record, name, record["SITE_ID"], file, scanner))
    people = at_sites(people, sites)
    listed = [person for person in people if person.timeseries]
    present = for_each_scan(
        lambda p: obtain(source, [p.timeseries], out / p.timeseries, read_series), listed, progress
    )
    gathered = _split_by_presence(f"ABIDE-I, {atlas}, {pipeline}, {strategy}", listed, present)
    if unprocessed := len(people) - len(listed):
        gathered.notes.append(f"The table lists {unprocessed} people who were never preprocessed.")
    if gathered.people and atlas in ("cc200", "aal"):
        files = [out / person.timeseries for person in gathered.people[:_SAMPLES]]
        resources = _resources(source, out, atlas)
        gathered.atlas = public_atlas(resources, files[0], [read_series(file) for file in files])
    return gathered


def _resources(source: Source, out: Path, atlas: str) -> list[Path]:
    """Fetch the atlas's image and names, if they can be had. A study does without them."""
    image = out / "Resources" / f"{atlas}_roi_atlas.nii.gz"
    wanted: list[tuple[Path, Verify]] = [(image, _verify_gzip)]
    if atlas == "aal":
        wanted.append((image.with_name("aal_labels.csv"), read_atlas))
    obtained = []
    for target, verify in wanted:
        with suppress(InputError):
            if obtain(source, [f"Resources/{target.name}"], target, verify):
                obtained.append(target)
    return obtained


def _verify_gzip(path: Path) -> None:
    read_bytes(path, limits.DOWNLOAD_BYTES)


@dataclass(frozen=True)
class MotionMask:
    """A scan's censored volumes, and its TR in seconds.

    ``always`` marks the volumes that every threshold removes, among them each run's start.
    """

    censored: NDArray[np.bool_]
    always: NDArray[np.bool_]
    skip: int
    tr: float

    def stretches(self, runs: int | None) -> NDArray[np.intp]:
        """Return each volume's stretch, from 1, within which there is no seam.

        ``runs`` is the count of runs, if known. Unless that many of one length fit the mask,
        every place where a run could start counts as a seam.
        """
        volumes = len(self.always)
        padded = np.r_[self.always, np.zeros(self.skip, dtype=bool)]
        windows = np.lib.stride_tricks.sliding_window_view(padded, self.skip)
        could_start = np.asarray(windows.all(axis=1))[:volumes]
        if runs and volumes % runs == 0 and could_start[:: volumes // runs].all():
            return np.arange(volumes) // (volumes // runs) + 1
        # Neighbouring places have no kept volume between them, so the first stands for all.
        return np.cumsum(np.r_[True, could_start[1:] & ~could_start[:-1]], dtype=np.intp)


def _read_motion_mask(path: Path) -> MotionMask:
    variables = read_variables(read_bytes(path, limits.DOWNLOAD_BYTES))
    with reading_as("a DCAN motion mask"):
        masks: dict[float, dict[str, Any]] = {
            round(mask["FD_threshold"].item(), 2): mask for mask in variables["motion_data"]
        }
        if FD_THRESHOLD not in masks:
            raise InputError(f"it has no mask for an FD of {FD_THRESHOLD} mm. Copy it again.")
        removed = np.array([mask["frame_removal"].ravel() != 0 for mask in masks.values()])
        chosen = masks[FD_THRESHOLD]
        return MotionMask(
            censored=chosen["frame_removal"].ravel() != 0,
            always=np.asarray(removed.all(axis=0)),
            skip=int(np.clip(chosen["skip"].item(), 1, removed.shape[1])),
            tr=float(chosen["epi_TR"].item()),
        )


@dataclass(frozen=True)
class _Fetched:
    """What came of one person.

    ``files_tr`` is the TR that the mask states, or else the series' header.
    """

    files_tr: float | None
    masked: bool
    mask_fits: bool = True


def gather_abide2(
    source: Source, out: Path, *, sites: Sequence[str], table: Path | None, progress: Progress
) -> Gathered:
    """Fetch ABIDE-II into ``out``, with a sidecar and a table of outliers for each scan."""
    people = []
    for record in obtain_phenotypes(source, ABIDE2_TABLE, out, _COLUMNS, table):
        name = str(whole_number(record["SUB_ID"], "SUB_ID"))
        site = record["SITE_ID"].removeprefix("ABIDEII-")
        scanner = ABIDE2_SCANNERS.get(site, Scanner(None))
        people.append(_listed_person(record, name, site, f"series/sub-{name}_{_SERIES}", scanner))
    people = at_sites(people, sites)
    fetched = for_each_scan(lambda person: _fetch(source, out, person), people, progress)
    gathered = _split_by_presence("ABIDE-II, Gordon, DCAN", people, list(map(bool, fetched)))
    _keep_usable(gathered, list(filter(None, fetched)))
    if gathered.people:
        first = read_series(out / gathered.people[0].timeseries)
        gathered.atlas, _ = discover_atlas([outline(first, Scans())])
    return gathered


def _fetch(source: Source, out: Path, person: ListedPerson) -> _Fetched | None:
    """Get a person's series and mask, and write their sidecar and their outliers."""
    subject, file = f"sub-{person.participant_id}", out / person.timeseries
    mask_file = file.with_name(f"{subject}_{_MASK}")
    outliers = file.with_name(f"{subject}_task-rest_outliers.tsv")
    sidecar = file.with_name(f"{subject}_{_GORDON}.json")
    if outliers.exists() and sidecar.exists():
        with suppress(InputError):
            read_series(file)
            return _Fetched(_read_motion_mask(mask_file).tr, masked=True)
    listing = source.listing(subject)
    sessions = _guessed_sessions(person) if listing is None else _listed_session(listing)
    stems = [f"{subject}/{session}/func/{subject}_{session}_" for session in sessions]
    if not obtain(source, [stem + _SERIES for stem in stems], file, read_series):
        return None
    series, mask = read_series(file), None
    if obtain(source, [stem + _MASK for stem in stems], mask_file, _read_motion_mask):
        with at(mask_file):
            mask = _read_motion_mask(mask_file)
        if len(mask.censored) != len(series.values):
            return _Fetched(mask.tr, masked=True, mask_fits=False)
        run_files = [
            name for name in listing or () if any(f"_{s}_task-rest_" in name for s in sessions)
        ]
        runs = set(re.findall(r"_run-(\d+)_", " ".join(run_files)))
        rows = zip(mask.censored.astype(int), mask.stretches(len(runs) or None), strict=True)
        write_atomically(outliers, format_table(["outlier", "run"], rows))
    fetched = _Fetched(mask.tr if mask else series.tr, masked=mask is not None)
    # The sidecar outranks the header, whose TR may be a placeholder.
    if (tr := person.scanner.tr or fetched.files_tr) and not sidecar.exists():
        write_atomically(sidecar, json.dumps({"RepetitionTime": tr}))
    return fetched


def _listed_session(listing: Sequence[str]) -> list[str]:
    """Return the one session to take, if any has the series: the baseline, and else the first."""
    matches = (re.fullmatch(rf"sub-\d+_(ses-[\w-]+?)_{re.escape(_SERIES)}", n) for n in listing)
    sessions = sorted(match[1] for match in matches if match)
    return sorted(sessions, key=lambda session: "baseline" not in session.casefold())[:1]


def _guessed_sessions(person: ListedPerson) -> list[str]:
    """Return the site's session in each likely spelling, for a mirror that lists no files."""
    site = _BUCKET_SITES.get(person.site, person.site)
    bare = site.replace("_", "")
    labels = dict.fromkeys([bare, site, bare.rstrip("0123456789"), f"ABIDEII{bare}"])
    return [f"ses-{label}baseline" for label in labels]


def _keep_usable(gathered: Gathered, fetched: Sequence[_Fetched]) -> None:
    """Keep the people whose TR is known, and say what the study does about TRs and motion."""
    usable, unknown, unmasked, misfits, differing = [], [], [], [], set()
    for person, files in zip(gathered.people, fetched, strict=True):
        tr = person.scanner.tr or files.files_tr
        if not files.mask_fits:
            misfits.append(person.participant_id)
            continue
        if tr is None:
            unknown.append(person)
            continue
        if files.files_tr and abs(files.files_tr - tr) > 0.01:
            differing.add(person.site)
        if not files.masked:
            unmasked.append(person.participant_id)
        usable.append(replace(person, scanner=person.scanner._replace(tr=tr)))
    gathered.people = usable
    if len(unmasked) < len(usable):
        gathered.notes.append(f"Volumes are censored by DCAN's mask for FD over {FD_THRESHOLD} mm.")
    if unmasked:
        gathered.notes.append(
            f"No motion mask was found for {counted(len(unmasked), 'scan')}, so they are not "
            f"censored and windows may span their runs: {some(unmasked, 5)}."
        )
    if misfits:
        gathered.notes.append(
            f"Left out, their mask being of another length than their series: {some(misfits)}."
        )
    if unknown:
        gathered.notes.append(
            f"Left out, their TR being unknown: {len(unknown)} scans of "
            f"{some(sorted({person.site for person in unknown}))}."
        )
    if differing:
        gathered.notes.append(
            f"At {some(sorted(differing), 20)} the files state another TR than the site's "
            "protocol. The study has the protocol's."
        )
