"""Compiles for sm_90 with no card, and checks that a cached call gives the launcher what Triton's own launch does."""

from functools import partial
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from stand_in_driver import activate, now
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

import tuner

launches, runs = [], []


def plain(value):
    if isinstance(value, TensorDescriptor):
        return value.base.data_ptr(), list(value.shape), list(value.strides), value.block_shape, value.padding
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def launcher(x, y, z, stream, function, packed, metadata, enter_hook, exit_hook, *args):
    launches.append(plain((x, y, z, stream, function, packed, *args)))


card = activate(lambda source, metadata: launcher)
if hasattr(driver, "make_launcher"):  # Triton 3.6, whose C launcher is called directly
    card.launcher_cls, card.utils.fill_tma_descriptor = driver.CudaLauncher, lambda *args: repr(args)
    stub = partial(lambda *args: launches.append(plain(args[:10] + args[13:])))
    driver.compile_module_from_src, driver.library_dirs = lambda **options: SimpleNamespace(launch=stub), list


@triton.jit
def _copy(source, targets, scale, BLOCK: tl.constexpr):
    tl.store(targets[0] + tl.arange(0, BLOCK), source.load([0, 0]).reshape(BLOCK) * scale + targets[1])


@tuner.template(
    space={"BLOCK": [64]},
    default={"BLOCK": 64},
    shape=lambda *args: {},
    inputs=tuple,
    reference=print,
    cache_launches=True,
)
def copy(x, out, *, config):
    runs.append(None)
    _copy[lambda meta: (3, meta["BLOCK"])](TensorDescriptor.from_tensor(x[8:].T, [8, 8]), (out[16:], 5), 0.5, **config)


def runs_host_function():
    """Calls it on new tensors, and compares the launch with an ordinary one."""
    x, out = (torch.empty(512) for _ in range(2))
    x, out = (t[-t.data_ptr() % 256 // 4 :][:256] for t in (x, out))
    before = len(runs)
    copy(x.view(16, 16).T, out)
    ran = len(runs) > before
    copy.template.function(x.view(16, 16).T, out, config={"BLOCK": 64})
    assert launches[-2] == launches[-1], launches[-2:]
    return ran


assert [runs_host_function() for _ in range(11)] == [True] * 9 + [False] * 2
now.stream = 8
assert not runs_host_function()
now.device = 1
assert runs_host_function()
now.device = 0
for hooks in (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook):
    hooks.add(print)
    assert runs_host_function()
    hooks.remove(print)
    assert not runs_host_function()
_copy.add_pre_run_hook(lambda *args, **kwargs: None)
assert runs_host_function()
