"""Finds the launches that a copy of their arguments would not repeat, and those that have nothing to do."""

import ast
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner.capture.accesses import argument_of, stored_and_loaded
from tuner.capture.site import Untunable
from tuner.core.dtypes import ITEMSIZE
from tuner.runtime.kernel import leading_tensor

EMPTY = "it has no work to do, as on an empty batch"
# Below this lie ordinary counts. CUDA reserves its addresses in the process's own space, far above.
_LOWEST_ADDRESS = 2**32
_LOWEST_ON_HOST = 2**22  # Debian's Python has a fixed address, so its heap, with the interpreter's tensors, lies low
_LARGEST_TABLE = 2**20  # elements
_WIDE = (torch.int64, torch.uint64)
_COUNTS = (torch.int32, torch.int64, torch.bool)  # also of offsets, of slots that are -1 for padding, and of masks
_SCALAR_TYPE = re.compile(r".*\.(element_ty|u?int\d+|b?float\w+)")


def check_arguments(tensors: Mapping[str, Tensor], others: Mapping[str, Any]) -> None:
    if not tensors:
        raise Untunable("it is passed no tensor, so nothing shows what it does")
    if len({tensor.device for tensor in tensors.values() if tensor.numel()}) > 1:
        raise Untunable("its tensors are on more than one device")
    if (dtype := str(leading_tensor(tensors.values()).dtype).removeprefix("torch.")) not in ITEMSIZE:
        raise Untunable(f"it works on {dtype}, which the gate does not know")
    for label, value in others.items():
        if hasattr(value, "data_ptr") or (type(value) is int and value >= _LOWEST_ADDRESS and _any_address([value])):
            raise Untunable(f"{label} is an address, and what lies there is no argument")


def tensors_with_addresses(tensors: Mapping[str, Tensor]) -> list[str]:
    """Those that hold an address of this process. It may be only what the allocator left in an output."""
    small = {k: t.view(torch.int64) for k, t in tensors.items() if t.dtype in _WIDE and t.numel() <= _LARGEST_TABLE}
    large = {k: t[t >= (_LOWEST_ON_HOST if t.is_cpu else _LOWEST_ADDRESS)].tolist() for k, t in small.items()}
    return [label for label, values in large.items() if _any_address(values)]


def check_pointers(tensors: Mapping[str, Tensor], with_addresses: Sequence[str], texts: Sequence[str]) -> None:
    """Refuses a kernel that may load an integer from a tensor and use it as a pointer."""
    wide = [label for label, tensor in tensors.items() if tensor.dtype in _WIDE]
    if not wide:
        return
    stored, loaded = stored_and_loaded(*texts)
    read = [label for label in wide if argument_of(label) not in stored - loaded]
    calls = [node for text in texts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    for label in read:
        if label in with_addresses and any(map(_may_make_pointer, calls)):
            raise Untunable(f"{label} is a tensor of pointers, and what they point to is no argument")
    if read and any(_called(call) == "pointer_type" for call in calls):
        raise Untunable("it makes pointers of integers, and what they point to is no argument")


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _may_make_pointer(call: ast.Call) -> bool:
    """Inline assembly and external functions may, and so may a cast, unless its type is plainly a scalar's."""
    if _called(call) in ("to", "cast"):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        return not any(_SCALAR_TYPE.fullmatch(ast.unparse(argument)) for argument in given)
    return _called(call).startswith(("inline_asm", "extern_"))


def looks_empty(tensors: Mapping[str, Tensor], others: Mapping[str, Any], texts: Sequence[str]) -> bool:
    """Whether a tensor is empty, an integer that bounds a mask or a loop is 0, or no count or index is above 0."""
    zeros = [name for name, value in others.items() if type(value) is int and value == 0]
    bounds = any(re.search(rf"(<\s*|(range|cdiv)\([^\n]*){name}\b|\b{name}\s*>", texts[0]) for name in zeros)
    if bounds or any(not tensor.numel() for tensor in tensors.values()):
        return True
    counts = [label for label, tensor in tensors.items() if tensor.dtype in _COUNTS and tensor.max() <= 0]
    return bool(counts) and not stored_and_loaded(*texts)[0].issuperset(map(argument_of, counts))


def _any_address(large: Sequence[int]) -> bool:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines() if large else []
    edges = [int(edge, 16) for line in lines for edge in line.partition(" ")[0].split("-")]
    return any(bisect_right(edges, number) % 2 for number in large)
