"""The model card: whom a model was trained on, how, how well it did, and its limits."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feddose.cohort.networks import pairs_of
from feddose.cohort.setup import COVARIATES, Agreement, Guarantee
from feddose.connectivity.edges import edges_of
from feddose.core.compute import versions
from feddose.core.errors import InputError
from feddose.core.files import write_atomically
from feddose.core.wording import some
from feddose.federation.describe import Description
from feddose.federation.noise import epsilon_of, epsilon_of_replacing
from feddose.federation.private import PRIVATE, fit_rho, guarantee_in
from feddose.learning.catalogue import find_method
from feddose.learning.method import Account, Inputs
from feddose.learning.private.budget import budget_warnings
from feddose.learning.scoring.results import CONFOUNDS, Results
from feddose.learning.trained import CARD, FORMAT_VERSION, Model, SavedModel, convergence_warnings
from feddose.report.drawing import DIVERGING, Chart, canvas, house_style, label, save_charts
from feddose.report.headline import headline
from feddose.report.leak import AS_SENSITIVE
from feddose.report.page import flat_settings, render
from feddose.report.shown import shown_methods, shown_metrics, site_columns
from feddose.study.spec.settings import Settings

_SHOWN_PAIRS = 8
_TEMPLATES = Path(__file__).parent


class PairWeight(NamedTuple):
    network_a: str
    network_b: str
    #: The change in the score along the unit step that raises all the pair's edges alike.
    weight: float
    #: Of the sum of the squares of all the edges' weights.
    share: float


def pair_weights(model: Model) -> list[PairWeight]:
    """Sum a linear model's whole-scan weights by network pair, in the order of ``pairs_of``."""
    setup = model.setup
    pairs, edges = pairs_of(setup.modules), edges_of(len(setup.modules))
    weights = model.edge_filter[0].astype(np.float64) * setup.scale[0] * model.weights.slope
    sizes = np.maximum(pairs.sums((edges.rows != edges.columns) * 1.0), 1)
    along, energy = pairs.sums(weights) / np.sqrt(sizes), pairs.sums(weights**2)
    return [
        PairWeight(setup.module_names[a], setup.module_names[b], float(weight), float(share))
        for (a, b), weight, share in zip(pairs.ends, along, energy / energy.sum(), strict=True)
    ]


def networks_chart(model: Model) -> Chart:
    rows, names = pair_weights(model), [*map(label, model.setup.module_names)]
    values = np.array([row.weight for row in rows])[edges_of(len(names)).index]
    limit, places = float(np.abs(values).max()) or 1.0, np.arange(len(names)) + 0.5
    with house_style():
        figure = canvas(2 + max(2.5, 0.17 * len(names)))
        panel = figure.subplots()
        mesh = panel.pcolormesh(values, cmap=DIVERGING, vmin=-limit, vmax=limit)
        panel.set(aspect="equal", ylim=(len(names), 0))
        panel.set_xticks(places, names, rotation=50, ha="right", rotation_mode="anchor")
        panel.set_yticks(places, names)
        figure.colorbar(mesh, label="Weight: red where higher connectivity raises the score")
        return Chart.of(figure, PairWeight._fields, rows)


def _budget(guarantee: Guarantee | None) -> tuple[float, float] | None:
    return None if guarantee is None else (guarantee.epsilon, guarantee.delta)


def require_matching(
    results: Results, method: str, agreement: Agreement, sites: Mapping[str, Description]
) -> None:
    """Refuse results that were measured on another method, other settings or other people."""
    fix = "Run feddose evaluate on this study with the same --method and --set."
    if results.validation:
        raise InputError(f"it is the validation of another model. {fix}")
    if method == PRIVATE and results.epsilon_of_results is None:
        raise InputError(
            "its results are exact, and would void the model's guarantee. Leave out --results, or "
            "name those of a consortium's private evaluation."
        )
    if method not in results.methods:
        raise InputError(f"it has results for {some(results.methods)}, not {method}. {fix}")
    if method == PRIVATE and _budget(results.guarantee) != _budget(agreement.guarantee):
        raise InputError("it was measured with another epsilon or delta. Give the same.")
    ours, theirs = flat_settings(agreement.settings), flat_settings(results.settings)
    # Age bands only sort the results, and only private training reads the range.
    ignored = ("reporting.", *["outcome.range"] * (method != PRIVATE))
    changed = [
        k for k in ours | theirs if ours.get(k) != theirs.get(k) and not k.startswith(ignored)
    ]
    if changed:
        key = changed[0]
        raise InputError(
            f"it was measured with {key} = {theirs.get(key, [])}, not {ours.get(key, [])}. {fix}"
        )

    def agree(site: str) -> bool:
        """A count that either withholds is no difference."""
        before, now = results.sites[site], sites[site]
        cases = None in (before.cases, now.cases) or before.cases == now.cases
        return method == PRIVATE or (before.people == now.people and cases)

    same_sites = results.sites.keys() == sites.keys() and all(map(agree, sites))
    if results.regions != agreement.regions or not same_sites:
        raise InputError(f"it was measured on other sites, people or regions. {fix}")


def _account(saved: SavedModel) -> Account:
    return find_method(saved.model.method)(saved.agreement).account(Inputs.of(saved.model))


def _private_card(saved: SavedModel, study: str, results: Results | None, in_all: float) -> str:
    """Fill the card from the model and private results alone, so that the guarantee covers it."""
    guarantee, model = guarantee_in(saved.agreement), saved.model
    rho = fit_rho(guarantee)
    measuring = results.protocol.cost_in_fits(len(guarantee.sites)) if results else 0
    with_results = epsilon_of((1 + measuring) * rho, guarantee.delta)
    in_all, settings = max(in_all, with_results), saved.agreement.settings
    return render(
        _TEMPLATES / "private_card.md.j2",
        study=study,
        model=model,
        agreement=saved.agreement,
        results=results,
        headline=headline(results, model.method) if results else [],
        metrics=shown_metrics(results) if results else [],
        control=shown_methods(results).get(CONFOUNDS) if results else None,
        account=_account(saved),
        replacing=epsilon_of_replacing(rho, guarantee.delta),
        with_results=with_results,
        pairs=sorted(pair_weights(model), key=lambda pair: -abs(pair.weight))[:_SHOWN_PAIRS],
        warnings=budget_warnings(guarantee, settings, model.setup.people, in_all),
        format_version=FORMAT_VERSION,
        versions=versions(),
    )


def _one_class_sites(sites: Mapping[str, Description]) -> list[str]:
    names = [name for name, site in sites.items() if site.people and site.cases in (0, site.people)]
    if not names or any(site.outcome_mean is not None for site in sites.values()):
        return []
    return [
        f"There is only one group at {some(names, 20)}, so the scanner there is confounded with "
        "the diagnosis."
    ]


def model_card(
    saved: SavedModel,
    *,
    study: str,
    sites: Mapping[str, Description],
    results: Results | None = None,
    in_all: float = 0,
) -> str:
    """Return the card as Markdown.

    ``results`` must be of the same study and method. ``in_all`` is the epsilon of the model's plan.
    """
    setup = saved.model.setup
    if results:
        require_matching(results, saved.model.method, saved.agreement, sites)
    if saved.model.method == PRIVATE:
        return _private_card(saved, study, results, in_all)
    controls = shown_methods(results) if results and saved.model.method != CONFOUNDS else {}
    return render(
        _TEMPLATES / "card.md.j2",
        as_sensitive=AS_SENSITIVE,
        study=study,
        sites=sites,
        model=saved.model,
        agreement=saved.agreement,
        results=results,
        account=_account(saved),
        columns=site_columns(sites, saved.agreement.settings),
        headline=headline(results, saved.model.method) if results else [],
        metrics=shown_metrics(results) if results else [],
        control=controls.get(CONFOUNDS),
        mean_tr=float(setup.covariate_mean[COVARIATES.index("tr")]),
        warnings=[
            *_one_class_sites(sites),
            *convergence_warnings(saved.model.method, saved.model.facts),
        ],
        format_version=FORMAT_VERSION,
        versions=versions(),
    )


def write_card(folder: Path, model: Model, card: str) -> None:
    """Write a card beside its model's files, with the figure that it shows."""
    if model.method == PRIVATE and len(model.setup.module_names) > 1:
        save_charts(folder, {"networks": networks_chart(model)})
    write_atomically(folder / CARD, card)


def write_site_card(
    folder: Path, model: Model, settings: Settings, *, study: str, site: str, people: int
) -> None:
    """Write the card of a site's own model, which lies beside the consortium's."""
    context = {"study": study, "site": site, "people": people, "private": model.method == PRIVATE}
    write_atomically(
        folder / CARD, render(_TEMPLATES / "site_card.md.j2", settings=settings, **context)
    )
