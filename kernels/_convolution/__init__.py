"""Helpers of `conv2d` and its gradients."""
