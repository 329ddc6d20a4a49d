"""Cross-entropy of logits against class indices, and its gradient. No probability is stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import tuner

from ._checks import check_placement, check_tensors
from ._dependent_launch import can_follow, follow, lead
from ._rows.addressing import (
    as_rows,
    bodies,
    body_tile,
    edge_tile,
    eviction,
    is_ragged,
    load_tile,
    share_of,
    split_tile,
)
from ._rows.exponentials import MINUS_INFINITY, exp, fold_exponentials
from ._rows.two_pass import SIZES, default, empty_summary, launch, sweep
from ._sizes import cdiv, power_of_2
from ._training import by_autograd, check_alike, register

_REDUCTIONS = ("mean", "sum", "none")
_COUNTED_AT_ONCE = 4096


@triton.jit(do_not_specialize=["M", "N"])
def _exponential_sums(
    logits, target, partials, picked, M, N, gap,
    EARLY: tl.constexpr, RAGGED: tl.constexpr, EVICT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills `partials`, which is [M, splits, 2], and picks each target's logit: NaN if there is no such class."""
    lead(EARLY)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    split, splits = tl.program_id(1), tl.num_programs(1)
    wanted = tl.load(target + rows, rows < M, -1)
    body, summary = bodies(rows, M, N, RAGGED), empty_summary(ROWS, MINUS_INFINITY)
    if RAGGED:
        edges = load_tile(logits, gap, edge_tile(body, M, N, split == 0, split == 0), MINUS_INFINITY, "")
    first, last = share_of(N, split, splits, BLOCK)
    for step in range(first, last):
        values = load_tile(logits, gap, body_tile(body, step * BLOCK, BLOCK)[0], MINUS_INFINITY, EVICT)
        summary = fold_exponentials(summary, values.to(tl.float32), None, None, None)
    if RAGGED:
        summary = fold_exponentials(summary, edges.to(tl.float32), None, None, None)
    partials += (rows * splits + split) * 2
    tl.store(partials, summary[0], rows < M)
    tl.store(partials + 1, summary[1], rows < M)
    if split == 0:
        logit = tl.load(logits + rows * N + rows * gap + wanted, (wanted >= 0) & (wanted < N), float("nan"))
        tl.store(picked + rows, logit, rows < M)


@triton.jit(do_not_specialize=["M", "splits", "ignore_index"])
def _losses(
    partials, picked, target, out, M, splits, ignore_index,
    EARLY: tl.constexpr, REDUCTION: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One program makes a sum or a mean alone, so that its order is fixed."""
    follow(EARLY)
    lanes = tl.arange(0, SPLITS)[None, :]
    total, count = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.int32)
    for step in range(tl.program_id(0), (M - 1) // ROWS + 1, tl.num_programs(0)):
        rows = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        places, live = partials + (rows * splits + lanes) * 2, (rows < M) & (lanes < splits)
        peaks, sums = tl.load(places, live, 0.0), tl.load(places + 1, live, 0.0)
        logit = tl.load(picked + rows, rows < M, 0.0)
        counted = (tl.load(target + rows, rows < M, 0) != ignore_index) & (rows < M)
        peaks = tl.where(live, peaks, MINUS_INFINITY)
        summary = fold_exponentials(empty_summary(ROWS, MINUS_INFINITY), peaks, sums, None, None)
        losses = tl.where(counted, summary[0] - logit + tl.log(summary[1]), 0.0)
        if REDUCTION == "none":
            tl.store(out + rows, losses, rows < M)
        total += losses
        count += counted.to(tl.int32)
    if REDUCTION == "sum":
        tl.store(out, tl.sum(total))
    elif REDUCTION == "mean":
        tl.store(out, tl.sum(total) / tl.sum(count.to(tl.float32)))


def _shape(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> dict[str, Any]:
    if logits.dim() != 2 or target.shape != logits.shape[:1]:
        found = f"{tuple(logits.shape)} and {tuple(target.shape)}"
        raise ValueError(f"cross_entropy needs M x N logits and M class indices, not {found}")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"a reduction is mean, sum or none, not {reduction!r}")
    return {"M": logits.shape[0], "N": logits.shape[1], "reduction": reduction}


def _inputs(M: int, N: int, dtype: torch.dtype, device: torch.device, reduction: str = "mean") -> tuple[Any, ...]:
    target = torch.randint(max(N, 1), (M,), device=device)
    target[1::8] = -100
    return torch.randn(M, N, dtype=dtype, device=device), target, -100, reduction


def _reference(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def _outputs(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return logits.new_empty(target.shape if reduction == "none" else ())


@tuner.template(
    space="../search_spaces/cross_entropy.toml",
    shapes="../studies/cross_entropy.toml",
    default=lambda M, N, gpu: split_tile(M, N, gpu.sms, 64),
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    outputs=_outputs,
    cache_launches=True,
)
def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean", *, config: dict[str, Any]
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`. A target that is neither a class nor `ignore_index` gives NaN."""
    check_tensors("cross_entropy", logits)
    if target.dtype != torch.int64:
        raise TypeError(f"cross_entropy takes class indices in int64, not {target.dtype}")
    check_placement("cross_entropy", logits, target)
    (M, N), splits, rows = logits.shape, config["SPLITS"], config["ROWS"]
    out = _outputs(logits, target, ignore_index, reduction)
    if not M:
        return out.fill_(torch.nan if reduction == "mean" else 0)
    if not N:
        raise ValueError("cross_entropy needs at least one class")
    (logits, gap), target = as_rows(logits), target.contiguous()
    partials, picked = (logits.new_empty(size, dtype=torch.float32) for size in ((M, splits, 2), M))
    lanes = power_of_2(splits)
    at_once, early = max(2048 // lanes, 1), can_follow(logits)
    with torch.cuda.device(logits.get_device()):
        _exponential_sums[cdiv(M, rows), splits](
            logits, target, partials, picked, M, N, gap, early, is_ragged(N), eviction(config["STREAM"]), rows,
            config["BLOCK"], num_warps=config["num_warps"],
        )  # fmt: skip
        _losses[(cdiv(M, at_once) if reduction == "none" else 1,)](
            partials, picked, target, out, M, splits, ignore_index, early, reduction, at_once, lanes,
            num_warps=16, launch_pdl=early,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["M", "ignore_index"])
def _count_rows(target, count, M, ignore_index, EARLY: tl.constexpr, ROWS: tl.constexpr):
    """What a mean divides by: the number of rows that are not ignored, or 1 if all are."""
    lead(EARLY)
    counts = tl.zeros((ROWS,), tl.int32)
    for step in range((M - 1) // ROWS + 1):
        rows = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)
        counts += ((tl.load(target + rows, rows < M, 0) != ignore_index) & (rows < M)).to(tl.int32)
    tl.store(count, tl.maximum(tl.sum(counts.to(tl.float32)), 1.0))


@triton.jit
def _differences(values, summary, tile, extra):
    """The probabilities, less 1 at the target. An ignored row gets zeros, whatever it holds."""
    wanted, factor = extra[0], extra[1]
    if extra[2] is not None:
        follow(extra[3])
        factor /= tl.load(extra[2])
    shares = exp(values - summary[0]) * (1 / summary[1])
    return tl.where(factor == 0, 0.0, tl.where(tile[1] == wanted.to(tile[1].dtype), shares - 1, shares) * factor)


@triton.heuristics({"launch_pdl": lambda arguments: arguments["EARLY"]})
@triton.jit(do_not_specialize=[*SIZES, "grad_step", "ignore_index"])
def _logit_gradients(
    logits, out, words, M, N, gap, patience, grad, target, count, grad_step, ignore_index,
    EARLY: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """A row's factor is the gradient of its loss: 0 if it is ignored, and NaN if its class does not exist."""
    group = tl.program_id(0)
    if PLAN[0] == "split":
        group //= (N - 1) // PLAN[2] + 1
    rows = group.to(tl.int64) * PLAN[1] + tl.arange(0, PLAN[1])[:, None]
    wanted, given = tl.load(target + rows, rows < M, 0), tl.load(grad + rows * grad_step, rows < M, 0.0)
    factor = tl.where((wanted >= 0) & (wanted < N), given.to(tl.float32), float("nan"))
    sweep(
        logits, out, words, M, N, gap, patience, None, None, None, None,
        (wanted, tl.where(wanted == ignore_index, 0.0, factor), count, EARLY),
        fold_exponentials, _differences, MINUS_INFINITY, PLAN,
    )  # fmt: skip


def _gradient_shape(grad: Tensor, logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> dict[str, Any]:
    """The reduction hardly changes the work, so it is no dimension."""
    shape = _shape(logits, target, ignore_index, reduction)
    check_alike("cross_entropy_backward", "grad", grad, target.shape if reduction == "none" else ())
    return {"M": shape["M"], "N": shape["N"]}


def _gradient_inputs(M: int, N: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    return torch.ones((), dtype=dtype, device=device), *_inputs(M, N, dtype, device)


def _gradient_default(M: int, N: int, gpu: Any) -> dict[str, Any]:
    """For long rows, what the searches of `softmax` chose on an H100."""
    if 32768 < N <= 4096 * min(128, gpu.sms):
        return {"ROWS": 1, "BLOCK": 4096, "SPLIT": True, "STREAM": False, "num_warps": 4}
    return {**default(M, N), "STREAM": N > 16384}


@tuner.template(
    space="../search_spaces/softmax.toml",
    shapes="../studies/backward.toml",
    default=_gradient_default,
    shape=_gradient_shape,
    inputs=_gradient_inputs,
    reference=lambda grad, logits, *rest: by_autograd(lambda x: _reference(x, *rest), (logits,), grad)[0],
    baseline_name="torch's two passes",
    outputs=lambda grad, logits, *_: logits.new_empty(logits.shape),
    cache_launches=True,
)
def cross_entropy_backward(
    grad: Tensor, logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean",
    *, config: dict[str, Any],
) -> Tensor:  # fmt: skip
    """The gradient of the logits, given that of `cross_entropy` with the same arguments."""
    check_tensors("cross_entropy_backward", grad, logits)
    if target.dtype != torch.int64:
        raise TypeError(f"cross_entropy_backward takes class indices in int64, not {target.dtype}")
    check_placement("cross_entropy_backward", logits, target)
    out = logits.new_empty(logits.shape)
    if not out.numel():
        return out
    logits, target, count, early = as_rows(logits)[0], target.contiguous(), None, False
    if reduction == "mean":
        # The second kernel may start early only if nothing is launched between the two, as it is for split rows.
        count, early = logits.new_empty((), dtype=torch.float32), can_follow(logits) and not config["SPLIT"]
        with torch.cuda.device(logits.get_device()):
            _count_rows[(1,)](target, count, len(target), ignore_index, early, _COUNTED_AT_ONCE, num_warps=16)
    step = grad.stride(0) if grad.dim() else 0
    launch(_logit_gradients, logits, out, grad, target, count, step, ignore_index, early, **config)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, target, *ctx.options = inputs
    ctx.save_for_backward(logits, target)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.options), None


register(cross_entropy, _backward, _save)
