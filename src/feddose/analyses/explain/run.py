"""The coordinator's side of ``explain``, the same in simulation and in deployment."""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from feddose.analyses.explain.checks import (
    AskHeldOut,
    ModelView,
    ScoreVariants,
    model_view,
    variants,
)
from feddose.analyses.explain.coupling import AskClassMaps, couplings
from feddose.analyses.explain.effects import WITHOUT_FOLDS, AskEffects
from feddose.analyses.explain.findings import Evidence
from feddose.analyses.explain.groups import FOLDS, fold_splits
from feddose.analyses.explain.measures import PairSpace
from feddose.analyses.explain.permutation import (
    FIRST_BAND,
    SITE,
    AskPermuted,
    AskSiteMaxima,
    batch_sizes,
    nobody_to_compare,
    permutation_tests,
)
from feddose.analyses.explain.result import LEVEL, Explanation
from feddose.analyses.explain.sites import AskConsistency, AskSiteFindings, shareable_findings
from feddose.cohort.networks import find_networks, pairs_of
from feddose.cohort.setup import COVARIATES, Agreement, Setup
from feddose.core.compute import generator, versions
from feddose.core.progress import Progress, silent
from feddose.core.wording import some
from feddose.federation.coordinator import Coordinator, Federation
from feddose.federation.describe import Description, describe_sites
from feddose.learning.catalogue import train_on_everyone
from feddose.learning.method import Inputs
from feddose.learning.methods.feddose import FedDOSE
from feddose.learning.trained import convergence_warnings
from feddose.stats.connectome import require_few_networks
from feddose.stats.fit import require_resamples
from feddose.study.cells import column_key
from feddose.study.records import Atlas

#: What ``run_explanation`` asks, beside the descriptions and the fits.
EXPLAINING = (
    AskPermuted, AskSiteMaxima, AskEffects, AskClassMaps, AskConsistency, AskSiteFindings,
    ScoreVariants, AskHeldOut,
)  # fmt: skip


def require_explainable(atlas: Atlas | None, permutations: int) -> None:
    require_resamples(permutations)
    if atlas:
        require_few_networks(atlas)


def pair_space(agreement: Agreement, setup: Setup, seed: int) -> tuple[PairSpace, tuple[str, ...]]:
    networks, names = find_networks(agreement, setup.mean[0], seed)
    require_few_networks(agreement.atlas, len(names))
    return PairSpace(setup=setup, networks=networks), names


def _view_of_model(
    coordinator: Coordinator, space: PairSpace, evidence: Evidence, progress: Progress
) -> ModelView:
    """Refit without each fold. What is removed from a fold's model is chosen without that fold."""
    federation, seed = coordinator.federation, coordinator.address.split.seed
    method = FedDOSE(federation.agreement)
    edges, pairs = evidence.edge_effects(WITHOUT_FOLDS), evidence.pair_effects(WITHOUT_FOLDS)
    rounds = method.expected_rounds(len(federation.sites)) + 1
    for fold, split in enumerate(fold_splits(seed)):
        with federation.reporting(progress, "Refitting on each fold", rounds, fold, FOLDS):
            fit, rng = federation.coordinator(method.name, split), generator(seed, "variants")
            model = method.fit(fit)
            fit.collect(variants(model, edges[fold], pairs[fold], evidence.pairs, rng))
    chosen_in_every_fold = bool(np.isfinite(edges).any(axis=(1, 2)).all())
    held_out = coordinator.sum(AskHeldOut(space=space))
    return model_view(held_out, federation.agreement.outcome.chance, chosen_in_every_fold)


def _warnings(
    federation: Federation, sites: Mapping[str, Description], evidence: Evidence, permutations: int
) -> list[str]:
    dropped, compared = federation.dropped, evidence.tests.sites
    settings = federation.agreement.settings
    groups = settings.reporting.groups
    found = [f"Site {site} {reason}, and was dropped." for site, reason in dropped.items()]
    if idle := [site for site in sites if site not in compared and site not in dropped]:
        whom = "people who differ" if settings.outcome.column else "people of either group"
        found.append(
            f"In no effect and no test, for too few {whom} to compare within the site"
            f"{', apart from the columns adjusted for' * bool(settings.analysis.adjust_for)}: "
            f"{', '.join(idle)}."
        )
    strata = [*evidence.tests.withheld_bands, *(s for s in compared if s not in evidence.stated)]
    if strata:
        found.append(
            f"These are in every total, but their own effects are withheld: {some(strata, 40)}. "
            "They rest on too few people, or would give such a group's by subtraction, or the site "
            "keeps its own results."
        )
    mixed = any(site.cases not in (None, 0, site.people) for site in sites.values())
    adjusted = "diagnosis" in map(column_key, settings.analysis.adjust_for)
    if settings.outcome.column and mixed and not adjusted:
        found.append(
            f"If {groups.cases} and {groups.controls} differ in {settings.outcome.column}, an "
            "effect may be the diagnosis's. --adjust-for diagnosis (in a plan, "
            "analysis.adjust_for) compares people within each group."
        )
    if not np.isfinite(evidence.pair_effects(slice(None))[:, 1:]).any():
        found.append(
            "Only the whole scan's connectivity is tested. The other measures need windows, which "
            "matrices lack."
        )
    if 1 / (1 + permutations) > LEVEL:
        found.append(f"With {permutations} permutations no p-value can reach {LEVEL}. Use more.")
    unknown = [site for site, own in evidence.stated.items() if not own.knows_motion]
    nowhere, explained = not evidence.effects.motion.any(), settings.outcome.column or ""
    if (nowhere or unknown) and column_key(explained) != column_key("mean_fd"):
        where = "" if nowhere else f" at {', '.join(unknown)}"
        found.append(f"Head motion (mean_fd) is not known{where}, so it is not ruled out.")
    if not any(region.network for region in federation.agreement.atlas.regions):
        found.append(
            "The atlas names no networks, so these are communities of this study's mean "
            "connectivity. edges.tsv gives each region's."
        )
    return found


def run_explanation(
    federation: Federation,
    *,
    study: str,
    permutations: int,
    seed: int,
    command: str = "",
    progress: Progress = silent,
) -> Explanation:
    """Train, test the network pairs, and check the findings against the model."""
    agreement = federation.agreement
    require_explainable(agreement.atlas, permutations)
    sites = describe_sites(federation, seed)
    is_number = agreement.outcome.is_number
    if not is_number and all(own.cases in (0, own.people) for own in sites.values()):
        raise nobody_to_compare(agreement)
    model, coordinator = train_on_everyone(federation, FedDOSE.name, seed, progress)
    space, names = pair_space(agreement, model.setup, seed)
    rounds = 2 * len(batch_sizes(agreement, space.size(agreement), permutations)) + 4
    with federation.reporting(progress, "Testing the network pairs", rounds):
        tests = permutation_tests(coordinator, space, permutations)
        effects = coordinator.sum(AskEffects(space=space))
        maps = couplings(agreement, model, coordinator.sum(AskClassMaps(model=model)))
        everyone, bands = tests.sums[SITE], tests.sums[FIRST_BAND : len(tests.people)]
        consistency = coordinator.sum(AskConsistency(space=space, everyone=everyone, bands=bands))
        stated = coordinator.collect(AskSiteFindings(space=space, everyone=everyone, model=model))
    stated = shareable_findings(stated, tests.support, coordinator.minimum_group)
    maps = [own for own in maps if own.stratum not in tests.withheld_bands]
    maps[1:1] = [own.coupling for own in stated.values()]
    pairs = pairs_of(space.networks)
    evidence = Evidence(agreement, pairs, names, tests, effects, consistency, stated)
    view = _view_of_model(coordinator, space, evidence, progress)
    warnings = _warnings(federation, sites, evidence, permutations)
    return Explanation(
        study=study,
        seed=seed,
        permutations=permutations,
        settings=agreement.settings,
        atlas=agreement.atlas,
        network_names=names,
        networks=space.networks,
        sites=sites,
        compared={site: sites[site].people or 0 for site in tests.sites},
        findings=tuple(evidence.findings(view.pair_pattern)),
        strata=tuple(evidence.strata()),
        strata_edges=tuple(evidence.strata_edges()),
        edges=evidence.edges(view.edge_pattern),
        couplings=tuple(maps),
        motion_effect=evidence.motion_effect(),
        within_site_auc=None if is_number else view.metric,
        within_site_r=view.metric if is_number else None,
        beats_chance=view.beats_chance,
        checks=view.checks,
        covariates=tuple(compress(COVARIATES, effects.adjusted)),
        account=FedDOSE(agreement).account(Inputs.of(model)),
        warnings=(*warnings, *convergence_warnings(model.method, model.facts)),
        dropped_sites=dict(federation.dropped),
        versions=versions(),
        command=command,
    )
