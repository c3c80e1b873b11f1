"""Make the cells of a comparison's rows, or read them from its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache as remembered
from pathlib import Path

from guidekit.evaluation import cache, cells
from guidekit.evaluation.budget import largest_within, trial_inputs
from guidekit.evaluation.cells import Cell
from guidekit.evaluation.grid import Row
from guidekit.evaluation.inputs import Inputs
from guidekit.evaluation.jobs import Jobs
from guidekit.evaluation.measure import Measure
from guidekit.evaluation.provenance import describe_job
from guidekit.evaluation.scoring import Scorer, Texts
from guidekit.plugin.registry import Registry

_ROUNDING = 1 + 1e-9


@dataclass
class Runner:
    """Serves one set of inputs and seeds. `rows` are all whose baselines may be needed."""

    folder: Path
    jobs: Jobs
    scorer: Scorer
    registry: Registry
    inputs: Inputs
    seeds: Sequence[int]
    rows: Sequence[Row]

    def __post_init__(self) -> None:
        self.inputs.store(self.folder)
        self._trial_inputs = trial_inputs(self.inputs)

    def cell(self, row: Row, *, hold_to_budget: bool = True) -> Cell:
        """Trials on a few texts find a budget's k. If all the texts cost more, it is lowered."""
        if row.budget is None:
            return self._joined(row)
        baseline, choices = self._baseline_of(row), self.jobs.k_range(row)
        trial_cost = remembered(lambda k: self._trial_flops(replace(row, k=k)))
        if trial_cost(choices[0]) == trial_cost(choices[:3][-1]):  # its k costs nothing
            return self._joined(replace(row, budget=None))

        allowed = _ROUNDING * row.budget * self._trial_flops(baseline)
        while True:
            k = largest_within(trial_cost, allowed, choices)
            cell = self._joined(replace(row, k=k))
            if k == choices[0] or not hold_to_budget:
                return cell
            excess = cell.cost["flops"] / (row.budget * self._joined(baseline).cost["flops"])
            if excess <= _ROUNDING:
                return cell
            allowed, choices = trial_cost(k) / excess, range(choices[0], k)

    def _baseline_of(self, row: Row) -> Row:
        plain = [own for own in self.rows if own.method.name in cells.REFERENCES]
        return cells.at_setting(plain, row.setting)

    def _trial_flops(self, row: Row) -> float:
        job = self.jobs.job(row, self._trial_inputs, self.seeds[0])
        return cache.mean_flops(self.folder, job)

    def _joined(self, row: Row) -> Cell:
        by_seed = {seed: self._of_seed(row, seed) for seed in self.seeds}
        return cells.joined(by_seed, self.inputs.input_numbers)

    def _of_seed(self, row: Row, seed: int) -> Cell:
        job = self.jobs.job(row, self.inputs, seed)
        file, texts, about = cache.sampled(self.folder, job)
        if job.samples.run.own_target or "target" in row.method.arguments:
            # It is measured as the others are, though it steers toward something else.
            texts = replace(texts, targets=self.baseline_targets(row))
        cell = self.scored(job.row.method.name, texts)
        if drift := about["drift"]:
            by_text = {f"drift_{x}": Measure(drift.pop(f"{x}_by_text")) for x in ("x0", "state")}
            cell.measures |= by_text
        return replace(
            cell,
            scale=job.scale,
            setting=job.setting,
            file=file,
            cost=about["cost"],
            drift=drift,
            environment=about.get("environment"),
            made_with=describe_job(job, self.registry),
        )

    def baseline_targets(self, row: Row) -> Sequence[object] | None:
        job = self.jobs.job(self._baseline_of(row), self.inputs, self.seeds[0])
        return cache.sampled(self.folder, job)[1].targets

    def scored(self, name: str, texts: Texts) -> Cell:
        texts = replace(texts, input_numbers=self.inputs.input_numbers.tolist())
        judged, measures = cache.scored(self.folder, texts, self.scorer)
        contexts, sources = list(texts.contexts), list(texts.sources)
        return Cell(name, None, judged, measures, contexts=contexts, sources=sources)
