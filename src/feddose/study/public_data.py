"""Facts about the public collections that their own files leave out.

ABIDE-I's scanners follow ReproNim's simple2_NIDM_examples, and ABIDE-II's follow protocol2bids
(Y. Balbastre). A region's network is its largest overlap with the seven of Yeo et al. (2011), as
``images.atlas_from_image`` computes it from the ABIDE Preprocessed atlases.
"""

from collections.abc import Sequence
from typing import NamedTuple

from feddose.study.cells import column_key
from feddose.study.records import Atlas

#: Each site code's name and TR.
ADHD200_SITES = {
    "1": ("Peking", 2.0),
    "2": ("Brown", 2.0),
    "3": ("KKI", 2.5),
    "4": ("NeuroIMAGE", 1.96),
    "5": ("NYU", 2.0),
    "6": ("OHSU", 2.5),
    "7": ("Pittsburgh", 1.5),
    "8": ("WashU", 2.5),
}

ABIDE_SEX = {"1": "M", "2": "F"}
ADHD200_SEX = {"1": "M", "0": "F"}

_NETWORKS = {
    "cc200": {
        "Visual": """1 3 26 44 48 54 62 70 81 85 89 97 102 105 108 122 131 138 142 147 150 158 159
            170 172 175 177 179 189 195""",
        "Somatomotor": "8 21 24 28 35 60 65 66 88 90 96 98 111 121 123 134 146 154 157 185 200",
        "DorsalAttention": "16 17 31 50 63 64 73 93 100 114 116 132 136 143 156 163 171 188 197",
        "VentralAttention": """4 6 13 20 33 55 59 69 76 79 83 119 125 128 137 161 165 168 180
            182 184""",
        "Limbic": "27 32 43 57 78 87 110 112 145 160 198",
        "Frontoparietal": "7 12 23 25 34 38 39 40 42 75 95 99 113 115 124 127 149 151 164 169 183",
        "Default": """2 5 11 14 19 22 29 46 49 51 53 56 58 61 71 72 74 82 91 101 104 106 107 109
            117 129 133 139 140 141 144 153 166 167 173 174 181 186 187 191 193 196 199""",
    },
    "aal": {
        "Visual": "5001 5002 5011 5012 5021 5022 5101 5102 5201 5202 5301 5302 5401 5402 9032",
        "Somatomotor": "2001 2002 2331 2332 2401 2402 6001 6002 6401 6402 8101 8102 8111 8112",
        "DorsalAttention": "6101 6102 6201 6302",
        "VentralAttention": "3001 3002 4011 4012 6211 6212",
        "Limbic": "2111 2112 2701 2702 4111 4112 8121 8122 8211 8212 8301 8302",
        "Frontoparietal": "2201 2202 2211 2212 2301 2302 2311 2312 6202",
        "Default": """2101 2102 2321 2322 2601 2602 2611 2612 4001 4002 4021 4022 6221 6222 6301
            8201 8202""",
    },
}

#: AAL's paired regions (Tzourio-Mazoyer et al. 2002), each with its left label. The right is next.
_AAL_PAIRS = """
    Precentral:2001 Frontal_Sup:2101 Frontal_Sup_Orb:2111 Frontal_Mid:2201 Frontal_Mid_Orb:2211
    Frontal_Inf_Oper:2301 Frontal_Inf_Tri:2311 Frontal_Inf_Orb:2321 Rolandic_Oper:2331
    Supp_Motor_Area:2401 Olfactory:2501 Frontal_Sup_Medial:2601 Frontal_Med_Orb:2611 Rectus:2701
    Insula:3001 Cingulum_Ant:4001 Cingulum_Mid:4011 Cingulum_Post:4021 Hippocampus:4101
    ParaHippocampal:4111 Amygdala:4201 Calcarine:5001 Cuneus:5011 Lingual:5021 Occipital_Sup:5101
    Occipital_Mid:5201 Occipital_Inf:5301 Fusiform:5401 Postcentral:6001 Parietal_Sup:6101
    Parietal_Inf:6201 SupraMarginal:6211 Angular:6221 Precuneus:6301 Paracentral_Lobule:6401
    Caudate:7001 Putamen:7011 Pallidum:7021 Thalamus:7101 Heschl:8101 Temporal_Sup:8111
    Temporal_Pole_Sup:8121 Temporal_Mid:8201 Temporal_Pole_Mid:8211 Temporal_Inf:8301
    Cerebelum_Crus1:9001 Cerebelum_Crus2:9011 Cerebelum_3:9021 Cerebelum_4_5:9031 Cerebelum_6:9041
    Cerebelum_7b:9051 Cerebelum_8:9061 Cerebelum_9:9071 Cerebelum_10:9081
"""
_AAL_VERMIS = "1_2", "3", "4_5", "6", "7", "8", "9", "10"
#: AAL is often used without its cerebellum, which leaves 90, and a few of those may be missing.
_LEAST_OF_AAL = 80


class Scanner(NamedTuple):
    """A site's acquisition, named as the participants table's columns are, and in their units."""

    tr: float | None
    scanner_vendor: str | None = None
    field_strength: float | None = None
    echo_time: float | None = None
    flip_angle: float | None = None


#: By the start of the file's name, not by site: CMU has two TRs.
ABIDE1_SCANNERS = {
    "Caltech": Scanner(2.0, "Siemens", 3, 0.03, 75),
    "CMU_a": Scanner(2.0, "Siemens", 3, 0.03, 73),
    "CMU_b": Scanner(1.5, "Siemens", 3, 0.03, 73),
    "KKI": Scanner(2.5, "Philips", 3, 0.03, 75),
    "Leuven": Scanner(1.667, "Philips", 3, 0.033, 90),
    "MaxMun": Scanner(3.0, "Siemens", 3, 0.03, 80),
    "NYU": Scanner(2.0, "Siemens", 3, 0.015, 90),
    "OHSU": Scanner(2.5, "Siemens", 3, 0.03, 90),
    "Olin": Scanner(1.5, "Siemens", 3, 0.027, 60),
    "Pitt": Scanner(1.5, "Siemens", 3, 0.025, 70),
    "SBL": Scanner(2.2, "Philips", 3, 0.03, 80),
    "SDSU": Scanner(2.0, "GE", 3, 0.03, 90),
    "Stanford": Scanner(2.0, "GE", 3, 0.03, 80),
    "Trinity": Scanner(2.0, "Philips", 3, 0.028, 90),
    "UCLA": Scanner(3.0, "Siemens", 3, 0.028, 90),
    "UM": Scanner(2.0, "GE", 3, 0.03, 90),
    "USM": Scanner(2.0, "Siemens", 3, 0.028, 90),
    "Yale": Scanner(2.0, "Siemens", 3, 0.025, 60),
}

ABIDE2_SCANNERS = {
    "BNI_1": Scanner(3.0, "Philips", 3, 0.025, 80),
    "EMC_1": Scanner(2.0, "GE", 3, 0.03, 85),
    "ETH_1": Scanner(2.0, "Philips", None, 0.025, 90),
    "GU_1": Scanner(2.0, "Siemens", 3, 0.03, 90),
    "IP_1": Scanner(2.7, "Philips", 1.5, 0.045, 90),
    "IU_1": Scanner(0.813, "Siemens", 3, 0.028, 60),
    "KKI_1": Scanner(2.5, "Philips", None, 0.03, 75),
    "KUL_3": Scanner(2.5, "Philips", 3, 0.03, 90),
    "NYU_1": Scanner(2.0, "Siemens", 3),
    "NYU_2": Scanner(2.0, "Siemens", 3),
    "OHSU_1": Scanner(2.5, "Siemens", 3, 0.03, 90),
    "OILH_2": Scanner(0.475, "Siemens", None, 0.03, 60),
    "SDSU_1": Scanner(2.0, "GE", 3, 0.03, 90),
    "SU_2": Scanner(None, "GE"),
    "TCD_1": Scanner(2.0, "Philips", 3, 0.027, 90),
    "UCD_1": Scanner(2.0, "Siemens", 3, 0.024, 90),
    "UCLA_1": Scanner(3.0, "Siemens", 3, 0.028, 90),
    "U_MIA_1": Scanner(2.0, "GE"),
    "USM_1": Scanner(2.0, "Siemens", 3, 0.028, 90),
}


def aal_networks(names: Sequence[str]) -> list[str | None] | None:
    """Return each region's network, or ``None`` unless these are AAL's names."""
    labels = {f"Vermis_{part}": 9100 + 10 * at for at, part in enumerate(_AAL_VERMIS)}
    for name, left in (pair.split(":") for pair in _AAL_PAIRS.split()):
        labels |= {f"{name}_L": int(left), f"{name}_R": int(left) + 1}
    known = {column_key(name): str(label) for name, label in labels.items()}
    # Later releases of the atlas mend its spelling.
    region_ids = [known.get(column_key(name).replace("cerebellum", "cerebelum")) for name in names]
    if len(set(region_ids)) <= _LEAST_OF_AAL or region_ids.count(None) > len(region_ids) / 20:
        return None
    networks = _networks_by_id("aal")
    return [networks.get(label or "") for label in region_ids]


def _networks_by_id(atlas_name: str) -> dict[str, str]:
    networks = _NETWORKS.get(atlas_name, {})
    return {region: name for name, regions in networks.items() for region in regions.split()}


def abide1_prefix(file_name: str) -> str | None:
    """Return the key of ``ABIDE1_SCANNERS`` for a file such as ``CMU_b_0050643_rois_cc200.1D``."""
    return next((key for key in ABIDE1_SCANNERS if file_name.startswith(f"{key}_")), None)


def with_yeo_networks(atlas: Atlas, atlas_name: str) -> Atlas:
    """Add the networks of ``aal``, or of ABIDE Preprocessed's ``cc200``, if the ids are theirs."""
    networks = _networks_by_id(atlas_name)
    if not networks or not networks.keys() <= {region.id for region in atlas.regions}:
        return atlas
    return Atlas(
        regions=tuple(r.model_copy(update={"network": networks.get(r.id)}) for r in atlas.regions)
    )
