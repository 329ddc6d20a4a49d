"""Calls the built-in matmul as a program would, and shows which config it picks."""

import os
import sys

import torch

on_gpu = torch.cuda.is_available()
if not on_gpu:
    os.environ["TRITON_INTERPRET"] = "1"

from tuner.kernels import matmul  # noqa: E402  (Triton reads that variable as it is imported)

device, dtype, width = ("cuda", torch.bfloat16, 4096) if on_gpu else ("cpu", torch.float16, 128)
x = torch.randn(16, width, device=device, dtype=dtype)
weight = torch.randn(width, width, device=device, dtype=dtype)

y = matmul(x, weight.T)

exact = x.double() @ weight.double().T
print("config:", matmul.config_for(x, weight.T))
print(f"relative error: {(y - exact).norm() / exact.norm():.1e}")
print("tuning libraries imported:", [name for name in ("optuna", "mlflow") if name in sys.modules] or "none")
