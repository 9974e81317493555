"""Which connections differ between cases and controls, and whether the model rests on them."""

from dataclasses import replace
from pathlib import Path

from feddose.analyses.explain.groups import fold_splits
from feddose.analyses.explain.permutation import batch_sizes
from feddose.analyses.explain.result import Explanation
from feddose.analyses.explain.run import EXPLAINING, require_explainable, run_explanation
from feddose.analyses.task import Requests, Task
from feddose.cohort.splits import Split
from feddose.core.progress import Progress
from feddose.federation.coordinator import Federation
from feddose.federation.describe import DESCRIBING, Describe, shareable_sites
from feddose.federation.request import Terms
from feddose.learning.methods.feddose import FedDOSE
from feddose.stats.connectome import measure_names
from feddose.study.limits import MOST_NETWORKS
from feddose.study.spec.settings import Table


class ExplainOptions(Table):
    #: The permutations behind the p-values.
    permutations: int = 1000


class Explain(Task[ExplainOptions, Explanation]):
    name = "explain"
    purpose = "find which connections in the brain differ with the diagnosis, or with the outcome"
    options_type = ExplainOptions

    def check(self) -> None:
        require_explainable(self.agreement.atlas, self.options.permutations)
        FedDOSE(self.agreement)

    def methods(self) -> tuple[str, ...]:
        return (FedDOSE.name,)

    def requests(self) -> Requests:
        fit = FedDOSE(self.agreement).requests()
        return {DESCRIBING: [Describe], FedDOSE.name: [*fit, *EXPLAINING]}

    def splits(self) -> list[Split]:
        return [*super().splits(), *fold_splits(self.scope.seed)]

    @property
    def _features(self) -> int:
        """The pairs' measures, or as many as there could be."""
        named = {region.network for region in self.agreement.atlas.regions}
        networks = len(named) if any(named) else min(MOST_NETWORKS, self.agreement.regions)
        return len(measure_names(self.agreement)) * networks * (networks + 1) // 2

    def rounds(self) -> int:
        batches = batch_sizes(self.agreement, self._features, self.options.permutations)
        return super().rounds() + 2 * len(batches)

    def result_numbers(self) -> int:
        # Each stratum has a row of text for each feature, and another for each region.
        strata = 2 + len(self.scope.sites) + len(self.settings.reporting.band_names())
        return 100 * strata * (self._features + self.agreement.regions)

    def terms(self) -> Terms:
        return replace(super().terms(), permutations=self.options.permutations)

    def run(self, federation: Federation, progress: Progress) -> Explanation:
        return run_explanation(
            federation,
            study=self.scope.study,
            permutations=self.options.permutations,
            seed=self.scope.seed,
            command=self.scope.command,
            progress=progress,
        )

    def for_readers(self, result: Explanation, minimum: int) -> Explanation:
        sites = shareable_sites(result.sites, minimum)
        return super().for_readers(result, minimum).model_copy(update={"sites": sites})

    def write(self, folder: Path, result: Explanation) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.explain.report import write_explanation

        write_explanation(folder, result)
