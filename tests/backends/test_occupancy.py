"""The card is simulated here. `tests/gpu` asks a real driver."""

from types import SimpleNamespace

import pytest
from triton.compiler import CompiledKernel

from tuner.backends import occupancy


def resident_blocks(registers, threads, shared):
    """The limits of an H100's multiprocessor."""
    by_registers = 4 * (16384 // (-(-registers // 8) * 256)) // (threads // 32)
    return min(32, 2048 // threads, by_registers, 233472 // (-(-shared // 128) * 128 + 1024))


def loaded(registers, warps, shared, ran):
    kernel = CompiledKernel.__new__(CompiledKernel)
    metadata = SimpleNamespace(num_warps=warps, num_ctas=1, shared=shared)
    vars(kernel).update(name="k", metadata=metadata, function=registers, n_regs=registers, n_spills=3, module=None)
    kernel._run = lambda *args: ran.append(args)
    return kernel


@pytest.mark.parametrize(
    ("registers", "warps", "shared", "expected"),
    [
        (32, 4, 0, (16, "warps", 1.0, 0.25)),
        (32, 1, 0, (32, "blocks", 0.5, 0.125)),
        (255, 4, 1024, (2, "registers", 0.125, 2.0)),
        (90, 8, 196608, (1, "shared memory", 0.125, 4.0)),
    ],
)
def test_a_launch_is_described_once_and_still_runs(monkeypatch, registers, warps, shared, expected):
    monkeypatch.setattr(occupancy, "_resident_blocks", resident_blocks)
    monkeypatch.setattr(occupancy, "_attribute", {16: 132, 39: 2048, 106: 32}.get)
    kernel, before = loaded(registers, warps, shared, ran := []), CompiledKernel.run
    (launch,) = occupancy.launches_of(lambda: [kernel.run(132, y, 2, "stream") for y in (2, 2, 0)])
    assert (launch.blocks_per_sm, launch.limited_by, launch.occupancy, launch.waves) == expected
    assert (launch.registers, launch.spills, launch.shared_bytes, launch.blocks) == (registers, 3, shared, 528)
    assert len(ran) == 3 and ran[0] == (132, 2, 2, "stream") and CompiledKernel.run is before
