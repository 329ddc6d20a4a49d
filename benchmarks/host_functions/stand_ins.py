"""What the unpacked files import from the rest of vLLM and SGLang. Each answers as it would on an H100."""

import enum
import logging
import os
from types import SimpleNamespace

import torch


def stand_in(name: str):
    """The stand-in of that name, or else a class that raises if anything calls it."""

    def refuse(*args, **kwargs):
        raise NotImplementedError(f"{name} was not unpacked, and has no stand-in")

    return _STAND_INS[name] if name in _STAND_INS else type(name, (), {"__new__": refuse})


def _returning(value):
    return lambda *args, **kwargs: value


class _Logger(logging.LoggerAdapter):
    debug_once = info_once = warning_once = _returning(None)


class KVQuantMode(enum.IntEnum):
    NONE = 0
    FP8_PER_TENSOR = 1
    INT8_PER_TOKEN_HEAD = 2
    FP8_PER_TOKEN_HEAD = 3
    INT4_PER_TOKEN_HEAD = 4


_yes, _no = _returning(True), _returning(False)
_FP8 = torch.float8_e4m3fn
_GPU = os.environ.get("STAND_IN_GPU", "NVIDIA H100 80GB HBM3")  # in the names of config files
_VLLM = {
    "current_platform": SimpleNamespace(
        is_cuda=_yes,
        is_cuda_alike=_yes,
        is_cpu=_no,
        is_integrated_gpu=_no,
        is_rocm=_no,
        is_xpu=_no,
        fp8_dtype=_returning(_FP8),
        simple_compile_backend="inductor",
        has_device_capability=lambda capability: capability <= 90,
        is_device_capability=lambda capability: capability == 90,
        is_device_capability_family=lambda capability: capability == 90,
    ),
    "direct_register_custom_op": _returning(None),
    "FP8_DTYPE": _FP8,
    "get_config": _returning(None),
    "get_device_name_as_file_name": _returning(_GPU.replace(" ", "_")),
    "get_fp8_min_max": _returning((torch.finfo(_FP8).min, torch.finfo(_FP8).max)),
    "get_max_shared_memory_bytes": _returning(232448),
    "HAS_TRITON": True,
    "init_logger": lambda name: _Logger(logging.getLogger(name)),
    "is_quantized_kv_cache": lambda dtype: dtype.startswith("fp8"),
    "KVQuantMode": KVQuantMode,
    "NULL_BLOCK_ID": 0,
}
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_SGLANG = {
    "current_arch": _returning(
        SimpleNamespace(
            is_sm=lambda major, minor=0: (major, minor) == (9, 0),
            is_sm_at_least=lambda major, minor=0: (major, minor) <= (9, 0),
        )
    ),
    "get_context": _returning(SimpleNamespace(is_config_namespace_published=_no)),
    "get_device_name": _returning(_GPU),
    "get_platform": _returning(SimpleNamespace(is_sm90=True)),
    "log_info_on_rank0": _returning(None),
    "register_custom_op": _returning(lambda function: function),
    "get_device_core_count": _returning(132),
    "get_moe_padding_size": _returning(0),
    "is_arch_support_pdl": _returning(not _INTERPRETED),  # the interpreter has no dependent launches
    "is_cuda": _yes,
    "is_sm90_supported": _yes,
    "torch_release": tuple(map(int, torch.__version__.split(".")[:2])),
    **dict.fromkeys(["is_batch_invariant_mode_enabled", "use_gfx115_kernels"], _no),
    **dict.fromkeys(["is_cpu", "is_gfx95_supported", "is_gfx1250_supported", "is_hip", "is_xpu"], _no),
}
_STAND_INS = _VLLM | _SGLANG

if _INTERPRETED:
    torch.cuda.get_device_capability = _returning((9, 0))  # vLLM's cache write asks it of its tensors' device
