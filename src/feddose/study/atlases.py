"""Making or finding a study's atlas: from a label image, a pipeline's table or a public one."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from feddose.core.errors import InputError
from feddose.core.wording import at, reading_as, some
from feddose.study import limits
from feddose.study.cells import code
from feddose.study.files import ignoring_library_warnings, require_file
from feddose.study.public_data import with_yeo_networks
from feddose.study.records import Atlas, Region
from feddose.study.scans.align import Aligner
from feddose.study.scans.discovery import discover_atlas, outline
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.scans.sidecars import entities
from feddose.study.spec.schema import Scans
from feddose.study.tables.regions import read_atlas

#: A region has no network where the networks cover less than this share of it.
_LEAST_COVER = 0.25

#: At most so many of a folder's tables are tried against a scan.
_MOST_TABLES = 50


def load_image(path: Path) -> Any:
    """Return a NIfTI image whose header has been read, and whose data has not."""
    require_file(path)
    with reading_as("a NIfTI image"), ignoring_library_warnings():
        image: Any = nibabel.load(path)
        if not isinstance(image, nibabel.Nifti1Image) or len(image.shape) < 3:
            raise InputError("it is not a NIfTI volume. Name a .nii or .nii.gz image.")
    if math.prod(image.shape[:3]) > limits.IMAGE_VOXELS:
        raise InputError(f"it has more than the limit of {limits.IMAGE_VOXELS:,} voxels.")
    return image


def read_labels(path: Path) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Return the labels of a 3-D image, and its affine from voxels to millimetres."""
    with at(path):
        image = load_image(path)
        if math.prod(image.shape[3:]) != 1:
            raise InputError("it is 4-D. Give an atlas with one whole number for each region.")
        with reading_as("a NIfTI image"), ignoring_library_warnings():
            values = np.nan_to_num(np.asarray(image.dataobj, np.float32)).reshape(image.shape[:3])
            np.linalg.inv(image.affine)
        labels = np.rint(values.clip(-1, 2**24)).astype(np.int32)
        if np.abs(values - labels).max() > 1e-3 or labels.min() < 0 or not labels.any():
            raise InputError(
                "its values are not labels: whole numbers, with 0 outside the regions. "
                "Resample an atlas by nearest neighbour only."
            )
    return labels, image.affine


def atlas_from_image(
    path: Path, *, table: Atlas | None = None, network_image: Path | None = None
) -> Atlas:
    """Return an image's regions, with their centres in millimetres.

    ``table`` gives their order, names and networks. With ``network_image``, each region gets the
    network that it overlaps most.
    """
    labels, affine = read_labels(path)
    voxels = np.argwhere(labels)
    ids, owners, sizes = np.unique(labels[tuple(voxels.T)], return_inverse=True, return_counts=True)
    if not 2 <= len(ids) <= limits.REGIONS:
        raise InputError(
            f"{path}: it has {len(ids):,} labels. An atlas has from 2 to the limit of "
            f"{limits.REGIONS:,}."
        )
    points = _moved(voxels, affine)
    centres = np.stack([np.bincount(owners, axis) / sizes for axis in points.T], axis=1).round(1)
    facts_by_id: dict[str, dict[str, Any]] = {
        str(label): {"position": tuple(centre.tolist())}
        for label, centre in zip(ids, centres, strict=True)
    }
    if network_image is not None:
        networks = _networks(network_image, points, owners, sizes)
        for facts, network in zip(facts_by_id.values(), networks, strict=True):
            facts["network"] = network
    regions = table.regions if table else [Region(id=label) for label in facts_by_id]
    if unlisted := sorted(facts_by_id.keys() - {code(region.id) for region in regions}, key=int):
        raise InputError(
            f"{path}: its labels {some(unlisted, 5)} are not in the region table. "
            "Give the image and the table of one atlas."
        )
    return Atlas(regions=tuple(r.model_copy(update=facts_by_id.get(code(r.id))) for r in regions))


def _moved(points: NDArray[Any], affine: NDArray[Any]) -> NDArray[np.float64]:
    """Apply an affine to points (count x 3)."""
    return np.asarray(points @ affine[:3, :3].T + affine[:3, 3], dtype=np.float64)


def _networks(
    path: Path, points: NDArray[np.float64], owners: NDArray[np.intp], sizes: NDArray[np.intp]
) -> list[str | None]:
    """Return, for each region, the network that holds most of its voxels.

    ``points`` are the atlas's voxels in millimetres, ``owners`` their regions, and ``sizes`` each
    region's count of voxels.
    """
    labels, affine = read_labels(path)
    voxels = np.rint(_moved(points, np.linalg.inv(affine))).astype(np.intp)
    inside = np.all((voxels >= 0) & (voxels < labels.shape), axis=1)
    under = labels[tuple(voxels[inside].T)]
    overlaps: list[Counter[int]] = [Counter() for _ in sizes]
    pairs, counts = np.unique([owners[inside], under], axis=1, return_counts=True)
    for (owner, network), count in zip(pairs.T.tolist(), counts.tolist(), strict=True):
        if network:
            overlaps[owner][network] = count
    names = _network_names(path)
    largest = [
        overlap.most_common(1)[0][0] if overlap.total() >= _LEAST_COVER * size else None
        for overlap, size in zip(overlaps, sizes, strict=True)
    ]
    if not any(largest):
        raise InputError(f"{path}: it does not overlap the atlas. Give two images of one space.")
    return [names.get(str(label)) or f"network {label}" if label else None for label in largest]


def _network_names(image: Path) -> dict[str, str | None]:
    """Return the networks' names by label, from a table of the image's name, as in BIDS."""
    stem = image.name.removesuffix(".gz").removesuffix(".nii")
    for table in image.with_name(f"{stem}.tsv"), image.with_name(f"{stem}.csv"):
        if table.is_file():
            return {code(region.id): region.name for region in read_atlas(table).regions}
    return {}


def find_region_table(files: Sequence[Path], scan: Path, series: RawSeries) -> Path | None:
    """Return the table that fits the scan: one named for its atlas, or else the only one."""
    label = _atlas_label(scan)
    tables = [f for f in files if f.name.endswith("_dseg.tsv") or f.name == "regions.tsv"]
    named = [table for table in tables if label and _atlas_label(table) == label]
    for candidates in named, tables:
        fitting: dict[Atlas, Path] = {}
        for table in candidates[:_MOST_TABLES]:
            with suppress(InputError):
                atlas = read_atlas(table)
                aligned = Aligner(atlas).align(series, Scans())
                # A larger atlas of the same family would fit too, with most regions missing.
                if candidates is named or aligned.size == series.values.size:
                    fitting.setdefault(atlas, table)
        if len(fitting) == 1:
            return next(iter(fitting.values()))
    return None


def _atlas_label(path: Path) -> str | None:
    in_name = entities(path.name)
    label = in_name.get("atlas") or in_name.get("seg")
    return label.casefold() if label else None


def public_atlas(files: Sequence[Path], scan: Path, samples: Sequence[RawSeries]) -> Atlas | None:
    """Return the regions of ABIDE Preprocessed's or Athena's files, with what is known of them.

    Centres and names come from the collection's ``Resources``, if they are among ``files``.
    """
    match = re.search(r"_rois_(cc200|aal)\.1D$|_(aal)_TCs\.1D$", scan.name)
    # AAL's ids, such as 2001, are its own in a file of any name.
    if not samples or not (
        match or any("2001" in label for label in samples[0].column_labels or ())
    ):
        return None
    name = match[1] or match[2] if match else "aal"
    atlas, _ = discover_atlas([outline(sample, Scans()) for sample in samples])
    if not atlas.identified:
        return None
    ids = [region.id for region in atlas.regions]
    resources = {file.name: file for file in files}
    with suppress(InputError, KeyError):
        table = read_atlas(resources[f"{name}_labels.csv"])
        atlas = table if [region.id for region in table.regions] == ids else atlas
    with suppress(InputError, KeyError):
        atlas = atlas_from_image(resources[f"{name}_roi_atlas.nii.gz"], table=atlas)
    known = with_yeo_networks(atlas, name)
    return known if any(region.network for region in known.regions) else None
