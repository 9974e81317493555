"""Making a study from fMRIPrep's images and an atlas image."""

import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nilearn.interfaces.fmriprep import load_confounds_strategy
from nilearn.maskers import NiftiLabelsMasker
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.files import format_table, require_free, write_atomically
from feddose.core.paths import user_path
from feddose.core.progress import Progress, silent
from feddose.core.wording import at, counted, quote, reading_as, refuse, some
from feddose.study import limits
from feddose.study.atlases import atlas_from_image, load_image, read_labels
from feddose.study.cells import code
from feddose.study.files import ignoring_library_warnings, list_files, require_file
from feddose.study.init import LabTable, NewStudy, init_study, read_table
from feddose.study.records import Atlas
from feddose.study.scans.reading import agreed_tr
from feddose.study.scans.sidecars import (
    ACQUISITION,
    SCANNER_NAMES,
    acquisition,
    entities,
    mean_displacement,
    read_json,
)
from feddose.study.tables.matching import match_ids
from feddose.study.tables.regions import format_atlas, read_atlas

#: Only these leave fMRIPrep's sidecar, which can also hold paths and names.
_SCANNER_FIELDS = "Manufacturer", "MagneticFieldStrength", "EchoTime", "FlipAngle", *SCANNER_NAMES

STRATEGIES = "simple", "scrubbing", "compcor"
_BOLD = re.compile(r"sub-[^_]+_.*desc-preproc_bold\.nii(\.gz)?")
_NATIVE_SPACES = None, "T1w", "T2w", "anat", "boldref", "func"
#: The file that notes an extraction's settings, so that only the same one resumes it.
_RECORD = "extraction.json"


def extract_study(
    folder: Path | str,
    participants: Path | str,
    atlas_image: Path | str,
    out: Path | str,
    *,
    strategy: str = "simple",
    global_signal: bool = False,
    match: str | None = None,
    id_column: str | None = None,
    regions: Path | str | None = None,
    network_image: Path | str | None = None,
    progress: Progress = silent,
) -> NewStudy:
    """Average each run in ``folder`` within the atlas's regions, denoise it, and draft a study.

    ``strategy`` is one of nilearn's confound strategies. ``match`` keeps only the images whose
    name holds that text. Calling again goes on where an interrupted call stopped.
    """
    folder, out = user_path(folder), user_path(out)
    if strategy not in STRATEGIES:
        raise InputError(
            f"--strategy must be one of {', '.join(STRATEGIES)}: not {quote(strategy)}."
        )
    if (out / "study.toml").exists():
        raise InputError(f"{out / 'study.toml'} already exists. Choose another --out.")
    table = read_table(user_path(participants), id_column)
    images = [path for path in list_files(folder) if _BOLD.fullmatch(path.name)]
    runs = _runs(folder, images, match)
    wanted = _listed(runs, table)
    atlas = atlas_from_image(
        user_path(atlas_image),
        table=read_atlas(user_path(regions)) if regions else None,
        network_image=user_path(network_image) if network_image else None,
    )
    labels, affine = read_labels(user_path(atlas_image))
    digest = hashlib.sha256(labels.tobytes() + affine.tobytes() + format_atlas(atlas).encode())
    record = {"strategy": strategy, "global_signal": global_signal, "atlas": digest.hexdigest()}
    _claim(out, record | {"images": _processing(wanted[0])})
    write_atomically(out / "regions.tsv", format_atlas(atlas))

    failures = []
    for done, run in enumerate(wanted):
        progress("Extracting", done, len(wanted))
        target = out / "series" / _series_name(run)
        try:
            if not target.exists():
                extract_run(
                    run,
                    target,
                    labels=nibabel.Nifti1Image(labels, affine),  # type: ignore[no-untyped-call]
                    atlas=atlas,
                    strategy=strategy,
                    global_signal=global_signal,
                )
        except InputError as error:
            failures.append(f"{run}: {error}")
    progress("Extracting", len(wanted), len(wanted))
    if len(failures) == len(wanted):
        refuse(failures[:5])
    new = init_study(
        out / "series",
        participants,
        out=out / "study.toml",
        id_column=id_column,
        regions=out / "regions.tsv",
    )
    notes = [f"Extracted {counted(len(wanted) - len(failures), 'run')} with {strategy}."]
    if len(runs) > len(wanted):
        notes.append(f"{counted(len(runs) - len(wanted), 'run')} matched no row, or were copies.")
    if others := sorted(set(map(_processing, images)) - {_processing(wanted[0])}):
        notes.append(f"Used {_processing(wanted[0])}, and passed over {some(others, 20)}.")
    notes += [f"Left out: {failure}" for failure in failures]
    return NewStudy(new.path, [*notes, *new.notes], new.to_do)


def _runs(folder: Path, images: Sequence[Path], match: str | None) -> Sequence[Path]:
    """Return the images to extract: of one kind, in a template's space, and preferably at rest."""
    runs = [image for image in images if (match or "").casefold() in image.name.casefold()]
    # An atlas is in a template's space, which fMRIPrep's native outputs are not.
    runs = [run for run in runs if entities(run.name).get("space") not in _NATIVE_SPACES]
    runs = [run for run in runs if "task-rest" in run.name] or runs
    if not runs:
        raise InputError(
            f"{folder}: it holds no sub-*_space-*_desc-preproc_bold.nii.gz in a template's space"
            f"{f' with {quote(match)} in its name' if match else ''}. Name fMRIPrep's output."
        )
    if len(kinds := sorted(set(map(_processing, runs)))) > 1:
        raise InputError(
            f"{folder}: it holds runs of several kinds: {some(kinds)}. Choose the one in the "
            f"atlas's space with --match, such as --match {kinds[0].partition('_')[2]}."
        )
    return runs


def _listed(runs: Sequence[Path], table: LabTable) -> list[Path]:
    """Return the runs of the table's people, matched as loading the study will match them."""
    on_disk = defaultdict(list)
    for run in runs:
        on_disk[entities(run.name)["sub"]].append(run)
    for place in table.naming:
        matches = match_ids(table.sheet.column(place), on_disk)
        refuse([f"{table.sheet.path}: {collision}" for collision in matches.collisions])
        if wanted := sorted(run for matched in matches.files.values() for run in matched):
            break
    else:
        raise InputError(
            f"{table.sheet.path}: none of its ids ({some(table.sheet.column(table.naming[0]), 3)}) "
            f"has a run, such as {runs[0].name}. Name the right column with --id-column."
        )
    firsts: dict[str, Path] = {}
    for run in wanted:
        if (first := firsts.setdefault(_series_name(run), run)) != run:
            raise InputError(
                f"{first} and {run} are two versions of one run. Name the folder of one, or "
                "choose with --match."
            )
    return wanted


def _processing(run: Path) -> str:
    """Return the entities that all runs of a study must share: the task's and the processing's."""
    may_differ = {*ACQUISITION, "desc"} - {"task"}
    return "_".join(
        f"{key}-{label}" for key, label in entities(run.name).items() if key not in may_differ
    )


def _series_name(run: Path) -> str:
    labels = entities(run.name)
    stem = "_".join(f"{key}-{labels[key]}" for key in ACQUISITION if key in labels)
    return f"{stem}_seg-atlas_timeseries.tsv"


def _claim(out: Path, record: dict[str, object]) -> None:
    """Use a folder that is free, or that an extraction with the same settings left unfinished."""
    text = json.dumps(record, indent=2)
    if not (out / _RECORD).is_file() or (out / _RECORD).read_bytes() != text.encode():
        require_free(out)
        write_atomically(out / _RECORD, text)


def extract_run(
    bold: Path,
    target: Path,
    *,
    labels: nibabel.Nifti1Image,
    atlas: Atlas,
    strategy: str,
    global_signal: bool,
) -> None:
    """Write the run's series to ``target``, with a sidecar. Censored volumes are rows of zeros."""
    image = load_image(bold)
    if len(image.shape) != 4 or math.prod(image.shape) > limits.BOLD_VALUES:
        raise InputError(
            f"its shape is {image.shape}. A run is 4-D, with at most {limits.BOLD_VALUES:,} values."
        )
    stem = bold.name.removesuffix(".gz").removesuffix(".nii")
    # The header's TR is often wrong, so only the sidecar's is trusted.
    fields = read_json(bold.with_name(f"{stem}.json"))
    stated = fields.get("RepetitionTime")
    if not isinstance(stated, int | float):
        raise InputError(f"{stem}.json has no RepetitionTime. Add it, in seconds.")
    tr = agreed_tr([(stated, f"{stem}.json")])
    table = _confounds_table(bold)
    confounds, kept = _confounds(table, strategy, global_signal, volumes=image.shape[3])
    mask = bold.with_name(bold.name.replace("desc-preproc_bold", "desc-brain_mask"))
    with at(f"its mask {mask.name}"):
        mask_image = load_image(mask) if os.path.lexists(mask) else None
    masker = NiftiLabelsMasker(labels, mask_img=mask_image, standardize=None, reports=False)
    with reading_as("a BOLD run in the atlas's space"), ignoring_library_warnings():
        signals = masker.fit_transform(image, confounds=confounds, sample_mask=kept)

    # nilearn drops the labels that have no voxel, so columns are put back by their ids.
    places = {code(region.id): place for place, region in enumerate(atlas.regions)}
    region_ids = masker.region_ids_
    present = [places[str(int(region_ids[key]))] for key in region_ids if key != "background"]
    series = np.full((image.shape[3], len(places)), np.nan)
    series[:, present] = 0
    series[kept[:, None], present] = signals
    sidecar = {name: fields[name] for name in _SCANNER_FIELDS if name in fields}
    sidecar |= {"RepetitionTime": tr, "MeanFramewiseDisplacement": mean_displacement(table)}
    write_atomically(target.with_suffix(".json"), json.dumps(sidecar, indent=2))
    rows = ([float(f"{value:.7g}") for value in volume] for volume in series)
    write_atomically(target, format_table([f"#{ident}" for ident in places], rows))


def _confounds_table(bold: Path) -> Path:
    """Return the confounds of exactly this acquisition. One table serves all echoes of a run."""
    acquired = acquisition(bold.name)
    tables = sorted(bold.parent.glob("sub-*_desc-confounds_*.tsv"))
    for wanted in acquired, {pair for pair in acquired if pair[0] != "echo"}:
        fitting = [table for table in tables if acquisition(table.name) == wanted]
        if len(fitting) > 1:
            raise InputError(f"{fitting[0].name} and {fitting[1].name} both fit it. Keep one.")
        if fitting:
            with at(fitting[0].name):
                require_file(fitting[0])
            return fitting[0]
    raise InputError(
        "it has no confounds of its own name. Keep fMRIPrep's desc-confounds_timeseries .tsv and "
        ".json beside the image."
    )


def _confounds(
    table: Path, strategy: str, global_signal: bool, volumes: int
) -> tuple[Any, NDArray[np.intp]]:
    """Return the regressors (volumes x confounds), and the places of the volumes to keep."""
    options = {"global_signal": "basic"} if global_signal else {}
    try:
        # nilearn looks beside an image's name, and takes any table with a part of that name.
        # It reads no image, so it is shown a folder that holds this table alone.
        with tempfile.TemporaryDirectory() as folder, ignoring_library_warnings():
            for file in filter(Path.exists, (table, table.with_suffix(".json"))):
                shutil.copyfile(file, Path(folder, f"sub-x_desc-confounds_timeseries{file.suffix}"))
            image = Path(folder, "sub-x_space-x_desc-preproc_bold.nii.gz")
            confounds, kept = load_confounds_strategy(str(image), strategy, **options)
    except Exception as error:
        raise InputError(
            f"nilearn could not load {table.name} for {strategy}: {str(error)[:300]} Keep "
            "fMRIPrep's table and its .json as they were written."
        ) from None
    if len(confounds) != volumes:
        raise InputError(
            f"it has {volumes} volumes, but its confounds have {len(confounds)} rows. "
            "Copy both again."
        )
    kept = np.arange(volumes) if kept is None else np.asarray(kept)
    if len(kept) <= confounds.shape[1] + 1:
        raise InputError(
            f"{strategy} leaves {len(kept)} volumes for {confounds.shape[1]} regressors, so "
            "nothing of the signal would remain."
        )
    return confounds, kept
