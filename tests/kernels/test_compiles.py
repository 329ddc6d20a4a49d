import json
from pathlib import Path

from tuner.workload.kernel_target import builtin_kernels

from .hazards import overwrites_registers_in_use


def test_every_kernel_compiles_for_ampere_hopper_and_blackwell(python, tmp_path):
    # Optimising the machine code takes time, and decides nothing here.
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    done = python(Path(__file__).with_name("compile_library.py"), **variables)
    report = json.loads(done.stdout.splitlines()[-1])
    assert [line for line in report if line["problem"]] == []
    triton_kernels = builtin_kernels().keys() - {"cutlass_matmul"}  # which has a test of its own
    wanted = {(kernel, arch) for kernel in triton_kernels for arch in ("sm_80", "sm_90", "sm_100")}
    assert {(line["kernel"], line["arch"]) for line in report} == wanted
    compiled = {path: path.read_text() for path in (tmp_path / "cache").glob("*/*.ttgir")}
    assert any("warp_group_dot" in text for path, text in compiled.items() if path.stem == "_w4a16")
    assert [path.stem for path, text in compiled.items() if overwrites_registers_in_use(text)] == []
