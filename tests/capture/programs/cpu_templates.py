"""Importing this makes torch.compile use its Triton templates for CPU tensors, which the interpreter then runs."""

import inspect
from importlib import import_module

import cpu_inductor  # noqa: F401
import triton.language as tl
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch.nn.attention import flex_attention

lowering = import_module("torch._inductor.kernel.flex.flex_attention")
exec(inspect.getsource(lowering.flex_attention).replace('.type == "cpu"', '.type == "none"'), vars(lowering))
import_module("torch._inductor.kernel.flex.flex_decoding").get_split_k = lambda *sizes: 2  # it asks the card
with_options = inspect.getsource(
    flex_attention._apply_kernel_options
)  # it keeps what a backward pass needs only on a GPU
exec(with_options.replace('.type == "cpu"', '.type == "none"'), vars(flex_attention))
flex_attention._validate_device = lambda *args, **kwargs: None
triton_helpers.libdevice = tl.math  # the interpreter has no libdevice
config.test_configs.max_mm_configs = 1  # so that nothing is timed
