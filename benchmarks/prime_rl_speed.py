"""Times Prime-RL's MoE layer and its Qwen3-MoE, before and after `apply`. Run it in Prime-RL's environment.

python prime_rl_speed.py prime_rl.json
"""

import argparse
import gc
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from prime_rl.trainer.models.base import PreTrainedModelPrimeRL
from prime_rl.trainer.models.layers.attn import FlashAttention
from prime_rl.trainer.models.layers.lm_head import inject_prime_lm_head
from prime_rl.trainer.models.qwen3_moe import Qwen3MoeConfig, Qwen3MoeForCausalLM
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import prime_kernels.prime_rl
from prime_kernels._bench.timing import by_turns_us, peak_bytes

TOKENS, LAYERS = 16384, 4
# The vocabulary is cut as the 48 layers are.
MODEL = {
    "vocab_size": 12608,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
RECIPES = "torch", "bf16", "mxfp8", "nvfp4_a16", "nvfp4"


def attend(_: nn.Module, *inputs: Any) -> Tensor:
    """In the place of FlashAttention, which is built from source. There is one sequence."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs[:3])
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def build(recipe: str, layers: int) -> Any:
    FlashAttention._compute_attention = attend
    # transformers would look for the package.
    PreTrainedModelPrimeRL._check_and_adjust_attn_implementation = lambda *_, **__: "flash_attention_2"
    config = Qwen3MoeConfig(num_hidden_layers=layers, attn_implementation="flash_attention_2", **MODEL)
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(config).bfloat16()
    inject_prime_lm_head(model)
    for weight in model.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.02)
    # Otherwise attention's output outweighs the embedding, and all tokens choose the same experts.
    nn.init.normal_(model.model.embed_tokens.weight)
    if recipe != "torch":
        prime_kernels.prime_rl.apply(model, recipe)
    return model


def layer_step(recipe: str, compiled: bool) -> Callable[[], object]:
    layer = build(recipe, 1).model.layers[0].mlp
    if compiled:
        layer.compile()
    x, gradient = torch.randn(2, 1, TOKENS, MODEL["hidden_size"], dtype=torch.bfloat16)
    leaves = [x.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), leaves, gradient)


def model_step(recipe: str, compiled: bool) -> Callable[[], object]:
    model = build(recipe, LAYERS)
    for block in model.model.layers if compiled else ():
        block.compile()
    # A rate of zero keeps the routing the same for every recipe and step.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    ids, lengths = torch.randint(MODEL["vocab_size"], (1, TOKENS)), torch.tensor([TOKENS])

    def step() -> None:
        logits = model(input_ids=ids, seq_lens=lengths)["logits"]
        cross_entropy(logits[0].float(), ids[0].roll(-1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(what: str, compiled: bool, recipe: str) -> dict[str, Any]:
    torch.compiler.reset()
    gc.collect()
    # As Prime-RL sets it.
    torch._dynamo.config.capture_scalar_outputs = True
    with torch.device("cuda"):
        step = (layer_step if what == "layer" else model_step)(recipe, compiled)
    (us,) = by_turns_us([step], 15 if what == "layer" else 7)
    return {"what": what, "recipe": recipe, "compiled": compiled, "us": us, "peak_bytes": peak_bytes(step)}


CELLS = [
    (what, compiled, recipe)
    for what in ("layer", "model")
    for compiled in (False, True)
    for recipe in (RECIPES[:3] if compiled else RECIPES)
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("json", type=Path)
    path = parser.parse_args().json
    report: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "cells": []}
    for cell in CELLS:
        report["cells"].append(measure(*cell))
        print(report["cells"][-1], flush=True)
        path.write_text(json.dumps(report, indent=1))
