"""The tiles that one launch of an Inductor template may have, and the grid that follows from them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tuner.capture.inductor_text import TemplateText
from tuner.capture.kernel_text import ExpressionGrid
from tuner.capture.spaces import Proposal, in_order
from tuner.core.expression import Expression
from tuner.core.task import Config, Value

_STAGES = (1, 2, 3, 4, 5)
# The most accumulators for each thread, with no `maxnreg` and with one. More would spill, and take long to compile.
# With a cap of 168 an SM holds three programs of four warps, and with 128 four, or two of eight warps.
_ACCUMULATORS, _CAPPED_ACCUMULATORS = 256, {168: 128, 128: 96}


class Tiles:
    def __init__(self, template: TemplateText, integers: Mapping[str, int], launched: Sequence[int]) -> None:
        """`integers` are the launch's arguments of that type, and `launched` is the grid that Inductor passed."""
        self._tiling, self._options, self._launched = template.tiling, template.options, tuple(launched)
        self.sizes = template.sizes(integers)
        self.inductors: Config = {name: template.options[name] for name in self._tiling.tiles}
        self.axes = self._filled(self._tiling.programs or str(launched[0])), *launched[1:]
        self._required = self._rules(self._tiling.required)

    @property
    def grid(self) -> ExpressionGrid:
        """It raises for tiles that break a required rule, which a user's space or an edited pin may hold."""
        given = [f"{name} = {size}" for name, size in self.sizes.items()]
        checks = [f"if not ({rule}): raise ValueError('the tiles break {rule}')" for rule in self._required]
        grid = f"grid = {', '.join(map(str, self.axes))}"
        return ExpressionGrid("\n".join(["cdiv = lambda a, b: -(-a // b)", *given, *checks, grid]))

    def why_untunable(self) -> str | None:
        """Inductor's own tiles must obey the rules and give its grid, or this is another kind of template."""
        for name in self._tiling.sizes:
            if name not in self.sizes:
                return f"its size {name} does not follow from its arguments"
        for rule in self._required:
            if not self._value(rule, self.inductors):
                return f"Inductor's own tiles break {rule}"
        if self.grid(self.inductors) != self._launched:
            return "this version of torch derives its grid from its tiles in an unknown way"
        return None

    def first(self, default: Config) -> list[Config]:
        return [{**default, **config} for config in self._tiling.first]

    def space(self, default: Config) -> Proposal:
        tiling = self._tiling
        listed: dict[str, Iterable[Value]] = {
            name: _powers_between(*ends, self._options[name]) for name, ends in tiling.tiles.items()
        }
        listed |= {"num_warps": tiling.warps, "num_stages": _STAGES}
        listed |= {"maxnreg": _CAPPED_ACCUMULATORS} if tiling.caps_registers else {}
        values = {name: in_order([default.get(name), *others]) for name, others in listed.items()}
        return Proposal(values, [*self._required, *self._rules(self._limits(default))])

    def _limits(self, default: Config) -> Iterator[str]:
        """Rules against configs that are not worth a compile. Each gives way to Inductor's config."""
        tiling = self._tiling
        yield from (rule for rule in tiling.preferred if self._value(self._filled(rule), default))
        for tile, size in tiling.spans.items():
            yield f"{tile} <= max({default[tile]}, next_power_of_2({size}))"
        for held in tiling.accumulators:
            inductors = math.ceil(self._value(self._filled(f"{held} / num_warps"), default))
            yield f"{held} <= {max(32 * _ACCUMULATORS, inductors)} * num_warps"
            for cap, most in _CAPPED_ACCUMULATORS.items() if tiling.caps_registers else ():
                yield f"maxnreg != {cap} or {held} <= {32 * most} * num_warps"
        if tiling.caps_registers:
            yield "maxnreg != 168 or num_warps <= 4"

    def _rules(self, expressions: Iterable[str]) -> list[str]:
        """With Inductor's values filled in, and without those that depend on a flag which is off."""
        rules = map(self._filled, expressions)
        return [rule.removeprefix("not True or ") for rule in rules if not rule.startswith("not False or ")]

    def _filled(self, expression: str) -> str:
        return expression.format_map(self._options)

    def _value(self, expression: str, config: Config) -> float:
        return float(Expression(expression).evaluate({**self.sizes, **config}))


def _powers_between(*ends: int) -> list[int]:
    return [2**power for power in range(max(ends).bit_length()) if 2**power >= min(ends)]
