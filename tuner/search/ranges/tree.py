"""From predicted regrets to a few configs, and to a decision tree that chooses among them in microseconds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.core.choice import Choice, Chooser, Node, Sample
from tuner.core.errors import TunerError
from tuner.core.expression import Expression
from tuner.core.shape_rules import ShapeRules
from tuner.search.ranges.table import Floats, Indices, TimingTable

_CONFIG_GAIN = 3e-4  # of the mean regret: what one more config must save
_LEAF_GAIN = 3e-5  # and one more leaf
_NEAR_BEST = 0.03  # splits tell apart the shapes by which configs are about this close to the fastest
_FORBIDDEN = 1.0  # the regret of a fallback at a row where it is not allowed
_MAX_DEPTH = 14
_FEATURE_DISCOUNT = 0.9  # a split on a dimension is cheaper to evaluate, and easier to read


def cover(regrets: Floats, weights: Floats, limit: int) -> list[int]:
    """At most `limit` columns, which serve as many rows as they can, and then with the least weighted regret."""
    costs = np.where(np.isfinite(regrets), regrets * weights[:, None], 1.0)

    def totals(others: Sequence[int]) -> Floats:
        return np.minimum(costs, costs[:, others].min(1, initial=1.0)[:, None]).sum(0)  # type: ignore[no-any-return]

    chosen: list[int] = []
    while len(chosen) < limit:
        after = totals(chosen)
        if costs[:, chosen].min(1, initial=1.0).sum() - after.min() < _CONFIG_GAIN:
            return chosen
        chosen.append(int(after.argmin()))
    for position in [*range(limit)] * 2:  # an early pick may be a poor partner for the later ones
        chosen[position] = int(totals(chosen[:position] + chosen[position + 1 :]).argmin())
    return list(dict.fromkeys(chosen))


def fit_choice(table: TimingTable, owner: int, regrets: Floats, columns: Sequence[int]) -> Choice:
    """The choice among these columns for one range. `regrets` has a row for each of the table's."""
    rows = table.rows_of(owner)
    rows = rows[np.isfinite(regrets[rows][:, columns]).any(1)]
    columns = [column for column in columns if np.isfinite(regrets[rows, column]).any()]
    own = regrets[rows][:, columns]
    inputs = dict(_inputs(table, rows, columns))
    values = np.array(list(inputs.values()), float).reshape(-1, len(rows))
    discounts = np.array([1.0 if text in table.sizes else _FEATURE_DISCOUNT for text in inputs])
    grower = _Grower(
        values, discounts, own - own.min(1, keepdims=True), table.weights[rows] / table.weights[rows].sum()
    )
    used: dict[int, int] = {}
    every = np.arange(len(rows))
    tree = _renumbered(grower.with_fallbacks(grower.grow(every, 0)[0], every), used)
    texts = list(inputs)
    return Choice([table.configs[c] for c in columns], [texts[i] for i in used], tree, table.problems[owner].derived)


def _inputs(table: TimingTable, rows: Indices, columns: Sequence[int]) -> Iterator[tuple[str, Floats]]:
    """What a split may test, each as an expression of the dimensions alone, with its values."""
    texts = [text for name in table.sizes if name.isidentifier() for text in (name, f"{name} % 16")]
    derived = table.problems[table.owners[rows[0]]].derived
    texts += [f"{name} == {value!r}" for name, values in derived.items() for value in values]
    card = {name: fact for name, fact in table.facts.items() if name not in table.dimensions}
    texts += [f.text_with({**card, **table.configs[c]}) for f in table.space.features.values() for c in columns]
    named, seen = {name: column[rows] for name, column in table.dimensions.items()}, set()
    for text in dict.fromkeys(texts):
        with suppress(TunerError):  # such as a dimension whose name is a keyword
            values = np.broadcast_to(Expression(text).evaluate(named), len(rows)).astype(float)
            if np.isfinite(values).all() and values.min() < values.max() and values.tobytes() not in seen:
                seen.add(values.tobytes())
                yield text, values


@dataclass
class _Grower:
    values: Floats  # by input and row
    discounts: Floats  # by input
    regrets: Floats  # by row and config; infinite where the rules forbid it
    weights: Floats  # by row

    def grow(self, rows: Indices, depth: int) -> tuple[Node, float]:
        """The best tree for these rows, and its weighted regret with a charge for each leaf."""
        leaf, loss = self._leaf(rows)
        if loss <= _LEAF_GAIN or depth == _MAX_DEPTH or not (split := self._split(rows)):
            return leaf, loss + _LEAF_GAIN
        is_low = self.values[split[0], rows] <= split[1]
        (low, low_loss), (high, high_loss) = (self.grow(rows[side], depth + 1) for side in (is_low, ~is_low))
        if low_loss + high_loss >= loss + _LEAF_GAIN:
            return leaf, loss + _LEAF_GAIN
        if isinstance(high, dict) and (high["input"], high["low"]) == (split[0], low):
            return high, low_loss + high_loss - _LEAF_GAIN
        if isinstance(low, dict) and (low["input"], low["high"]) == (split[0], high):
            return low, low_loss + high_loss - _LEAF_GAIN
        return {"input": split[0], "limit": split[1], "low": low, "high": high}, low_loss + high_loss

    def with_fallbacks(self, node: Node, rows: Indices) -> Node:
        """Lengthens each leaf for the sizes between its rows, at which the rules may forbid all its configs.

        It gains the next fastest config, and then each time the fastest that is allowed more widely than those.
        """
        if isinstance(node, dict):
            is_low = self.values[node["input"], rows] <= node["limit"]
            sides = {"low": rows[is_low], "high": rows[~is_low]}
            return node | {side: self.with_fallbacks(node[side], own) for side, own in sides.items()}
        reach, order = np.isfinite(self.regrets).sum(0), list(node)
        losses = self.weights[rows] @ np.minimum(self.regrets[rows], _FORBIDDEN)
        for column in np.argsort(losses, kind="stable").tolist():
            is_wanted = reach[column] > reach[order].max() or (order == node and column not in order)
            if is_wanted and np.isfinite(self.regrets[rows, column]).any():
                order.append(column)
        return order

    def _leaf(self, rows: Indices) -> tuple[list[int], float]:
        """Configs in order of preference: each has the least mean regret on the rows that it would be left with."""
        order, loss = [], 0.0
        while len(rows):
            allowed, weights = np.isfinite(self.regrets[rows]), self.weights[rows]
            losses, shares = weights @ np.where(allowed, self.regrets[rows], 0), weights @ allowed
            means = np.divide(losses, shares, out=np.full(len(shares), np.inf), where=shares > 0)
            order.append(best := int(means.argmin()))
            loss, rows = loss + losses[best], rows[~allowed[:, best]]
        return order, loss

    def _split(self, rows: Indices) -> tuple[int, float] | None:
        """The input and the limit that most reduce the variance of the configs' closeness to the fastest."""
        weights, closeness = self.weights[rows], np.exp(-self.regrets[rows] / _NEAR_BEST)
        centred = (closeness - weights @ closeness / weights.sum()) * weights[:, None]
        most, found = 0.0, None
        for number, values in enumerate(self.values[:, rows]):
            order: NDArray[np.intp] = values.argsort(kind="stable")
            if not len(cuts := np.flatnonzero(np.diff(values[order]) > 1e-9)):
                continue
            below = weights[order].cumsum()[cuts]
            gains = (centred[order].cumsum(0)[cuts] ** 2).sum(1) / (below * (weights.sum() - below))
            if (gain := gains.max() * self.discounts[number]) > most:
                cut = cuts[gains.argmax()]
                most, found = gain, (number, _limit(values, values[order[cut]], values[order[cut + 1]]))
        return found


def _limit(values: Floats, low: float, high: float) -> float:
    """Between whole numbers, the one with the most factors of 2, since that is where a tile ends. Else the middle."""
    if low < 0 or not (values == np.floor(values)).all():
        return round(float(low + high) / 2, 1 - math.floor(math.log10(high - low)))
    shift = max((int(low - 1) ^ int(high - 1)).bit_length() - 1, 0)
    return int(high - 1) >> shift << shift if low else 0


def _renumbered(node: Node, used: dict[int, int]) -> Node:
    """With only the inputs that are used counted. Fills `used` with their new positions by their old ones."""
    if isinstance(node, list):
        return node
    position = used.setdefault(node["input"], len(used))
    return node | {"input": position} | {side: _renumbered(node[side], used) for side in ("low", "high")}


def samples_of(table: TimingTable, owner: int, choice: Choice, baselines: dict[int, float]) -> list[Sample]:
    """A range's timings of the choice's configs. A held-out row also has that of the config chosen there."""
    problem, columns = table.problems[owner], [table.add(config) for config in choice.configs]
    chooser, samples = Chooser(problem.task.shape, choice, ShapeRules(table.space, table.facts, problem.shapes[0])), []
    for row in sorted(row for row, own in table.timings.items() if own and table.owners[row] == owner):
        own, held_out = table.timings[row], row in table.held_out
        timings = [(position, round(own[column], 2)) for position, column in enumerate(columns) if column in own]
        chosen = chooser.choose(table.shapes[row]) if held_out else None
        latency = own.get(table.add(chosen)) if chosen else None
        best = round(table.fastest_us(row), 2)
        samples.append(
            Sample(table.ranged_sizes(row), timings, best, held_out, latency and round(latency, 2), baselines.get(row))
        )
    return samples
