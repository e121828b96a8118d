"""Tiny random models of transformers."""

import json
import re

import torch
import transformers
from checkpoints import mxfp4, write
from safetensors.torch import load_file

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.15,
}
SHARED = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 96,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": SHARED
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "glm4_moe": SHARED | {"head_dim": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
}

# The further families that ModelOpt exports.
_LOCAL, _INNER = {"num_local_experts": 4}, {"moe_intermediate_size": 96}
_QWEN = _INNER | {"num_experts": 4, "shared_expert_intermediate_size": 64}
FAMILIES = MODELS | {
    "ernie4_5_moe": _INNER | {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0},
    "granitemoe": _LOCAL,
    "lfm2_moe": _INNER | {"num_experts": 4, "num_dense_layers": 0, "layer_types": ["full_attention"]},
    "llama4_text": _LOCAL | {"head_dim": 32, "intermediate_size_mlp": 96, "num_experts_per_tok": 1},
    "minimax_m2": _LOCAL | {"head_dim": 32},
    "nemotron_h": _INNER
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 64, "layers_block_type": ["moe"]},
    "olmoe": {"num_experts": 4},
    "phimoe": _LOCAL,
    "qwen2_moe": _QWEN,
    "qwen3_5_moe_text": _QWEN | {"layer_types": ["full_attention"], "head_dim": 32},
}


_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "index_head_dim": 64, "index_n_heads": 2, "index_topk": 16}
# Families whose checkpoints have names or layouts of their own.
OTHERS = {
    "aria_text": {"moe_num_experts": 4, "moe_topk": 2},
    "hy_v4": SHARED | _TOKENS | _LATENT | {"mlp_layer_types": ["sparse"]},
}


def tiny(kind, device="cpu", implementation="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | (FAMILIES | OTHERS)[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation=implementation, attn_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.to(device)


def with_vision(implementation="eager", kind="qwen3_vl_moe"):
    """Qwen3-VL-MoE or Step-3.7, whose experts are in a submodel that has a config of its own."""
    torch.manual_seed(0)
    text = COMMON | {"moe_intermediate_size": 96, "head_dim": 128}
    if kind == "qwen3_vl_moe":
        text |= {"num_experts": 4}
        vision = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
        }
    else:
        text |= _TOKENS | {"n_routed_experts": 4, "mlp_layer_types": ["sparse"], "sliding_window": 16}
        vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "image_size": 28}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.bfloat16, experts_implementation=implementation, attn_implementation="eager"
    )


def frozen(kind="qwen3_moe", recipe="nvfp4_a16", device="cpu", **changes):
    # ModelOpt's exporter imports this file, and must run without the package.
    from prime_kernels.transformers import freeze_experts

    freeze_experts(model := tiny(kind, device, **changes), recipe)
    return model


def pretrained(folder, **arguments):
    """Calls the plain `from_pretrained` of the class that the folder names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager", **arguments)


def experts_of(model, layer=0):
    return [module for module in model.modules() if "has_gate" in vars(module)][layer]


def packed_parts(model):
    weights = [weight for weight in model.parameters() if hasattr(weight, "packed")]
    return [getattr(weight, name) for weight in weights for name in weight.format.part_names]


def logits(model):
    return model(torch.arange(3, 50, device=model.device)[None], use_cache=False).logits


def edit_config(folder, **changes):
    """A value of None removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    gone = [key for key, value in changes.items() if value is None]
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in gone}))


def stored_tensors(folder):
    return {
        name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def save_as_deepseek_v4(folder, span=3, **settings):
    """Under DeepSeek's own names, with random MXFP4 experts, and dense layers in block FP8."""
    torch.manual_seed(0)
    shape = dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "o_lora_rank"), 128
    )
    layers = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "topk_method": "noaux_tc"}
    others = {"num_key_value_heads": 1, "o_groups": 1, "swiglu_limit": 0.5}
    config = transformers.AutoConfig.for_model("deepseek_v4", **COMMON | SHARED | shape | layers | others)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    renames = {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    }
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if ".experts." in name:
            codes, scales = mxfp4(*tensor.shape, span=span)
            tensor = codes.flatten(1).view(torch.int8)
        elif re.search(r"(attn|shared_experts)\.w", name):
            scales = torch.randint(120, 124, [size // 128 for size in tensor.shape], dtype=torch.uint8)
            tensor = (64 * tensor).to(torch.float8_e4m3fn)
        if tensor.itemsize == 1:
            tensors[name.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
        tensors[name] = tensor
    write(folder, tensors)
    stored = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    }
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": stored, "expert_dtype": "fp4"} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return tensors
