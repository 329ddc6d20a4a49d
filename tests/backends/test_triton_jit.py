import inspect
import json
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MATMUL, RMSNORM = "tuner.kernels.matmul:matmul", "tuner.kernels.rmsnorm:rmsnorm"
FAULTY = f"{HERE.parent}/templates/faulty.py:on_card"
SHAPE = {"M": 256, "N": 4096, "K": 4096}
CONFIG = {"ALGORITHM": "tma", "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "GROUP_M": 8, "SPLIT_K": 1, "num_stages": 3}


@pytest.mark.parametrize(
    "name",
    [
        "triton.runtime.jit:JITFunction._do_compile",
        "triton.runtime.jit:JITFunction.cache_key",
        "triton.runtime.autotuner:Autotuner._bench",
        "triton.runtime.cache:triton_key",
        "triton.compiler:CompiledKernel.run.fget",
        "triton.runtime.interpreter:InterpreterBuilder.create_splat",
        "triton.runtime:driver.set_active",
        "triton.backends.nvidia.driver:CudaLauncher",
        "torch:cuda._sleep",
    ],
)
def test_private_names_are_where_we_expect(name):
    module, attribute = name.split(":")
    assert attrgetter(attribute)(import_module(module)) is not None


def test_do_compile_takes_the_key_first():
    from triton.runtime.jit import JITFunction

    assert list(inspect.signature(JITFunction._do_compile).parameters)[:2] == ["self", "key"]


@pytest.fixture
def compiled(python, tmp_path):
    def run(jobs):
        done = python(HERE / "compile_configs.py", 90, json.dumps(jobs), TRITON_CACHE_DIR=str(tmp_path / "cache"))
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_built_in_kernels_compile_for_sm_90(compiled, tmp_path):
    changes = [{"ALGORITHM": "pointer"}, {}, {"SPLIT_K": 2}, {"ALGORITHM": "stream_k"}, {"BLOCK_N": 96}]
    jobs = [(MATMUL, "bfloat16", SHAPE | {"N": 4352}, CONFIG | change, True) for change in changes]
    jobs.append((MATMUL, "float32", SHAPE | {"a_layout": "col", "b_layout": "row"}, CONFIG | {"BLOCK_K": 32}, True))
    jobs += [(RMSNORM, "bfloat16", {"M": 8, "N": n}, {"ROWS": 2, "BLOCK": 1024}, True) for n in (768, 4096)]
    report = compiled(jobs)
    assert [[b["status"] for b in job["built"]] for job in report] == [["ok"]] * 2 + [["ok"] * 2] * 2 + [["ok"]] * 4
    assert ["wgmma" in ptx.read_text() for ptx in (tmp_path / "cache").glob("*/persistently.ptx")] == [True]
    assert len(list((tmp_path / "cache").glob("*/*.cubin"))) == 10


def test_matmuls_epilogues_and_narrow_dtypes_compile(compiled):
    kinds = [("float8_e4m3fn", "scales"), ("float8_e4m3fn", "row_scales+bias"), ("int8", "none"), ("float16", "gelu")]
    small = CONFIG | {"BLOCK_M": 64, "BLOCK_N": 32}
    report = compiled([(MATMUL, dtype, SHAPE | {"epilogue": epilogue}, small, True) for dtype, epilogue in kinds])
    assert [[b["reason"] for b in job["built"]] for job in report] == [[None]] * 4


def test_binaries_are_shared_and_failures_are_told_apart(compiled):
    first, other_shape, other_group, other_tile, too_big, broken, needs_data, helped = compiled(
        [
            (MATMUL, "bfloat16", SHAPE, CONFIG, False),
            (MATMUL, "bfloat16", {"M": 1, "N": 6144, "K": 14336}, CONFIG, False),
            (MATMUL, "bfloat16", SHAPE, CONFIG | {"GROUP_M": 1}, False),
            (MATMUL, "bfloat16", SHAPE, CONFIG | {"BLOCK_N": 128}, False),
            (MATMUL, "bfloat16", SHAPE, CONFIG | {"BLOCK_K": 256, "num_stages": 6}, True),
            (FAULTY, "float32", {"N": 9}, {"FAULT": "uncompilable", "BLOCK": 256}, True),
            (FAULTY, "float32", {"N": 9}, {"FAULT": "needs_data", "BLOCK": 256}, True),
            (f"{HERE.parent}/templates/awkward.py:helped", "float32", {"N": 9}, {"BLOCK": 64}, False),
        ]
    )
    assert first["names"] == other_shape["names"] == other_group["names"] != other_tile["names"]
    assert too_big["built"][0]["status"] == "out_of_resources"
    assert broken["built"][0]["status"] == "compile_error"
    assert "power of 2" in broken["built"][0]["reason"]
    assert needs_data == {"names": [], "built": []}
    assert len(helped["names"]) == 1  # its autotuned helper is left to the card


def test_the_interpreter_broadcasts_a_comparison_of_scalars_as_booleans():
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from tuner.backends.interpreter import keep_masks_boolean

    keep_masks_boolean()
    builder, (one, two) = InterpreterBuilder(), (TensorHandle(np.array([n], np.int32), tl.int32) for n in (1, 2))
    mask = builder.create_splat(tl.block_type(tl.int1, [4]), builder.create_icmpSLT(one, two)).data
    assert mask.dtype == np.bool_ and mask.tolist() == [True] * 4


def test_an_autotuner_benchmarks_unseen_and_leaves_no_trace(monkeypatch):
    """What happens on a card, here with a timer that needs none."""
    from contextlib import nullcontext

    import torch
    from triton.runtime.autotuner import Autotuner

    from tuner.backends import triton_jit
    from tuner.backends.dispatch import Interceptor

    from ..templates.awkward import _add, autotuned

    class Refusing(Interceptor):
        def run(self, operator, args, kwargs):
            assert operator.name != "rand"
            return operator.call(*args, **kwargs)

    def timer(call, quantiles):
        torch.rand(1)
        call()
        call()
        return [times.pop(0)] * 3

    for name in ("run", "_bench"):
        monkeypatch.setattr(Autotuner, name, getattr(Autotuner, name))
    triton_jit.isolate_autotuners(nullcontext)
    for options in ({}, {"reset_to_zero": ["y"]}, {"restore_value": ["y"]}):
        kernel, times, x, y = autotuned(_add, do_bench=timer, **options), [3, 1, 2], torch.ones(20), torch.ones(20)
        with Refusing():
            kernel[(1,)](x, y=y, n=20)
        assert (kernel.best_config.kwargs, y.tolist()) == ({"BLOCK": 128}, [2.0] * 20)
    with pytest.raises(triton_jit.AutotunerConflict, match="sets BLOCK, num_warps as"):
        kernel[(1,)](x, y, 20, 32, num_warps=2)
