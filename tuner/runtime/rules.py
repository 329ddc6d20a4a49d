"""A template's rules, reduced for each config to what still depends on the shape. That takes microseconds to check."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tuner.core.expression import Bound, Expression, as_floats
from tuner.core.gpu import Gpu
from tuner.core.space import Space, facts_of
from tuner.core.task import Shape

_MAX_REMEMBERED = 65536  # a default may give a new config for each shape

Checks = dict[Bound, str]  # each with its rule's text


class ShapeRules:
    """For the calls with one dtype, and with dimensions that are named and typed as those of `example` are."""

    def __init__(self, space: Space, gpu: Gpu, dtype: str, example: Shape) -> None:
        self._rules, self._example = space.rules, example
        self.facts = {name: fact for name, fact in facts_of({}, dtype, gpu).items() if name not in example}
        self._by_config: dict[str, Checks] = {}
        self._bind = lru_cache(_MAX_REMEMBERED, typed=True)(self._bound)

    def checks(self, config: Mapping[str, Any]) -> Checks:
        """Configs that agree in all that a rule names share its check. Raises if a rule cannot be judged."""
        if (checks := self._by_config.get(key := repr(config))) is None:
            if len(self._by_config) >= _MAX_REMEMBERED:
                self._by_config.clear()
            bound = ((self._bind(r, **{n: config[n] for n in r.names if n in config}), r.text) for r in self._rules)
            checks = self._by_config[key] = {check: text for check, text in bound if check}
        return checks

    def broken(self, config: Mapping[str, Any], shape: Shape) -> str | None:
        """The first rule that this config breaks at this shape."""
        values = as_floats(shape)
        return next((text for check, text in self.checks(config).items() if not check(values)), None)

    def _bound(self, rule: Expression, /, **parameters: Any) -> Bound | None:
        """None if the rule holds at every shape."""
        rule.evaluate({**self.facts, **self._example, **parameters})
        bound = rule.bind({**self.facts, **parameters})
        return bound if callable(bound) else None if bound else lambda values: False
