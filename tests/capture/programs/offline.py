"""Compiles Inductor's kernels for an absent H100 in two ways: as a pin does, and from a recording, as a search does.

The kernels are those that Inductor wrote for the interpreter. Only loading and launching a binary is left out.
The first argument is JSON: the last arguments of each template, which are its grid, and the config to pin, by source.
"""

import json
import os
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.compile_tasks import _reload_python_module
from triton.compiler import CompiledKernel

from tuner.backends import triton_jit
from tuner.capture.inductor_site import TemplateSite, site_of
from tuner.capture.pickling import pickle_recipe
from tuner.core.gpu import Gpu

H100 = "type='cuda', index=0, multi_processor_count=132, cc=90, major=9, max_threads_per_block=1024, warp_size=32"
DTYPES = {"*fp32": torch.float32, "*bf16": torch.bfloat16, "*fp16": torch.float16, "*i32": torch.int32}
STREAM = {"stream": 0}
# No cache is set, so Inductor moves the process to its own, which a search does not use.
os.environ["TRITON_HOME"] = str(Path(sys.argv[2]).parents[2])
os.environ.pop("TRITON_CACHE_DIR", None)
(CACHE := Path(triton.knobs.cache.dir)).mkdir(parents=True, exist_ok=True)

triton_jit.OfflineCompiler(Gpu("absent", 90, 132, 232448))
triton_jit.JITFunction._do_compile = triton_jit._compile
triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
triton_heuristics.StaticTritonCompileResult.can_statically_launch = lambda *_: None
launched = []
CompiledKernel._init_handles = torch.cuda.current_device = lambda *_: 0
CompiledKernel.run = property(lambda binary: lambda *args: launched.append((binary, args[:3], args[9:])))


def code(binary):
    return [
        line
        for line in binary.asm["ptx"].split(".file")[0].splitlines()
        if not re.match(r"\s*(\.loc|//|\$L__t|$)", line)
    ]


def generated(path):
    """The kernel in this file, as one that comes from a compiling worker."""
    path.write_text(re.sub(r"(?<=DeviceProperties\()[^)]*", H100, path.read_text()))

    def load():
        module = _reload_python_module(path.stem, str(path))
        return next(value for value in vars(module).values() if isinstance(value, triton_heuristics.CachingAutotuner))

    kernel = load()
    kernel.prepare_for_pickle()
    kernel.restore_after_unpickle(None)
    kernel.launchers, kernel._reload_kernel = [SimpleNamespace(config=kernel.configs[0])], load
    return kernel


def arguments(kernel):
    sizes = {name: int(value) for name, value in re.findall(r"(\w+numel) = (\d+)", kernel.fn.src)}
    kinds = {name: kind for name, kind in kernel.triton_meta["signature"].items() if not name.endswith("BLOCK")}
    return tuple(sizes.get(name) or torch.empty(1, dtype=DTYPES[kind], device="meta") for name, kind in kinds.items())


def replayed(info, args, config):
    recipe, _ = pickle.loads(pickle_recipe(replace(info.recipe, args=()))[0])
    return recipe.launcher.bound(recipe.launcher.triton_config(config))(args, recipe.kwargs)


def compare(site, args):
    site.prepare(args)
    info = site.info(args, STREAM)
    config = info.default | {"XBLOCK": 2, "num_warps": 1}
    assert triton.knobs.cache.dir != str(CACHE)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(CACHE)
        searched = replayed(info, args, config)
    cached = {*CACHE.iterdir(), CACHE / "tuner-index"}  # a pin adds its index, and no binary
    site.pinned(config, args, STREAM)(args, STREAM)
    pinned, grid, passed = launched.pop()
    is_ready = pinned.metadata_group == searched.metadata_group and cached == set(CACHE.iterdir())
    blocks = {name: value for name, value in config.items() if "BLOCK" in name}
    inductors = site.kernel._precompile_config(triton.Config(blocks, num_warps=1, num_stages=config["num_stages"]))
    sizes = dict(zip(site.arg_names, args, strict=False))
    assert (grid, passed) == ((triton.cdiv(sizes["xnumel"], 2), 1, 1), (*args, *blocks.values()))
    return {"same": is_ready and code(pinned) == code(inductors.kernel), "lines": len(code(pinned))}


def compare_template(site, args, grid, config):
    """The config that a search takes for the default must be Inductor's own binary, too."""
    site.prepare((*args, *grid))
    info = site.info((*args, *grid), STREAM)
    site.pinned(config, (*args, *grid), STREAM)((*args, *grid), STREAM)
    pinned, pinned_grid, passed = launched.pop()
    inductors = site.kernel._precompile_config(site.kernel.configs[0]).kernel
    return {
        "same": code(pinned) == code(replayed(info, args, config)) != code(inductors),
        "default": code(inductors) == code(replayed(info, args, info.default)),
        "grid": pinned_grid,
        "tiles": passed[len(args) :],
    }


templates, report = json.loads(sys.argv[1]), {}
for kernel in map(generated, map(Path, sys.argv[2:])):
    site = site_of(kernel, None)
    if not isinstance(site, TemplateSite):
        report[site.name] = compare(site, arguments(kernel))
    elif site.source in templates:
        report[site.source] = compare_template(site, arguments(kernel), *templates[site.source])
print(json.dumps(report))
