"""`cutlass_matmul` without a card."""

import shutil
from importlib import import_module

import numpy as np
import pytest
import torch

from tuner import NoValidConfig
from tuner.backends import cuda
from tuner.core.domain import RuleDomain
from tuner.core.gpu import Gpu
from tuner.core.space import facts_of, serves
from tuner.kernels import cutlass_matmul
from tuner.runtime import device
from tuner.workload.study import study_jobs

H100 = Gpu("absent", 90, 132, 232448)
TEMPLATE = cutlass_matmul.template
DEFAULT = TEMPLATE.default_for({}, torch.bfloat16, H100)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc on PATH")
def test_a_config_compiles_for_sm_90a_and_run_time_options_share_it(monkeypatch):
    monkeypatch.setattr(device, "_meta_gpu", H100)

    def binaries(sizes, changes, build=()):
        arguments, _ = TEMPLATE.make_inputs(dict(zip("MNK", sizes, strict=True)), torch.bfloat16, "meta")
        with cuda.offline(H100, build) as met:
            TEMPLATE.function(*arguments, config=DEFAULT | changes)
        return met

    names = binaries((256, 512, 512), {})
    assert binaries((255, 509, 507), {"RASTER": "along_n", "SWIZZLE": 2, "PREFETCH": 512}) == names
    (binary,) = binaries((256, 512, 512), {}, names).values()
    assert (binary.reason, binary.spills) == (None, 0) and 200_000 < binary.shared_bytes <= H100.shared_bytes


def test_the_study_needs_few_binaries_and_the_default_serves_any_shape():
    builds = set()
    for request in study_jobs(TEMPLATE.shapes, "sm_90")[0].requests:
        domain = RuleDomain(TEMPLATE.space, facts_of(request.shape, "bfloat16", H100))
        own = {tuple(row[:9]) for row in domain.candidates(10_000, np.random.default_rng(0))[0].tolist()}
        assert len(own) >= 3
        builds |= own
    assert len(builds) <= 42  # three rounds of 14 compilers
    for sizes in np.random.default_rng(0).choice([0, 1, 7, 64, 129, 256, 640, 5000, 100_000], (200, 3)).tolist():
        assert serves(TEMPLATE.space, DEFAULT, "float16", H100, dict(zip("MNK", sizes, strict=True)))


@pytest.mark.parametrize("layout", ["row", "col", "strided"])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(16, 24, 24), (5, 24, 24), (16, 21, 32), (1, 1, 8)])
def test_operands_are_laid_out_for_tma(layout, rows, columns, depth):
    (x, _), _ = TEMPLATE.make_inputs({"M": rows, "N": 1, "K": columns, "a_layout": layout}, torch.float16, "cpu")
    stored, pitch, along_k = import_module("tuner.kernels.cutlass_matmul")._for_tma(x, depth)
    seen = stored.as_strided((rows, depth), (pitch, 1) if along_k else (1, pitch))
    assert pitch % 8 == 0 and torch.equal(seen, torch.nn.functional.pad(x, (0, depth - columns)))
    assert (stored.data_ptr() == x.data_ptr()) == (
        columns == depth and (layout, rows) in [("row", 16), ("row", 5), ("col", 16)]
    )


def test_what_it_cannot_serve():
    half = torch.ones(8, 8, dtype=torch.float16)
    with pytest.raises(ValueError, match="K x N"):
        cutlass_matmul(half, half[:4])
    with pytest.raises(TypeError, match="two float16 or two bfloat16"):
        cutlass_matmul(half.float(), half.float())
    with pytest.raises(NoValidConfig, match="needs a Hopper GPU"):
        cutlass_matmul(half, half)
