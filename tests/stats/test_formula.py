import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feddose.core.errors import InputError
from feddose.stats.estimability import require_estimable
from feddose.stats.formula import Formula
from feddose.stats.values import rows_of, with_levels


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("diagnosis*sex + age", "diagnosis + sex + age + diagnosis:sex"),
        (" ~ a*b*c", "a + b + c + a:b + a:c + b:c + a:b:c"),
        ("(a + b):c + b + B + c:a", "b + a:c + b:c"),
        ("a * (b + b^2)", "a + b + b^2 + a:b + a:b^2"),
        ("a + I(a**2) + a ^ 3 + I(b^1)", "a + a^2 + a^3 + b"),
        ("a\xa0\N{MULTIPLICATION SIGN}\nb + a²", "a + b + a^2 + a:b"),
        (
            "`ADOS total` + 'a-b' + \u201cx+y\u201d + ados.2 + größe",
            "ADOS total + a-b + x+y + ados.2 + größe",
        ),
        ("C(hand) + as.factor(arm)", "hand + arm"),
        ("sex * Spline( age ) + LOG(x)^2", "sex + spline(age) + log(x)^2 + sex:spline(age)"),
        ("within(log(a)) + between(log(A))", "within(log(a)) + between(log(a))"),
        ("spline(dose, -1, 0.5, 20)", "spline(dose)"),
    ],
)
def test_a_formula_as_people_type_it(text, terms):
    assert str(Formula.parse(text)) == terms


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends too soon"),
        ("age +", "ends too soon"),
        ("(age + sex", "ends too soon"),
        ("age sex", "'sex' where it cannot stand"),
        ("age, sex", "',' where it cannot stand"),
        ("age - 1", "'-' where it cannot stand"),
        ("age + (1|site)", "own intercept"),
        ("diagnosis*Site", "own intercept"),
        ("y ~ age", "left side"),
        ("age + (1|family)", r"random effects are not fitted.*family = .* under \[columns\]"),
        ("age + (age || id)", "random effects are not fitted"),
        ("C(dose) + age + dose:age", "'dose' both inside and outside C"),
        ("factor(dose) + log(Dose)", "'dose' both inside and outside C"),
        ("ns(age, 3)", r"No function is run.*spline\(\)"),
        ("spline(age, 3)", "unusable knots"),
        ("spline(age, df = 3)", "unusable knots"),
        ("spline(age, 1, 3, 2)", "unusable knots"),
        ("spline(age) + sex:spline(age, 1, 2, 3)", "two sets of knots"),
        ("spline(age)^2", "no power"),
        ("log(within(age))", "nests within"),
        ("log(sex)", "needs numbers"),
        ("__import__('os').system('true')", "No function is run"),
        ("age^0.5", "whole number"),
        ("age^9", "whole number"),
        ("sex^2", "no power"),
        ("age:age^2", "its own power"),
        ("(" * 500 + "a" + ")" * 500, "nests"),
        ("*".join("abcdefghijklmnopqrstuvwxyz"), "limit of 40"),
        ("a+" * 2000, "2,000 characters"),
    ],
)
def test_what_is_no_formula_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Formula.parse(text)


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([*"ab+*:^()~`2 IC", "**", "log(", "spline(", ",", "|", "sex", "\0", "'"]),
        max_size=12,
    )
)
def test_any_text_gives_a_formula_that_a_plan_can_hold_or_a_message(words):
    try:
        formula = Formula.parse("".join(words))
    except InputError:
        return
    assert Formula.model_validate_json(formula.model_dump_json()) == formula


def test_a_factor_has_a_joint_test_and_one_for_each_level_but_the_first():
    formula = Formula.parse("sex*Hand", {"hand": ["R", "L", "A"]})
    names = "sex Hand Hand[L] Hand[A] sex:Hand sex:Hand[L] sex:Hand[A]"
    assert [test.name for test in formula.tests] == names.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age + scanner", "'scanner' cannot be estimated.* within no site"),
        ("age + diagnosis + months", "'months' cannot be estimated.* follows from"),
        ("diagnosis*treated", "'diagnosis:treated' cannot be estimated"),
        ("diagnosis + score", "'diagnosis' cannot be estimated: among the 20 people"),
        ("score + other", "Nobody has a value in every column"),
        ("within(age)", "nobody has visits that differ"),
        ("spline(treated)", "too few different values"),
        ("log(treated)", "zero or less"),
        ("same", "it has only 'x'"),
        ("family", "at most 20 levels"),
        ("agee", "no column 'agee'. Did you mean 'age'"),
    ],
)
def test_a_term_that_cannot_be_estimated_is_named(draw, text, message):
    rng = np.random.default_rng(0)
    table = draw.people([20, 20], rng)
    cases = table["diagnosis"] == 1
    table = table.assign(
        scanner=table["site"],
        months=12 * table["age"],
        treated=cases * (table["sex"] == "F") * 1,
        score=table["age"].where(cases),
        other=table["age"].where(~cases),
        same="x",
        family="f" + table["family"],
    )
    rows = rows_of(draw.cohort(table, draw.edges(40, rng)).people)
    with pytest.raises(InputError, match=message):
        require_estimable(with_levels(Formula.parse(text), rows), rows)
