"""Reads a model's `quantization_config`: how its weights are stored, and which layers are left out."""

import re
from collections.abc import Callable, Collection
from itertools import combinations

from tuner.core.errors import TunerError
from tuner.workload.model_fields import Fields, list_at, size_at


def storage_of(config: object) -> tuple[str, int]:
    """How the linear layers' weights are stored, and how many of a row share a scale (0 for all)."""
    match config:
        case None:
            return "plain", 0
        case {"quant_method": "fp8", "weight_block_size": size} if size is not None:
            return _blocks("weight_block_size", size)
        case {"quant_method": "fp8"}:
            return "float8", 0
        case {"quant_method": "fbgemm_fp8"}:
            return "float8_rows", 0
        case {"quant_method": "gptq", "bits": 4, "sym": True, "group_size": int(group)}:
            return "int4", group
        case {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}:
            return "nf4", 64
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} if len(groups) == 1:
            return _compressed_tensors(*groups.values())
    return "other", 0


def _blocks(key: str, size: object) -> tuple[str, int]:
    sides = re.findall(r"[^\s,x()\[\]]+", size) if isinstance(size, str) else size
    if not isinstance(sides, list) or len(sides) != 2:
        raise TunerError(f"{key} is {size!r:.60}; it must be two whole numbers, as in [128, 128]")
    rows, columns = (size_at({key: side}, key) for side in sides)
    return "float8_blocks" if rows == columns else "float8_oblong_blocks", columns


def _compressed_tensors(scheme: object) -> tuple[str, int]:
    match scheme:
        case {"weights": {"type": "float", "num_bits": 8} as weights, "input_activations": {"num_bits": 8}}:
            match weights:
                case {"strategy": "block", "block_structure": size}:
                    return _blocks("block_structure", size)
                case {"strategy": "tensor"}:
                    return "float8", 0
                case {"strategy": "channel"}:
                    return "float8_rows", 0
        case {"input_activations": dict()}:
            pass  # four-bit products take 16-bit activations
        case {"weights": {"type": "int", "num_bits": 4, "symmetric": True, "group_size": int(group)}}:
            return "int4", group
    return "other", 0


def plain_modules(config: Fields) -> Callable[[list[str]], bool]:
    """A test of whether a linear layer, given by all the names that it may have, is left out of the quantisation."""
    is_compressed = config.get("quant_method") == "compressed-tensors"
    entries = [each for key in ("ignore", "ignored_layers", "modules_to_not_convert") for each in list_at(config, key)]
    is_ignored = _matcher(entries, in_part=not is_compressed)
    groups = config.get("config_groups")
    schemes = [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    targets = [each for scheme in schemes for each in list_at(scheme, "targets")]
    if not targets or any(str(each).isidentifier() and str(each)[0].isupper() for each in targets):  # a class
        return lambda names: any(map(is_ignored, names))
    is_target = _matcher(targets, in_part=False)
    return lambda names: any(map(is_ignored, names)) or not any(map(is_target, names))


def _matcher(entries: Collection[object], in_part: bool) -> Callable[[str], bool]:
    """An entry is a module's name, or a pattern after `re:`. With `in_part`, it may be any run of a name's parts."""
    texts = {str(each).strip() for each in entries}
    whole = {text.rstrip(".") for text in texts}
    try:
        patterns = [re.compile(text.removeprefix("re:")) for text in texts if text.startswith("re:")]
    except re.error as error:
        raise TunerError(f"quantization_config has a bad pattern, {error.pattern!r:.60}: {error}") from None

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = [".".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2)] if in_part else [name]
        return not whole.isdisjoint(runs) or any(pattern.match(name) for pattern in patterns)

    return matches
