"""What ComBat keeps, and when it cannot."""

import numpy as np
import pytest

import feddose


def lifespan(kit, *ranges):
    """Sites of these ages and no effect of their own. Connectivity peaks in middle age."""
    table = kit.people([40] * len(ranges))
    table["age"] = np.concatenate([np.linspace(*ends, 40).round(1) for ends in ranges])
    return table.assign(level=0.5 - 0.4 * ((table.age - 45) / 40) ** 2)


def moved(found, table):
    """The most by which a site's mean is not the planted one."""
    return (found.rows["mean"] - table.level).groupby(table.site).mean().abs().max()


@pytest.mark.parametrize("keep", [None, ["age", "age^2"], ["spline(age) + sex"]])
def test_a_curve_of_age_is_kept(kit, planted, keep):
    table = lifespan(kit, (6, 25), (20, 60), (55, 85))
    assert moved(planted(table, harmonise=True, keep=keep), table) < 0.02


def test_a_line_is_kept_if_it_is_asked_for_or_all_that_can_be_had(kit, planted):
    table = lifespan(kit, (6, 25), (20, 60), (55, 85))
    assert moved(planted(table, harmonise=True, keep=["age"]), table) > 0.05
    for few in kit.people((12, 12)), kit.people().assign(age=[9, 10, 11] * 24):
        assert planted(few, harmonise=True).kept == "diagnosis + age + sex"


def test_sites_whose_ages_hardly_overlap_stop_it(kit, planted):
    table = lifespan(kit, (6, 12), (30, 36), (70, 76))
    for each in table, table.assign(age=table.age // 3 * 3):
        with pytest.raises(feddose.InputError, match=r"would remove the effect of '.*age"):
            planted(each, harmonise=True)
    assert planted(table, harmonise=True, keep=["age"]).kept == "age"


def test_keep_takes_terms_and_headings(kit, planted):
    table = kit.people()
    headings = ["verbal memory score", "Parent's schooling (y)", "T1:T2"]
    table[headings] = np.random.default_rng(0).uniform(1, 9, (72, 3)).round(2)
    found = planted(table, harmonise=True, keep=[*headings, "log(age)", "diagnosis*C(hand)"])
    assert found.rows[headings].equals(table[headings])
    hands = {f"hand_{each}": table.hand + table.diagnosis == each for each in
             sorted({*(table.hand + table.diagnosis)})[1:]}  # fmt: skip
    table = table.assign(log_age=np.log(table.age), **hands)
    expected = kit.combat(planted(table).edges, table, (), [*headings, "log_age", *hands])
    assert found.edges == pytest.approx(expected["data"].T, abs=1e-4)


def three_groups(kit):
    """The sites have the groups in unlike shares, and no effect of their own."""
    table = kit.people()
    mixes = ["HC", "SZ", "SZ", "SZ"], ["HC", "BP", "BP", "BP"], ["HC", "HC", "SZ", "BP"]
    table["diagnosis"] = np.concatenate([mix * 6 for mix in mixes])
    return table.assign(level=0.3 + table.diagnosis.map({"HC": 0, "SZ": 0.15, "BP": -0.15}))


@pytest.mark.parametrize(
    ("heading", "codes", "sites"),
    [("diagnosis", True, 3), ("diagnosis", True, 2), ("diagnosis", False, 3), ("Group", False, 3)],
)
def test_three_groups_keep_their_differences(kit, planted, heading, codes, sites):
    table = three_groups(kit)[: 24 * sites]
    text = kit.STUDY.split("[diagnosis]")[0]
    text += '[diagnosis]\ncase = ["SZ", "BP"]\ncontrol = ["HC"]' * codes
    found = planted(table.rename(columns={"diagnosis": heading}), text, harmonise=True)
    assert moved(found, table) < 0.005
    assert found.covariates.iloc[:, -1].tolist() == table.diagnosis.tolist()


def test_each_site_s_own_words_are_two_groups(kit, planted):
    table = kit.people()
    table["level"] += 0.1 * (table.diagnosis == "ASD")
    own = table.site == "site02"
    table.loc[own, "diagnosis"] = table.diagnosis[own].map({"ASD": "autism", "TD": "control"})
    text = kit.STUDY.replace('"ASD"', '"ASD", "autism"').replace('"TD"', '"TD", "control"')
    assert moved(planted(table, text, harmonise=True), table) < 0.005


@pytest.mark.parametrize("mixed", [0, 1])
def test_a_group_that_nearly_only_one_site_has_stops_it(kit, planted, mixed):
    table = three_groups(kit)[:48].copy()
    table.loc[24 + mixed :, "diagnosis"] = "BP"
    text = kit.STUDY.replace('"ASD"', '"SZ", "BP"').replace("TD", "HC")
    with pytest.raises(feddose.InputError, match="would remove the effect of 'diagnosis'"):
        planted(table, text, harmonise=True)


@pytest.mark.parametrize(
    ("change", "dropped"),
    [
        (lambda t: t.assign(sex=np.where(t.site == "site01", "F", "M")), "sex"),
        (lambda t: t.assign(sex=t.sex.mask(t.site == "site01")), "sex"),
        (lambda t: t.assign(scanner_vendor=t.sex.map({"F": "GE", "M": "Siemens"})), "sex"),
        (lambda t: t.assign(age=np.where(t.site == "site01", 9, 11)), "age"),
    ],
)
def test_a_default_column_that_cannot_be_kept_is_dropped(kit, planted, change, dropped):
    found = planted(change(kit.people()), harmonise=True)
    assert f"does not keep '{dropped}'" in found.warnings
    assert dropped not in found.kept and "diagnosis" in found.kept
    assert np.isfinite(found.edges).all()


def test_a_missing_column_is_not_taken_for_the_site_s_effect(kit, planted):
    table = lifespan(kit, (10, 40), (10, 40), (10, 60))
    last = table.site == "site03"
    with pytest.raises(feddose.InputError, match="Site 'site03' has 'age' for fewer"):
        planted(table.assign(age=table.age.mask(last)), harmonise=True)
    found = planted(table.assign(age=table.age.mask(last)), harmonise=True, keep=["age"])
    assert found.rows["mean"].isna().tolist() == last.tolist()
    assert "fewer than 5 people with every kept column" in found.warnings
    # Most of the site lack an age, and they are its oldest.
    known = table.assign(age=table.age.mask(last & (table.age > 30)))
    found = planted(known, harmonise=True)
    assert moved(found, table) < 0.02 and "24 people with no usable value" in found.warnings
