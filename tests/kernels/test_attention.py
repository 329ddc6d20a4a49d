import pytest
import torch

from tuner.kernels.attention import attention

from .tile_tools import check_defaults, close, gated, misaligned, same_layout, strided

TMA = {"TMA": True, "BLOCK_M": 64, "BLOCK_N": 32, "GROUP_H": 8, "WAVES": 0, "num_warps": 4, "num_stages": 2}


def tensors(B, HQ, HKV, SQ, SKV, D):
    return [torch.randn(B, heads, length, D) for heads, length in ((HQ, SQ), (HKV, SKV), (HKV, SKV))]


def by_the_book(q, k, v, causal, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, (SQ, SKV) = q.double() @ k.mT * scale, (q.shape[2], k.shape[2])
    if causal:
        scores[..., torch.arange(SKV) > torch.arange(SQ)[:, None] + SKV - SQ] = -torch.inf
    return scores.softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize(("tma", "waves"), [(True, 0), (False, 4)])
def test_grouped_heads_with_ragged_lengths(tma, waves):
    shape = {"B": 1, "HQ": 6, "HKV": 2, "SQ": 23, "SKV": 101, "D": 24, "causal": True}
    gated(attention, shape, **TMA | {"TMA": tma, "WAVES": waves})


@pytest.mark.parametrize(
    ("sizes", "causal", "scale"),
    [
        ((1, 4, 1, 1, 140, 16), True, 0.25),  # decoding, with split keys
        ((1, 2, 2, 70, 3, 5), True, 0.5),  # most queries see no key
        ((1, 2, 1, 9, 67, 8), False, -30.0),
        ((1, 1, 1, 3, 70, 1), False, 0.0),
        ((1, 2, 1, 9, 300, 8), True, 0.0),
        ((1, 1, 1, 1, 1, 1), True, 1.0),
        ((0, 2, 1, 3, 3, 8), False, 1.0),
        ((1, 2, 1, 0, 3, 8), True, 1.0),
        ((1, 2, 1, 3, 0, 8), False, 1.0),
    ],
)
def test_the_kernel_and_its_reference_follow_the_definition(sizes, causal, scale):
    arguments = *tensors(*sizes), causal, scale
    close(attention(*arguments), by_the_book(*arguments))
    close(attention.template.reference(*arguments), by_the_book(*arguments))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinity
def test_a_query_that_sees_no_key_gives_zeros_whatever_the_values():
    q, k, v = tensors(1, 1, 1, 128, 8, 16)
    v[0, 0, 7] = torch.inf
    assert torch.equal(attention(q, k, v, True)[0, 0, :120], torch.zeros(120, 16))


def test_views_need_no_copy_or_other_config():
    q, k, v = tensors(2, 2, 1, 5, 40, 8)
    for view in (misaligned, strided, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)):
        close(attention(*map(view, (q, k, v)), True, config=TMA), by_the_book(q, k, v, True, 8**-0.5))
    k, v = (x[:1].expand(2, -1, -1, -1) for x in (k, v))
    close(attention(q, k, v, config=TMA), attention.template.baseline(q, k, v, False, None))
    same_layout(attention, strided(q), k, v)


def test_the_default_serves_every_shape():
    check_defaults(attention, B=[1], HQ=[8], HKV=[1, 8], SQ=[0, 1, 3, 9, 999], SKV=[77], D=[1, 64, 96, 256])


def test_bad_calls():
    q, k, v = tensors(1, 3, 2, 4, 4, 8)
    with pytest.raises(ValueError, match="HKV dividing HQ"):
        attention(q, k, v)
    with pytest.raises(ValueError, match="at most 256"):
        attention(*tensors(1, 1, 1, 1, 1, 257))
