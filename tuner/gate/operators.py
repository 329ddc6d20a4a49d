"""Torch's operators, grouped by how a correct kernel may round them and by which elements they read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tuner.backends.dispatch import Operator
from tuner.gate.tree import map_tensors, tensors_in

Operands = tuple[tuple[Any, ...], dict[str, Any]]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move or select values, and round nothing.
MOVES = _names(
    """_local_scalar_dense _to_copy _unsafe_index abs amax amin aminmax cat clamp clamp_max clamp_min clone
    constant_pad_nd copy diag_embed embedding empty_like eq fill flip full_like gather hardtanh im2col index
    index_copy index_fill index_put index_select isinf isnan masked_fill masked_scatter masked_select maximum minimum
    nan_to_num ne neg new_empty new_empty_strided new_full new_ones new_zeros nonzero ones_like reflection_pad1d
    reflection_pad2d relu repeat replication_pad1d replication_pad2d resize roll scatter select_scatter set
    slice_scatter squeeze stack t take threshold_backward transpose tril triu unsqueeze where zero zeros_like"""
)
# These are discontinuous, so that the least error in an operand can change the result by a whole step.
STEPS = _names("bucketize ceil floor floor_divide ge gt histc le lt round searchsorted sign trunc")
SORTS = _names("sort topk")
# These pick elements by rank, so that a near tie can go either way.
PICKS_ALONG_DIM = SORTS | _names("argmax argmin kthvalue max median min mode nanmedian")
PICKS = PICKS_ALONG_DIM | _names(
    "adaptive_max_pool2d adaptive_max_pool3d cummax cummin max_pool2d_with_indices max_pool3d_with_indices"
)
# These compare an operand with a constant inside, so the result at that constant is well defined.
THRESHOLDS = _names(
    """_prelu_kernel_backward elu_backward hardshrink hardshrink_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward heaviside leaky_relu_backward sgn softshrink_backward threshold threshold_backward"""
)
# Triton can do these in a 16-bit dtype. It does all other functions in fp32.
ARITHMETIC = _names("add addcdiv addcmul div lerp mul pow rsub sub")
# These work out a gradient from the forward pass's result, which a kernel has saved in the working dtype.
FROM_RESULT = _names("_log_softmax_backward_data _softmax_backward_data sigmoid_backward tanh_backward")
# Kernels build these from terms near 1, as in `2 * sigmoid(2 * x) - 1`, so their error does not shrink with them.
NEAR_ONE = _names(
    """_log_softmax celu cos elu erf erfc expm1 gelu gelu_backward log log10 log1p log2 log_sigmoid_forward logaddexp
    logsumexp mish sigmoid silu_backward sin sinh softplus tanh"""
)
SOFTMAXES = _names("_log_softmax _safe_softmax _softmax")
EXPONENTIALS = SOFTMAXES | _names("exp exp2 logsumexp sigmoid tanh")
# Matrix products, by the position of the left factor.
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
SUMS = _names("convolution cumsum mean sum")
# Sums that kernels make with one atomic add for each term.
SCATTERS = _names("embedding_dense_backward index_add index_put scatter_add scatter_reduce")
# These return uninitialised memory.
UNINITIALISED = _names("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
# These replace elements of their first operand without reading them.
OVERWRITES = _names("copy fill index_copy index_fill index_put masked_fill masked_scatter scatter zero")
# These can leave elements of an operand out of their result.
SELECTS = OVERWRITES | _names(
    """_embedding_bag _embedding_bag_forward_only _unsafe_index as_strided constant_pad_nd diagonal embedding gather
    index index_select masked_select nll_loss2d_forward nll_loss_forward select select_scatter slice slice_scatter split
    split_with_sizes take tril triu unbind unfold where"""
)


def is_plain_product(names: set[str]) -> bool:
    """Whether these make a matrix product or a convolution, to which zeros and ties are like any other values."""
    products = {*PRODUCTS, "convolution", "convolution_backward"}
    linear = products | _names("_to_copy _unsafe_view add clone detach expand mul permute t transpose view")
    return names <= linear and not names.isdisjoint(products)


def is_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product")


def map_operands(function: Callable[[Tensor], Tensor], operator: Operator, operands: Operands) -> Operands:
    """The operands with each floating tensor that is only read replaced."""

    def replace(name: str, value: Any) -> Any:
        if name in operator.written:
            return value
        return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, value)

    args, kwargs = operands
    return tuple(map(replace, operator.parameters, args)), {name: replace(name, v) for name, v in kwargs.items()}


def written_by(operator: Operator, operands: Operands) -> list[Tensor]:
    if not operator.written:
        return []
    given = dict(zip(operator.parameters, operands[0], strict=False)) | operands[1]
    return tensors_in([given.get(name) for name in operator.written])


def accumulates(name: str, operands: Operands) -> bool:
    return name == "index_put" and any(operands[0][3:4])
