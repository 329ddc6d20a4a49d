"""Prints, as JSON, configs of each family in the arguments, with the layers that Transformers builds from them."""

import json
import random
import sys

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

# Each is multiplied by a number of its own, so that a size read from the wrong key shows.
SIZES = """hidden_size intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size
vocab_size head_dim num_experts num_local_experts n_routed_experts n_shared_experts q_lora_rank kv_lora_rank v_head_dim
qk_nope_head_dim linear_key_head_dim linear_value_head_dim linear_num_value_heads"""
FLIPPED = ("attention_bias", "mlp_bias", "qkv_bias")
SOME_DENSE = {"decoder_sparse_step": 2, "interleave_moe_layer_step": 2}


def layers(written):
    config = AutoConfig.for_model(**written)
    with torch.device("meta"):
        has_head = type(config) in AutoModelForCausalLM._model_mapping
        model = (AutoModelForCausalLM if has_head else AutoModel).from_config(config)
    found = {
        "linears": [] if has_head else [(config.vocab_size, config.hidden_size, False)],
        "norms": [],
        "experts": [],
    }
    for name, module in model.named_modules():
        weights = dict(module.named_parameters(recurse=False))
        if "down_proj" in weights:
            found["experts"].append(list(weights["down_proj"].shape))
        elif "weight" in weights and weights["weight"].ndim == 2 and not isinstance(module, torch.nn.Embedding):
            found["linears"].append((*weights["weight"].shape, "bias" in weights))
        elif "norm" in name and "weight" in weights and "linear_attn" not in name:
            found["norms"].append(len(weights["weight"]))
    return found, config


def cases(family):
    """One that leaves all to the defaults, and one with other values, as it is written by hand and as it is saved."""
    bare = {"model_type": f"{family}_text" if f"{family}_text" in CONFIG_MAPPING else family, "num_hidden_layers": 4}
    if family == "glm4_moe":  # its default heads do not divide its default hidden size
        bare["head_dim"] = 128
    found, config = layers(bare)
    yield bare, found
    defaults, rng = config.to_dict(), random.Random(family)
    changed = bare | {key: defaults[key] * rng.choice([2, 3, 5]) for key in SIZES.split() if defaults.get(key)}
    changed |= {key: not defaults[key] for key in FLIPPED if key in defaults}
    changed |= {key: value for key, value in SOME_DENSE.items() if key in defaults}
    found, config = layers(changed)
    yield changed, found
    yield json.loads(config.to_json_string()), found


print(json.dumps([case for family in sys.argv[1:] for case in cases(family)]))
