"""With no quota, compiles and trials go where they promise most over all tasks."""

from types import SimpleNamespace

import numpy as np

from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task
from tuner.search.sampler.allocation import Candidates
from tuner.search.sampler.compiles import Compiles


def offer(compiles, gains, costs=None):
    """A task whose forecast has these gains, by the value of the only parameter."""
    return SimpleNamespace(
        configs=[{"a": a} for a in gains],
        gains=np.array(list(gains.values())),
        binaries=compiles.numbers([(a,) for a in gains]),
        costs=np.array(costs or [1.0] * len(gains)),
    )


def config_at(candidates, place):
    queue, own = candidates.locate(place)
    return queue, queue.configs[own]["a"]


def test_a_binary_that_serves_several_tasks_is_compiled_first_for_the_one_that_wants_it_most():
    compiles = Compiles(["a"])
    queues = [offer(compiles, gains) for gains in ({1: 0.05, 2: 0.03}, {3: 0.01, 2: 0.04}, {2: 0.03})]
    candidates = Candidates(queues, compiles)
    queue, a = config_at(candidates, candidates.best_to_compile())
    assert queue is queues[1]
    assert a == 2
    compiles.start({"a": 2})
    assert config_at(candidates, candidates.best_to_compile())[1] == 1


def test_of_two_equal_binaries_the_quicker_compiles_first():
    compiles = Compiles(["a"])
    candidates = Candidates([offer(compiles, {1: 0.02, 2: 0.02}, [3.0, 1.0])], compiles)
    assert config_at(candidates, candidates.best_to_compile())[1] == 2


def test_a_compiled_config_runs_only_if_it_promises_enough():
    compiles = Compiles(["a"])
    candidates = Candidates([offer(compiles, {1: 0.5, 2: 0.02})], compiles)
    compiles.start({"a": 2})
    assert candidates.best_compiled(0.01, compiling=False) is None
    assert candidates.best_compiled(0.01, compiling=True) == 1
    compiles.finish(Trial(Task("k", "card", "float32", {}), {"a": 2}, Measurement("ok", latency_us=1.0)))
    assert candidates.best_compiled(0.01, compiling=False) == 1
    assert candidates.best_compiled(0.03, compiling=False) is None
