"""Unpacks the files that the cases need from the packages' wheels, unchanged, into a folder that Python can import.

pip download --no-deps -d wheels vllm==0.35.0 sglang==1.0.1 liger-kernel==0.8.7 fla-core==0.6.2 torchao==0.18.0
python benchmarks/host_functions/sources.py wheels sources
pip install regex  # one of the files imports it

vLLM and SGLang cannot be imported whole without their compiled extensions. So whatever else these files import from
their own package is generated, from stand_ins.py. The authors' own tuned configs for the H100 are unpacked too.
"""

import argparse
import ast
import shutil
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from zipfile import ZipFile

_FILES = {
    "vllm-0.35.0": """
        vllm-0.35.0.dist-info/METADATA
        vllm/envs.py
        vllm/triton_utils/__init__.py
        vllm/triton_utils/allocation.py
        vllm/triton_utils/tensor_descriptor.py
        vllm/utils/math_utils.py
        vllm/v1/attention/ops/triton_attention_helpers.py
        vllm/v1/attention/ops/triton_merge_attn_states.py
        vllm/v1/attention/ops/triton_prefill_attention.py
        vllm/v1/attention/ops/triton_reshape_and_cache_flash.py
        vllm/v1/attention/ops/triton_unified_attention.py
        vllm/v1/worker/gpu/sample/gumbel.py
        vllm/v1/worker/gpu/sample/logprob.py
        vllm/v1/worker/gpu/spec_decode/draft_logits.py
        vllm/model_executor/layers/fused_moe/activation.py
        vllm/model_executor/layers/fused_moe/fused_moe.py
        vllm/model_executor/layers/fused_moe/moe_align_block_size.py
        vllm/model_executor/layers/fused_moe/utils.py
        vllm/model_executor/layers/mamba/ops/mamba_ssm.py
        vllm/model_executor/layers/mamba/ops/triton_helpers.py
        vllm/model_executor/layers/quantization/awq_triton.py
        vllm/model_executor/layers/quantization/compressed_tensors/triton_scaled_mm.py
        vllm/model_executor/layers/quantization/utils/fp8_utils.py
        vllm/model_executor/layers/*/configs/*NVIDIA_H100_80GB_HBM3*.json
    """,
    "sglang-1.0.1": """
        sglang-1.0.1.dist-info/METADATA
        sglang/srt/environ.py
        sglang/srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py
        sglang/srt/layers/moe/moe_runner/triton_utils/configs/*NVIDIA_H100_80GB_HBM3*.json
        sglang/kernels/ops/gemm/fp8_kernel.py
        sglang/kernels/ops/gemm/configs/*NVIDIA_H100_80GB_HBM3*.json
        sglang/test/cpu_test_utils.py
        sglang/kernels/ops/attention/decode_attention.py
        sglang/kernels/ops/attention/extend_attention.py
        sglang/kernels/ops/attention/score_mod.py
        sglang/kernels/ops/attention/fla/chunk_o.py
        sglang/kernels/ops/attention/fla/index.py
        sglang/kernels/ops/attention/fla/op.py
        sglang/kernels/ops/attention/fla/utils.py
        sglang/kernels/ops/grammar/bitmask_ops.py
        sglang/kernels/ops/lora/dense/kernel_utils.py
        sglang/kernels/ops/lora/dense/sgemm_lora_a.py
        sglang/kernels/ops/moe/fused_moe_triton_kernels.py
        sglang/kernels/ops/quantization/int8_kernel.py
    """,
    "liger_kernel-0.8.7": """
        liger_kernel/utils.py
        liger_kernel/ops/utils.py
        liger_kernel/ops/cross_entropy.py
        liger_kernel/ops/layer_norm.py
        liger_kernel/ops/rms_norm.py
        liger_kernel/ops/rope.py
        liger_kernel/ops/swiglu.py
    """,
    "fla_core-0.6.2": """
        fla/backends.py
        fla/utils/*.py
        fla/ops/utils/*.py
        fla/ops/attn/parallel.py
        fla/ops/common/fused_recurrent.py
        fla/ops/gated_delta_rule/fused_recurrent.py
    """,
    "torchao-0.18.0": """
        torchao/utils.py
        torchao/float8/config.py
        torchao/prototype/blockwise_fp8_training/kernels.py
    """,
}
_HERE = Path(__file__).parent


def unpack(wheels: Path, folder: Path, packages: list[str] | None = None) -> None:
    for release, patterns in _FILES.items():
        if packages and release.partition("-")[0] not in packages:
            continue
        found = sorted(wheels.glob(f"{release}-*.whl"))
        if not found:
            raise SystemExit(f"{wheels} has no wheel of {release}")
        with ZipFile(found[0]) as wheel:
            wheel.extractall(folder, [n for n in wheel.namelist() if any(fnmatch(n, p) for p in patterns.split())])
    _write_stand_ins(folder)


def _write_stand_ins(folder: Path) -> None:
    """Writes each module that the unpacked files import from their own package, and that was not unpacked."""
    files = sorted(folder.rglob("*.py"))
    unpacked = {".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__") for file in files}
    packages = {module.partition(".")[0] for module in unpacked}
    wanted: dict[str, set[str]] = defaultdict(set)
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.level:
                wanted[node.module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    wanted.setdefault(alias.name, set())
    for module, names in wanted.items():
        if module.partition(".")[0] in packages and module not in unpacked:
            lines = [f"{name} = stand_in({name!r})" for name in sorted(names) if f"{module}.{name}" not in unpacked]
            path = folder.joinpath(*module.split("."), "__init__.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join(["from stand_ins import stand_in", "", *lines, ""]))
    for path in list(folder.rglob("*/")):  # an installed copy of the package would otherwise take precedence
        (path / "__init__.py").touch()
    # Liger would import an installed peft, which imports Transformers, which fails on this part of torchao.
    (folder / "peft.py").write_text("raise ImportError('the cases do not need peft')\n")
    shutil.copy(_HERE / "stand_ins.py", folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheels", type=Path, help="the folder that pip downloaded to")
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--only", nargs="+", metavar="PACKAGE", help="such as vllm; by default, all")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists")
    unpack(arguments.wheels, arguments.folder, arguments.only)
