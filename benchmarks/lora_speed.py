"""Times LoRA on the quantized experts of a random Qwen3-30B-A3B: first one layer's, then the whole model.

python lora_speed.py    # needs an 80 GB card, because the model is built in BF16 before it is quantized
"""

import gc
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from random_qwen3 import DEVICE, QWEN3, TOY, device_name, random_model, wants_toy

from prime_kernels._bench.shapes import Model, route
from prime_kernels._bench.timing import device_us
from prime_kernels.transformers import add_lora, freeze_experts


def lora_config() -> LoraConfig:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return LoraConfig(r=16, target_modules=[], target_parameters=targets)


def with_packed_lora(model: Any, recipe: str = "nvfp4_a16") -> Any:
    freeze_experts(model, recipe)
    return add_lora(model, lora_config())


def measure(step: Callable[[], object]) -> dict[str, float]:
    gc.collect()
    if DEVICE.type == "cpu":
        return {"ms": device_us(step, DEVICE) / 1e3}
    torch.cuda.reset_peak_memory_stats()
    return {"ms": device_us(step, DEVICE) / 1e3, "peak_bytes": torch.cuda.max_memory_allocated()}


def time_experts(shape: Model, implementation: str, adapt: Callable[[Any], object]) -> dict[str, float]:
    """Times the forward and backward passes of one layer's experts, after `adapt` has changed the model."""
    adapt(model := random_model(shape, 1, implementation))
    experts, ids = model.model.layers[0].mlp.experts, route(shape).to(DEVICE)
    x, gradient = torch.randn(2, shape.tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
    weights = torch.rand(ids.shape, device=DEVICE, dtype=torch.bfloat16)
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    leaves = x.requires_grad_(), weights.requires_grad_(), *trained
    held = sum(tensor.nbytes for tensor in (*experts.state_dict().values(), *trained))
    timing = measure(lambda: torch.autograd.grad(experts(x, ids, weights), leaves, gradient))
    return timing | {"weight_and_gradient_bytes": held}


def time_model(shape: Model, layers: int, vocabulary: int) -> dict[str, float]:
    """Times whole LoRA training steps, with gradient checkpointing and AdamW."""
    model = with_packed_lora(random_model(shape, layers, "eager", vocabulary)).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    ids, losses = torch.randint(vocabulary, (1, shape.tokens), device=DEVICE), []

    def step() -> None:
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    timing = measure(step)
    assert losses[-1] < losses[0]
    return timing | {"tokens_per_second": shape.tokens / timing["ms"] * 1e3}


if __name__ == "__main__":
    toy = wants_toy(__doc__)
    shape = TOY if toy else QWEN3
    report = {
        "device": device_name(),
        "our_bf16_step": time_experts(shape, "prime_bf16", lambda model: model),
        "our_lora": time_experts(shape, "eager", with_packed_lora),
        "our_lora_a8": time_experts(shape, "eager", lambda model: with_packed_lora(model, "nvfp4_a8")),
        "pefts_lora": time_experts(shape, "grouped_mm", lambda model: get_peft_model(model, lora_config())),
        "model": time_model(shape, 2, 64) if toy else time_model(replace(shape, tokens=2048), 48, 151936),
    }
    print(json.dumps(report))
