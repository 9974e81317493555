"""Whether a cohort has the columns that its settings name, as confounds or as subgroups."""

from dataclasses import replace

import numpy as np

from feddose.cohort.columns import confound, confound_ranks, group_of, spelled_out
from feddose.cohort.holding import Cohort
from feddose.core.errors import InputError
from feddose.core.wording import quote


def require_adjustable(cohort: Cohort) -> None:
    """Refuse a confound in which no site's people differ."""
    columns = cohort.agreement.settings.analysis.adjust_for
    ranks = confound_ranks(cohort.people, columns)
    for column in np.array(columns)[~ranks.any(axis=0)]:
        raise InputError(
            f"There is nothing to adjust for in {quote(column)}: at no site do people differ "
            "in it. Confounds are taken out within sites, and the default method removes the "
            "differences between sites already."
        )


def with_groups_spelled_out(cohort: Cohort) -> Cohort:
    """Return the cohort with every subgroup's values or cuts listed in its settings."""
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
