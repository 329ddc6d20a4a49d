"""Compiles each engine template's default for an H100. A script, since it needs Triton's compiler."""

import json

import torch

from tuner.bench.cards import Card
from tuner.bench.workers.compiler import Compiler
from tuner.bench.workers.loading import load
from tuner.core.gpu import Gpu
from tuner.core.task import Task

H100, FP8 = Gpu("H100", 90, 132, 232448), "float8_e4m3fn"
EXPERTS = {"M": 16, "E": 128, "N": 768, "K": 2048, "top_k": 8, "quant": "block", "block": 128}
DENSE = {"M": 16, "N": 5120, "K": 2048}
TASKS = {
    "vllm_experts": (EXPERTS, FP8),
    "sglang_experts": (EXPERTS | {"quant": "channel", "block": 0}, FP8),
    "vllm_block_fp8": (DENSE, FP8),
    "sglang_block_fp8": (DENSE, FP8),
    "vllm_state_update": ({"M": 16, "heads": 128, "headdim": 64, "dstate": 128}, "bfloat16"),
}

compiler, report = Compiler(Card(H100, 2**36), 0), {}
for name, (asked, dtype) in TASKS.items():
    target = f"tuner.kernels.engines.{name.partition('_')[0]}:{name}"
    template = load(target).template
    shape = template.shape_of(template.make_inputs(asked, getattr(torch, dtype), torch.device("meta")))
    task, config = Task(name, H100.name, dtype, shape), template.default_for(shape, getattr(torch, dtype), H100)
    built = compiler.build(target, task, config, compiler.plan(target, task, config))
    report[name] = [binary.reason or binary.status for binary in built.values()]
print(json.dumps(report))
