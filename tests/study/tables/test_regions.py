"""Region tables in the forms that atlases come in. Those written here are synthetic."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from feddose.core.errors import InputError
from feddose.study.tables.regions import read_atlas

FORMS = {
    "FreeSurfer": "#$Id: lut, v1\n#No. Label Name:  R G B A\n\n0 Unknown 0 0 0 0\n"
    "3   Cuneus_L   20 9 130 0\n7   Pons   1 2 3 0\n",
    "a tab and then spaces": "3\t Cuneus_L 20 9 130 0\n7\t Pons 1 2 3 0\n",
    "colours in tabs": "3\tCuneus_L\t20\t9\t130\t0\n7\tPons\t1\t2\t3\t0\n",
    "MRIcron": "3 Cuneus_L 5011\r\n7 Pons 9001\r\n",
    "AAL": "QG\tCuneus_L\t3\nPO\tPons\t7\n",
    "ITK-SNAP": '# IDX -R- -G- -B- -A-- VIS MSH LABEL\n 0 0 0 0 0 0 0 "Clear Label"\n'
    ' 3 255 0 0 1 1 1 "Cuneus_L"\n 7 0 255 0 1 1 1 "Pons"\n',
    "Workbench": "Cuneus_L\n3 20 9 130 255\nPons\n7 1 2 3 255\n",
    "FSL": '<?xml version="1.0" encoding="ISO-8859-1"?><atlas><header><type>Probabilistic</type>'
    '</header><data><label index="2" x="1" y="2" z="3">Cuneus_L</label><label index="6">Pons'
    "</label></data></atlas>",
    "SPM": "<atlas><header><type>Label</type></header><data><label><index>3</index><name>Cuneus_L"
    "</name></label><label><index>7</index><name>Pons</name></label></data></atlas>",
    "commas": "# From the atlas,\n0,Background\n3,Cuneus_L\n7,Pons\n",
    "a medial wall": "index,name\n0,Medial_Wall\n3,Cuneus_L\n7,Pons\n",
    "Workbench's unlabelled": "index,name\n0,???\n3,Cuneus_L\n7,Pons\n",
    "colour columns": "index,name,R,G,B,A\n3,Cuneus_L,20,9,130,0\n7,Pons,1,2,3,0\n",
    "a commented header": "#name\tid\nCuneus_L\t3\nPons\t7\n",
    "pandas's index beside labels": "index,label,name\n0,3,Cuneus_L\n1,7,Pons\n",
    "names under ROI": "ROI;number\nCuneus_L;3\nPons;7\n",
    "DiFuMo": "Component,Difumo_names\n3,Cuneus_L\n7,Pons\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_labels_and_their_names(lab, form):
    regions = read_atlas(lab.write("regions.txt", FORMS[form])).regions
    assert [(r.id, r.name, r.position) for r in regions] == [
        ("3", "Cuneus_L", None),
        ("7", "Pons", None),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n2\n", [("1", None), ("2", None)]),
        ("Codes\n4\n2\n", [("4", None), ("2", None)]),
        ("name\nPons\nVermis\n", [("Pons", "Pons"), ("Vermis", "Vermis")]),
        ("1 ROI 1\n2 ROI 2\n", [("1", "ROI 1"), ("2", "ROI 2")]),
        ("1 Frontal Pole 9 9 9 0\n2 Pons 8 8 8 0\n", [("1", "Frontal Pole"), ("2", "Pons")]),
        ("0 Pons\n1 Vermis\n", [("0", "Pons"), ("1", "Vermis")]),
    ],
)
def test_a_bare_list_keeps_every_row_and_whole_names(lab, text, expected):
    assert [(r.id, r.name) for r in read_atlas(lab.write("r.txt", text)).regions] == expected


@pytest.mark.parametrize(
    "text",
    [
        "ROI,X,Y,Z\n1,-25,-98.5,12\n2,0,0,0\n",
        "x y z radius(mm) netName\n-25 -98.5 12 5 Visual\n0 0 0 5 Visual\n",
        "ROI Label,ROI Name,R,A,S\n1,a,-25,-98.5,12\n2,b,0,0,0\n",
        "ParcelID\tCentroid (MNI)\n1\t-25 -98.5 12\n2\t0 0 0\n",
        "ROI number, center of mass\n1, (-25;-98.5;12)\n2, (0;0;0)\n",
    ],
)
def test_positions_go_by_each_atlass_headings(lab, text):
    assert read_atlas(lab.write("r.csv", text)).regions[0].position == (-25, -98.5, 12)


@pytest.mark.parametrize(
    ("name", "count", "position", "network"),
    [
        ("power_2011.csv", 264, (-25, -98, -12), None),
        ("dosenbach_2010.csv", 160, (6, 64, 3), "default"),
        (
            "seitzman_2018_ROIs_300inVol_MNI_allInfo.txt",
            300,
            (-56.16, -44.76, -24.23),
            "unassigned",
        ),
    ],
)
def test_the_real_tables_that_nilearn_ships(name, count, position, network):
    regions = read_atlas(Path(find_spec("nilearn").origin).parent / "datasets/data" / name).regions
    assert (len(regions), regions[0].position, regions[0].network) == (count, position, network)


def test_the_real_cc200_labels(real):
    regions = read_atlas(real / "abide1" / "Resources" / "CC200_ROI_labels.csv").regions
    assert (len(regions), regions[0].position) == (200, (-39.6, -85.4, 1.4))


@pytest.mark.parametrize(
    ("text", "networks"),
    [
        (
            "id\tnetwork\n1\tVisual\n2\tvisual\n3\tn/a\n4\tVisual\n",
            ["Visual"] * 2 + [None, "Visual"],
        ),
        (
            "1\t7Networks_LH_Vis_1\n2\t7Networks_RH_Default_PFC_2\n3\tPons\n",
            ["Vis", "Default", None],
        ),
        (
            "index,label\n0,Background\n1,L_Default_1\n2,L_FrontoParietal_2\n3,R_CinguloOperc_3\n"
            "4,R_None_4\n",
            ["Default", "FrontoParietal", "CinguloOperc", None],
        ),
        ("id,name\n1,L_Insula_1\n2,LH_Insula_2\n", [None, None]),
    ],
)
def test_networks_come_from_a_column_or_from_known_names(lab, text, networks):
    assert [region.network for region in read_atlas(lab.write("r.tsv", text)).regions] == networks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\n1\n2\n01\n", "row 4: the id '01' is also in row 2"),
        ("id,x,y,z\n1,0,0,0\n2,1,left,3\n", "row 3: x, y and z"),
        ("area,network\na,b\nc,d\n", "no column is named id"),
        ("id\n" + "".join(f"{n}\n" for n in range(2001)), "limit of 2,000"),
        ('<?xml version="1.0"?><!DOCTYPE a [<!ENTITY b "c">]><atlas/>', "entities"),
        ("<atlas><data><label", "cut off"),
    ],
    ids=["twice", "position", "no id", "limit", "entities", "cut off"],
)
def test_a_bad_region_table_is_refused(lab, text, message):
    with pytest.raises(InputError, match=message):
        read_atlas(lab.write("regions.tsv", text))
