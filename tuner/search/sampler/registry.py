"""The samplers that `--sampler` can name. Optuna is imported only when one is made, to keep start-up short."""

from typing import TYPE_CHECKING

from tuner.core.errors import TunerError, choices

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

SAMPLERS = ("surrogate", "tpe", "random", "nsgaii", "exhaustive")


def check_sampler(sampler: object) -> None:
    if not isinstance(sampler, str):
        from optuna.samplers import BaseSampler

        if not isinstance(sampler, BaseSampler):
            raise TunerError(f"a sampler is a name or an instance of optuna.samplers.BaseSampler, not {sampler!r:.80}")
    elif sampler not in SAMPLERS:
        raise TunerError(f"unknown sampler {sampler!r}; {choices(sampler, SAMPLERS)}")


def make_sampler(sampler: "str | BaseSampler", seed: int) -> "BaseSampler":
    """The sampler of that name. An instance is returned as it is, with its own seed."""
    from optuna.samplers import NSGAIISampler, RandomSampler, TPESampler

    from tuner.search.sampler.exhaustive import ExhaustiveSampler
    from tuner.search.sampler.optuna_sampler import SurrogateSampler

    check_sampler(sampler)
    classes = dict(
        zip(SAMPLERS, (SurrogateSampler, TPESampler, RandomSampler, NSGAIISampler, ExhaustiveSampler), strict=True)
    )
    return classes[sampler](seed=seed % 2**32) if isinstance(sampler, str) else sampler
