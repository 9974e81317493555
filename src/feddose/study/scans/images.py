"""An atlas given as a label image: its regions, their centres and their networks."""

import math
from collections import Counter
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
from feddose.study.records import Atlas, Region
from feddose.study.tables.regions import read_atlas

#: A region has no network where the networks cover less than this share of it.
_LEAST_COVER = 0.25


def load_image(path: Path) -> Any:
    """A NIfTI image whose header has been read, and whose data has not."""
    require_file(path)
    with reading_as("a NIfTI image"), ignoring_library_warnings():
        image: Any = nibabel.load(path)
        if not isinstance(image, nibabel.Nifti1Image) or len(image.shape) < 3:
            raise InputError("it is not a NIfTI volume. Name a .nii or .nii.gz image.")
    if math.prod(image.shape[:3]) > limits.IMAGE_VOXELS:
        raise InputError(f"it has more than the limit of {limits.IMAGE_VOXELS:,} voxels.")
    return image


def read_labels(path: Path) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """The labels of a 3-D image, and its affine."""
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
    """The image's regions and centres. ``table`` gives their order, names and networks."""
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
    found: dict[str, dict[str, Any]] = {
        str(label): {"position": tuple(centre.tolist())}
        for label, centre in zip(ids, centres, strict=True)
    }
    if network_image is not None:
        networks = _networks(network_image, points, owners, sizes)
        for facts, network in zip(found.values(), networks, strict=True):
            facts["network"] = network
    regions = table.regions if table else [Region(id=label) for label in found]
    if unlisted := sorted(found.keys() - {code(region.id) for region in regions}, key=int):
        raise InputError(
            f"{path}: its labels {some(unlisted, 5)} are not in the region table. "
            "Give the image and the table of one atlas."
        )
    return Atlas(regions=tuple(r.model_copy(update=found.get(code(r.id))) for r in regions))


def _moved(points: NDArray[Any], affine: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(points @ affine[:3, :3].T + affine[:3, 3], dtype=np.float64)


def _networks(
    path: Path, points: NDArray[np.float64], owners: NDArray[np.intp], sizes: NDArray[np.intp]
) -> list[str | None]:
    """For each region, the network that holds most of its voxels."""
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
    """Names from a table that shares the image's name, as in BIDS."""
    stem = image.name.removesuffix(".gz").removesuffix(".nii")
    for table in image.with_name(f"{stem}.tsv"), image.with_name(f"{stem}.csv"):
        if table.is_file():
            return {code(region.id): region.name for region in read_atlas(table).regions}
    return {}
