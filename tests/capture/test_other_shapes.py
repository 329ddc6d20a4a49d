"""Launches and calls that have no pin of their own."""

import json
import random
import sys
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tuner.api.pin_writer import PinWriter
from tuner.bench.interface import Problem
from tuner.capture.pin.files import revert_pin, store_folder
from tuner.capture.pin.nearby import Evidence
from tuner.capture.replay.template import Captured
from tuner.core.domain import RuleDomain
from tuner.core.gpu import INTERPRETER
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import read_capture
from tuner.gate.case import Case
from tuner.search.task_state import TaskState

RAGGED = (101, 250, 397)
timed = []


def clock(call, quantiles):
    timed.append(call())
    return [1.0] * 3


def autotuned(kernel, blocks=(16, 32), **options):
    return triton.autotune([triton.Config({"BLOCK": b}) for b in blocks], ["n"], do_bench=clock, **options)(kernel)


@triton.jit
def masked(x, y, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 2):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, FACTOR * tl.load(x + at, at < n), at < n)


@triton.jit
def unmasked(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))


@triton.jit
def masked_unless_even(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < n) | (n % 32 == 0)
    tl.store(y + at, 2 * tl.load(x + at, inside), inside)


@triton.jit
def whole_row(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def add_up(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(y + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def adds_if_wide(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    before = tl.load(y + at, at < n) if BLOCK > 16 else 0
    tl.store(y + at, before + 2 * tl.load(x + at, at < n), at < n)


def block_at(kernel, n, dtype=torch.float32, step=1, **constants):
    """Launches it, checks its results and the memory after them, and gives the block that ran."""
    x, y = torch.randn(n * step + 512).to(dtype), torch.full((n + 512,), 7.0, dtype=dtype)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x[: n * step : step], y[:n], n, **constants)
    assert torch.equal(y[:n], constants.get("FACTOR", 2) * x[:n])
    assert (y[n:] == 7).all()
    return kernel.best_config.kwargs["BLOCK"]


def tune(bench, kernel, winners, fastest=None, stored=()):
    """Stores pins as a search does whose winners have these changes. Every verdict is the real gate's.

    Returns the trials that the search would add to those `stored`.
    """
    template, states, results = Captured(bench.folder, kernel.name).template, [], []

    def trial(task, config):
        case = Case(template, task.shape, torch.float32, torch.device("cpu"), 0)
        verdict = case.check(partial(template.function, config=config))
        done, latency = Future(), 1.0 if fastest and fastest.items() <= config.items() else 2.0
        done.set_result(Measurement("ok", latency_us=latency) if verdict.ok else verdict)
        return done

    launches = sorted(kernel.recorded, key=lambda launch: launch.sizes)
    for launch, changes in zip(launches, winners if type(winners) is list else [winners] * len(launches), strict=True):
        task, own = Task(kernel.name, INTERPRETER.name, launch.dtype, launch.shape), launch.recording
        first = [] if launch.call else own.authors
        state = TaskState(Problem(task, RuleDomain(template.space, launch.shape), own.default, first))
        for config in (own.default, *first, winner := own.default | changes):
            state.add(config, trial(task, config).result())
        assert winner in [each.config for each in state.ranked()]
        state.conclude(result := Result(task, "ok", winner))
        states.append(state)
        results.append(result)
    origin = Origin(kernel.identity, str(bench.folder), kernel.source, "", "cpu", "interpreter", "", "", "")
    writer = PinWriter(SimpleNamespace(origin=origin, name=kernel.name), states, pytest.fail)
    for result in results:
        writer.save(result)
    measuring = SimpleNamespace(trial=trial, trusts=lambda trial: True)
    return writer.add_evidence(measuring, results, lambda is_wanted: [t for t in stored if is_wanted(t.task)])


def tuned(bench, make, lengths, winners, fastest=None):
    (kernel,) = bench.capture(lambda: [block_at(make(), n) for n in lengths]).values()
    tune(bench, kernel, winners, fastest)
    timed.clear()
    return kernel


def blocks_at(bench, kernel, lengths, **options):
    blocks = []
    bench.run(lambda: blocks.extend(block_at(kernel, n) for n in lengths), **options)
    return blocks


def test_a_winner_serves_lengths_between_ragged_ones_and_the_author_s_fastest_serves_the_rest(bench):
    make = partial(autotuned, masked)
    tuned(bench, make, RAGGED, {"BLOCK": 64}, {"BLOCK": 32})
    assert blocks_at(bench, make(), [101, 102, 333, 256, 100, 398, 1]) == [64, 64, 64, 64, 32, 32, 32]
    kernel, others = make(), [{"dtype": torch.float16}, {"step": 2}, {"FACTOR": 3}]
    blocks = []
    bench.run(lambda: blocks.extend(block_at(kernel, 201, **other) for other in others))
    assert (blocks, timed) == ([32, 32, 32], [])
    assert blocks_at(bench, make(), [101, 102], exact=True) == [64, 16]
    assert timed


@pytest.mark.parametrize(
    ("kernel", "blocks", "lengths", "winners", "new", "served"),
    [
        (masked, (16, 32), (101, 397), 64, 201, 16),  # too few shapes
        (masked, (16, 32), (100, 200, 300), 64, 151, 16),  # less aligned than any
        (unmasked, (16, 32), (128, 192, 512), 64, 160, 16),
        (unmasked, (16, 32), (128, 160, 512, 640), [64, 16, 64, 64], 544, 16),  # it failed at one
        (masked_unless_even, (16, 32), RAGGED, 64, 224, 16),
        (whole_row, (512, 1024), (101, 150, 211), 256, 301, 512),
        (whole_row, (512, 1024), (101, 150, 211), 256, 177, 256),
    ],
)
def test_a_winner_that_may_be_wrong_at_another_length_does_not_run_there(
    bench, kernel, blocks, lengths, winners, new, served
):
    make = partial(autotuned, kernel, blocks)
    tuned(bench, make, lengths, [{"BLOCK": b} for b in winners] if type(winners) is list else {"BLOCK": winners})
    assert (blocks_at(bench, make(), [new]), timed) == ([served], [])


@triton.jit
def skips_one_if_wide(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < n) & ((at > 0) | (n // 20 != 7) | (BLOCK < 64))
    tl.store(y + at, 2 * tl.load(x + at, inside), inside)


def test_a_later_search_withdraws_the_evidence_of_a_winner_that_is_wrong_at_its_shape(bench):
    make = partial(autotuned, skips_one_if_wide)

    def search(lengths, winner, stored=()):
        (kernel,) = bench.capture(lambda: [block_at(make(), n) for n in lengths]).values()
        return tune(bench, kernel, {"BLOCK": winner}, {"BLOCK": 32}, stored)

    assert search(RAGGED, 64) == []
    wrong = search([159], 32)
    assert [(trial.task.shape["n"], trial.config["BLOCK"]) for trial in wrong] == [(159, 64)]
    assert blocks_at(bench, make(), [101, 102, 333]) == [64, 32, 32]
    search(RAGGED, 64, wrong)
    assert blocks_at(bench, make(), [101, 102, 333]) == [64, 32, 32]


def test_a_winner_has_no_evidence_if_its_block_was_wrong_at_a_shape_that_has_no_pin(bench):
    make = partial(autotuned, skips_one_if_wide)
    (kernel,) = bench.capture(lambda: [block_at(make(), n) for n in RAGGED]).values()
    task = Task(kernel.name, INTERPRETER.name, "float32", {"n": 159, "id": "other"})
    config = kernel.recorded[0].recording.default | {"BLOCK": 64, "num_warps": 16}
    tune(bench, kernel, {"BLOCK": 64}, {"BLOCK": 32}, [Trial(task, config, Measurement("wrong", "why"))])
    assert blocks_at(bench, make(), [101, 159]) == [64, 32]


def test_a_pass_is_kept_where_other_launch_options_of_its_block_were_wrong(bench):
    make = partial(autotuned, masked)
    (kernel,) = bench.capture(lambda: [block_at(make(), n) for n in RAGGED]).values()
    launch = next(each for each in kernel.recorded if each.shape["n"] == 250)
    task = Task(kernel.name, INTERPRETER.name, "float32", launch.shape)
    wrong = Trial(task, launch.recording.default | {"BLOCK": 64, "num_warps": 16}, Measurement("wrong", "why"))
    (kept,) = tune(bench, kernel, [{"BLOCK": 64}, {}, {}], {"BLOCK": 32}, [wrong])
    assert (kept.task, kept.config["BLOCK"], kept.measurement.ok) == (task, 64, True)


def test_a_later_search_adds_to_the_evidence_of_a_winner_that_passes_at_its_shape(bench):
    make = partial(autotuned, masked)
    tuned(bench, make, RAGGED, {"BLOCK": 64}, {"BLOCK": 32})
    assert blocks_at(bench, make(), [401]) == [32]
    tuned(bench, make, [901], {"BLOCK": 32}, {"BLOCK": 32})
    assert blocks_at(bench, make(), [401]) == [64]


def test_the_pruner_has_the_last_word(bench):
    def prune(configs, named, **_):
        return [each for each in configs if named["n"] % 7 or each.kwargs["BLOCK"] <= 16]

    make = partial(autotuned, masked, (8, 16, 32), prune_configs_by={"early_config_prune": prune})
    tuned(bench, make, RAGGED, {"BLOCK": 64}, {"BLOCK": 32})
    assert (blocks_at(bench, make(), [201, 203]), timed) == ([64, 8], [])


def test_a_winner_does_not_run_where_the_pruner_drops_the_configs_whose_hook_it_needs(bench):
    def prune(configs, named, **_):
        return [each for each in configs if named["n"] % 7 or each.kwargs["BLOCK"] != 32]

    def zero(named):
        named["y"].zero_()

    def make():
        configs = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32}, pre_hook=zero)]
        return triton.autotune(configs, ["n"], {"early_config_prune": prune}, do_bench=clock)(adds_if_wide)

    tuned(bench, make, RAGGED, {"BLOCK": 64})
    assert blocks_at(bench, make(), [201, 203]) == [64, 16]


def test_sizes_that_were_always_equal_are_no_evidence_for_unequal_ones():
    evidence = Evidence({}, [[n, n] for n in RAGGED])
    assert [evidence.covers([201, keys], [(64, 32)]) for keys in (201, 233)] == [True, False]
    assert evidence.covers([201, 233], [])  # only launch options differ


def test_a_sum_is_zeroed_where_tuning_would_have_zeroed_it(bench):
    make = partial(autotuned, add_up, reset_to_zero=["y"])
    tuned(bench, make, RAGGED, {"BLOCK": 64})
    assert (blocks_at(bench, make(), [201, 500]), timed) == ([64, 16], [])  # each finds 7 in `y`


def test_evidence_holds_only_for_the_config_that_it_names(bench):
    make = partial(autotuned, masked)
    kernel = tuned(bench, make, RAGGED, {"BLOCK": 64})
    (middle,) = (each.shape["id"] for each in kernel.recorded if each.shape["n"] == 250)
    revert_pin(kernel.name, kernel.source, INTERPRETER.name, middle)
    assert blocks_at(bench, make(), [250, 251, 391]) == [16, 16, 64]
    (path,) = store_folder().glob("*/*.json")
    content = json.loads(path.read_text())
    for damage in ({"config": {"BLOCK": 128}}, {"nearby": 1}, {"nearby": {"authors": [[]]}}):
        path.write_text(json.dumps(content | {"entries": [entry | damage for entry in content["entries"]]}))
        assert blocks_at(bench, make(), [391])[0] in (16, 32)
    assert not timed


def test_no_evidence_covers_a_length_at_which_a_kernel_with_a_hidden_limit_fails():
    rng, covered = random.Random(0), 0
    for _ in range(4000):
        theirs, ours, most = rng.choice([16, 32]), rng.choice([64, 128]), rng.randrange(100, 900)
        holds = rng.choice(
            [
                lambda m, n, ours=ours: n % ours == 0,
                lambda m, n, ours=ours: n % (ours // 4) == 0,
                lambda m, n, ours=ours: n % (2 * ours) == 0,
                lambda m, n, ours=ours, theirs=theirs: n % theirs or n % ours == 0,
                lambda m, n, most=most: m * n <= 4 * most,
                lambda m, n, most=most: n >= most,
            ]
        )
        *seen, new = ([rng.randrange(1, 9), rng.randrange(1, 17) * rng.choice([16, 64, 61])] for _ in range(9))
        if Evidence({}, [each for each in seen if holds(*each)]).covers(new, [(ours, theirs)]):
            covered += 1
            assert holds(*new)
    assert covered > 300


inner = None  # a fresh autotuner for each run of a program
launched = []


def host(x):
    BLOCK = 32
    y = torch.empty_like(x)
    if len(x) % 100 == 60:
        whole_row[(1,)](x, y, len(x), BLOCK=16 * BLOCK)
    else:
        masked[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK=BLOCK)
    inner[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](y, z := torch.empty_like(y), len(x))
    return z


def test_a_host_function_takes_a_winner_once_it_has_made_the_same_launches(bench, monkeypatch):
    def program(*lengths):
        monkeypatch.setitem(globals(), "inner", autotuned(masked_unless_even))
        for x in map(torch.randn, lengths):
            assert torch.equal(host(x), 4 * x)

    tune(bench, bench.capture(partial(program, *RAGGED), launches_only=False)["host"], {"BLOCK": 8})
    timed.clear()
    for kernel in (masked, whole_row):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *args, **kwargs: launched.append(kwargs["BLOCK"])])
    bench.run(partial(program, 201, 201, 260, 260, 501, 501))
    assert (launched, timed) == ([32, 8, 512, 512, 32, 32], [])


def test_a_pruner_has_the_last_word_inside_a_host_function_s_winner(bench, monkeypatch):
    def prune(configs, named, **_):
        return [each for each in configs if named["n"] % 7 or each.kwargs["BLOCK"] == 32]

    def program(*lengths):
        pruning = autotuned(masked_unless_even, prune_configs_by={"early_config_prune": prune})
        monkeypatch.setitem(globals(), "inner", pruning)
        for x in map(torch.randn, lengths):
            assert torch.equal(host(x), 4 * x)
            blocks.append(inner.best_config.kwargs["BLOCK"])

    blocks = []
    tune(bench, bench.capture(partial(program, *RAGGED), launches_only=False)["host"], {"masked.num_warps": 2})
    timed.clear()
    bench.run(partial(program, 201, 201, 203, 203))
    assert (blocks[3:], timed) == ([16, 16, 32, 32], [])


def branching(x):
    BLOCK = 32
    masked[(triton.cdiv(len(x), BLOCK),)](x, y := torch.empty_like(x), len(x), BLOCK=BLOCK)
    if len(x) > 110:
        inner[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](y, torch.empty_like(y), len(x))
    return y


def test_no_autotuner_runs_in_a_branch_that_only_a_farther_call_took(bench, monkeypatch):
    def program(*lengths):
        monkeypatch.setitem(globals(), "inner", autotuned(masked_unless_even))
        for x in map(torch.randn, lengths):
            branching(x)

    tune(bench, bench.capture(partial(program, 101, 250), launches_only=False)["branching"], {})
    (path,) = store_folder().glob("*/*.json")
    content = json.loads(path.read_text())
    no_gain = [entry | {"latency_us": 1.0, "default_us": 1.0} for entry in content["entries"]]
    path.write_text(json.dumps(content | {"entries": no_gain}))
    timed.clear()
    assert bench.run(partial(program, 111)) == {"shapes that were not tuned": 3}
    assert bench.run(partial(program, 101, 250)) == {"hit": 2}
    assert not timed


def test_the_commands_serve_name_count_and_record_other_lengths(cli, python, tmp_path):
    program = [sys.executable, Path(__file__).parent / "programs" / "lengths.py"]
    run = partial(cli, TRITON_INTERPRET="1")
    run("capture", "-o", tmp_path / "a.capture", "--", *program, 601, 800, 1003)
    (tmp_path / "a.capture" / "double.toml").write_text("[values]\nBLOCK = [512]\nnum_warps = [4]\nmaxnreg = [64]\n")
    cli("search", tmp_path / "a.capture", "--gpu", "cpu", "--exhaustive")
    cli("export", tmp_path / "a.capture", "-o", tmp_path / "pins")
    elsewhere = {"TUNER_CONFIG_DIR": str(tmp_path / "pins"), "TUNER_STORE": str(tmp_path / "none")}

    done = run("run", "--", *program, 800, 951, 1100, **elsewhere)
    blocks, timings, pinned, missed = json.loads(done.stdout)
    assert (blocks[:2], blocks[2] in (16, 32), timings, pinned, missed) == ([512, 512], True, 0, 1, 2)
    assert "    size=951,n=951: 1 launch, with the winner of size=1003,n=1003\n" in done.stderr
    assert "    size=1100,n=1100: 1 launch, with the author's config of size=1003,n=1003\n" in done.stderr

    pin = f"import tuner; tuner.pin(exact=True, misses={str(tmp_path / 'b.capture')!r})"
    done = python(program[1], 800, 951, PRELUDE=pin, TRITON_INTERPRET="1")
    assert (json.loads(done.stdout), "Recorded 1 missed shape." in done.stderr) == ([[512, 16], 2, 1, 1], True)
    (kernel,) = read_capture(tmp_path / "b.capture").kernels
    assert [(each.shape["n"], each.recording.default["BLOCK"]) for each in kernel.launches] == [(951, 16)]
    assert not list(tmp_path.glob(".*partial"))
