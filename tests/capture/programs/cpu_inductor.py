"""Importing this makes torch.compile generate Triton kernels for CPU tensors, which the interpreter then runs."""

import torch._inductor.config
import torch.utils._triton
import triton
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


triton.runtime.driver.set_active(Driver())
torch.utils._triton.has_triton = lambda *args, **kwargs: True
torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.compile_threads = 1
