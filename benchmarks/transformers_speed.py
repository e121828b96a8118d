"""Times a training step and `generate` in eager transformers, on a few layers of a random Qwen3-30B-A3B.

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

# The baseline, which is transformers' own implementation of the experts.
OWN = "grouped_mm"
# The model has only some of the 48 layers, and its vocabulary is cut in the same proportion.
WORDS_PER_LAYER = 3152
SEQUENCES = 4
BATCHES = 1, 16, 128
FEW_TOKENS, MORE_TOKENS = 8, 40


def build(shape: Model, layers: int) -> Any:
    torch.manual_seed(0)
    model = random_model(shape, layers, OWN, WORDS_PER_LAYER * layers)
    # With a small embedding, attention's output would dominate, and all tokens would choose the same experts.
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    return model


def time_training(shape: Model, layers: int) -> dict[str, float]:
    """Returns the milliseconds of a forward and a backward pass, for each implementation of the experts."""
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
    """Returns the tokens a second of each model, by batch size.

    The models are timed in alternation, because the host's speed drifts. Each rate comes from the difference
    between a long and a short generation, which leaves out the prefill.
    """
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
