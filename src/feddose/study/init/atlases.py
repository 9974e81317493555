"""Finding the atlas of a set of scans."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from feddose.core.errors import InputError
from feddose.study.public_data import with_yeo_networks
from feddose.study.records import Atlas
from feddose.study.scans.align import Aligner
from feddose.study.scans.discovery import discover_atlas, outline
from feddose.study.scans.images import atlas_from_image
from feddose.study.scans.readers.raw import RawSeries
from feddose.study.scans.sidecars import entities
from feddose.study.spec.schema import Scans
from feddose.study.tables.regions import read_atlas

_MOST_TABLES = 50


def find_region_table(files: Sequence[Path], scan: Path, series: RawSeries) -> Path | None:
    """The table among ``files`` that fits the scan: one named for its atlas, or the only one."""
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
    found = entities(path.name)
    label = found.get("atlas") or found.get("seg")
    return label.casefold() if label else None


def public_atlas(files: Sequence[Path], scan: Path, samples: Sequence[RawSeries]) -> Atlas | None:
    """The regions of ABIDE Preprocessed's or Athena's files, with what is known of them.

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
