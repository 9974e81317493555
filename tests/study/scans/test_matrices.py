"""Synthetic connectivity matrices, saved as each tool saves them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from scipy.linalg import logm

from feddose import check_study
from feddose.connectivity.cache import FeatureCache
from feddose.connectivity.edges import edges_of
from feddose.connectivity.summary import summarise
from feddose.core.errors import InputError
from feddose.study.load import load_study
from feddose.study.scans.scan import scan_from_array
from feddose.study.spec.settings import ConnectivitySettings

N = 40
IDS = range(1, N + 1)
NAMES = [f"area{n}x" for n in IDS]


def series(seed=0, volumes=30, empty=()):
    """Four networks. With fewer volumes than regions, as filtered fMRI has in effect."""
    rng = np.random.default_rng(seed)
    shared = rng.standard_normal((volumes, 4))[:, np.arange(N) % 4]
    values = rng.standard_normal((volumes, N)) + 1.5 * shared + rng.standard_normal((volumes, 1))
    values[:, list(empty)] = 0
    return values


def pearson(values, diagonal=None):
    matrix = pd.DataFrame(values).corr().to_numpy(copy=True)
    if diagonal is not None:
        np.fill_diagonal(matrix, diagonal)
    return matrix


def fisher(values, diagonal=np.inf):
    matrix = np.arctanh(pearson(values, 0))
    np.fill_diagonal(matrix, diagonal)
    return matrix


def read(lab, file, kind="correlation", more="", ids=IDS):
    return lab.scan(file, f'[scans]\nkind = "{kind}"\n{more}', tr="", ids=ids)


def saved(lab, matrix, name="m.npy"):
    np.save(lab.folder / name, matrix)
    return name


def table(matrix, names=NAMES):
    return pd.DataFrame(matrix, index=names, columns=names)


def pconn(lab, m):
    from nibabel import cifti2

    models = [cifti2.BrainModelAxis.from_surface([n], N, "CortexLeft") for n in range(N)]
    axis = cifti2.ParcelsAxis.from_brain_models(list(zip(NAMES, models, strict=True)))
    return lab.write("m.pconn.nii", cifti2.Cifti2Image(m, header=(axis, axis)).to_bytes())


def matlab(lab, m):
    savemat(lab.folder / "m.mat", {"ROICorrelation": m, "series": series()})
    return "m.mat"


def text(make):
    return lambda lab, m: lab.write("m.txt", make(m))


WRITERS = {
    "npy of a stack of one": lambda lab, m: saved(lab, m[None].astype(np.float32)),
    "XCP-D": text(lambda m: table(m).to_csv(sep="\t", na_rep="n/a", index_label="Node")),
    "pconn": pconn,
    "MATLAB": matlab,
    "DPABI": text(lambda m: "".join("".join(f"{v:.16e}\t" for v in row) + "\r\n" for row in m)),
    "HALFpipe": text(lambda m: "\n".join("\t".join(f"{v:.10f}" for v in row) for row in m)),
    "a tab first": text(lambda m: "".join("".join(f"\t{v}" for v in row) + "\n" for row in m)),
    "a comma first": text(lambda m: "," + table(m).to_csv(na_rep="NaN").replace("\n", "\n,")),
    "pandas": text(lambda m: pd.DataFrame(m).to_csv()),
    "pandas without an index": text(lambda m: pd.DataFrame(m).to_csv(index=False, sep="\t")),
    "bare": text(lambda m: pd.DataFrame(m).to_csv(index=False, header=False)),
    "named rows": text(lambda m: table(m).to_csv(header=False)),
    "ids": text(lambda m: table(m, IDS).iloc[::-1, ::-1].to_csv()),
    "rows in another order": text(lambda m: table(m).iloc[::-1].to_csv()),
    "R": text(lambda m: table(m).to_csv(sep=" ", na_rep="NA", index_label=False, quoting=2)),
    "German": text(lambda m: "Title;;;\n" + table(m).to_csv(sep=";", decimal=",")),
    "gzip": text(lambda m: gzip.compress(table(m).to_csv().encode())),
    "upper triangle": lambda lab, m: saved(lab, np.triu(m)),
    "lower triangle": text(lambda m: table(m).where(np.tri(N, dtype=bool)).to_csv()),
    "four decimals": text(lambda m: table(m).round(4).to_csv().rstrip()),
}


@pytest.mark.parametrize("empty", [(), (0, 7, N - 1)])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_tools_matrix_gives_pearsons_correlations(lab, writer, empty):
    values = series(empty=empty)
    for kind, matrix in ("correlation", pearson(values)), ("fisher-z", fisher(values, np.nan)):
        scan = read(lab, WRITERS[writer](lab, matrix), kind)
        np.testing.assert_allclose(scan.correlations(), pearson(values), atol=6e-5)
        assert np.flatnonzero(~scan.present_regions).tolist() == list(empty)
        assert scan.notes == ()


@pytest.mark.parametrize(
    ("kind", "diagonal"),
    [("correlation", d) for d in (1, 0, np.nan)]
    + [("fisher-z", d) for d in (1, 0, np.nan, np.inf, 3.8, [np.inf, 18.37, 18.71, np.nan] * 10)],
)
def test_any_diagonal_gives_the_fisher_z_of_the_series(lab, kind, diagonal):
    values = series(empty=[3])
    matrix = (pearson if kind == "correlation" else fisher)(values, diagonal)
    matrix[3, :3] = matrix[3, 4:] = matrix[:3, 3] = matrix[4:, 3] = 0
    expected = fisher(values)[np.triu_indices(N, 1)]
    np.testing.assert_allclose(read(lab, saved(lab, matrix), kind).fisher_z(), expected, atol=1e-9)
    np.testing.assert_allclose(scan_from_array(values, tr=2).fisher_z(), expected, atol=1e-9)


def test_conns_matrix_is_that_of_its_atlas(lab):
    names = np.array([[*(f"atlas.{name}" for name in NAMES), "networks.A"]], dtype=object)
    targets = np.array([["Grey Matter", *names[0, ::-1]]], dtype=object)
    z = fisher(np.column_stack([series(), series(1)[:, 0]]), np.nan)
    z = np.column_stack([np.full(N + 1, 0.3), z[:, ::-1]])
    file = lab.write("p/results/firstlevel/SBC_01/resultsROI_Subject001_Condition001.mat", "")
    savemat(file, {"Z": z, "SE": z * 0 + 0.1, "names": names, "names2": targets})
    savemat(lab.folder / "p.mat", {"CONN_x": {"Setup": {"RT": 1.5}}})
    scan = read(lab, file, "fisher-z")
    np.testing.assert_allclose(scan.matrix, pearson(series()), atol=1e-9)
    assert scan.tr == 1.5
    for kind, cause in ("correlation", "CONN writes Fisher's z"), ("series", "not a time series"):
        with pytest.raises(InputError, match=cause):
            read(lab, file, kind)


def test_a_selection_and_a_nuisance_signal_leave_both_sides(lab):
    file = lab.write("m.csv", table(pearson(series()), ["csf", *NAMES[1:]]).to_csv())
    scan = read(lab, file, more='select = "1-12"', ids=None)
    np.testing.assert_allclose(scan.matrix, pearson(series())[1:12, 1:12])


def changed(matrix, place, value):
    matrix[place] = value
    return matrix


def partial(values):
    precision = np.linalg.inv(np.cov(values.T))
    scale = np.sqrt(precision.diagonal())
    return 2 * np.eye(N) - precision / np.outer(scale, scale)


R = pearson(series())
NOISE = np.triu(np.random.default_rng(0).uniform(-0.9, 0.9, (N, N)), 1)
REFUSED = {
    "a threshold": (R * (abs(R) > 0.2), "correlation", "was thresholded: "),
    "a rounded threshold": ((R * (abs(R) > 0.1)).round(2), "correlation", "was thresholded: "),
    "no negatives": (R.clip(0), "correlation", "was thresholded: "),
    "binary": (1.0 * (R > 0.3), "correlation", "was thresholded: "),
    "a threshold of NaN": (np.where(R > 0.2, R, np.nan), "correlation", "no value for 'area"),
    "covariance": (np.cov(series().T), "correlation", "covariance"),
    "covariance as z": (np.cov(series().T), "fisher-z", "covariance"),
    "tangent": (logm(0.5 * R + 0.5 * np.eye(N)), "correlation", "tangent"),
    "partial": (partial(series(volumes=300)), "correlation", "partial correlations"),
    "asymmetric": (changed(R.copy(), (1, 4), 0.01), "correlation", "'area2x' with 'area5x'"),
    "any numbers": (NOISE + NOISE.T, "correlation", "no signals could have"),
    "streamlines": (900 * abs(NOISE + NOISE.T), "correlation", "beyond 1"),
    "z as r": (fisher(series(), 0), "correlation", 'Set kind = "fisher-z"'),
    "r as z": (R, "fisher-z", 'Set kind = "correlation"'),
    "r without a diagonal as z": (R - np.eye(N), "fisher-z", 'Set kind = "correlation"'),
    "a series": (series(), "correlation", 'set kind = "series"'),
    "a square series": (series(volumes=N), "fisher-z", "not symmetric.*time series"),
    "a vector": (R[np.triu_indices(N, 1)], "correlation", "regions x regions"),
    "a matrix as a series": (R, "series", 'kind = "correlation" or "fisher-z"'),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_no_correlation_matrix_is_refused_with_the_cause(lab, name):
    matrix, kind, cause = REFUSED[name]
    with pytest.raises(InputError, match=rf"m\.npy.*{cause}"):
        read(lab, saved(lab, matrix), kind)


def test_a_pipelines_partial_correlations_are_known_by_name(lab):
    with pytest.raises(InputError, match="by its name, it holds partial"):
        read(lab, saved(lab, R, "sub-1_desc-PartialNilearn_correlations.npy"))


def test_a_tangent_matrix_is_known_by_name(lab):
    with pytest.raises(InputError, match="by its name, it holds a tangent"):
        read(lab, saved(lab, R - np.eye(N), "p1_Tangent.npy"))


@pytest.mark.parametrize("kind", ["correlation", "fisher-z"])
@pytest.mark.parametrize("diagonal", [np.linspace(-0.02, 0.7, N), 0.5, 2, -1])
def test_a_regions_correlation_within_itself_or_a_filler_is_ignored(lab, kind, diagonal):
    matrix = (pearson if kind == "correlation" else fisher)(series(), diagonal)
    np.testing.assert_allclose(read(lab, saved(lab, matrix), kind).matrix, R, atol=1e-9)


def test_small_variances_are_no_correlations_within_regions_unless_the_name_says_so(lab):
    weak = np.random.default_rng(0).standard_normal((3000, N)) * np.linspace(0.5, 0.8, N)
    for matrix in np.cov(weak.T), np.cov(series().T) / 9, np.cov(series().T).round(1) / 9, R * 0.97:
        with pytest.raises(InputError, match="covariance"):
            read(lab, saved(lab, matrix))
    file = saved(lab, pearson(weak, np.linspace(0.3, 0.7, N)), "a_correlation.npy")
    np.testing.assert_allclose(read(lab, file).matrix, pearson(weak))


def test_neither_rounding_nor_a_mean_of_runs_is_warned_of(lab):
    altered = 1.05 * fisher(series(), 0)
    assert np.linalg.eigvalsh(np.tanh(altered) + np.eye(N))[0] < -0.02
    assert read(lab, saved(lab, altered), "fisher-z").notes == ()
    for matrix in R.round(2), R.astype(np.float16), pearson(series(volumes=2000)).round(3):
        assert read(lab, saved(lab, matrix)).notes == ()


@pytest.mark.parametrize("shrinkage", [0.05, 0.5])
def test_a_matrixs_summary_is_its_series_whole_scan(lab, shrinkage):
    settings, values = ConnectivitySettings(whole_scan_shrinkage=shrinkage), series(empty=[5])
    scans = [read(lab, saved(lab, pearson(values))), scan_from_array(values, tr=2)]
    of_matrix, of_series = summarise(scans, settings)
    np.testing.assert_allclose(of_matrix.channels[0], of_series.channels[0], atol=1e-4)
    assert (of_matrix.has_windows, of_series.has_windows) == (False, True)
    log = np.delete(np.delete(edges_of(N).unpack(of_matrix.channels[0]), 5, 0), 5, 1)
    shrunk = (1 - shrinkage) * pearson(np.delete(values, 5, 1)) + shrinkage * np.eye(N - 1)
    np.testing.assert_allclose(log, logm(shrunk), atol=1e-5)


def test_each_matrix_has_its_own_entry_in_the_cache(lab):
    cache = FeatureCache(ConnectivitySettings(), folder=lab.folder / "cache")
    first, second = (cache.add(read(lab, saved(lab, pearson(series(n))))) for n in (0, 1))
    assert not np.allclose(first.read(1)[0], second.read(1)[0])


def study_of(lab, matrices, tables='[scans]\nkind = "correlation"'):
    rows = [
        {
            "participant_id": f"p{n}",
            "site": "A",
            "diagnosis": ("ASD", "control")[n % 2],
            "timeseries": saved(lab, matrix, f"{n}.npy"),
        }
        for n, matrix in enumerate(matrices)
    ]
    return lab.study(rows, tables, IDS)


def test_check_needs_no_tr_says_that_dynamics_are_off_and_finds_a_copy(lab, run):
    matrices = [pearson(series(n, volumes=1000)) for n in range(9)]
    path = study_of(lab, [*matrices, matrices[2].round(3)])
    check = check_study(path)
    assert (check.problems, check.duplicates, check.scans["A"].trs) == ([], [("p2", "p9")], [])
    assert any("so model.dynamic is false" in warning for warning in check.warnings)
    assert not load_study(path).settings.model.dynamic
    status, output, _ = run("check", path, "--json")
    assert (status, "NaN" in output) == (0, False)
    assert "have no dynamics" in check_study(path, overrides=["model.dynamic=true"]).problems[0]
    confirmed = check_study(path, overrides=["model.dynamic=false", "exclude.seconds_below=100"])
    assert not any("model.dynamic" in warning for warning in confirmed.warnings)
    assert any("has no length" in warning for warning in confirmed.warnings)


@pytest.mark.parametrize("shrinkage", [0, 0.2])
def test_shrinkage_that_no_one_matrix_shows_is_a_doubt_about_the_site(lab, shrinkage):
    matrices = [pearson(series(n, volumes=80)) for n in range(12)]
    shrunk = [(1 - shrinkage) * each + shrinkage * np.eye(N) for each in matrices]
    warnings = check_study(study_of(lab, shrunk)).warnings
    assert any("may have been shrunk" in text for text in warnings) == bool(shrinkage)
    assert shrinkage or not any("shrunk" in text for text in warnings)


def test_small_values_are_a_doubt_about_fisher_z_only_in_a_whole_site(lab):
    weak = [
        pearson(series(n, volumes=400) + 2 * series(n + 9, 400)[:, ::-1], 0) / 2 for n in range(6)
    ]
    for matrices, warned in (weak, True), ([*weak, fisher(series())], False):
        warnings = check_study(study_of(lab, matrices, '[scans]\nkind = "fisher-z"')).warnings
        assert any("may hold correlations" in warning for warning in warnings) == warned
