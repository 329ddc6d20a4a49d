"""`--max-configs` for a file's ranges: what they ask of the shared configs, and their choices among those."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.bench.interface import RangeProblem
from tuner.core.choice import held_out_loss
from tuner.core.errors import TunerError
from tuner.core.ranges import ranges_in
from tuner.core.result import Result
from tuner.core.task import Config, key_of
from tuner.formats.config_file import RangeEntry
from tuner.search.ranges.model import RegretModel
from tuner.search.ranges.table import Floats, TimingTable, families
from tuner.search.ranges.tree import fit_choice, samples_of

_ROWS = 32  # of each range, in the choice of the shared configs
_USUAL_WEIGHT = 8.0  # a range with no weight counts as this many shapes


class RangeLimit:
    """Nothing is measured: each config of a range was gated across it, and its timings are in the store."""

    def __init__(self, problems: Sequence[RangeProblem], recorded: Sequence[Result]) -> None:
        results = {result.task: result for result in recorded if result.choice}
        for problem in problems:
            if problem.task not in results:
                raise TunerError(f"the store has no timings of the range {problem.task}; search it again first")
        problems = [_with_sampled_shapes(problem, results[problem.task]) for problem in problems]
        self._families = [_restored(family, [results[p.task] for p in family]) for family in families(problems)]

    def configs(self) -> list[Config]:
        return [config for table, _, _ in self._families for config in table.configs]

    def costs(self, candidates: Sequence[Config]) -> Floats:
        """Weighted regrets by shape and candidate. Each set of candidates that some shape allows has a row."""
        blocks = [np.empty((0, len(candidates)))]
        for table, regrets, _ in self._families:
            padded = np.column_stack([regrets, np.full(len(regrets), np.inf)])
            padded = padded[:, [-1 if (column := table.find(config)) is None else column for config in candidates]]
            for owner, problem in enumerate(table.problems):
                rows = table.rows_of(owner)
                rows = rows[np.isfinite(padded[rows]).any(1)]
                total = table.weights[rows].cumsum()
                spread = padded[rows[np.searchsorted(total, (np.arange(_ROWS) + 0.5) / _ROWS * total[-1])]]
                weight = _USUAL_WEIGHT if problem.weight is None else max(problem.weight, 1e-9)
                blocks.append((spread - spread.min(1, keepdims=True)) * weight / _ROWS)
                blocks.append(np.where(np.unique(np.isfinite(padded[rows]), axis=0), 0.0, np.inf))
        return np.concatenate(blocks)

    def refitted(self, entries: Sequence[RangeEntry], kept: Sequence[Config]) -> list[RangeEntry]:
        """The entries, with choices among the kept configs and the held-out loss of those."""
        fitted = {}
        for table, regrets, baselines in self._families:
            columns = [column for config in kept if (column := table.find(config)) is not None]
            for owner, problem in enumerate(table.problems):
                choice = fit_choice(table, owner, regrets, columns)
                fitted[problem.task.key[2:]] = choice, held_out_loss(samples_of(table, owner, choice, baselines))
        pairs = [(entry, *fitted[entry.dtype, key_of(entry.shape)]) for entry in entries]
        return [replace(entry, choice=choice, notes=entry.notes | loss) for entry, choice, loss in pairs]


def _with_sampled_shapes(problem: RangeProblem, result: Result) -> RangeProblem:
    """The release that searched the range may have drawn other shapes than this one does."""
    names = ranges_in(problem.task.shape)
    drawn = {key_of({name: shape[name] for name in names}) for shape in problem.shapes}
    added = [problem.shapes[0] | sample.sizes for sample in result.samples if key_of(sample.sizes) not in drawn]
    if added and problem.derived:  # only the template knows their other dimensions
        raise TunerError(f"another release timed the range {problem.task} at other shapes; search it again first")
    return replace(problem, shapes=[*problem.shapes, *added], draws=[*problem.draws, *[1] * len(added)])


def _restored(
    problems: Sequence[RangeProblem], results: Sequence[Result]
) -> tuple[TimingTable, Floats, dict[int, float]]:
    """The table as the search left it, the predicted regrets, and the baseline's times by row."""
    table, baselines = TimingTable(problems), dict[int, float]()
    gated = [[table.add(config) for config in result.choice.configs] for result in results if result.choice]
    for owner, (result, columns) in enumerate(zip(results, gated, strict=True)):
        for column in set(range(len(table.configs))) - set(columns):
            table.ban(owner, column)
        rows = {key_of(table.ranged_sizes(row)): row for row in table.rows_of(owner).tolist()}
        for sample in result.samples:
            row = rows[key_of(sample.sizes)]
            table.timings[row] = {columns[position]: latency for position, latency in sample.timings}
            table.best_us[row] = sample.best_us
            table.held_out |= {row} if sample.held_out else set()
            baselines |= {row: sample.baseline_us} if sample.baseline_us else {}
    return table, RegretModel(table).predict(np.arange(len(table.shapes)))[0], baselines
