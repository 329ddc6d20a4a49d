"""Helpers of the kernels that work on rows: softmax, the norms, reductions and activations."""
