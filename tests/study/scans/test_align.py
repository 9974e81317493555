"""Regions' names and headings, as other tools leave them. All files are synthetic."""

import re

import numpy as np
import pytest

from feddose import check_study
from feddose.core.errors import InputError
from feddose.study.public_data import aal_networks
from feddose.study.records import Atlas, Region
from feddose.study.scans.align import Aligner
from feddose.study.tables.regions import read_atlas

SCHAEFER = [f"7Networks_{side}H_{net}_1" for side in "LR" for net in ("Vis", "Cont", "Default")]
LONG = [
    f"{side} Frontal Pole, part {n} (anterior division)"
    for side in ("Left", "Right")
    for n in "bcd"
]


def study(lab, headers, regions=None, tables=""):
    rows = lab.rows(len(headers))
    for n, header in enumerate(headers):
        lab.write(f"p{n}.tsv", lab.text(lab.series(n)[:, : len(header)], header=list(header)))
    path = lab.study(rows, tables, ids=regions and range(6))
    if regions:
        lab.table(regions, "regions.tsv")
    return path


def named(names, heading="name"):
    return [{"id": 2001 + n, heading: name} for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("names", "alter"),
    [
        (SCHAEFER, lambda name: "X" + name),
        (SCHAEFER, lambda name: "x" + name.lower()),
        (SCHAEFER, lambda name: f"b'{name}'"),
        (SCHAEFER, lambda name: f"b.{name}."),
        (SCHAEFER, lambda name: name.removeprefix("7Networks_")),
        (SCHAEFER, lambda name: f"X{2001 + SCHAEFER.index(name)}"),
        (LONG, lambda name: "atlas." + name),
        (LONG, lambda name: re.sub(r"\W", ".", name)),
        (LONG, lambda name: re.sub(r"\W", "_", name)[:32]),
    ],
)
def test_altered_names_are_matched(lab, names, alter):
    path = study(lab, [[alter(name) for name in names[::-1]]], named(names))
    np.testing.assert_array_equal(lab.screen(path).scans[0].result.series, lab.series()[:, ::-1])


@pytest.mark.parametrize("ending", [".1", "_1", "...4"])
def test_repeated_names_that_were_numbered_keep_the_tables_order(lab, ending):
    names = ["Insula", "Cuneus", "Pons"]
    path = study(lab, [names + [name + ending for name in names]], named(names * 2))
    np.testing.assert_array_equal(lab.screen(path).scans[0].result.series, lab.series())


@pytest.mark.parametrize(
    ("names", "header"),
    [
        (SCHAEFER, ["1" + name for name in SCHAEFER]),
        ([*SCHAEFER[:5], "1" + SCHAEFER[0]], [name[10:] for name in SCHAEFER[:5]]),
    ],
)
def test_names_that_could_be_other_regions_are_refused(lab, names, header):
    with pytest.raises(InputError, match="not among the atlas's"):
        lab.screen(study(lab, [header], named(names)))


def test_another_spelling_in_one_header_adds_no_region(lab):
    headers = [LONG, LONG, [LONG[0].replace(" ", "."), *LONG[1:]]]
    screening = lab.screen(study(lab, headers))
    assert [region.id for region in screening.atlas.regions] == LONG
    np.testing.assert_array_equal(screening.scans[2].result.series, lab.series(2))


@pytest.mark.parametrize("heading", ["labels", "Names", "region_names"])
def test_a_heading_may_be_plural(lab, heading):
    atlas = lab.screen(study(lab, [LONG], named(LONG, heading))).atlas
    assert [region.name for region in atlas.regions] == LONG


@pytest.mark.parametrize(
    ("header", "columns", "field"),
    [
        (LONG, {"id": range(6), "Structure": LONG}, "name"),
        (LONG, {"id": range(6), "name": SCHAEFER, "Structure": LONG}, "name"),
        (list("357924"), {"name": LONG, "Structure": list("357924")}, "id"),
    ],
)
def test_a_heading_that_was_not_understood_is_the_one_problem(lab, header, columns, field):
    rows = [{key: cells[n] for key, cells in columns.items()} for n in range(6)]
    (problem,) = check_study(study(lab, [header] * 3, rows)).problems
    assert re.search(rf"regions\.tsv: its column 'Structure'.*Name the column {field}", problem)


def test_a_column_that_looks_like_what_the_atlas_lacks_is_a_warning(lab):
    more = [{"hemi": "LR"[n % 2], "System": "ABC"[n % 3], "cx": n - 2} for n in range(6)]
    rows = [row | extra for row, extra in zip(named(LONG), more, strict=True)]
    warnings = [text for text in lab.screen(study(lab, [LONG], rows)).warnings if "heading" in text]
    assert [re.findall(r"no (\w+), .* '(\w+)' was", text) for text in warnings] == [
        [("network", "System")],
        [("position", "cx")],
    ]


def test_aals_names_give_the_networks_of_its_ids(lab, real):
    from feddose.study.public_data import with_yeo_networks

    atlas = read_atlas(real / "abide1" / "Resources" / "aal_labels.csv")
    by_id = [region.network for region in with_yeo_networks(atlas, "aal").regions]
    names = [region.name for region in atlas.regions]
    assert [region.network for region in atlas.regions] == by_id
    assert (len(by_id), by_id[names.index("Precuneus_L")]) == (116, "Default")
    assert aal_networks([name.lower() for name in names[:90]]) == by_id[:90]
    assert aal_networks(names[:20]) is None
    assert aal_networks([*names[:90], *(f"Thal_{n}" for n in range(30))]) is None
    lab.write("a.tsv", lab.text(lab.series(regions=116), header=names[::-1]))
    lab.scan("a.tsv", ids=None)
    assert [region.network for region in lab.screen().atlas.regions] == by_id[::-1]


def atlas(networks, name=None, shift=None):
    return Atlas(
        regions=tuple(
            Region(
                id=str(n + 1),
                name=name and f"{name}{n}",
                network=network,
                position=None if shift is None else (n + shift, 0, 0),
            )
            for n, network in enumerate(networks)
        )
    )


BLOCKS, TURNS = [c for c in "abcd" for _ in range(10)], list("abcd") * 10


@pytest.mark.parametrize(
    ("own", "expected", "same"),
    [
        (atlas(TURNS), atlas(BLOCKS), False),
        (atlas(TURNS, "ROI_"), atlas(BLOCKS, "ROI_"), False),
        (atlas([c + "x" for c in TURNS]), atlas(BLOCKS), False),
        (atlas(BLOCKS[::-1]), atlas(BLOCKS), False),
        (atlas(BLOCKS, shift=30), atlas(BLOCKS, shift=0), False),
        (atlas([c + "x" for c in BLOCKS]), atlas(BLOCKS), True),
        (atlas([f"{c}{n % 2}" for n, c in enumerate(BLOCKS)]), atlas(BLOCKS), True),
        (atlas([None] * 40), atlas(BLOCKS), True),
        (atlas(TURNS, shift=3), atlas(BLOCKS, shift=0), True),
    ],
)
def test_regions_without_names_are_compared_by_position_or_network(own, expected, same):
    if same:
        assert Aligner(expected).places_of(own) == list(range(40))
    else:
        with pytest.raises(InputError, match="another atlas"):
            Aligner(expected).places_of(own)


@pytest.mark.parametrize("odd", [SCHAEFER, SCHAEFER[:4], SCHAEFER[4::-1], list("01234")])
def test_no_one_header_shapes_a_private_runs_atlas(lab, odd):
    usual, private = SCHAEFER[:5], "[privacy]\nepsilon = 5.0"
    assert len(lab.screen(study(lab, [usual] * 4, tables=private)).atlas.regions) == 5
    assert len(lab.screen(study(lab, [usual] * 3 + [odd])).scans) == 4
    with pytest.raises(InputError, match=r"headers differ.*Give the atlas's table"):
        lab.screen(study(lab, [usual] * 3 + [odd], tables=private))
    if odd[0] != "0":
        assert lab.screen(study(lab, [usual, odd], named(SCHAEFER), private)).scans
