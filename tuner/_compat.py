"""Keeps pickles of earlier releases loading, although the classes that they name have moved or gone."""

import sys
from types import ModuleType
from typing import Any

# A `SurrogateSampler` was pickled with its fitted model. That is only a cache of the study's trials, so it is dropped.
_OLD_MODEL = {
    "optuna_sampler": ["_Fit"],
    "covariance": ["Covariance", "_Setting"],
    "encoding": ["Column", "Encoding", "_Parameter"],
    "history": ["History", "Record", "Table"],
    "model": ["Model"],
    "trends": ["FailureTrend"],
}


class _Dropped:
    """Takes the place of an object that a pickle holds and nothing reads."""


def accept_old_sampler_pickles() -> None:
    """Called on import of the sampler's module, which a pickle names before any of the old classes."""
    for short, classes in _OLD_MODEL.items():
        name = f"tuner.search.sampler.{short}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(dict.fromkeys(classes, _Dropped))


def sampler_state(pickled: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a `SurrogateSampler` of any release, as they are now."""
    return {"_attached": {}} | {name: value for name, value in pickled.items() if name != "_fit"}
