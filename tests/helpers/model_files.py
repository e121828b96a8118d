"""Folders of tiny models for vLLM: in BF16, or with random 4-bit experts under other libraries' names."""

import json
import re

import peft
import pytest
import torch
from checkpoints import mxfp4, write
from models import tiny
from safetensors.torch import load_file

from prime_kernels import RECIPES
from prime_kernels.transformers import add_lora

KINDS = ("qwen3_moe", "mixtral", "glm4_moe", "gpt_oss")
# Every recipe runs on a family with tensors for each expert and on one that stacks them. The other families
# differ only in names and in shared experts, so two recipes are enough there.
each_kind_and_recipe = pytest.mark.parametrize(
    ("kind", "recipe"),
    [(kind, recipe) for kind in (KINDS[0], KINDS[3]) for recipe in RECIPES]
    + [(kind, recipe) for kind in KINDS[1:3] for recipe in ("fp8_block", "nvfp4")],
)
OPTIONS = {"four_over_six": True, "arithmetic": "prime", "backward": "bf16"}
_NOT_EXPERTS = ["lm_head", "*attn*", "*.gate", "*.router", "*shared_experts*"]
_GROUPS = {
    "nvfp4": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    "mxfp4": {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "scale_dtype": "torch.uint8",
    },
}


def saved(folder, kind="qwen3_moe", recipe="nvfp4", options=None, **changes):
    """Returns the trainer's model."""
    trainer = tiny(kind, implementation=f"prime_{recipe}", **changes)
    if options:
        trainer.config.prime_options = options
    trainer.save_pretrained(folder)
    return trainer


def take_a_step(trainer, folder):
    for name, weight in trainer.named_parameters():
        if ".experts." in name:
            weight.data.normal_(std=0.1 + 0.1 * torch.rand(()).item())
    trainer.save_pretrained(folder)


def add_adapter(trainer, folder, seed=0, parameters=("gate_up_proj", "down_proj"), **settings):
    """Returns PEFT's model, with a random adapter in FP32 whose scale is no power of two."""
    torch.manual_seed(seed)
    settings = {"r": 8, "lora_alpha": 11, "target_modules": []} | settings
    config = peft.LoraConfig(target_parameters=[f"experts.{name}" for name in parameters], **settings)
    tuned = add_lora(trainer, config)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.1)
    tuned.save_pretrained(folder)
    return tuned


def update_config(folder, **changes):
    """A value of None removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    removed = [key for key, value in changes.items() if value is None]
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key not in removed})
    )


def compressed_tensors(format, targets=r"re:.*\.experts\..*"):
    name = f"{format}-pack-quantized"
    group = {"targets": [targets], "weights": _GROUPS[format], "format": name}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "config_groups": {"experts": group},
        "ignore": [],
    }


def _random_matrix(name, shape, format, span):
    """Returns the tensors that stand for one weight. gpt-oss's is `[E, K, N]`, and any other `[N, K]`."""
    is_stacked = len(shape) == 3
    shape = (shape[0], shape[2], shape[1]) if is_stacked else shape
    if format == "mxfp4":
        codes, scales = mxfp4(*shape, span=span)
        if is_stacked:
            return {f"{name}_blocks": codes, f"{name}_scales": scales}
        return {f"{name}_packed": codes.flatten(1), f"{name}_scale": scales}
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = torch.randint(0x60, 0x7F, (*shape[:-1], shape[-1] // 16), dtype=torch.uint8)
    scales, factor = scales.view(torch.float8_e4m3fn), torch.rand(()) / 4000 + 1e-4
    if format == "nvfp4":
        return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_global_scale": 1 / factor[None]}
    if is_stacked:
        codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
    stem = f"{name}_" if is_stacked else name.removesuffix("weight")
    return {
        name: codes,
        f"{stem}weight_scale": scales,
        f"{stem}weight_scale_2": factor,
        f"{stem}input_scale": torch.ones(()),
    }


def save_in_4_bits(folder, kind, format, seed=0, span=3, layers=r"\d+", model=None, **changes):
    """`format` is "modelopt", or compressed-tensors' "nvfp4" or "mxfp4". gpt-oss has its own MXFP4."""
    (model or tiny(kind, **changes)).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(seed)
    for name in sorted(tensors):
        if re.search(rf"layers\.{layers}\..*\.experts\.", name) and "bias" not in name:
            tensors |= _random_matrix(name, tensors.pop(name).shape, format, span)
    write(folder, tensors)
    if format == "modelopt":
        stored = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": _NOT_EXPERTS}
    elif (kind, format) == ("gpt_oss", "mxfp4"):
        stored = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    else:
        stored = compressed_tensors(format, rf"re:.*layers\.{layers}\..*\.experts\..*")
    update_config(folder, quantization_config=stored)
    return tensors
