"""A template's rules, reduced for each config to what still depends on the shape. That takes microseconds to check."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.expression import Bound, Expression, as_floats
from tuner.core.space import Facts, Space
from tuner.core.task import Shape

_MAX_REMEMBERED = 65536  # a default may give a new config for each shape

Checks = dict[Bound, str]  # each with its rule's text


class ShapeRules:
    """For the calls with one card and dtype, and with dimensions that are named and typed as those of `example` are."""

    def __init__(self, space: Space, facts: Facts, example: Shape) -> None:
        self._rules, self._example = space.rules, example
        self.facts = {name: fact for name, fact in facts.items() if name not in example}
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

    def of_dimensions(self, expression: Expression) -> Bound:
        """An expression that names no parameter, as a function of a shape. Raises unless it gives a number."""
        if np.asarray(expression.evaluate(self._example)).dtype.kind not in "biuf" or not expression.names:
            raise TunerError(f"{expression.text!r} is not a number that follows from the dimensions")
        bound = expression.bind({})
        return bound if callable(bound) else lambda values: bound

    def _bound(self, rule: Expression, /, **parameters: Any) -> Bound | None:
        """None if the rule holds at every shape."""
        rule.evaluate({**self.facts, **self._example, **parameters})
        bound = rule.bind({**self.facts, **parameters})
        return bound if callable(bound) else None if bound else lambda values: False
