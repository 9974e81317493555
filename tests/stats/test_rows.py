"""The row that every regression gives, and the corrections of its p-values."""

import numpy as np
from statsmodels.stats.multitest import multipletests

from feddose.stats.rows import Row, clearest_first, false_discovery, holm, max_corrected


def test_the_corrections_are_statsmodels_over_the_tests_that_were_made():
    p_values = np.random.default_rng(0).random(50) ** 4
    p_values[::7] = np.nan
    made = np.isfinite(p_values)
    for ours, method in (holm, "holm"), (false_discovery, "fdr_bh"):
        np.testing.assert_allclose(
            ours(p_values)[made], multipletests(p_values[made], method=method)[1]
        )
        assert np.isnan(ours(p_values)[~made]).all()


def test_a_p_value_counts_ties_and_the_true_data():
    found = max_corrected(np.array([-3.0, 9.0, 0.0, np.nan]), np.array([1.0, 3.0, 4.0, 2.0]))
    np.testing.assert_allclose(found, [3 / 5, 1 / 5, 1, np.nan])


def test_rows_keep_their_labels_and_those_without_a_test_come_last():
    p_values = [(None, None), (0.2, 0.01), (0.2, 0.001), (0.01, 0.005)]
    rows = [
        Row(term="age", people=9, p_corrected=corrected, p_value=plain, state=at)
        for at, (corrected, plain) in enumerate(p_values)
    ]
    stored = [Row.model_validate_json(row.model_dump_json()) for row in clearest_first(rows)]
    assert [row.labels for row in stored] == [{"state": at} for at in (3, 2, 1, 0)]
