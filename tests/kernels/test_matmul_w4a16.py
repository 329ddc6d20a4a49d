import numpy as np
import pytest
import torch

from tuner.kernels._matmul.four_bit import LEVELS, unpack_w4, unpacking_ptx
from tuner.kernels.matmul_w4a16 import matmul_w4a16, pack_w4

from .tile_tools import check_defaults, close, gated, misaligned, same_layout, strided


@pytest.mark.parametrize(("codebook", "group", "split", "unroll"), [("int4", 128, 1, 2), ("nf4", 64, 4, 1)])
def test_ragged_sizes(codebook, group, split, unroll):
    shape = {"M": 17, "N": 67, "K": 301, "codebook": codebook, "group_size": group}
    gated(matmul_w4a16, shape, SPLIT_K=split, UNROLL=unroll)


@pytest.mark.parametrize("codebook", LEVELS)
def test_packing_takes_each_weight_to_its_nearest_level(codebook):
    weight = torch.randn(5, 150)
    weight[1] = 0
    packed, scales = pack_w4(weight, 64, codebook)
    assert (packed.shape, packed.dtype, scales.shape) == ((3, 5, 16), torch.int16, (3, 5))
    levels = scales.T.repeat_interleave(64, 1)[:, :150, None] * torch.tensor(LEVELS[codebook])
    nearest = levels.gather(2, (levels - weight[..., None]).abs().argmin(2, keepdim=True))[..., 0]
    close(unpack_w4(packed, scales, codebook, 150, torch.float32), nearest)
    assert (nearest - weight).norm() < 0.15 * weight.norm()
    x = torch.randn(2, 3, 150)
    close(matmul_w4a16(strided(x), misaligned(packed), strided(scales), codebook), x @ nearest.T)
    same_layout(matmul_w4a16, x, packed, scales)


def test_the_packed_format():
    weight = torch.zeros(1, 64)
    weight[0, 1::16] = torch.tensor([7.0, -7.0, 1.0, -2.0])
    packed, scales = pack_w4(weight, 64)
    assert [word & 0xFFFF for word in packed[0, 0, :2].tolist()] == [0x8888, 0x691F] and scales.tolist() == [[1.0]]


def run_ptx(text, words, scales, dtype):
    """The few instructions that unpacking uses, as NVIDIA's PTX manual defines them, on arrays of registers."""
    registers = {"$4": words, "$5": scales}
    for line in text.strip("{ }").split(";")[1:-1]:
        opcode, target, *sources = line.replace(",", "").split()
        given = [registers[s] if s in registers else np.full_like(words, int(s, 0)) for s in sources]
        a, b, c, table = [*given, None, None, None][:4]
        match opcode.partition(".")[0]:
            case "mov":
                value = a
            case "shr":
                value = a >> b
            case "and":
                value = a & b
            case "lop3":
                value = sum((table >> (4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1)) & 1) << i for i in range(32))
            case "prmt":
                assert not (c & 0x8888).any()  # these bits would ask for a byte's sign
                both = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32)
                value = sum((both >> 8 * (c >> 4 * i & 7) & 255) << 8 * i for i in range(4))
            case "fma":
                assert opcode.endswith(".f16x2" if dtype == torch.float16 else ".bf16x2")
                x, y, z = (torch.from_numpy(r.view(np.int16)).view(dtype).double() for r in (a, b, c))
                value = (x * y + z).to(dtype).view(torch.int16).numpy().view(np.uint32)
        registers[target] = value.astype(np.uint32)
    return [torch.from_numpy(registers[f"${j}"].view(np.int16)).view(dtype) for j in range(4)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("codebook", LEVELS)
def test_the_ptx_unpacks_every_word_as_the_reference_does(codebook, dtype):
    torch.manual_seed(0)
    words, scales = torch.randperm(2**16).to(torch.int16), torch.randn(2**16).to(dtype)
    pairs = (x.view(torch.int16).numpy().view(np.uint32) for x in (words, scales))
    planes = run_ptx(unpacking_ptx(codebook, dtype), *pairs, dtype)
    assert torch.equal(torch.stack(planes, 1), unpack_w4(words[None, :, None], scales[None], codebook, 4, dtype))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_sizes_0_and_1(sizes):
    M, N, K = sizes
    x, weight = torch.randn(M, K), torch.ones(N, K)
    close(matmul_w4a16(x, *pack_w4(weight)), x @ weight.T)


def test_the_default_serves_every_shape():
    check_defaults(matmul_w4a16, M=[0, 1, 17, 100, 9999], N=[0, 1, 5000], K=[1, 300, 9999], group_size=[64, 128, 256])


def test_bad_calls():
    x, (packed, scales) = torch.ones(1, 128), pack_w4(torch.ones(2, 128))
    with pytest.raises(ValueError, match="64, 128 or 256"):
        pack_w4(x, 32)
    with pytest.raises(ValueError, match="int4 or nf4"):
        matmul_w4a16(x, packed, scales, "fp4")
    with pytest.raises(ValueError, match="what pack_w4 made"):
        matmul_w4a16(torch.ones(1, 129), packed, scales)
    with pytest.raises(TypeError, match="float32 scales"):
        matmul_w4a16(x, packed, scales.half())
    with pytest.raises(RuntimeError, match="no backward"):
        matmul_w4a16(x, packed, scales.requires_grad_())
