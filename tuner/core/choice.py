"""A learned choice of config for every shape in a range, and the timings that it rests on."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Any

from tuner.core.expression import Expression, as_floats
from tuner.core.ranges import ranges_in
from tuner.core.shape_rules import ShapeRules
from tuner.core.task import Config, Shape, Value

# A leaf lists positions in `configs`. A split is `{"input": position, "limit": number, "low": node, "high": node}`.
Node = list[int] | dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """A decision tree. A shape takes the first config that obeys the rules: of its leaf, and then of `configs`."""

    configs: list[Config]
    inputs: list[str]  # expressions of the dimensions; a shape goes `low` where its value is at most the `limit`
    tree: Node
    # The dimensions that follow from the ranged ones. A flag, a word or an `exact` one lists its gated values.
    derived: dict[str, list[Value]] = field(default_factory=dict)

    def without(self, dropped: Container[Config]) -> "Choice":
        kept = [position for position, config in enumerate(self.configs) if config not in dropped]

        def pruned(node: Node) -> Node:
            if isinstance(node, dict):
                return node | {side: pruned(node[side]) for side in ("low", "high")}
            return [kept.index(position) for position in node if position in kept]

        return replace(self, configs=[self.configs[position] for position in kept], tree=pruned(self.tree))


class Chooser:
    """Evaluates a choice, for the calls that `rules` is for. Raises if the choice names what those do not have."""

    def __init__(self, shape: Shape, choice: Choice, rules: ShapeRules) -> None:
        self._choice, ranges = choice, ranges_in(shape)
        self.fixed = {name: value for name, value in shape.items() if name not in ranges}
        self._covered: dict[str, Container[Any]] = {**ranges, **{k: v for k, v in choice.derived.items() if v}}
        self._inputs = [rules.of_dimensions(Expression(text)) for text in choice.inputs]
        self._checks = [rules.checks(config) for config in choice.configs]

    def choose(self, shape: Shape) -> Config | None:
        """For a shape that has the `fixed` values. None if it is out of range, or the rules allow no config there."""
        for name, covered in self._covered.items():
            if shape[name] not in covered:
                return None
        node, values = self._choice.tree, as_floats(shape)
        while isinstance(node, dict):
            node = node["low" if self._inputs[node["input"]](values) <= node["limit"] else "high"]
        for position in (*node, *range(len(self._checks))):
            if all(check(values) for check in self._checks[position]):
                return self._choice.configs[position]
        return None


@dataclass(frozen=True)
class Sample:
    """The timings at one shape of a range."""

    sizes: Shape  # the ranged dimensions
    timings: list[tuple[int, float]]  # a position in the choice's configs, and its microseconds
    best_us: float  # of all the configs that were timed here, in the choice or not
    held_out: bool = False  # the choice was not fitted to it
    latency_us: float | None = None  # of the config that is chosen here, if it is held out
    baseline_us: float | None = None


def held_out_loss(samples: Sequence[Sample]) -> dict[str, Any]:
    """How much longer the choice takes than the fastest config at the same shape, as shares such as 0.01."""
    tested = [(sample, sample.latency_us) for sample in samples if sample.latency_us]
    ratios = [latency / sample.best_us for sample, latency in tested]
    speedups = [sample.baseline_us / latency for sample, latency in tested if sample.baseline_us]
    return {
        "held_out": len(ratios),
        "loss": round(geometric_mean(ratios) - 1, 4) if ratios else None,
        "worst_loss": round(max(ratios) - 1, 4) if ratios else None,
        "speedup_baseline": round(geometric_mean(speedups), 4) if speedups else None,
    }
