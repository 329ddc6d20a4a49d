"""Compiles Inductor's kernels for an absent H100 in two ways: as a pin does, and from a recording, as a search does.

The kernels are those that Inductor wrote for the interpreter. Only loading and launching a binary is left out.
"""

import json
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.compile_tasks import _reload_python_module

from tuner.backends import triton_jit
from tuner.capture.inductor_site import InductorSite
from tuner.capture.pickling import pickle_recipe
from tuner.core.gpu import Gpu

H100 = "type='cuda', index=0, multi_processor_count=132, cc=90, major=9, max_threads_per_block=1024, warp_size=32"
DTYPES = {"*fp32": torch.float32, "*bf16": torch.bfloat16, "*fp16": torch.float16, "*i64": torch.int64}

triton_jit.OfflineCompiler(Gpu("absent", 90, 132, 232448))
triton_jit.JITFunction._do_compile = triton_jit._compile
triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
triton_heuristics.StaticTritonCompileResult.can_statically_launch = lambda *_: None
triton_heuristics.TritonCompileResult.make_launcher = lambda result: lambda *args, stream: result.kernel


def code(binary):
    return [
        line
        for line in binary.asm["ptx"].split(".file")[0].splitlines()
        if not re.match(r"\s*(\.loc|//|\$L__t|$)", line)
    ]


report = {}
for path in map(Path, sys.argv[1:]):
    path.write_text(re.sub(r"(?<=DeviceProperties\()[^)]*", H100, path.read_text()))

    def load(path=path):
        module = _reload_python_module(path.stem, str(path))
        return next(value for value in vars(module).values() if isinstance(value, triton_heuristics.CachingAutotuner))

    kernel = load()
    kernel.prepare_for_pickle()  # as one that comes from a compiling worker
    kernel.restore_after_unpickle(None)
    kernel.launchers, kernel._reload_kernel = [SimpleNamespace(config=kernel.configs[0])], load
    sizes = {name: int(value) for name, value in re.findall(r"(\w+numel) = (\d+)", kernel.fn.src)}
    kinds = {name: kind for name, kind in kernel.triton_meta["signature"].items() if not name.endswith("BLOCK")}
    args = tuple(sizes.get(name) or torch.empty(1, dtype=DTYPES[kind], device="meta") for name, kind in kinds.items())
    site = InductorSite(kernel, None)
    site.prepare(args)
    info = site.info(args, {"stream": 0})
    config = info.default | {"XBLOCK": 2, "num_warps": 1}
    pinned = site.pinned(config, args, {"stream": 0})(args, {"stream": 0})
    recipe, _ = pickle.loads(pickle_recipe(replace(info.recipe, args=()))[0])
    replayed = recipe.launcher.bound(recipe.launcher.triton_config(config))(args, recipe.kwargs)
    report[site.name] = {"same": code(pinned) == code(replayed), "lines": len(code(pinned))}
print(json.dumps(report))
