"""Times a random Qwen3-30B-A3B of fewer layers in transformers, eagerly: a training step, and `generate`.

python transformers_speed.py
"""

import copy
import json
import time
from functools import partial
from typing import Any

import torch
import transformers
from random_qwen3 import DEVICE, QWEN3, TOY, device_name, random_model, wants_toy

from prime_kernels._bench.shapes import Model
from prime_kernels._bench.timing import device_us
from prime_kernels.transformers import freeze_experts

OWN = "grouped_mm"
# The vocabulary is cut as the 48 layers are.
WORDS_PER_LAYER = 3152
SEQUENCES = 4
BATCHES = 1, 16, 128
FEW_TOKENS, MORE_TOKENS = 8, 40


def build(shape: Model, layers: int) -> Any:
    torch.manual_seed(0)
    model = random_model(shape, layers, OWN, WORDS_PER_LAYER * layers)
    # Otherwise attention's output outweighs the embedding, and all tokens choose the same experts.
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    return model


def time_training(shape: Model, layers: int) -> dict[str, float]:
    """Milliseconds, forward and backward."""
    model, times = build(shape, layers).train(), {}
    ids = torch.randint(model.config.vocab_size, (SEQUENCES, shape.tokens // SEQUENCES), device=DEVICE)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    for name in (OWN, "prime_bf16", "prime_mxfp8", "prime_nvfp4_a16"):
        model.set_experts_implementation(name)
        times[name] = device_us(step, DEVICE) / 1e3
    return times


def seconds(model: Any, ids: torch.Tensor, count: int) -> float:
    start = time.perf_counter()
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, min_new_tokens=count, max_new_tokens=count).tolist()
    return time.perf_counter() - start


def time_generation(shape: Model, layers: int) -> dict[str, dict[int, float]]:
    """Tokens a second, by batch. The models take turns, since the host's speed drifts."""
    models = {OWN: build(shape, layers).eval()}
    models["prime_nvfp4_a16"] = frozen = copy.deepcopy(models[OWN])
    freeze_experts(frozen, "nvfp4_a16")
    rates: dict[str, dict[int, float]] = {name: {} for name in models}
    for batch in BATCHES:
        ids = torch.randint(frozen.config.vocab_size, (batch, 8), device=DEVICE)
        calls = {
            (name, count): partial(seconds, model, ids, count)
            for name, model in models.items()
            for count in (FEW_TOKENS, MORE_TOKENS)
        }
        turns = [{key: call() for key, call in calls.items()} for _ in range(4)]
        for name in models:
            few, more = (min(turn[name, count] for turn in turns) for count in (FEW_TOKENS, MORE_TOKENS))
            rates[name][batch] = batch * (MORE_TOKENS - FEW_TOKENS) / (more - few)
    return rates


if __name__ == "__main__":
    toy = wants_toy(__doc__)
    shape = TOY if toy else QWEN3
    report = {
        "device": device_name(),
        "transformers": transformers.__version__,
        "step_ms": time_training(shape, 1 if toy else 4),
        "tokens_per_second": time_generation(shape, 1 if toy else 12),
    }
    print(json.dumps(report))
