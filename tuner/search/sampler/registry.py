"""The samplers that `--sampler` can name."""

from collections.abc import Sequence

from tuner.bench.interface import Problem
from tuner.core.errors import TunerError, choices
from tuner.search.strategy import Strategy

_OPTUNA = {"tpe": "TPESampler", "random": "RandomSampler", "nsgaii": "NSGAIISampler"}
SAMPLERS = ("surrogate", *_OPTUNA, "exhaustive")


def check_sampler(name: str) -> None:
    if name not in SAMPLERS:
        raise TunerError(f"unknown sampler {name!r}; {choices(name, SAMPLERS)}")


def make_strategy(name: str, problems: Sequence[Problem], seed: int) -> Strategy:
    """A strategy for one kernel's problems. Each is imported only when chosen, to keep start-up short."""
    check_sampler(name)
    seed %= 2**64  # numpy refuses negative seeds
    if name == "exhaustive":
        from tuner.search.sampler.exhaustive import Exhaustive

        return Exhaustive(problems, seed)
    if name in _OPTUNA:
        from tuner.search.sampler.studies import Studies

        return Studies(_OPTUNA[name], problems, seed)
    from tuner.search.sampler.slow_compile import Rationed

    return Rationed(problems, seed)
