"""The two products of a mixture-of-experts layer, which are all of it that a config changes.

Each has inputs of its own, already quantised and sorted, so that the engine's compiled operators between them are
neither timed nor needed. A *visit* is one token's use of one expert.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import triton.language as tl

import tuner

from .._sizes import cdiv
from ._float8 import dequantised, result_dtype, scales, whole_numbers

Tensor = torch.Tensor
# The visits in the order of their experts, each expert's padded to whole tiles; each tile's expert; the padded count.
Sorted = tuple[Tensor | None, Tensor, Tensor]

TILE_ROWS = (8, 16, 32, 64, 128, 256)  # the values of BLOCK_SIZE_M that visits are sorted for
_CHOICES = {"quant": ("none", "tensor", "channel", "block"), "routing": ("even", "skewed"), "shared": (0, 1)}
_COMPUTE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_BATCH = 2**26  # the elements of each operand in one batched product of the reference


@dataclass(frozen=True)
class Layer:
    """What the tensors' sizes do not say."""

    quant: str  # what one scale of the float8 weights covers
    block: int  # the side of that block, or 0
    ep: int  # this card has one in `ep` of the routed experts
    shared: int  # 1 if the last expert is one that every token visits
    routing: str

    def __post_init__(self) -> None:
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) not in known:
                raise tuner.TunerError(f"{name} is one of {', '.join(map(str, known))}, not {value!r}")
        if (self.quant == "block") != (self.block > 0) or self.ep < 1:
            raise tuner.TunerError("quant=block goes with a block above 0, and ep is at least 1")

    @property
    def block_shape(self) -> list[int] | None:
        return [self.block, self.block] if self.block else None

    @property
    def flags(self) -> dict[str, Any]:
        """The keywords by which both engines' launchers are told the quantisation."""
        integers = dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False)
        float8 = {"use_fp8_w8a8": self.quant != "none", "per_channel_quant": self.quant == "channel"}
        return integers | float8 | {"block_shape": self.block_shape}


@dataclass(frozen=True)
class Product:
    """One launch."""

    a: Tensor
    b: Tensor
    out: Tensor
    a_scale: Tensor | None
    b_scale: Tensor | None
    visits_per_row: int  # of `a`
    weighted: bool

    @property
    def compute_type(self) -> Any:
        return _COMPUTE_TYPES[self.out.dtype]


def products(x: tuple[Any, ...], w: tuple[Any, ...], ids: Tensor) -> tuple[Product, Product]:
    """The gate and up projection of the tokens, and the down projection of the visits."""
    (tokens, visits, tokens_scale, visits_scale), (w1, w2, w1_scale, w2_scale) = x, w
    up, down = (tokens.new_empty(*ids.shape, b.shape[1], dtype=result_dtype(tokens)) for b in (w1, w2))
    first = Product(tokens, w1, up, tokens_scale, w1_scale, ids.shape[1], weighted=False)
    return first, Product(visits, w2, down, visits_scale, w2_scale, 1, weighted=True)


def table(tables: dict[int, Sorted], config: dict[str, Any]) -> Sorted:
    if (rows := config["BLOCK_SIZE_M"]) not in tables:
        raise ValueError(f"BLOCK_SIZE_M must be one of {', '.join(map(str, tables))}, not {rows}")
    return tables[rows]


def dtype_key(quant: str, dtype: torch.dtype) -> str | None:
    """What both engines call the dtype when they look a config up."""
    return "fp8_w8a8" if quant != "none" else "float32" if dtype == torch.float32 else None


def make_inputs(
    sizes: tuple[int, int, int, int, int],
    layer: Layer,
    dtype: torch.dtype,
    device: torch.device,
    sort: Callable[[Tensor, int, int, Layer], Sorted],
) -> tuple[Any, ...]:
    """`sort` is the engine's way to order the visits, given their experts, the number of those and a tile's rows."""
    M, E, N, K, top_k = sizes
    if min(sizes) < 1 or not layer.shared < top_k <= (E - layer.shared) * layer.ep + layer.shared:
        raise tuner.TunerError(f"{M} tokens cannot each visit {top_k} of {E * layer.ep} experts of {N} x {K}")
    if layer.quant == "none" and dtype not in _COMPUTE_TYPES:
        raise tuner.TunerError(f"{dtype} experts need a quant of tensor, channel or block")
    x = [_operand((rows, depth), 1.0, layer, dtype, device) for rows, depth in ((M, K), (M * top_k, N))]
    w = [_operand((E, rows, depth), depth**-0.5, layer, dtype, device) for rows, depth in ((2 * N, K), (K, N))]
    ids = _route(M, E, top_k, layer, device)
    shares = torch.empty(M, top_k, device=device).uniform_(0.5 / top_k, 1.5 / top_k)
    tables = {rows: sort(ids, E, rows, layer) for rows in TILE_ROWS}
    return (x[0][0], x[1][0], x[0][1], x[1][1]), (w[0][0], w[1][0], w[0][1], w[1][1]), shares, ids, tables, layer


def _operand(
    sizes: tuple[int, ...], spread: float, layer: Layer, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Activations or all experts' weights, with their scales."""
    if layer.quant == "none":
        return torch.empty(sizes, dtype=dtype, device=device).normal_(std=spread), None
    *experts, rows, depth = sizes
    if layer.quant == "block":
        layout = [*experts, cdiv(rows, layer.block) if experts else rows, cdiv(depth, layer.block)]
    else:
        layout = [*experts, rows, 1] if layer.quant == "channel" else experts or [1]
    return whole_numbers(*sizes, dtype=dtype, device=device), scales(*layout, typical=spread / 2, device=device)


def _route(M: int, E: int, top_k: int, layer: Layer, device: torch.device) -> Tensor:
    """Each visit's expert, or -1 if another card has it. Skewed, the n-th expert is 1/n as likely as the first."""
    if torch.device(device).type == "meta":
        return torch.empty(M, top_k, dtype=torch.int32, device=device)
    routed = (E - layer.shared) * layer.ep
    waits = torch.empty(M, routed, device=device).exponential_()
    if layer.routing == "skewed":
        waits *= torch.arange(1, routed + 1, device=device)
    waits[0, 0] = 0  # so that this card always has work
    chosen = waits.topk(top_k - layer.shared, largest=False).indices
    own = torch.where(chosen % layer.ep == 0, chosen // layer.ep, -1)
    return torch.cat([own, own.new_full((M, layer.shared), E - 1)], 1).int()


def sorted_visits(ids: Tensor, E: int, rows: int, length: int, with_remote: bool) -> Sorted:
    """The table of `moe_align_block_size`, with `length` places. `with_remote` gives other cards' visits tiles too."""
    places = ids.new_full((length,), ids.numel())
    tile_experts = ids.new_full((cdiv(length, rows),), -1)
    if ids.is_meta:
        return places, tile_experts, ids.new_empty(1)
    groups, visits = (ids.flatten().long() + 1).sort(stable=True)
    if not with_remote:
        groups, visits = groups[groups > 0], visits[groups > 0]
    counts = groups.bincount(minlength=E + 1)
    tiles = (counts + rows - 1) // rows
    padding = tiles * rows - counts
    places[torch.arange(len(visits), device=ids.device) + (padding.cumsum(0) - padding)[groups]] = visits.int()
    used = torch.repeat_interleave(tiles)
    tile_experts[: len(used)] = used - 1
    return places, tile_experts, ids.new_full((1,), len(used) * rows)


def shape(x: tuple[Any, ...], w: tuple[Any, ...], shares: Tensor, ids: Tensor, _: Any, layer: Layer) -> dict[str, Any]:
    (E, K, N), (M, top_k) = w[1].shape, ids.shape
    return {"M": M, "E": E, "N": N, "K": K, "top_k": top_k, **asdict(layer)}


def reference(
    x: tuple[Any, ...], w: tuple[Any, ...], shares: Tensor, ids: Tensor, _: Any, layer: Layer
) -> tuple[Tensor, ...]:
    """The rows of visits to other cards are left unwritten."""
    experts, both = ids.flatten(), products(x, w, ids)
    counts = (experts + 1).bincount(minlength=len(w[0]) + 1)[1:].tolist()
    for product in both:
        a, out = product.a, product.out.flatten(0, 1)
        a = a if product.a_scale is None else dequantised(a, product.a_scale, 1, layer.block)
        for batch in _batches(counts, *product.b.shape[1:]):
            visits, real = _visits_by_expert(experts, batch, max(counts[batch]))
            b = product.b[batch]
            if product.b_scale is not None:
                scale = product.b_scale[batch]
                b = dequantised(b, scale if scale.dim() == 3 else scale[:, None, None], layer.block, layer.block)
            results, visits = (a[visits // product.visits_per_row] @ b.mT)[real], visits[real]
            out[visits] = (results * shares.flatten()[visits, None] if product.weighted else results).to(out.dtype)
    return tuple(product.out for product in both)


def _batches(counts: list[int], rows: int, depth: int) -> Iterator[slice]:
    """Runs of experts whose products fit in one batch, when all are padded to the most visits among them."""
    start = 0
    for end in range(1, len(counts) + 1):
        each = max(rows * depth, max(counts[start : end + 1]) * max(rows, depth))
        if end == len(counts) or (end + 1 - start) * each > _BATCH:
            if any(counts[start:end]):
                yield slice(start, end)
            start = end


def _visits_by_expert(experts: Tensor, batch: slice, most: int) -> tuple[Tensor, Tensor]:
    """A row of `most` visits for each expert, and which of those are its own."""
    own = experts == torch.arange(batch.start, batch.stop, device=experts.device)[:, None]
    real, visits = own.int().topk(most)
    return visits, real.bool()


EXPERTS: dict[str, Any] = {
    "space": "../../search_spaces/engine_experts.toml",
    "reference": reference,
    "dtypes": ("bfloat16",),
    "exact": ("E", "N", "K", "top_k", "block", "ep", "shared"),
    "vary": ("activations",),
    "flops": lambda M, N, K, top_k, ep, shared: 6 * M * N * K * ((top_k - shared) / ep + shared),
}
