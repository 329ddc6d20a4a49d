"""From a model's config to files, which each engine's own loader must find and read."""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tuner.bench.workers.loading import load
from tuner.core.task import Task
from tuner.export.configs import Options
from tuner.export.engine_layout import ENGINES
from tuner.export.engines import export_engine
from tuner.workload.engine import Serving, engine_plan

from ..kernels.tile_tools import CARDS
from ..tracking.samples import H100, latest, result, run
from .test_plan import BLOCKS, CHANNELS, QWEN3

pytestmark = pytest.mark.usefixtures("engines")
CARD = replace(CARDS[2], name=H100)
LOADERS = {
    "vllm.model_executor.layers.fused_moe.fused_moe": ["get_moe_configs"],
    "vllm.model_executor.layers.quantization.utils.fp8_utils": ["get_w8a8_block_fp8_configs"],
    "vllm.model_executor.layers.mamba.ops.mamba_ssm": ["get_ssm_configs", "_try_get_optimal_ssm_config_cached"],
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config": ["get_moe_configs"],
    "sglang.kernels.ops.gemm.fp8_kernel": ["get_w8a8_block_fp8_configs"],
}


@pytest.fixture
def installed(engines, monkeypatch, tmp_path):
    """Does what the export says: sets the variable, and has the dense files lie in the engine's package."""

    def forget():
        for module, names in LOADERS.items():
            for name in names:
                getattr(import_module(module), name).cache_clear()

    def install(engine, folder):
        monkeypatch.setenv(ENGINES[engine].variable, str(folder))
        dense = next(import_module(m) for m in LOADERS if m.startswith(engine) and "fp8" in m)
        assert Path(dense.__file__).with_name("configs") == engines / engine / ENGINES[engine].dense_folder
        (tmp_path / "configs").symlink_to(folder / f"{engine}_block_fp8")
        monkeypatch.setattr(dense, "__file__", str(tmp_path / "loader.py"))
        forget()

    yield install
    forget()


@pytest.mark.parametrize(
    ("engine", "config", "files"),
    [
        *((engine, QWEN3, 1) for engine in ENGINES),
        *((engine, QWEN3 | {"quantization_config": {"quant_method": "fp8"}}, 1) for engine in ENGINES),
        *((engine, QWEN3 | CHANNELS, 1) for engine in ENGINES),
        *((engine, QWEN3 | BLOCKS, 3) for engine in ENGINES),
        ("vllm", {"model_type": "mamba2"}, 1),
        ("vllm", {"model_type": "nemotron_h"}, 1),
    ],
)
def test_the_engines_loader_returns_each_exported_config(saved, installed, tmp_path, engine, config, files):
    """A template's default is what the engine's loader returns."""
    winners, written = [], []
    for job in engine_plan(saved(config), Serving(engine, tp=2), "1,64,256", "sm_90").jobs:
        template, runs = load(job.target).template, []
        for number, request in enumerate(job.requests):
            dtype = getattr(torch, name := request.dtype or job.dtypes[0])
            shape = template.shape_of(template.make_inputs(request.shape, dtype, torch.device("meta")))
            won = template.default_for(shape, dtype, CARD) | {"num_warps": 100 + number}
            won |= {"SPLIT_K": 2} if "SPLIT_K" in won and number else {}
            winners.append((template, shape, dtype, won))
            found = replace(result(), task=Task(template.name, H100, name, shape), config=won)
            runs.append(run(found, template=template.identity))
        written += export_engine(*latest(runs), engine, tmp_path / "out", Options())
    assert len(written) == files and {file.details["backend"] for file in written} == {engine}
    installed(engine, tmp_path / "out")
    for template, shape, dtype, won in winners:
        assert template.default_for(shape, dtype, CARD) == won
    entries = [entry for file in written for entry in json.loads(file.path.read_text()).values()]
    assert all(entry.get("SPLIT_K") != 1 and "SWAP_AB" not in entry for entry in entries)  # which SGLang would refuse


def test_one_search_and_one_export(cli, saved, engines, tmp_path):
    model = saved({"model_type": "mamba2", "num_heads": 1, "n_groups": 1, "head_dim": 16, "state_size": 16})
    search = "search", "--model", model, "--engine", "vllm", "--tokens", "1", "--trials", "1", "--gpu", "cpu"
    assert "vLLM is not installed" in cli(*search, code=2).stderr
    done = cli(*search, PYTHONPATH=str(engines))
    assert "vs untuned vLLM" in done.stdout and done.stderr.endswith("Next: tuner export\n")
    done = cli("export")
    assert "Measured on vLLM's own kernel." in done.stdout and "not raced" in done.stderr
    assert f"VLLM_TUNED_CONFIG_FOLDER={tmp_path}/moe-configs\nStart vLLM with --mamba-backend triton" in done.stderr
    (file,) = (tmp_path / "moe-configs").glob("headdim=16,dstate=16,*.json")
    assert json.loads(file.read_text()) == {"1": {"BLOCK_SIZE_M": 32, "num_warps": 4}}
    assert "search with --engine sglang" in cli("export", "--format", "sglang", code=2).stderr
