"""Synthetic studies whose scans are judged together: tangent, shrunk, or with a few odd ones."""

import json

import numpy as np
import pytest
from nilearn.connectome import ConnectivityMeasure

from feddose.core.errors import InputError
from feddose.estimators.scans import Kinds, atlas_of_scans
from feddose.study.scanners import facts_of, scanners_of

GIGA = "sub-{}_seg-a_meas-PearsonCorrelation_desc-denoiseSimple_relmat.tsv"
CPAC = "sub-{}_atlas-a_desc-PearsonNilearn1_correlations.tsv"
SERIES = {
    GIGA: "sub-{}_seg-a_desc-denoiseSimple_timeseries.tsv",
    CPAC: "sub-{}_atlas-a_desc-Mean1_timeseries.1D",
}
PRIVATE = "[privacy]\nepsilon = 3.0"


def people(count=20, regions=12, lengths=(80, 300), coupling=0.7, seed=0):
    """Everybody has the same three networks, and every other scan is short."""
    rng = np.random.default_rng(seed)
    return [
        rng.standard_normal((length, regions))
        + coupling * rng.standard_normal((length, 3))[:, np.arange(regions) % 3]
        for length in np.resize(lengths, count)
    ]


def pearson(series):
    return [np.corrcoef(each.T) for each in series]


def nilearn(series, kind="correlation"):
    return ConnectivityMeasure(kind=kind).fit_transform(series)


def study(lab, scans, name="{}.tsv", tables="", kind="correlation", sites="A"):
    rows = [
        {
            "participant_id": f"p{n:02}",
            "site": sites[n * len(sites) // len(scans)],
            "diagnosis": "ASD",
            "timeseries": lab.write(name.format(n), scan).name,
            "tr": 2,
        }
        for n, scan in enumerate(scans)
    ]
    return lab.study(rows, f'[scans]\nkind = "{kind}"\n{tables}', ids=None)


def matrices(screening):
    return [scan.result.matrix for scan in screening.scans]


@pytest.mark.parametrize("diagonal", [0, 1, np.nan])
@pytest.mark.parametrize("kept", [40, 30])
def test_tangent_matrices_are_known_by_their_mean(lab, kept, diagonal):
    tangents = nilearn(people(40, 16, (200,)), "tangent")[:kept]
    tangents[:, range(16), range(16)] = diagonal
    with pytest.raises(InputError, match=r"averages zero.*tangent"):
        lab.screen(study(lab, tangents))
    with pytest.raises(InputError, match=r"averages zero.*tangent"):
        atlas_of_scans(list(tangents), Kinds("correlation", windows=False))
    assert len(lab.screen(study(lab, tangents, tables=PRIVATE)).scans) == kept


def test_one_sites_tangent_matrices_are_named(lab):
    tangents = nilearn(people(10), "tangent") * (1 - np.eye(12))
    with pytest.raises(InputError, match=r"of 'B'.*tangent"):
        lab.screen(study(lab, [*pearson(people(10)), *tangents], sites="AB"))


@pytest.mark.parametrize("regions", [6, 40])
@pytest.mark.parametrize("coupling", [0, 0.7])
@pytest.mark.parametrize("global_signal", [0, 1])
def test_noise_and_a_removed_global_signal_are_sound(lab, regions, coupling, global_signal):
    series = people(20, regions, coupling=coupling)
    series = [each - global_signal * each.mean(axis=1, keepdims=True) for each in series]
    screening = lab.screen(study(lab, [each - np.eye(regions) for each in pearson(series)]))
    np.testing.assert_allclose(matrices(screening), pearson(series), atol=1e-6)


@pytest.mark.parametrize("name", SERIES)
@pytest.mark.parametrize("privacy", ["", PRIVATE])
def test_a_pipelines_shrunk_matrices_need_their_series_or_a_declaration(lab, name, privacy):
    series = people()
    shrunk = nilearn(series)
    with pytest.raises(InputError, match=r"by their names, they were shrunk.*shrunk = true"):
        lab.screen(study(lab, shrunk, name, privacy))
    declared = lab.screen(study(lab, shrunk, name, f"shrunk = true\n{privacy}"))
    np.testing.assert_allclose(matrices(declared), shrunk, atol=1e-6)
    for n, values in enumerate(series):
        lab.write(SERIES[name].format(n), values)
    beside = lab.screen(study(lab, shrunk, name, privacy))
    np.testing.assert_allclose(matrices(beside), pearson(series), atol=1e-5)


def test_shrinkage_that_is_alike_in_everybody_stops_nothing(lab):
    rng = np.random.default_rng(0)
    series = [rng.standard_normal((200, 12)) + rng.standard_normal((200, 1)) for _ in range(12)]
    screening = lab.screen(study(lab, nilearn(series), GIGA))
    assert any("they were shrunk" in warning for warning in screening.warnings)


@pytest.mark.parametrize("name", ["{}.tsv", GIGA])
def test_the_shrinkage_of_short_or_filtered_series_is_undone(lab, name):
    series = people(8, 40, (20, 30))
    for given in nilearn(series), pearson(series):
        read = matrices(lab.screen(study(lab, given, name)))
        np.testing.assert_allclose(read, pearson(series), atol=2e-5)


@pytest.mark.parametrize("lengths", [(50, 200), (100, 200)])
def test_unequal_shrinkage_under_any_name_stops_a_study(lab, lengths):
    series = people(16, 80, lengths)
    with pytest.raises(InputError, match="by their eigenvalues, they may have been shrunk"):
        lab.screen(study(lab, nilearn(series)))
    assert not any("shrunk" in text for text in lab.screen(study(lab, pearson(series))).warnings)


def test_regions_that_truly_correlate_as_shrunk_ones_do_are_left_as_they_are(lab):
    places = np.arange(40)
    chain = np.linalg.cholesky(0.5 ** np.abs(places - places[:, None]))
    blocks = np.where(places % 10 == places[:, None] % 10, 0.4, 0.1) + 0.6 * np.eye(40)
    for given in pearson(each @ chain.T for each in people(10, 40, (600,), 0)), [blocks]:
        np.testing.assert_allclose(matrices(lab.screen(study(lab, given))), given, atol=1e-6)


def spoilt(kind, odd, count):
    """A study's scans, of which the first few have values that no scan could have."""
    scans = people(count, lengths=(80,))
    scans = scans if kind == "series" else pearson(scans)
    for n, scan in enumerate(scans[:odd]):
        if n % 2:
            scan[1, 2] = scan[2, 1] = np.nan
        elif kind == "series":
            scan[5, 5] = np.inf
        else:
            noise = np.triu(np.random.default_rng(n).uniform(-0.9, 0.9, scan.shape), 1)
            scan[:] = noise + noise.T + np.eye(len(scan))
    return scans


@pytest.mark.parametrize("kind", ["series", "correlation"])
@pytest.mark.parametrize(("few", "count"), [(1, 5), (3, 20), (5, 50)])
def test_a_few_unusable_scans_are_left_out_and_many_stop_a_study(lab, kind, few, count):
    screening = lab.screen(study(lab, spoilt(kind, few, count), kind=kind))
    assert len(screening.scans) == count - few
    listed = [(each.participant_id, each.kind) for each in screening.excluded]
    assert listed == [(f"p{n:02}", "unusable values") for n in range(few)]
    many = spoilt(kind, few + 1, count)
    with pytest.raises(InputError, match=f"{few + 1} of {count} scans at 'A'.*a tenth"):
        lab.screen(study(lab, many, kind=kind))
    assert len(lab.screen(study(lab, many, tables=PRIVATE, kind=kind)).excluded) == few + 1


def test_one_site_of_unusable_scans_or_one_scan_of_another_kind_stops_a_study(lab):
    with pytest.raises(InputError, match="3 of 4 scans at 'A'"):
        lab.screen(study(lab, spoilt("correlation", 3, 40), sites="ABBBBBBBBB"))
    sound, one = pearson(people()), people()[0]
    for other in np.cov(one.T), one, sound[0] * (sound[0] > 0.2), sound[0][1:, 1:]:
        with pytest.raises(InputError, match=r"20\.tsv"):
            lab.screen(study(lab, [*sound, other]))


@pytest.mark.parametrize("field", ["ManufacturersModelName", "DeviceSerialNumber"])
def test_sidecars_tell_two_scanners_of_one_make_apart(lab, field):
    for n in range(4):
        lab.write(f"{n}.json", json.dumps({"Manufacturer": "Siemens", field: f"x{n // 2}"}))
    for tables, expected in ("", ["x0", "x0", "x1", "x1"]), ('[columns]\nscanner = ""', [""] * 4):
        scans = lab.screen(study(lab, people(4), tables=tables, kind="series")).scans
        assert scanners_of([facts_of(scan.participant, scan.tr) for scan in scans]) == expected
