"""Capturing and pinning give the numbers that the installed Triton's autotuner gives."""

import random
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner as triton_autotuner
from triton.runtime.interpreter import InterpretedFunction

from tuner.capture.launcher import Launcher


@triton.jit
def accumulate(x, total, launches, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, 0.0)) * scale)
    if tl.program_id(0) == 0:
        tl.atomic_add(launches, 1.0)


def once(call, quantiles):
    call()
    return [1.0] * 3


class Hooks:
    """An author's own way to zero `total` and to restore `launches`."""

    def zero_before(self, given, reset_only=False):
        given["total"].zero_()
        self.saved = given["launches"].clone()

    def save(self, given, reset_only=False):
        self.saved = given["launches"].clone()

    def restore(self, given, exception):
        given["launches"].copy_(self.saved)

    def zero_after(self, given, exception):
        given["total"].zero_()
        self.restore(given, exception)


def count_launch(given):
    given["launches"].add_(100)


def autotuned(rng):
    """Any autotuner whose benchmarks leave no trace of the kernel in its tensors, as a right program's is."""
    hooks, blocks = Hooks(), rng.choice([(16,), (16, 32), (16, 32, 64), (16, 32, 64)])
    options = rng.choice(
        [
            {"reset_to_zero": ["total"], "restore_value": ["launches"]},
            {"reset_to_zero": ["total", "launches"]},
            {"restore_value": ["total", "launches"]},
            {"pre_hook": hooks.zero_before, "post_hook": hooks.restore},
            {"pre_hook": hooks.save, "post_hook": hooks.zero_after},
        ]
    )
    pruning, kept = {}, rng.choice([0, 1, 2])
    if kept:
        pruning["early_config_prune"] = lambda configs, named, **_: configs[: kept + (named["n"] > 50)]
    if top_k := rng.choice([None, 1, 2, 0.7]):
        pruning |= {"perf_model": lambda BLOCK, **_: 1 / BLOCK, "top_k": top_k}
    configs = [triton.Config({"BLOCK": b}, pre_hook=count_launch if len(blocks) == 1 else None) for b in blocks]
    key = rng.choice([[], ["n"], ["scale"]])
    return triton.autotune(configs, key, prune_configs_by=pruning, do_bench=once, **options)(accumulate)


def run(kernel, calls):
    total, launches, history = torch.full((1,), 1000.0), torch.full((1,), 7.0), []
    for n, scale in calls:
        kernel[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](torch.ones(n), total, launches, n, scale)
        history.append((total.item(), launches.item()))
    return history


@pytest.mark.parametrize("seed", range(40))
def test_a_captured_or_pinned_program_computes_what_plain_triton_does(bench, seed):
    rng = random.Random(-seed - 1)
    calls = [(rng.choice([20, 40, 60]), rng.choice([1.0, 2.0])) for _ in range(5)]
    tuned, histories = rng.sample(calls, 2), []

    def program(calls=calls):
        histories.append(run(autotuned(random.Random(seed)), calls))

    program()
    bench.capture(program)
    (kernel,) = bench.capture(lambda: run(autotuned(random.Random(seed)), tuned)).values()
    bench.pin(kernel, BLOCK=128)
    assert bench.run(program)["hit"] >= 2
    assert histories[1:] == [histories[0]] * 2


def test_results_that_triton_has_on_disk_reset_nothing_and_a_pin_writes_none(bench, monkeypatch, tmp_path):
    # Triton keeps results only for compiled kernels, so the interpreter's are dressed as those.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(triton_autotuner, "JITFunction", InterpretedFunction)
    monkeypatch.setattr(triton_autotuner, "triton_key", lambda: "triton")
    driver = type("Driver", (), {"get_current_target": lambda: GPUTarget("cuda", 90, 32)})
    monkeypatch.setattr(triton_autotuner, "driver", type("Drivers", (), {"active": driver}))
    monkeypatch.setattr(accumulate, "cache_key", "accumulate", raising=False)
    totals = []

    def program(cached=True):
        configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
        kernel = triton.autotune(configs, ["n"], reset_to_zero=["total"], do_bench=once)(accumulate)
        kernel.cache_results = cached
        totals.append(run(kernel, [(20, 1.0)])[0][0])

    bench.pin(bench.capture(lambda: program(cached=False))["accumulate"], BLOCK=64)
    assert bench.run(program) == {"hit": 1}
    assert not list(tmp_path.glob("triton/*/*.autotune.json"))
    program()
    program()
    assert bench.run(program) == {"hit": 1}
    bench.capture(program)
    assert totals == [20, 20, 20, 1020, 1020, 1020]


@pytest.mark.parametrize(("winner", "nearest"), [(1024, 512), (16, 32), (256, 512)])
def test_another_shape_of_a_pinned_key_runs_the_nearest_config_of_the_author_s(bench, winner, nearest):
    def program(*sizes):
        kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 512, 64)], [])(accumulate)
        run(kernel, [(n, 1.0) for n in sizes])
        return kernel.best_config.kwargs["BLOCK"]

    bench.pin(bench.capture(lambda: program(20))["accumulate"], BLOCK=winner)
    blocks = []
    bench.run(lambda: blocks.extend([program(20), program(20, 30), program(20, 30, 20)]))
    assert blocks == [winner, nearest, winner]


@pytest.mark.parametrize(
    ("authors", "new", "hook"),
    [
        ([(32, 1, "small"), (512, 1, "large")], (1024, 1), "large"),
        ([(512, 1, "large"), (32, 1, "small")], (16, 1), "small"),
        ([(64, 1, None), (256, 2, "zero")], (64, 2), "zero"),
        ([(64, 1, None), (256, 2, "zero")], (64, 4), "zero"),
        ([(64, 1, None), (256, 2, "zero")], (64, 1), None),
        ([(64, 1, None), (256, 1, None), (256, 8, "zero")], (64, 8), "zero"),
        ([(64, 2, "zero"), (256, 2, "zero"), (256, 1, None)], (64, 1), None),
    ],
)
def test_a_new_config_gets_the_hook_that_its_values_call_for(authors, new, hook):
    configs = [triton.Config({"BLOCK": block, "SPLIT": split}, pre_hook=own) for block, split, own in authors]
    values = {"BLOCK": new[0], "SPLIT": new[1], "num_warps": 4, "num_stages": 3, "maxnreg": None}
    assert Launcher(accumulate, configs).triton_config(values).pre_hook == hook


def test_a_pin_launches_the_search_s_binary_with_the_arguments_that_triton_would_give_it(python):
    python(
        Path(__file__).parent / "programs" / "absent_card.py", PYTHONPATH=str(Path(__file__).parents[2] / "benchmarks")
    )
