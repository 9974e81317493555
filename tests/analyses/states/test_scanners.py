"""The mean on which each scanner's windows are centred, in a fit and with saved states."""

from dataclasses import replace

import numpy as np
import pytest

from feddose import InputError
from feddose.analyses.states.scanners import Centring


@pytest.fixture
def scanned(switching):
    """Rows of one scanner, with its own artefact. Cases spend five times as long in one state."""

    def make(site, labels, artefact=0.0, first=0, **cells):
        rng, rows = np.random.default_rng([first, *site.encode()]), []
        for number, is_case in enumerate(labels, first):
            series = switching.two_states(rng, 300, (125, 25) if is_case else (50, 50))
            series[:, :4] += artefact * rng.standard_normal((300, 1))
            rows.append(switching.scan_row(number, is_case, series, site, **cells))
        return rows

    return make


def test_a_second_scanner_in_a_site_is_no_state(scanned, found_in):
    rows = scanned("A", [0] * 12, scanner_vendor="GE")
    rows += scanned("A", [0] * 12, 2, first=12, scanner_vendor="Siemens")
    found, measures = found_in(
        rows, formula="scanner_vendor", levels={"scanner_vendor": ["GE", "Siemens"]}
    )
    assert abs(np.diff(measures["occupancy"][:, 0].reshape(2, 12).mean(axis=1))) < 0.2
    assert all(row.p_value is None for row in found.tests.rows)
    assert any("centred on its own mean" in each for each in found.warnings)
    # Alone, a scanner has no name, and is known by its facts.
    again = found_in(rows[12:18], formula="", saved=found.saved)[1]
    np.testing.assert_array_equal(again["occupancy"], measures["occupancy"][12:18])


@pytest.mark.parametrize("fitted", [[0] * 16, [0, 1] * 8])
def test_a_new_scanner_is_centred_on_its_controls_whoever_else_it_has(scanned, found_in, fitted):
    found, before = found_in(rows := scanned("A", fitted), formula="")
    controls = [(replace(row, site="B"), x, tr) for row, x, tr in rows if not row.label]
    cases, count = scanned("B", [1] * 24, first=16), len(controls)
    alone, mixed = (
        found_in(rows, formula="", saved=found.saved) for rows in (controls, controls + cases)
    )
    occupancy = mixed[1]["occupancy"][:, 0]
    np.testing.assert_array_equal(alone[1]["occupancy"][:, 0], occupancy[:count])
    # They are copies of the fit's controls, and so must lie where those did.
    np.testing.assert_allclose(occupancy[:count], before["occupancy"][np.equal(fitted, 0), 0])
    assert abs(occupancy[count:].mean() - occupancy[:count].mean()) > 0.2
    with pytest.raises(InputError, match=r"'B', and fewer than 3 .* a control"):
        found_in(cases, formula="", saved=found.saved)
    later = found_in(cases, formula="", saved=mixed[0].saved)[1]
    np.testing.assert_array_equal(later["occupancy"][:, 0], occupancy[count:])


def test_states_of_format_1_centre_each_scanner_on_its_people(scanned, found_in):
    found, before = found_in(rows := scanned("A", [0, 1] * 6), formula="")
    old = found.saved.model_copy(update={"format_version": 1, "centring": Centring()})
    again, after = found_in(rows, formula="", saved=old)
    np.testing.assert_array_equal(after["occupancy"], before["occupancy"])
    assert again.saved.centring.scanners == found.saved.centring.scanners


@pytest.mark.parametrize("minimum", [1, 5])
def test_the_mean_of_a_few_is_not_saved_and_does_not_follow_from_the_others(
    scanned, found_in, minimum
):
    rows = scanned("A", [0] * 10 + [1], scanner_vendor="GE")
    rows += scanned("A", [0, 0], 1, first=11, scanner_vendor="Siemens")
    found, _ = found_in(rows, minimum, formula="")
    centring, is_guarded = found.saved.centring, minimum > 1
    assert len(centring.scanners) == 2 - is_guarded and bool(centring.offset) != is_guarded
    assert np.allclose(found.saved.mean, centring.scanners[0].mean) == is_guarded
    assert any("only a few people" in each for each in found.warnings)
