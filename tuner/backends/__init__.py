"""Compiling and launching CUDA C++, and everything that reaches into Triton's or torch's internals."""
