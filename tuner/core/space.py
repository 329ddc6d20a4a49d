"""The values that each parameter may take, and the rules between them."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from tuner.core.dtypes import ITEMSIZE
from tuner.core.errors import TunerError
from tuner.core.expression import Expression
from tuner.core.gpu import Gpu
from tuner.core.task import Config, Shape, Value

MAX_PARAMETERS = 64
MAX_VALUES = 4096  # per parameter

Facts = Mapping[str, Value]


def facts_of(shape: Shape, dtype: str, gpu: Gpu) -> Facts:
    """What a rule may name besides the parameters."""
    card = {"capability": gpu.capability, "sms": gpu.sms, "shared_bytes": gpu.shared_bytes}
    return {"dtype": dtype, "itemsize": ITEMSIZE.get(dtype), **card, **shape}


@dataclass(frozen=True)
class Space:
    values: Mapping[str, tuple[Value, ...]]
    rules: tuple[Expression, ...] = ()
    features: Mapping[str, Expression] = field(default_factory=dict)  # derived numbers that help the sampler
    overrides: Mapping[str, "Space"] = field(default_factory=dict)  # by architecture

    @classmethod
    def parse(cls, values: Any, rules: Any = (), features: Any = None, known: Iterable[str] = ()) -> "Space":
        """A space from a user's own data, checked. Its rules may also name the `known` parameters."""
        if not isinstance(values, Mapping):
            raise TunerError(f"a space maps each parameter to a list of values, not {values!r}")
        if len(values) > MAX_PARAMETERS:
            raise TunerError(f"a space may have {MAX_PARAMETERS} parameters, not {len(values)}")
        if not isinstance(rules, list | tuple):
            raise TunerError(f"rules must be a list of texts, not {rules!r}")
        if not isinstance(features or {}, Mapping):
            raise TunerError(f"features must map names to texts, not {features!r}")
        dotted = [name for name in (*values, *known) if "." in str(name)]
        return cls(
            {name: _parse_values(name, listed) for name, listed in values.items()},
            tuple(Expression(text, dotted) for text in rules),
            {name: Expression(text, dotted) for name, text in (features or {}).items()},
        )

    def merged(self, other: "Space") -> "Space":
        """With `other`'s values and features in place of these, and its rules added."""
        values, features = {**self.values, **other.values}, {**self.features, **other.features}
        return Space(values, self.rules + other.rules, features, self.overrides)

    def for_arch(self, arch: str) -> "Space":
        return self.merged(self.overrides[arch]) if arch in self.overrides else self

    def contains(self, config: Config) -> bool:
        return config.keys() == self.values.keys() and all(config[k] in v for k, v in self.values.items())

    def broken_rule(self, config: Config, facts: Facts) -> str | None:
        """The first rule that this config breaks."""
        values = {**facts, **config}
        return next((rule.text for rule in self.rules if not rule.holds(values)), None)


def serves(space: Space, config: Config, dtype: str, gpu: Gpu, shape: Shape) -> bool:
    """Whether the rules let this config run at this shape."""
    return space.for_arch(gpu.arch).broken_rule(config, facts_of(shape, dtype, gpu)) is None


def check_value(name: object, value: Any) -> Value:
    """A parameter's value, if JSON can carry it."""
    if not isinstance(name, str):
        raise TunerError(f"a parameter's name must be text, not {name!r}")
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
        raise TunerError(f"parameter {name} has the value {value!r}; use finite numbers, booleans, text or None")
    return value


def _parse_values(name: str, listed: Any) -> tuple[Value, ...]:
    if isinstance(listed, str | Mapping) or not isinstance(listed, Iterable):
        raise TunerError(f"parameter {name} needs a list of values, not {listed!r}")
    values = [check_value(name, value) for value in islice(listed, MAX_VALUES + 1)]
    if not values:
        raise TunerError(f"the space is empty: parameter {name} has no values")
    if len(values) > MAX_VALUES:
        raise TunerError(f"parameter {name} has more than {MAX_VALUES} values")
    kept: dict[Value, Value] = {}
    for value in values:
        # Optuna's choices and a rule's comparisons cannot tell them apart either.
        if repr(first := kept.setdefault(value, value)) != repr(value):
            warnings.warn(
                f"parameter {name} lists the equal values {first} and {value}; only {first} is tried", stacklevel=2
            )
    return tuple(kept)
