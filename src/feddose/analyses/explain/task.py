"""Which connections differ between cases and controls, and whether the model rests on them."""

import math
from collections.abc import Iterator
from pathlib import Path

from feddose.analyses.explain.groups import FOLDS, fold_splits
from feddose.analyses.explain.options import ExplainOptions
from feddose.analyses.explain.permutation import batch_sizes
from feddose.analyses.explain.result import Explanation
from feddose.analyses.explain.run import EXPLAINING, require_explainable, run_explanation
from feddose.analyses.scoring import needs_of_methods, notices_of_methods, rounds_of_methods
from feddose.analyses.task import Home, Mandate, Needs, Task
from feddose.core.progress import Progress
from feddose.core.wording import Line, TextTable
from feddose.federation.coordinator import Federation
from feddose.federation.describe import DESCRIBING, Describe
from feddose.learning.methods.feddose import FedDOSE
from feddose.stats.connectome import measure_names
from feddose.study.limits import MOST_NETWORKS

_SHOWN_PAIRS = 8


class Explain(Task[ExplainOptions, Explanation]):
    name = "explain"

    def check(self) -> None:
        require_explainable(self.agreement.atlas, self.options.permutations)
        FedDOSE(self.agreement)

    def needs(self) -> Needs:
        return needs_of_methods([FedDOSE.name], self.agreement)

    def mandate(self) -> Mandate:
        fit, permutations = FedDOSE(self.agreement).requests(), self.options.permutations
        splits = [self.scope.everybody, *fold_splits(self.scope.seed)]
        batches = batch_sizes(self.agreement, self._features, permutations)
        strata = 2 + len(self.scope.sites) + len(self.settings.reporting.band_names())
        # Each stratum has a row of text for each feature, and another for each region.
        of_strata = 100 * strata * (self._features + self.agreement.regions)
        of_folds = 2 * FOLDS * math.prod(self.agreement.feature_shape)
        return Mandate(
            purpose="find which connections in the brain differ with the diagnosis, or with the "
            "outcome",
            requests={DESCRIBING: [Describe], FedDOSE.name: [*fit, *EXPLAINING]},
            allowed=self.scope.allowing(splits, permutations=permutations),
            rounds=rounds_of_methods([FedDOSE.name], self.agreement, len(splits))
            + 2 * len(batches),
            methods=(FedDOSE.name,),
            fits=len(splits),
            result_numbers=of_strata + of_folds,
            notices=notices_of_methods([FedDOSE.name]),
        )

    @property
    def _features(self) -> int:
        """The pairs' measures, or as many as there could be."""
        named = {region.network for region in self.agreement.atlas.regions}
        networks = len(named) if any(named) else min(MOST_NETWORKS, self.agreement.regions)
        return len(measure_names(self.agreement)) * networks * (networks + 1) // 2

    def run(self, federation: Federation, progress: Progress) -> Explanation:
        return run_explanation(
            federation,
            study=self.scope.study,
            permutations=self.options.permutations,
            seed=self.scope.seed,
            command=self.scope.command,
            progress=progress,
        )

    def write(self, folder: Path, result: Explanation, home: Home | None) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.analyses.explain.report import write_explanation

        write_explanation(folder, result)

    @staticmethod
    def summary(result: Explanation, out: Path) -> Iterator[Line]:
        from feddose.report.page import measure_words, number, p_value, scope_words

        pairs = result.network_pairs
        what = f"go with {column}" if (column := result.settings.outcome.column) else "differ"
        yield f"{result.study}: {len(result.significant)} of {len(pairs)} network pairs {what}"
        yield TextTable(
            ["Network pair", "Measure", "Effect", "Stability", "p", "Scope"],
            (
                [
                    f"{each.network_a} - {each.network_b}",
                    measure_words(each.measure),
                    number(each.effect, "+.2f"),
                    number(each.stability, ".0%"),
                    p_value(each.p_value),
                    scope_words(each.scope),
                ]
                for each in pairs[:_SHOWN_PAIRS]
            ),
        )
        groups = result.settings.reporting.groups
        effect = (
            f"for one SD more of {column}" if column else f"{groups.cases} minus {groups.controls}"
        )
        yield f"An effect is {effect}, in standard deviations. The p-values are corrected."
