"""Kernels that torch.compile really generated."""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from operator import attrgetter, methodcaller
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tuner.capture.arguments import with_tensors
from tuner.capture.pin.files import stored_path
from tuner.capture.pin.nearby import NOTE, Nearby
from tuner.capture.replay.launch import LaunchReplay
from tuner.capture.replay.template import Captured
from tuner.core.domain import RuleDomain
from tuner.core.errors import TunerError
from tuner.core.gpu import INTERPRETER
from tuner.formats.capture import read_capture
from tuner.formats.config_file import read_config_file, write_config_file
from tuner.gate.case import Case

PROGRAMS = Path(__file__).parent / "programs"
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "name",
    [
        "triton:knobs.runtime.launch_enter_hook.add",
        "triton.compiler.compiler:CompiledKernel._init_handles",
        "triton.runtime.autotuner:Autotuner._bench",
        "triton.runtime.interpreter:InterpretedFunction.run",
        "triton.runtime.jit:ConstexprFunction",
        "triton.runtime.jit:JITCallable.src",
        "triton.runtime.jit:TensorWrapper",
        "torch._C._dynamo.eval_frame:_FrameAction.SKIP",
        "torch._C._dynamo.eval_frame:_FrameExecStrategy",
        "torch._C._dynamo.eval_frame:set_code_exec_strategy",
        "torch.utils._python_dispatch:_disable_current_modes",
        "torch._inductor.runtime.hints:TRITON_MAX_BLOCK",
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner._create_compile_meta",
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner._create_compile_options",
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner._precompile_config",
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config",
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner.precompile",
        "torch._inductor.runtime.triton_heuristics:CompileResult.make_launcher",
        "torch._inductor.runtime.triton_heuristics:GridExpr.from_meta",
        "torch._inductor.virtualized:NullHandler",
        "torch._inductor.virtualized:_graph._key",
        "torch._inductor.virtualized:threadlocal",
        "torch._inductor.runtime.cache_dir_utils:cache_dir",
    ],
)
def test_private_names_are_where_we_expect(name):
    module, attribute = name.split(":")
    assert attrgetter(attribute)(import_module(module)) is not None


@triton.jit
def set_one(x):
    tl.store(x, 1.0)


def test_torch_compile_does_not_trace_the_hook_after_a_graph_break(bench):
    x, traced = torch.zeros(1), []

    def launch():
        set_one.run(x, grid=(1,), warmup=False)

    untraced = torch.compiler.disable(launch, recursive=False)
    compiled = torch.compile(lambda: untraced(), backend=lambda graph, inputs: traced.append(graph) or graph)
    (recorded,) = bench.capture(compiled)["set_one"].launches
    assert (x.item(), recorded.reason, traced) == (1, None, [])


def kernels_in(file):
    module = import_module("torch._inductor.runtime.compile_tasks")._reload_python_module(file.stem, str(file))
    return [(name, value) for name, value in vars(module).items() if "_fused" in name]


def test_generated_kernels_are_captured_gated_pinned_and_compiled_alike(cli, python, bench, tmp_path, monkeypatch):
    variables = {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    cli("capture", "-o", bench.folder, "--", sys.executable, PROGRAMS / "compiled.py", **variables)
    kernels = {kernel.name.split("_")[1]: kernel for kernel in read_capture(bench.folder).kernels}
    assert kernels.keys() == {"poi", "per", "red"}
    assert (max(kernels["poi"].values["XBLOCK"]), "R0_BLOCK" in kernels["per"].values) == (512, False)
    for kernel in kernels.values():
        template = Captured(bench.folder, kernel.name).template
        domain, case = RuleDomain(template.space, {}), Case(template, template.shapes[0], None, CPU, 0)
        default = kernel.recorded[0].recording.default
        assert domain.allows(domain.encode(default)[None])
        others = list(map(domain.decode, domain.candidates(4, np.random.default_rng(0))[0]))
        assert [case.check(partial(template.function, config=config)).reason for config in others] == [None] * 4
        bench.pin(kernel, **next(config for config in others if config["XBLOCK"] != default["XBLOCK"]))

    files = [file for file in tmp_path.glob("inductor/*/*.py") if "async_compile" not in file.read_text()]
    monkeypatch.setattr("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))  # or Inductor sets it for good
    generated = {name.split("_")[1]: found for file in files for name, found in kernels_in(file)}

    for kind, kernel in kernels.items():
        recording = kernel.recorded[0].recording
        replay = LaunchReplay(bench.folder, recording, recording.default)
        ours, theirs = replay.tensors(CPU), replay.tensors(CPU)
        ours["out_ptr0"].zero_()
        launch = partial(methodcaller("run", *with_tensors(replay.recipe.args, ours), stream=0), generated[kind])
        assert bench.run(launch) == {"hit": 1}
        replay.run(theirs, recording.default)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)

    _check_other_first_sizes(bench, kernel, generated[kind], launch)
    _check_sampled(
        bench, partial(methodcaller("run", *with_tensors(replay.recipe.args, ours), stream=0), generated[kind]), ours
    )

    # Any stream but the default one is passed as an address.
    on_a_stream = methodcaller("run", *with_tensors(replay.recipe.args, ours), stream=ours["out_ptr0"].data_ptr())
    (captured,) = bench.capture(partial(on_a_stream, generated[kind])).values()
    assert captured.launches[0].reason is None

    monkeypatch.setitem(generated[kind].inductor_meta, "strict_reduction_rblock", 64)
    (captured,) = bench.capture(partial(on_a_stream, generated[kind])).values()
    assert captured.launches[0].reason == "Inductor's strict numerics fix the order of its sums"
    (outcome,) = bench.run(launch)
    assert outcome.endswith("strict numerics fix the order of its sums")

    done = python(PROGRAMS / "offline.py", "{}", *files)
    report = json.loads(done.stdout)
    assert [(each["same"], each["lines"] > 30) for each in report.values()] == [(True, True)] * 3


def _check_other_first_sizes(bench, kernel, generated, launch):
    """With dynamic shapes, the sizes that a program meets first decide a kernel's hints and its split."""
    file = read_config_file(path := stored_path(kernel.name, kernel.source, INTERPRETER.name))
    note = {NOTE: asdict(Nearby(kernel.recorded[0].family))}
    write_config_file(path, replace(file, entries=[replace(entry, notes=note) for entry in file.entries]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(generated.size_hints, "x", 4096)
        assert bench.run(launch) == {"hit": 1}
        split = {**file.entries[0].config, "RSPLIT_SIZE": 16}
        write_config_file(path, replace(file, entries=[replace(file.entries[0], config=split, notes=note)]))
        (outcome,) = bench.run(launch)
        assert outcome.endswith("Inductor has sized a buffer by another RSPLIT_SIZE")
    write_config_file(path, file)


def _check_sampled(bench, launch, tensors):
    """With a sample in place of its data, the gate passes the kernel's right configs, and fails one that does less."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.capture.record.sampling._LEAST_BYTES", 1)
        (kernel,) = bench.capture(launch).values()
    recording, template = kernel.recorded[0].recording, Captured(bench.folder, kernel.name).template
    assert recording.sampled == [0, 1] and json.loads((bench.folder / "capture.json").read_text())["format"] == 2
    replay = LaunchReplay(bench.folder, recording, recording.default)
    drawn, real = replay.tensors(CPU)["in_ptr0"], tensors["in_ptr0"]
    assert torch.equal(drawn, replay.tensors(CPU)["in_ptr0"]) and drawn.stride() == real.stride()
    assert torch.isin(drawn, real).all() and (drawn == real).float().mean() < 0.05 and 0.8 < drawn.std() < 1.2
    case = Case(template, template.shapes[0], None, CPU, 0)
    assert case.check(partial(template.function, config=recording.default | {"XBLOCK": 2})).ok

    def misplaced(data, args, id):
        return template.function({k: t.roll(1, 0) for k, t in data.items()}, args, id, config=recording.default)

    assert case.check(misplaced).status == "wrong"
    (bench.folder / "data" / recording.storages[0][0]).write_bytes(b"")
    with pytest.raises(TunerError, match="cut short"):
        replay.tensors(CPU)
