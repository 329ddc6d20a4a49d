"""Compiles for sm_90 with no card, and checks that a pin gives the launcher what Triton's own dispatch gives it."""

import pickle
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from inductor_kernel import as_inductors
from stand_in_driver import activate, activate_inductor, now
from triton.runtime import jit

import tuner
from tuner.backends.pinned_launch import direct_launch
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.entry import definition_of
from tuner.capture.inductor_site import InductorSite
from tuner.capture.launcher import Launcher, Recipe
from tuner.capture.pickling import pickle_recipe
from tuner.capture.pin.files import save_pin
from tuner.capture.triton_sites import site_of
from tuner.core.gpu import INTERPRETER
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import CAPTURED

launches, dispatches = [], []
INDUCTORS = "a launch through Inductor's own launcher"


def launcher_of(source, metadata):
    def launcher(x, y, z, stream, function, packed, about, enter_hook, exit_hook, *args):
        launches.append((metadata.hash, x, y, z, stream, function, packed, *map(id_of, args)))

    return launcher


def id_of(value):
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


activate(launcher_of)
activate_inductor(lambda *args: launches.append((INDUCTORS,)))
plain_run, cache_key = jit.JITFunction.run, jit.compute_cache_key
jit.compute_cache_key = lambda *args: dispatches.append(None) or cache_key(*args)


@triton.jit
def fill(x, n, value, BLOCK: tl.constexpr, step=3):
    tl.store(x + n + step * tl.arange(0, BLOCK), value)


autotuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["n"])(fill)


def grid(meta):
    return meta["n"] // meta["BLOCK"], meta["step"]


def host(x, start, value):
    BLOCK = 16
    fill[(256 // BLOCK,)](x[int(start[0]) :], int(start[1]), value, BLOCK)


def store(site, config, args, kwargs):
    origin = Origin(f"{CAPTURED}{site.module}:{site.name}", "", site.source, "", "cpu", "", "", "", "")
    task = Task(site.name, INTERPRETER.name, "float32", site.shape(args, kwargs))
    save_pin(origin, Result(task, "ok", config), sys.exit)


def is_dispatched(pinned, *args, grid, **kwargs):
    """Runs it, and compares its launch with Triton's of these arguments."""
    before = len(dispatches)
    pinned()
    dispatched = len(dispatches) > before
    plain_run(fill, *args, grid=grid, warmup=False, **{"BLOCK": 64, "num_warps": 2} | kwargs)
    assert launches[-2] == launches[-1], launches[-2:]
    return dispatched


def launch(n=256, value=0.5):
    x = torch.empty(512)
    return is_dispatched(lambda: autotuned[grid](x, value=value, n=n), x, n, value, grid=grid)


def launch_plain(n):
    x = torch.empty(512)
    return is_dispatched(lambda: fill[(2, 3, 4)](x, n, 0.5, BLOCK=64), x, n, 0.5, grid=(2, 3, 4))


def call(offset, n):
    x = torch.empty(512)
    return is_dispatched(lambda: host(x, torch.tensor([offset, n]), 0.5), x[offset:], n, 0.5, grid=(4,))


x, winner = torch.empty(512), {"BLOCK": 64, "num_warps": 2}
store(site_of(autotuned, None), winner, (x,), {"value": 0.5, "n": 256, "grid": grid, "warmup": False})
store(site_of(fill, None), {"num_warps": 2}, (x, 32, 0.5), {"BLOCK": 64, "grid": (2, 3, 4), "warmup": False})
store(CallSite(host, definition_of(host)), winner, (x, torch.tensor([0, 0]), 0.5), {})
tuner.pin()

assert [launch(), launch(), launch(value=2.0), launch_plain(32), launch_plain(48)] == [True, False, False, True, False]
# The values in a tensor decide this call's specialisation.
calls = [call(0, 32), call(4, 48), call(1, 32), call(0, 1), call(5, 64), call(0, 1)]
assert calls == [True, False, True, True, False, False]
now.stream = 8
assert not launch()
now.device = 1
assert launch()
now.device = 0
for hooks in (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook):
    hooks.add(print)
    assert launch()
    hooks.remove(print)
    assert not launch()
fill.add_pre_run_hook(lambda *args, **kwargs: None)
assert launch()
assert not tuner.pin_report().launches_missed

replayed = pickle.loads(pickle_recipe(Recipe(Launcher(fill), (), {"grid": None}))[0])[0].launcher.kernel
assert replayed.run(x, 256, 0.5, grid=grid, warmup=True, **winner).hash == launches[-1][0]


def makes_kernel(key, **changes):
    """Launches as a pin of a kernel that Inductor generated does, and compares that with Triton's launch."""
    made, args, settings = [], (x, 256, 0.5), winner | {"step": 3} | changes
    route = direct_launch(lambda: made.append(None) or replayed, key, (4, 1, 1), args, settings)
    route(args, {"stream": now.stream})
    plain_run(replayed, *args, grid=(4,), warmup=False, **settings)
    assert launches[-2] == launches[-1], launches[-2:]
    return bool(made)


with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
    assert [makes_kernel(key) for key in ("a", "a", "b", None, None)] == [True, False, True, True, True]
    assert [makes_kernel("a", BLOCK=32), makes_kernel("a", BLOCK=32), makes_kernel("a")] == [True, False, False]
    (cubin,) = Path(triton.knobs.cache.dir).glob("*/*.cubin")
    cubin.unlink()
    assert makes_kernel("a", BLOCK=32)


@triton.jit
def ones(out, xnumel, XBLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, XBLOCK), 1.0)


@triton.jit
def twos(out, xnumel, XBLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, XBLOCK), 2.0)


def binary_as_inductors(kernel):
    """The hash of what a pin launches, and whether it made the kernel. Both kernels name this file as theirs."""
    site = InductorSite(as_inductors(kernel, 1), None)
    site.pinned({"XBLOCK": 512, "num_warps": 4, "num_stages": 1}, (x, 512), {})((x, 512), {"stream": 7})
    return launches[-1][0], "_function" in vars(site)


with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
    first, other, again = map(binary_as_inductors, (ones, twos, ones))
    assert other[0] != first[0] and again == (first[0], False)


def launch_compiled(kernel, size, **keywords):
    """The grid's first axis, or that Inductor's launcher ran; and whether the launch went through the pinner."""
    before = len(through_pinner)
    kernel.run(x, size, stream=7, **keywords)
    return launches[-1][1] if launches[-1][0] != INDUCTORS else INDUCTORS, len(through_pinner) > before


through_pinner, add_shortcut = [], InductorSite.add_shortcut
InductorSite.add_shortcut = lambda *args: through_pinner.append(None) or add_shortcut(*args)
tuned, untuned = as_inductors(ones, 1), as_inductors(twos, 1)
for size, block in ((512, 64), (256, 128)):
    store(InductorSite(tuned, None), {"XBLOCK": block, "num_warps": 1, "num_stages": 1}, (x, size), {})
before = tuner.pin_report()
assert [launch_compiled(tuned, size) for size in (512, 512, 256, 512, 256)] == [
    (8, True),
    (8, False),
    (2, True),
    (8, False),
    (2, False),
]
(missed, _), again = launch_compiled(tuned, 1024), launch_compiled(tuned, 1024)
assert missed != 1024 // 64 and again == (missed, False)
assert [launch_compiled(untuned, size) for size in (512, 256)] == [(INDUCTORS, True), (INDUCTORS, False)]
assert launch_compiled(tuned, 512, benchmark_run=True) == (INDUCTORS, False)
with torch.profiler.profile() as profile:
    launch_compiled(untuned, 512)
assert any("triton" in event.name for event in profile.events())
after = tuner.pin_report()
assert (after.launches_pinned - before.launches_pinned, after.launches_missed - before.launches_missed) == (5, 5)
