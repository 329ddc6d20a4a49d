"""The local bench with real workers: on the card if there is one, and else on the interpreter."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tuner.bench.cards import choose_card
from tuner.bench.interface import Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.loop_thread import LoopThread
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import load_workload
from tuner.core.measurement import GATE_VERSION, Measurement, Trial
from tuner.workload.plan import Job

TEMPLATES = Path(__file__).parents[1] / "templates"
CONFIGS = [{"BLOCK": 64}, {"BLOCK": 128}]


@pytest.fixture(scope="module")
def pool():
    with WorkerPool(choose_card("auto")) as started:
        yield started


def open_bench(pool, target):
    workload = load_workload(pool, Job(f"{TEMPLATES}/{target}"))
    return LocalBench(pool, workload.description), workload.tasks[0]


def test_rejections_of_an_older_gate_are_tried_again_and_its_timings_are_kept(pool):
    bench, task = open_bench(pool, "faulty.py:hostile")
    for fault in ("none", "wrong", "uncompilable", "exits"):
        config = {"FAULT": fault, "BLOCK": 256}
        for verdict in (bench.trial(task, config).result(), bench.check(task, config).result()):
            verdict = replace(verdict, doubtful=False)
            assert verdict.gate_version == GATE_VERSION
            assert bench.trusts(Trial(task, config, verdict))
            released = Measurement(verdict.status, verdict.reason, verdict.latency_us)
            assert bench.trusts(Trial(task, config, released)) == (fault == "none")


def assert_only_the_baseline_fails(pool, name, cause):
    bench, task = open_bench(pool, f"awkward.py:{name}")
    for _ in range(2):
        race = bench.race(task, CONFIGS, 2, baseline=True).result()
        assert ([len(samples) for samples in race.samples], race.failures, race.baseline) == ([2, 2], {}, [])
        assert race.baseline_error.startswith("the baseline failed: ") and cause in race.baseline_error
    assert bench.race(task, CONFIGS, 1, baseline=False).result().baseline_error is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "'no_such_method' (awkward.py, line"),
        ("raises_later", "ZeroDivisionError"),
        ("crashes", "SIGSEGV"),
        ("faults", "Error"),  # on a card, it breaks the CUDA context
    ],
)
def test_a_broken_baseline_is_named_and_no_config_is_blamed(pool, name, cause):
    assert_only_the_baseline_fails(pool, name, cause)


def test_a_baseline_that_hangs_is_given_up():
    with WorkerPool(choose_card("cpu"), 0.5) as impatient:
        assert_only_the_baseline_fails(impatient, "hangs", "ran for more than 0.5 s (--timeout)")


def test_a_reference_that_uses_autograd_is_the_baseline(pool):
    bench, task = open_bench(pool, "awkward.py:autograd")
    race = bench.race(task, CONFIGS, 3, baseline=True).result()
    assert (len(race.baseline), race.baseline_error) == (3, None)
    assert bench.trial(task, CONFIGS[0]).result().ok


def test_a_far_slower_reference_does_not_race_and_its_full_gate_is_foreseen(pool):
    bench, task = open_bench(pool, "awkward.py:slow_reference")
    for _ in range(3):
        race = bench.race(task, CONFIGS, 8, baseline=True).result()
        assert ([len(samples) for samples in race.samples], race.baseline) == ([8, 8], [])
        assert "times slower than the kernel" in race.baseline_error
    assert bench.check_seconds() > 1
    bench, task = open_bench(pool, "awkward.py:slow_baseline")  # the user chose this one
    assert len(bench.race(task, CONFIGS, 1, baseline=True).result().baseline) == 1


@pytest.mark.parametrize("name", ["helped", "helped_with_reset"])
def test_a_helper_kernel_may_keep_its_autotuner(pool, name):
    bench, task = open_bench(pool, f"awkward.py:{name}")
    trials = [bench.trial(task, config).result() for config in CONFIGS]
    assert [(trial.status, trial.reason) for trial in trials] == [("ok", None)] * 2
    assert all(trial.binary for trial in trials) == pool.on_card  # the others' kernels are still compiled ahead
    assert bench.check(task, CONFIGS[1]).result().reason is None


def test_an_autotuner_on_the_tuned_kernel_is_the_templates_mistake(pool):
    bench, task = open_bench(pool, "awkward.py:conflicting")
    for future in (bench.trial(task, CONFIGS[0]), bench.check(task, CONFIGS[1])):
        with pytest.raises(Unmeasurable, match=r"_add still has @triton\.autotune, which sets BLOCK.*Remove") as raised:
            future.result()
        assert raised.value.mistake


@pytest.mark.parametrize("interval", [0.005, 0.000249, 0.0123])
def test_the_switch_interval_returns_when_the_last_loop_closes(interval):
    original = sys.getswitchinterval()
    sys.setswitchinterval(interval)
    before = sys.getswitchinterval()
    first, second = LoopThread(), LoopThread()
    first.close()
    meanwhile = sys.getswitchinterval()
    second.close()
    after = sys.getswitchinterval()
    sys.setswitchinterval(original + 1e-7)
    assert meanwhile < before == after
