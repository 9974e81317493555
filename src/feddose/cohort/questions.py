"""Whether a cohort can answer what its settings ask of it."""

from dataclasses import replace

import numpy as np

from feddose.cohort.columns import confound, confound_ranks, group_of, spelled_out
from feddose.cohort.holding import Cohort
from feddose.core.errors import InputError
from feddose.core.wording import quote
from feddose.study.cells import column_key
from feddose.study.spec.settings import Settings

WITHOUT_MOVERS = (
    "To see what is left without head motion, keep those who lie still, as with --only "
    "'mean_fd<0.2' (in a plan, analysis.only)."
)


def require_adjustable(cohort: Cohort) -> None:
    columns = cohort.agreement.settings.analysis.adjust_for
    ranks = confound_ranks(cohort.people, columns)
    for column in np.array(columns)[~ranks.any(axis=0)]:
        raise InputError(
            f"There is nothing to adjust for in {quote(column)}: at no site do people differ "
            "in it. Confounds are taken out within sites, and the default method removes the "
            "differences between sites already."
        )


def with_groups_spelled_out(cohort: Cohort) -> Cohort:
    settings = cohort.agreement.settings
    groups = tuple(spelled_out(each, cohort.people) for each in settings.reporting.subgroups)
    reporting = settings.reporting.model_copy(update={"subgroups": groups})
    spelled = {"settings": settings.model_copy(update={"reporting": reporting})}
    return replace(cohort, agreement=cohort.agreement.model_copy(update=spelled))


def require_answerable_at_site(cohort: Cohort) -> None:
    """Refuse a site's table if it cannot give the columns that the settings name."""
    settings = cohort.agreement.settings
    for column in settings.analysis.adjust_for:
        confound(cohort.people, column)
    for groups in settings.reporting.subgroups:
        group_of(cohort.people, groups)


def require_private_forms(settings: Settings, *, evaluating: bool) -> None:
    reporting, outcome = settings.reporting, settings.outcome
    if outcome.column and outcome.range is None:
        raise InputError(
            f"With epsilon, the outcome {quote(outcome.column)} needs public bounds. Write range = "
            "[LOW, HIGH] under [outcome], or give the setting outcome.range another way, such as "
            "--set 'outcome.range=[LOW, HIGH]'. Take them from the scale or the study's criteria, "
            "and not from the data."
        )
    for column in settings.analysis.adjust_for:
        if column_key(column) != column_key("mean_fd"):
            raise InputError(
                f"--adjust-for has no private form for {quote(column)}, but only for head motion, "
                "under the name mean_fd. Leave out either it or epsilon, in the command and in the "
                "study file."
            )
    asked = {
        "--subgroup": evaluating and reporting.subgroups,
        "--permutations": evaluating and reporting.permutations,
        "--learning-curve": evaluating and reporting.learning_curve,
    }
    for option in filter(asked.get, asked):
        raise InputError(
            f"{option} has no private form. Leave out either it or epsilon, in the command and "
            "in the study file."
        )
