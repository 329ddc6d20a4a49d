"""A seed that changes at every step makes no new shape."""

from itertools import count

import pytest
import torch
import triton
import triton.language as tl

from tuner.capture import triton_sites
from tuner.capture.launch_key import LaunchKeys, Role
from tuner.capture.seeds import seeds_of
from tuner.workload.capture_target import capture_jobs

N = 100
BLOCKS = []  # of each launch of `dropout`


@triton.jit
def dropout(x, y, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.where(tl.rand(seed, at) > 0.5, tl.load(x + at, at < n), 0.0), at < n)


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


@pytest.mark.parametrize(
    ("kernel", "seeds"),
    [
        (dropout, {"seed"}),
        (through_a_helper, {"key", "start"}),
        (also_an_address, {"seed"}),
        (also_a_bound, set()),
        (loads_its_seed, set()),
        (has_its_own_rand, set()),
    ],
)
def test_a_seed_goes_to_the_generator_and_nowhere_else(kernel, seeds):
    assert seeds_of(kernel) == seeds


def steps(seeds, key="n"):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
    kernel, x = triton.autotune(configs, [key], do_bench=lambda call, quantiles: [1.0] * 3)(dropout), torch.ones(N)
    results = [torch.empty(N) for _ in seeds]
    for seed, y in zip(seeds, results, strict=True):
        kernel[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](x, y, N, seed)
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


def test_a_pin_whose_id_holds_its_seed_still_serves(bench):
    with pytest.MonkeyPatch.context() as first_release:
        first_release.setattr(triton_sites, "seeds_of", lambda kernel: frozenset())
        (kernel,) = bench.capture(lambda: steps([7])).values()
    assert kernel.launches[0].shape["seed"] == 7
    bench.pin(kernel, BLOCK=128)
    assert bench.run(lambda: steps([7, 7])) == {"hit": 2}


def seeded(x, seed):
    y, width = torch.empty_like(x), 16
    dropout[(triton.cdiv(len(x), width),)](x, y, len(x), seed, BLOCK=width)
    return y


@pytest.mark.parametrize(("repeats", "searched"), [(1, {"dropout": 1}), (2, {"dropout": 1, "seeded": 8})])
def test_calls_that_never_recur_are_searched_by_their_launch_alone(bench, repeats, searched):
    seeds = count(2 * repeats)
    bench.capture(
        lambda: [seeded(torch.ones(N), next(seeds) // repeats) for _ in range(8 * repeats)], launches_only=False
    )
    jobs = capture_jobs(bench.folder, None, "cpu", [], [], False)
    assert {job.target.rpartition(":")[2]: len(job.requests) for job in jobs} == searched
