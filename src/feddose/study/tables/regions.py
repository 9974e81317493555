"""The region table: ours, or an atlas's own."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from feddose.core.errors import InputError
from feddose.core.files import format_table
from feddose.core.wording import at, quote, reading_as, refuse, some
from feddose.study import limits
from feddose.study.cells import code, column_key, is_missing, number, tidy, usual_spellings
from feddose.study.files import decode, read_bytes
from feddose.study.public_data import aal_networks
from feddose.study.records import Atlas, Region
from feddose.study.scans.labels import loose_key, undecorated
from feddose.study.tables.sheets import Row, Sheet, read_sheet

_LABEL_FIRST = re.compile(r"(\d+)[ \t]+(?![,;|])(.*)")
_KEY_AND_COLOUR = re.compile(r"(\d+)(?:\s+\d+){4}")
_COLOUR = re.compile(r"(?: \d{1,3}){3,4}$")
_LONGEST_LINE = 1000

#: The headings of ids of any kind.
_IDS = "id", "index", "roi_number", "roi_label", "parcel_id", "region_id"
#: The headings that mean the id only above whole numbers.
_LABELS = (
    *("roi_id", "label_id", "label_index", "roi", "number", "component", "parcel", "region"),
    *("label", "value", "ids", "indices", "labels", "regions", "rois"),
)
_NAMES = (
    *("name", "label", "roi_name", "region_name", "label_name", "parcel_name", "difumo_names"),
    *("roi", "parcel", "region"),
    *("names", "labels", "roi_names", "region_names", "label_names", "regions", "rois"),
)
_NETWORKS = (
    *("network", "network_label", "community", "network_name", "net_name", "yeo_networks7"),
    *("networks", "network_labels", "network_names"),
)
_AXES = (
    ("x", "y", "z"),
    ("R", "A", "S"),
    ("mni_x", "mni_y", "mni_z"),
    ("x_mni", "y_mni", "z_mni"),
)
_CENTRES = "centroid_mni", "center_of_mass"
_HEADINGS = *_IDS, *_LABELS, *_NAMES, *_NETWORKS, *_CENTRES, *(n for axes in _AXES for n in axes)
#: An empty name here is one of marks alone, as Workbench's "???".
_BACKGROUND = re.compile("|empty|none|clearlabel|unclassified|.*(background|unknown|medialwall).*")
_SCHAEFER_NAME = re.compile(r"(?:.*Networks_)?[LR]H_([A-Za-z]+)_(?:\w+_)?\d+")
_GORDON_NAME = re.compile(r"\d+_[LR]_([A-Za-z]+)|[LR]_([A-Za-z]+)_\d+")
_GORDON_NETWORKS = {"Default", "FrontoParietal", "CinguloOperc"}


def read_atlas(path: Path) -> Atlas:
    """Read a region table. Without a network column, a known atlas's names give one."""
    sheet, places = _read_table(path)
    if not 2 <= len(sheet.rows) + len(sheet.problems) <= limits.REGIONS:
        raise InputError(
            f"{path}: it lists {len(sheet.rows):,} regions. An atlas has from 2 to the limit of "
            f"{limits.REGIONS:,}."
        )
    problems = list(sheet.problems)
    regions = []
    lines: dict[str, int] = {}
    for row in sheet.rows:
        try:
            region = _region(row, places)
            if _is_background(region):
                continue
            regions.append(region)
            if (first := lines.setdefault(code(region.id), row.line)) != row.line:
                raise InputError(f"the id {quote(region.id)} is also in row {first}. Keep one.")
        except InputError as error:
            problems.append(f"{path}, row {row.line}: {error}")
    refuse(problems)
    if "network" not in places:
        regions = with_networks_from_names(regions)
    usual = usual_spellings(region.network for region in regions if region.network)
    return Atlas(
        regions=tuple(r.model_copy(update={"network": usual.get(r.network or "")}) for r in regions)
    )


def format_atlas(atlas: Atlas) -> str:
    """Return the text of a ``regions.tsv``."""
    return format_table(
        ["id", "name", "network", "x", "y", "z"],
        ((r.id, r.name, r.network, *(r.position or (None,) * 3)) for r in atlas.regions),
    )


def with_networks_from_names(regions: list[Region]) -> list[Region]:
    """Fill in the networks of an atlas whose names are Schaefer's, Gordon's or AAL's."""
    names = [undecorated(region.name or region.id) for region in regions]
    networks = [match[1] if (match := _SCHAEFER_NAME.fullmatch(n[:200])) else None for n in names]
    if not any(network and network.startswith("Default") for network in networks):
        networks = [m[1] or m[2] if (m := _GORDON_NAME.fullmatch(n)) else None for n in names]
        if not _GORDON_NETWORKS.issubset(networks):
            networks = aal_networks(names) or []
    if not networks:
        return regions
    return [
        region.model_copy(update={"network": None if network == "None" else network})
        for region, network in zip(regions, networks, strict=True)
    ]


@dataclass(frozen=True)
class UnreadColumns:
    """The cells of a region table's columns whose headings were not understood."""

    path: Path
    cells: dict[str, list[str]]

    @classmethod
    def of(cls, path: Path) -> "UnreadColumns":
        sheet, places = _read_table(path)
        unread = (at for at, name in enumerate(sheet.header) if name and at not in places.values())
        return cls(path, {sheet.header[at]: sheet.column(at) for at in unread})

    def holding(self, labels: Sequence[str]) -> str | None:
        """Return the problem, if labels that the atlas lacks stand in one of these columns."""
        wanted = set(map(loose_key, labels))
        for heading, cells in self.cells.items():
            if 2 * len(wanted.intersection(map(loose_key, cells))) > len(wanted):
                field = "id" if all(code(cell).isdecimal() for cell in cells) else "name"
                return (
                    f"{self.path}: its column {quote(heading)} holds the labels of the scans' "
                    f"headers, but that heading was not understood. Name the column {field}, and "
                    "no other so."
                )
        return None

    def warnings(self, atlas: Atlas) -> list[str]:
        """Warn of columns that look like the names, networks or positions that the atlas lacks."""
        alike: dict[str, list[str]] = {"name": [], "network": [], "position": []}
        for heading, cells in self.cells.items():
            values = [number(cell) for cell in cells if not is_missing(cell)]
            distinct = len({cell for cell in cells if not is_missing(cell)})
            if None not in values and any((value or 0) < 0 for value in values):
                alike["position"].append(heading)
            elif None in values and distinct > 0.9 * len(cells):
                alike["name"].append(heading)
            elif 2 < distinct <= len(cells) / 2 or re.search("net|yeo|rsn", heading.casefold()):
                alike["network"].append(heading)
        return [
            f"{self.path}: the regions have no {field}, and the heading {some(headings)} was not "
            f"understood. If it gives that, name it {field.replace('position', 'x, y and z')}."
            for field, headings in alike.items()
            if headings and not any(getattr(region, field) for region in atlas.regions)
        ]


def _read_table(path: Path) -> tuple[Sheet, dict[str, int]]:
    """Return a region table's rows, and the place of each field that they have."""
    with at(path):
        content = read_bytes(path, limits.TABLE_BYTES)
        workbook = content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
        labels = None if workbook else read_label_list(decode(content), _HEADINGS)
    if labels is not None:
        return Sheet(path, ("id", "name"), tuple(labels), ()), {"id": 0, "name": 1}
    sheet = read_sheet(path, _HEADINGS)
    if any(sheet.header):
        sheet = _numbered_if_spheres(sheet)
        return sheet, _places(sheet)
    # Without headings, the labels are the first whole numbers and the names stand beside them.
    every = range(len(sheet.header))
    label = next((at for at in every if _are_labels(sheet, at)), 0)
    worded = [sheet.column(at) for at in every if at != label and not _are_numbers(sheet, at)]
    ids = sheet.column(label)
    # AAL's own list has an abbreviation and a name before each label.
    names = max(worded[: label or 1], key=lambda cells: len("".join(cells)), default=[])
    cells = zip(ids, bare_names(names or [""] * len(ids)), strict=True)
    rows = tuple(
        Row(row.line, id_and_name) for row, id_and_name in zip(sheet.rows, cells, strict=True)
    )
    return replace(sheet, rows=rows), {"id": 0, "name": 1}


def _numbered_if_spheres(sheet: Sheet) -> Sheet:
    """Number the rows of an atlas of coordinates with nothing like a label, such as Seitzman's."""
    axes = sheet.find_all(*_AXES[0])
    if len(axes) < 3 or sheet.find_all(*_IDS, *_LABELS, *_NAMES):
        return sheet
    others = (at for at in range(len(sheet.header)) if at not in axes and _are_labels(sheet, at))
    if any(len(set(sheet.column(at))) == len(sheet.rows) for at in others):
        return sheet
    rows = (Row(row.line, (str(n), *row.cells)) for n, row in enumerate(sheet.rows, start=1))
    return replace(sheet, header=("id", *sheet.header), rows=tuple(rows))


def _are_labels(sheet: Sheet, place: int) -> bool:
    return all(code(cell).isdecimal() for cell in sheet.column(place))


def _are_numbers(sheet: Sheet, place: int) -> bool:
    return all(is_missing(cell) or number(cell) is not None for cell in sheet.column(place))


def _places(sheet: Sheet) -> dict[str, int]:
    """Return the column of each field, by the headings that atlases use."""
    numbered = [at for at in sheet.find_all(*_LABELS) if _are_labels(sheet, at)]
    ids = sheet.find_all(*_IDS) + numbered
    if len(sheet.header) == 1 and _are_labels(sheet, 0):
        ids = [0]
    # Beside other labels, an index that counts from 0 is only the row's position.
    positions = list(map(str, range(len(sheet.rows))))
    if len(ids) > 1 and ids[0] == sheet.find("index") and sheet.column(ids[0]) == positions:
        ids = [at for at in ids[1:] if _are_labels(sheet, at)] or ids
    names = [at for at in sheet.find_all(*_NAMES) if not _are_numbers(sheet, at)]
    if not ids + names:
        raise InputError(
            f"{sheet.path}: no column is named id. Its columns are {some(sheet.header)}. "
            "Put id above the regions' labels."
        )
    places = {
        "id": (ids + names)[0],
        "name": names[0] if names else None,
        "network": sheet.find(*_NETWORKS),
        "centre": sheet.find(*_CENTRES),
    }
    # R, A and S count only together, since R and A are also red and alpha.
    headings = set(map(column_key, sheet.header))
    axes = next((a for a in _AXES if headings.issuperset(map(column_key, a))), _AXES[0])
    places |= {axis: sheet.find(heading) for axis, heading in zip("xyz", axes, strict=True)}
    return {field: place for field, place in places.items() if place is not None}


def _region(row: Row, places: dict[str, int]) -> Region:
    cells = {field: row.cells[at] for field, at in places.items() if not is_missing(row.cells[at])}
    if "id" not in cells:
        raise InputError("the id is empty. Give the region's label, or delete the row.")
    if code(cells["id"]) == "total":
        raise InputError("it is a total, not a region. Delete the row.")
    centre = re.split(r"[;,]?\s+|[;,]", cells.get("centre", "").strip("()[] "))
    if len(centre) == 3:
        cells = dict(zip("xyz", centre, strict=True)) | cells
    x, y, z = (number(cells.get(axis, "")) for axis in "xyz")
    position = None if x is None or y is None or z is None else (x, y, z)
    if position is None and any(axis in cells for axis in "xyz"):
        given = some(cells.get(axis, "") for axis in "xyz")
        raise InputError(f"x, y and z are {given}. Give three numbers in millimetres, or none.")
    network = cells.get("network")
    return Region(
        id=re.sub(r"^(\d+)\.0+$", r"\1", cells["id"]),
        name=cells.get("name"),
        network=None if network and code(network) == "none" else network,
        position=position,
    )


def _is_background(region: Region) -> bool:
    name = column_key((region.name or "unnamed")[:200])
    return code(region.id) == "0" and bool(_BACKGROUND.fullmatch(name))


def read_label_list(text: str, headings: Collection[str]) -> list[Row] | None:
    """Read a bare list of labels and names, or return ``None`` for a table with ``headings``."""
    if text.lstrip().startswith(("<?xml", "<atlas")):
        return _from_xml(text)
    if text.count("\n") > limits.TABLE_ROWS:
        return None
    lines = [(at, tidy(line)[:_LONGEST_LINE]) for at, line in enumerate(text.split("\n"), start=1)]
    body = [(at, line) for at, line in lines if line and line[0] != "#"]
    comments = [line.lstrip("# ").split() for _, line in lines if line.startswith("#")]
    keys = set(map(column_key, headings))
    headed = any(len(keys.intersection(map(column_key, words[:2]))) == 2 for words in comments)
    if len(body) < 2 or (headed and '"' not in body[0][1]):
        return None
    if all(matches := [_LABEL_FIRST.fullmatch(line) for _, line in body]):
        # FreeSurfer, ITK-SNAP, MRIcron and HALFpipe: a label and then its name, on each line.
        labels = [(at, match) for (at, _), match in zip(body, matches, strict=True) if match]
        names = bare_names([_name(match[2]) for _, match in labels])
        return [Row(at, (m[1], name)) for (at, m), name in zip(labels, names, strict=True)]
    if len(body) % 2 == 0 and all(_KEY_AND_COLOUR.fullmatch(line) for _, line in body[1::2]):
        # Connectome Workbench: a name, and below it the label and its colour.
        pairs = zip(body[::2], body[1::2], strict=True)
        return [Row(at, (line.split()[0], name)) for (_, name), (at, line) in pairs]
    return None


def _name(rest: str) -> str:
    if quoted := re.search(r'"([^"]*)"', rest):
        return quoted[1]
    cells = (cell.strip() for cell in rest.split("\t"))
    return next((cell for cell in cells if any(number(w) is None for w in cell.split())), "")


def bare_names(names: list[str]) -> list[str]:
    """Return names without the colour, or the second code, that spaces have joined to them."""
    names = [_COLOUR.sub("", " ".join(name[:_LONGEST_LINE].split())) for name in names]
    # AAL's "Precentral_L 2001" ends in a code, whereas "Parcel 1" needs its number.
    coded = [re.fullmatch(r"(\S+) \d+", name) for name in names]
    short = [match[1] for match in coded if match]
    return short if len(set(short)) == len(names) else names


def _from_xml(text: str) -> list[Row]:
    """Read FSL's or SPM's description of an atlas. Its coordinates are voxels, so none is taken."""
    if "<!ENTITY" in text:
        raise InputError("it defines XML entities, which no atlas needs. Remove them.")
    with reading_as("an atlas's XML"):
        root = ElementTree.fromstring(re.sub(r"\A\s*<\?xml[^>]*>", "", text))
    # FSL numbers a probabilistic atlas's volumes from 0, and its label image from 1.
    from_zero = tidy(root.findtext("header/type", "")).casefold().startswith("probab")
    rows = []
    for place, label in enumerate(root.iterfind("data/label"), start=1):
        index = tidy(label.get("index") or label.findtext("index", ""))
        if not re.fullmatch("[0-9]{1,9}", index):
            raise InputError(f"label {place} has the index {quote(index)}. Give a whole number.")
        value = int(index) + (from_zero and "index" in label.attrib)
        rows.append(Row(place, (str(value), tidy(label.findtext("name") or label.text or ""))))
    return rows
