import numpy as np
from scipy.stats import kstest, ttest_ind

from feddose.analyses.explain.contrast import Contrast
from feddose.analyses.explain.effects import AskEffects
from feddose.analyses.explain.run import pair_space
from feddose.cohort.splits import Split
from feddose.connectivity.edges import edges_of
from feddose.federation.simulation import simulate_consortium
from feddose.learning.setup import measure_setup
from feddose.stats.fit import false_discovery


def p_and_q(cohort):
    with simulate_consortium(cohort) as simulation:
        coordinator = simulation.federation.coordinator("feddose", Split(seed=0))
        space, _ = pair_space(cohort.agreement, measure_setup(coordinator), 0)
        p_values = Contrast(coordinator.sum(AskEffects(space=space)).strength).p_value
    return p_values, false_discovery(p_values)


def test_at_one_site_an_edge_s_p_value_is_student_s(planted):
    cohort = planted(0, [30], effect=0.2, regions=12)
    edges, cases = cohort.people.read(1)[0][:, 0], cohort.people.labels == 1
    p_values, _ = p_and_q(cohort)
    known = np.isfinite(p_values)
    assert known.sum() == 66
    np.testing.assert_allclose(
        p_values[known], ttest_ind(edges[cases], edges[~cases])[1][known], 0.03
    )


def test_over_small_sites_the_planted_edges_pass_and_the_others_are_uniform(planted):
    p_values, q_values = p_and_q(planted(0, [12, 14, 30], effect=0.4))
    edges, known = edges_of(24), np.isfinite(p_values)
    coupled = np.minimum(edges.rows, edges.columns) >= 12
    assert (q_values[known & coupled] <= 0.05).mean() > 0.5
    assert (q_values[known] >= p_values[known]).all()
    assert kstest(p_values[known & ~coupled], "uniform").pvalue > 0.05


def test_relatives_do_not_count_as_separate_people(drawn):
    runs = [p_and_q(drawn([(15, 15)] * 2, seed, copies=3))[0] for seed in range(8)]
    p_values = np.concatenate(runs)
    assert 0.01 < (p_values[np.isfinite(p_values)] <= 0.05).mean() < 0.08
