"""Finds a race that Triton can compile into a right kernel (triton-lang/triton#9433)."""

import re


def overwrites_registers_in_use(ttgir):
    """Whether a loop gives Hopper's matrix instructions a left factor in registers, and never waits for them all."""
    for _, body in re.findall(r"^( +)[^\n]*scf\.for([\s\S]*?)^\1}", ttgir, re.MULTILINE):
        if re.search(r"warp_group_dot %.* : tensor<[^*]*#ttg\.dot_op<", body) and "pendings = 0" not in body:
            return True
    return False
