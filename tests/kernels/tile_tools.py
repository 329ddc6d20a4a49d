"""What the tests of the tensor-core kernels share."""

import itertools

import torch

from tuner.core.gpu import INTERPRETER, Gpu
from tuner.core.space import serves
from tuner.gate.case import Case
from tuner.workload.study import study_jobs

CARDS = [Gpu("A100", 80, 108, 166912), Gpu("A10", 86, 72, 101376), Gpu("H100", 90, 132, 232448), INTERPRETER]
CARDS.append(Gpu("B200", 100, 148, 232448))


def gated(kernel, shape, dtype=torch.float16, **changes):
    """Runs the default, with these changes, through the quick gate: guard bands, poison and the reference."""
    template = kernel.template
    case = Case(template, shape, dtype, torch.device("cpu"), seed=0)
    config = template.default_for(case.shape, dtype, INTERPRETER) | changes
    verdict = case.check(lambda *args: template.function(*args, config=dict(config)))
    assert verdict.ok, verdict.reason


def check_defaults(kernel, **sizes):
    """The default obeys the rules at the study's shapes and all these, for every card and dtype."""
    template = kernel.template
    (job,) = [job for job in study_jobs(template.shapes, "sm_90") if job.target.rpartition(":")[2] == template.name]
    shapes = [dict(zip(sizes, values, strict=True)) for values in itertools.product(*sizes.values())]
    for asked in [*shapes, *(request.shape for request in job.requests)]:
        shape = template.shape_of(template.make_inputs(asked, torch.float16, torch.device("meta")))
        for gpu, dtype in itertools.product(CARDS, ("bfloat16", "float32")):
            config = template.default_for(shape, getattr(torch, dtype), gpu)
            assert serves(template.space, config, dtype, gpu, shape), (shape, gpu.name, dtype, config)


def misaligned(x):
    """The same values, one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    """The same values, with a gap after each."""
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


def close(got, expected):
    tolerance = 3e-3 if got.dtype == torch.float16 else 1e-5
    size = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(got.double(), expected.double(), rtol=tolerance, atol=tolerance * size)


def same_layout(kernel, *args):
    """What `torch.compile` is told of the result is true of it."""
    bound, keywords = kernel.template.bind(args, {})
    told, got = (kernel.template.outputs or kernel.template.reference)(*bound, **keywords), kernel(*args)
    assert (told.shape, told.stride(), told.dtype) == (got.shape, got.stride(), got.dtype)
