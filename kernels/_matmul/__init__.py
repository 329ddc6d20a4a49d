"""Helpers of the matrix products: `matmul`, its batched and 4-bit forms, and `fused_moe`."""
