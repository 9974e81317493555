"""What ``evaluate`` and ``validate`` share: both end in ``Results`` and a table of predictions."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic

from feddose.analyses.task import Options, Task
from feddose.cohort.splits import Split
from feddose.core.errors import InputError
from feddose.core.files import format_table, write_atomically, write_json
from feddose.federation.simulation import Site
from feddose.federation.state import Address
from feddose.learning.scoring.results import Results, shareable_results
from feddose.learning.scoring.tally import NumberPrediction, Prediction, predictions_of


class ScoringTask(Task[Options, Results], Generic[Options]):
    def tabled_methods(self) -> tuple[str, ...]:
        """Those with rows in ``predictions.tsv``."""
        return self.methods()

    @abstractmethod
    def named_splits(self, results: Results) -> list[tuple[str, Split]]: ...

    def require_listed_groups(self) -> None:
        for groups in self.settings.reporting.subgroups:
            if not groups.names():
                raise InputError(
                    "sites approve each cut, so a plan lists the groups. Write subgroups = "
                    f'[{{column = "{groups.column}", values = ["A", "B"]}}], or cuts = [85, 115].'
                )

    def for_readers(self, result: Results, minimum: int) -> Results:
        return shareable_results(super().for_readers(result, minimum), minimum)

    def at_site(self, folder: Path, sites: Sequence[Site], result: Results, at: Address) -> None:
        rows = predictions_of(sites, at, self.tabled_methods(), self.named_splits(result))
        kind = NumberPrediction if self.agreement.outcome.is_number else Prediction
        table = format_table(kind._fields, rows)
        write_atomically(folder / "predictions.tsv", table, private=True)

    def write(self, folder: Path, result: Results) -> None:
        # Late, since it brings Matplotlib, which no site needs.
        from feddose.report.evaluation import write_evaluation_report

        write_evaluation_report(folder, result)
        write_json(folder / "results.json", result, private=True)
