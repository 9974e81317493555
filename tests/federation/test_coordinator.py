from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddose import FederationError
from feddose.cohort.splits import Split
from feddose.core.wire import MalformedMessageError, decode, encode
from feddose.federation.coordinator import Fault
from feddose.federation.describe import Describe
from feddose.federation.request import Done
from feddose.federation.simulation import simulate_consortium
from feddose.learning.head.linear import Gradients
from feddose.learning.setup import AskTotals, SpreadSums

SPREAD = SpreadSums(sums=np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize(
    ("garbage", "cause"),
    [
        (SpreadSums(sums=np.full((3, 4), np.nan)), "NaN"),
        (SpreadSums(sums=np.full((3, 4), 2.0**33)), "past its bound"),
        (SpreadSums(sums=np.zeros((3, 5))), "shapes"),
        (Done(), "not a Spread"),
        (Fault("timed out"), "timed out"),
    ],
)
def test_a_site_that_sends_garbage_is_named(garbage, cause, make_cohort, fit_model):
    def tap(site, request):
        spoiled = site.data.name == "site02" and request.reply_type is SpreadSums
        return garbage if spoiled else site.handle(request)

    with pytest.raises(FederationError, match=f"site02.*{cause}"):
        fit_model(make_cohort(), tap=tap)


@pytest.mark.parametrize("fatal", [SpreadSums, Gradients])
def test_after_a_site_drops_out_the_model_is_that_of_the_others(fatal, make_cohort, fit_model):
    def tap(site, request):
        dead = site.data.name == "site02" and request.reply_type is fatal
        return Fault("died") if dead else site.handle(request)

    cohort = make_cohort(unequal=True)
    others = replace(cohort, people=cohort.people.take(cohort.people.sites != "site02"))
    assert encode(fit_model(cohort, tap=tap, quorum=2)) == encode(fit_model(others))
    with pytest.raises(FederationError, match="site02 died"):
        fit_model(cohort, tap=tap, quorum=3)


def test_a_request_is_summed_or_collected_as_its_type_says(make_cohort):
    with simulate_consortium(make_cohort(unequal=True)) as simulation:
        coordinator = simulation.federation.coordinator("feddose", Split(seed=0))
        assert coordinator.sum(AskTotals()).people == 110
        assert [each.people for each in coordinator.collect(Describe()).values()] == [60, 30, 20]
        with pytest.raises(TypeError, match="is summed"):
            coordinator.collect(AskTotals())
        with pytest.raises(TypeError, match="is collected"):
            coordinator.sum(Describe())


def test_only_allowed_types_are_decoded():
    np.testing.assert_array_equal(decode(encode(SPREAD), [SpreadSums]).sums, SPREAD.sums)
    with pytest.raises(MalformedMessageError):
        decode(encode(SPREAD), [Done])


@given(st.integers(1, len(encode(SPREAD)) - 1))
def test_cut_off_bytes_are_refused(length):
    with pytest.raises(MalformedMessageError):
        decode(encode(SPREAD)[:length], [SpreadSums])
