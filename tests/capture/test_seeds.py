"""A seed that changes at every step makes no new shape."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tuner.capture import triton_sites
from tuner.capture.launch_key import LaunchKeys, Role
from tuner.capture.pin.files import stored_pins
from tuner.capture.pin.pinner import Pinner
from tuner.capture.seeds import seeds_of
from tuner.capture.site import NOT_TUNED

N = 100
DROPPED = tl.constexpr(0.5)
BLOCKS = []  # of each launch of `dropout`


@triton.jit
def dropout(x, y, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.where(tl.rand(seed, at) > DROPPED, tl.load(x + at, at < n), 0.0), at < n)


dropout.add_pre_run_hook(lambda *args, BLOCK, warmup=False, **kwargs: BLOCKS.append(BLOCK))


@triton.jit
def kept(key, start, at, limit):
    place = start + at[:, None]
    place += 4
    return tl.rand(seed=key, offset=place.to(tl.int32)) > limit


@triton.jit
def through_a_helper(y, key, start, limit, unused):
    at = tl.arange(0, 16)
    tl.store(y + at[:, None], kept(key + tl.program_id(0), start, at, limit=limit))


@triton.jit
def also_an_address(y, seed, start):
    at = start + tl.arange(0, 16)
    tl.store(y + at, tl.randn(seed, at))


@triton.jit
def also_a_bound(y, seed):
    for _ in range(seed):
        tl.store(y, tl.randint(seed, 0))


@triton.jit
def loads_its_seed(y, seeds, row):
    tl.store(y, tl.rand(tl.load(seeds + row), 0))


@triton.jit
def rand(pointer, offset):
    return tl.load(pointer + offset)


@triton.jit
def has_its_own_rand(y, offset):
    tl.store(y, rand(y, offset))


helpers = sys.modules[__name__]


@triton.jit
def through_a_module(y, key, start):
    wide: tl.int64 = tl.cast(key, tl.int64)
    tl.store(y, helpers.kept(wide, start, tl.arange(0, 1), 0.5))


@triton.jit
def is_given_its_helper(y, start, kept: tl.constexpr):
    tl.store(y, kept(start, 0, y, 0.5) + tl.rand(0, 0))


@pytest.mark.parametrize(
    ("kernel", "seeds"),
    [
        (dropout, {"seed"}),
        (through_a_helper, {"key", "start"}),
        (through_a_module, {"key", "start"}),
        (is_given_its_helper, set()),
        (also_an_address, {"seed"}),
        (also_a_bound, set()),
        (loads_its_seed, set()),
        (has_its_own_rand, set()),
    ],
)
def test_a_seed_goes_to_the_generator_and_nowhere_else(kernel, seeds):
    assert seeds_of(kernel) == seeds


def steps(seeds, key="n", n=N):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
    kernel, x = triton.autotune(configs, [key], do_bench=lambda call, quantiles: [1.0] * 3)(dropout), torch.ones(n)
    results = [torch.empty(n) for _ in seeds]
    for seed, y in zip(seeds, results, strict=True):
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, seed)
    return torch.stack(results)


def test_one_pin_serves_every_seed_and_each_keeps_its_own_numbers(bench):
    (kernel,) = bench.capture(lambda: steps(range(2, 14))).values()
    assert [launch.count for launch in kernel.launches] == [12]
    bench.pin(kernel, BLOCK=128)
    expected, found = steps([101, 102, 103]), []
    BLOCKS.clear()
    assert bench.run(lambda: found.append(steps([101, 102, 103]))) == {"hit": 3}
    assert set(BLOCKS) == {128} and torch.equal(found[0], expected) and not torch.equal(*expected[:2])


def test_seeds_of_one_integer_type_share_a_key():
    keys = LaunchKeys(["seed"], lambda name: Role.DATUM)
    types = [(3, 2**31 - 1), (2**31 + 1, 2**40 + 1, 2**63 - 1), (2**63 + 1, 2**64 - 1)]
    found = [{keys((seed,), {}) for seed in seeds} for seeds in types]
    assert [*map(len, found)] == [1, 1, 1] and len(set.union(*found)) == 3


def test_a_seed_in_the_autotuners_key_counts(bench):
    (kernel,) = bench.capture(lambda: steps([2, 3], key="seed")).values()
    assert len(kernel.launches) == 2


def pin_as_the_first_release(bench, seeds):
    with pytest.MonkeyPatch.context() as first_release:
        first_release.setattr(triton_sites, "seeds_of", lambda kernel: frozenset())
        bench.pin(bench.capture(lambda: steps(seeds))["dropout"], BLOCK=128, num_warps=8)


def test_pins_whose_ids_hold_their_seeds_each_serve_their_own(bench):
    pin_as_the_first_release(bench, [7, 9])
    assert bench.run(lambda: steps([5, 7, 9, 7, 9])) == {NOT_TUNED: 1, "hit": 4}


def test_a_pin_for_any_seed_comes_first_and_is_not_looked_up_again(bench, monkeypatch):
    pin_as_the_first_release(bench, [7])
    bench.pin(bench.capture(lambda: steps([3]))["dropout"], BLOCK=64)
    decide, decisions = Pinner._decide, []
    monkeypatch.setattr(Pinner, "_decide", lambda *args: decisions.append(None) or decide(*args))
    BLOCKS.clear()
    assert bench.run(lambda: steps(range(2, 14))) == {"hit": 12}
    assert set(BLOCKS) == {64} and len(decisions) <= 2


def test_the_first_launch_of_a_shape_decides_for_all_seeds(bench):
    pin_as_the_first_release(bench, [7])
    bench.pin(bench.capture(lambda: steps([3], n=50))["dropout"], BLOCK=64)
    assert bench.run(lambda: steps([7, 5])) == {"hit": 2}


def test_a_new_capture_verifies_and_replaces_a_pin_whose_id_holds_its_seed(bench, cli):
    """The kernel reads a global, of which that id has no hash."""
    with pytest.MonkeyPatch.context() as first_release:
        first_release.setattr(triton_sites.PlainSite, "_other_values", lambda site, named: [])
        pin_as_the_first_release(bench, [7])
    (kernel,) = bench.capture(lambda: steps([7, 9])).values()
    assert "-" in kernel.launches[0].seeded_id
    assert "1 of 1 entries hold" in cli("verify", bench.folder, "--gpu", "cpu").stderr
    cli("search", bench.folder, "--gpu", "cpu", "--trials", 2)
    assert [*stored_pins(kernel.name, kernel.source, "cpu-interpreter").configs] == [kernel.launches[0].shape["id"]]


def test_captures_with_other_seeds_have_one_shape(bench):
    first, second = (bench.capture(partial(steps, [seed]))["dropout"].launches[0] for seed in (7, 9))
    assert first.shape == second.shape and first.shape["seed"] == "any"
    assert (first.family, first.sizes) == (second.family, second.sizes)


@triton.jit
def noise(y, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 1 + tl.rand(seed, n + at))


def written(*counts):
    kernel, found = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], [])(noise), []
    for n in counts:
        kernel[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](y := torch.zeros(256), n, 7)
        found.append(int(y.count_nonzero()))
    return found


def test_an_offset_that_sizes_the_grid_makes_a_new_shape(bench):
    assert seeds_of(noise) == {"n", "seed"}
    bench.pin(bench.capture(lambda: written(255))["noise"], BLOCK=8)
    found = []
    assert bench.run(lambda: found.extend(written(255, 255, 241, 95))) == {"hit": 2, NOT_TUNED: 2}
    assert found == [256, 256, 256, 96]  # the pin would write 248 of the third


def test_a_searched_and_exported_pin_serves_other_seeds(cli, tmp_path):
    program = f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nfrom test_seeds import steps\n"
    (tmp_path / "drop.py").write_text(program + "steps([*map(int, sys.argv[1:])])")
    command, settings = ("--", sys.executable, "drop.py"), {"TRITON_INTERPRET": "1"}
    cli("capture", "-o", "drop.capture", *command, 2, 3, 4, **settings)
    cli("search", "drop.capture", "--gpu", "cpu", "--trials", 3)
    cli("export", "drop.capture", "-o", "pins")
    elsewhere = {"TUNER_STORE": str(tmp_path / "empty"), "TUNER_CONFIG_DIR": str(tmp_path / "pins")}
    done = cli("run", *command, 5, 6, 7, **settings, **elsewhere)
    assert "1 pin hit, by 3 launches; 0 launches missed" in done.stderr
