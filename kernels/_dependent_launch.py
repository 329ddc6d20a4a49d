"""Starting a small second kernel while the first still runs, which Hopper allows. It saves the gap between them."""

import torch
import triton
import triton.language as tl

import tuner


def can_follow(x: torch.Tensor) -> bool:
    """Give this to the first kernel for `lead`, and to the second both for `follow` and as `launch_pdl`."""
    return tuner.gpu_of(x).capability >= 90


@triton.jit
def lead(EARLY: tl.constexpr):
    """Lets the next kernel start once every program of this one has."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def follow(EARLY: tl.constexpr):
    """Waits until the kernel before has ended. Until then, this one may only read what that one does not write."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
