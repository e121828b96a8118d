"""Times Prime-RL's MoE layer and its Qwen3-MoE as its trainer runs them, before and after `apply`.

Each block is fully checkpointed, the router is in FP32, and weights are quantized once a step. The layer is
timed both compiled and eagerly. The model is set up for compilation as the trainer does it, but its blocks
run eagerly: the FP32 router is an FSDP2 module, whose hook breaks the graph inside the checkpoint. Unlike the
trainer's defaults, nothing is offloaded to the CPU, since those copies would hide the experts' time.

Run this script in Prime-RL's environment. Timing Prime-RL's own FP8 experts also needs DeepGEMM.

python prime_rl_speed.py prime_rl.json
"""

import argparse
import gc
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from prime_rl.configs.trainer import ModelConfig
from prime_rl.trainer.model import apply_ac, apply_compile, apply_fp32_moe_router, forward, setup_fsdp
from prime_rl.trainer.models.base import PreTrainedModelPrimeRL
from prime_rl.trainer.models.layers.attn import FlashAttention
from prime_rl.trainer.models.layers.lm_head import inject_prime_lm_head
from prime_rl.trainer.models.qwen3_moe import Qwen3MoeConfig, Qwen3MoeForCausalLM
from prime_rl.trainer.parallel_dims import get_parallel_dims
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import scaled_dot_product_attention

import prime_kernels.prime_rl
from prime_kernels._bench.timing import by_turns_us

DEVICE, TOKENS, LAYERS, MICRO_BATCHES = "cuda", 16384, 4, 4
# Qwen3-30B-A3B, with 4 of its 48 layers. The vocabulary is cut in the same proportion.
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
OURS = "bf16", "mxfp8", "fp8_block", "nvfp4_a8", "nvfp4_a16"
# "torch" is Prime-RL's own BF16 experts, and "deepgemm" its own FP8 ones. The dense layers are always BF16.
RECIPES = "torch", *OURS, "deepgemm"
# Prime-RL's default settings. With one GPU, its trainer resolves `ep` to 1.
SETTINGS = ModelConfig(ep=1)
Cell = dict[str, Any]


def attend(_: nn.Module, *inputs: Any) -> Tensor:
    """Attends over one sequence with torch's SDPA, since FlashAttention has to be built from source."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs[:3])
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def build(recipe: str, layers: int, dtype: torch.dtype) -> Any:
    FlashAttention._compute_attention = attend
    # Without this patch, transformers would check that FlashAttention is installed.
    PreTrainedModelPrimeRL._check_and_adjust_attn_implementation = lambda *_, **__: "flash_attention_2"
    config = Qwen3MoeConfig(num_hidden_layers=layers, attn_implementation="flash_attention_2", **MODEL)
    config.fp8, config.use_cache = recipe == "deepgemm", False
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = Qwen3MoeForCausalLM(config).to(dtype)
        inject_prime_lm_head(model, chunk_size=SETTINGS.fused_lm_head_token_chunk_size)
    apply_fp32_moe_router(model)
    for weight in model.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.02)
    # With a small embedding, attention's output would dominate, and all tokens would choose the same experts.
    nn.init.normal_(model.model.embed_tokens.weight)
    return model


def layer_step(recipe: str) -> Callable[[], object]:
    """Returns one micro-batch of one layer. The weights stay gathered, so FSDP2's copies are not timed."""
    model = build(recipe, 1, torch.bfloat16)
    layers = model.model.layers
    layers[0] = layer = layers[0].mlp
    apply_ac(model, SETTINGS.ac)
    apply_compile(model, SETTINGS.compile)
    root: Any = fully_shard(nn.Sequential(layers[0]), ignored_params=set(layer.router.parameters()))
    if recipe in OURS:
        prime_kernels.prime_rl.apply(root, recipe)
    root.unshard()
    x, gradient = torch.randn(2, 1, TOKENS, MODEL["hidden_size"], dtype=torch.bfloat16, device=DEVICE)
    leaves = [x.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(root[0](x), leaves, gradient)


def model_step(recipe: str) -> Callable[[], object]:
    """Returns a training step: several micro-batches and the optimizer, on FP32 weights under FSDP2."""
    model = build(recipe, LAYERS, torch.float32)
    apply_ac(model, SETTINGS.ac)
    apply_compile(model, SETTINGS.compile)
    setup_fsdp(model, SETTINGS, get_parallel_dims(SETTINGS))
    if recipe in OURS:
        prime_kernels.prime_rl.apply(model, recipe)
    # A learning rate of zero keeps the routing the same for every recipe and step.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    ids = torch.randint(MODEL["vocab_size"], (1, TOKENS), device=DEVICE)
    inputs = {
        "position_ids": torch.arange(TOKENS, device=DEVICE)[None],
        "seq_lens": torch.tensor([TOKENS], device=DEVICE),
        "labels": ids.roll(-1),
        "temperature": torch.ones_like(ids, dtype=torch.float32),
    }

    def step() -> None:
        for _ in range(MICRO_BATCHES):
            (-forward(model, ids, **inputs)["logprobs"].mean()).backward()
        optimizer.step()
        # No value has changed, so mark the weights as written. They are then quantized again, as in training.
        torch.autograd.graph.increment_version(list(model.parameters()))
        optimizer.zero_grad()

    return step


def start() -> None:
    """Prepares this process as Prime-RL's trainer prepares a single rank."""
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("high")
    # The first timing allocates the buffer that flushes L2. Do that now, so that no peak includes it.
    by_turns_us([lambda: None], 1)


def measure(what: str, recipe: str, compiled: bool, step: Callable[[], object], before: int) -> Cell:
    """Times `step`. Its peak is all memory above `before`, which includes the weights and their copies."""

    def from_a_new_peak() -> None:
        torch.cuda.reset_peak_memory_stats()
        step()

    gc.collect()
    # The model keeps the trainer's own stance, under which its blocks fall back to eager mode.
    with torch.compiler.set_stance("default" if compiled or what == "model" else "force_eager"):
        (us,) = by_turns_us([from_a_new_peak], 15 if what == "layer" else 2)
    peak = torch.cuda.max_memory_allocated() - before
    return {"what": what, "recipe": recipe, "compiled": compiled, "us": us, "peak_bytes": peak}


def cells_of(what: str, recipe: str) -> list[Cell]:
    start()
    before = torch.cuda.memory_allocated()
    step = (layer_step if what == "layer" else model_step)(recipe)
    modes = (True, False) if what == "layer" else (False,)
    cells = [measure(what, recipe, compiled, step, before) for compiled in modes]
    dist.destroy_process_group()
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("json", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    arguments = parser.parse_args()
    report: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "cells": []}
    for what in ("layer", "model"):
        for recipe in arguments.recipes:
            # Each case has its own process, so that it inherits no memory or compiled code from another.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(cells_of, what, recipe).result()
            print(*cells, sep="\n", flush=True)
            report["cells"] += cells
            arguments.json.write_text(json.dumps(report, indent=1))
