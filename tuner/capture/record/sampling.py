"""Finds the large tensors for which a sample of their values will do, and takes that sample.

Only Inductor's pointwise kernels and reductions qualify. Their configs compute the same function of any data, and their
text is plain enough to show where a value is used. A kernel that a person wrote may rely on more, such as an order.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tuner.core import syntax

_LEAST_BYTES = 2**20
_SAMPLE = 4096
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_POINTER = re.compile(r"(in|out|in_out)_ptr\d+")
_SENTINEL = 8192.0  # a larger value may be a mask's, whose places matter
# A kernel may subtract a saved maximum before an exponential. Values in new places then exceed it by at most this.
_EXPONENT_SPAN = 16.0


@dataclass
class Uses:
    """Of a generated kernel's pointers."""

    loaded: set[str] = field(default_factory=set)
    exact: set[str] = field(default_factory=set)  # its values reach an address, an assertion, or `==` with other data
    exponents: set[str] = field(default_factory=set)
    _sources: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # of each variable

    @classmethod
    def of(cls, text: str) -> "Uses":
        uses, nodes = cls(), list(ast.walk(ast.parse(text)))
        assignments = [(node.targets, node.value) for node in nodes if isinstance(node, ast.Assign)]
        assignments += [([node.target], node.value) for node in nodes if isinstance(node, ast.AugAssign)]
        known = -1
        while known != (known := sum(map(len, uses._sources.values()))):  # a loop carries values backwards
            for targets, value in assignments:
                for name in syntax.names(targets):
                    uses._sources[name] |= uses._reaching([value])
        for node in nodes:
            if isinstance(node, ast.Call):
                uses._note_call(node)
            elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
                left, right = (uses._reaching([side]) for side in (node.left, node.comparators[0]))
                if left and right and ast.dump(node.left) != ast.dump(node.comparators[0]):  # `x != x` tests for NaN
                    uses.exact |= left | right
        return uses

    def _reaching(self, nodes: list[ast.expr]) -> set[str]:
        names = syntax.names(nodes)
        return {each for name in names for each in ([name] if _POINTER.fullmatch(name) else self._sources[name])}

    def _note_call(self, call: ast.Call) -> None:
        called = ast.unparse(call.func).rpartition(".")[2]
        if called in ("load", "store") or called.startswith("atomic_"):
            pointers = set(filter(_POINTER.fullmatch, names := syntax.names(call.args[:1])))
            self.loaded |= set() if called == "store" else pointers
            self.exact |= {source for name in names for source in self._sources[name]}
        elif called == "device_assert" or any(_POINTER.fullmatch(ast.unparse(each)) for each in call.args):
            self.exact |= self._reaching(call.args)
        elif "exp" in called or "softmax" in called:
            self.exponents |= self._reaching(call.args)


def samples_of(tensors: Mapping[str, Tensor], text: str) -> dict[str, Tensor]:
    """For one label of each storage that need not be kept, some of its values, sorted. `text` is the kernel's."""
    by_storage: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for label, tensor in tensors.items():
        if tensor.untyped_storage().nbytes() >= _LEAST_BYTES and "tl.dot(" not in text:
            by_storage[tensor.untyped_storage().data_ptr()][label] = tensor
    uses = Uses.of(text) if by_storage else Uses()
    found = ((next(iter(views)), _sample(views, uses)) for views in by_storage.values())
    return {label: sample for label, sample in found if sample is not None}


def _sample(views: Mapping[str, Tensor], uses: Uses) -> Tensor | None:
    """None if it matters which value is where. What a kernel only writes may hold anything beforehand."""
    dtypes = {tensor.dtype for tensor in views.values()}
    if len(dtypes) > 1 or dtypes.pop() not in _DTYPES or not uses.exact.isdisjoint(views):
        return None
    if not all(_POINTER.fullmatch(label) and tensor.numel() for label, tensor in views.items()):
        return None
    if not (inputs := [tensor for label, tensor in views.items() if label in uses.loaded]):
        return torch.zeros(1, dtype=next(iter(views.values())).dtype, device="cpu")
    ends = torch.stack([end for tensor in inputs for end in (tensor.amin(), tensor.amax())])
    low, high = float(ends.min()), float(ends.max())
    if not -_SENTINEL < low <= high < _SENTINEL or (high - low > _EXPONENT_SPAN and uses.exponents & views.keys()):
        return None
    sample = _drawn(inputs)
    return None if low < high and sample[0] == sample[-1] else sample  # its few other values are what counts


def _drawn(tensors: Sequence[Tensor]) -> Tensor:
    generator, parts = torch.Generator().manual_seed(0), []
    for tensor in map(torch.atleast_1d, tensors):
        places = [torch.randint(size, (_SAMPLE,), generator=generator, device="cpu") for size in tensor.shape]
        parts.append(tensor[tuple(each.to(tensor.device) for each in places)].cpu())
    return torch.cat(parts).sort().values
