"""Runs an RL loop on one GPU: samples in vLLM, takes a policy-gradient step in transformers, and reloads.

A small random Mixture-of-Experts model learns to count: a token earns a reward of 1 if it is one more than
the token before it. With --lora the model is frozen, and each step sends vLLM a new adapter instead of new
weights.

The script needs `pip install transformers vllm matplotlib`, and `peft` too for --lora.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from torch import Tensor
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

import prime_kernels.transformers
from prime_kernels.optim import AdamW

# vLLM logs several lines for each reload, which would bury the progress bar. It reads this variable as it is
# imported, so the variable has to be set first.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

NUMBERS, SEQUENCES, LENGTH, RANK = 32, 64, 16, 16
MODEL = {
    "vocab_size": NUMBERS,
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}


def sample(sampler: Any, adapter: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Samples from random first tokens. Returns the ids, and the log-probability of each sampled token."""
    firsts = torch.randint(NUMBERS, (SEQUENCES,)).tolist()
    settings = SamplingParams(max_tokens=LENGTH, ignore_eos=True, detokenize=False, logprobs=0)
    prompts = [{"prompt_token_ids": [first]} for first in firsts]
    results = sampler.generate(prompts, settings, use_tqdm=False, lora_request=adapter)
    outputs = [result.outputs[0] for result in results]
    ids = [[first, *output.token_ids] for first, output in zip(firsts, outputs, strict=True)]
    logs = [
        [step[id].logprob for id, step in zip(output.token_ids, output.logprobs, strict=True)]
        for output in outputs
    ]
    return torch.tensor(ids, device=device), torch.tensor(logs, device=device)


def with_adapter(model: Any, recipe: str) -> Any:
    from peft import LoraConfig

    prime_kernels.transformers.freeze_experts(model, recipe)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=["o_proj"], target_parameters=experts)
    return prime_kernels.transformers.add_lora(model, config)


def train(recipe: str, steps: int, lora: bool, folder: str) -> dict[str, list[float]]:
    torch.manual_seed(0)
    config, name = AutoConfig.for_model("qwen3_moe", **MODEL), f"prime_{recipe}"
    trainer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=name)
    trainer.cuda().save_pretrained(folder)
    trainer, adapter = with_adapter(trainer, recipe) if lora else trainer, None
    trained = [weight for weight in trainer.parameters() if weight.requires_grad]
    optimizer = AdamW(trained, 2e-3 if lora else 4e-4)
    # Prefix caching is off, since a cached prefix would be reused after the weights have changed.
    sampler = LLM(
        folder, quantization=name, enable_prefix_caching=False, skip_tokenizer_init=True, max_model_len=64,
        max_num_seqs=SEQUENCES, kv_cache_memory_bytes=1 << 27, gpu_memory_utilization=0.01,
        use_tqdm_on_load=False, enable_lora=lora, max_lora_rank=RANK,
        lora_target_modules=["o_proj", "experts"],
    )  # fmt: skip
    curves: dict[str, list[float]] = {"reward": [], "mismatch": []}
    for step in (progress := trange(steps, unit="step")):
        ids, sampled = sample(sampler, adapter, trainer.device)
        rewards = (ids[:, 1:] == (ids[:, :-1] + 1) % NUMBERS).float()
        logs = trainer(ids[:, :-1]).logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        # `gap.exp()` is the importance ratio of the trainer to the sampler, and the mean reward is the
        # baseline.
        gap = logs - sampled
        (-gap.exp() * (rewards - rewards.mean())).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if lora:
            # vLLM reads an adapter from disk when it first sees the adapter's id, and evicts the oldest one.
            # So each step uses a new id.
            trainer.save_pretrained(path := f"{folder}/adapter")
            adapter = LoRARequest(f"step {step}", step + 1, path)
        else:
            trainer.save_pretrained(folder)
            sampler.collective_rpc("reload_weights")
        curves["reward"].append(rewards.mean().item())
        # An estimate of the KL divergence from the sampler to the trainer.
        curves["mismatch"].append((gap.expm1() - gap).mean().item())
        progress.set_postfix({label: curve[-1] for label, curve in curves.items()}, refresh=False)
    return curves


def plot(curves: dict[str, list[float]], image: Path) -> None:
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    left.plot(curves["reward"], linewidth=1)
    left.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.02))
    right.semilogy(curves["mismatch"], linewidth=1)
    right.set(xlabel="step", ylabel="KL from sampler to trainer, nats")
    figure.savefig(image, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--recipe",
        choices=prime_kernels.RECIPES,
        default="nvfp4_a16",
        help="the recipe of both the trainer and the sampler (default: %(default)s)",
    )
    parser.add_argument("--lora", action="store_true", help="train an adapter on frozen experts")
    parser.add_argument("--steps", type=int, default=80, help="the number of RL steps (default: %(default)s)")
    parser.add_argument(
        "--image", type=Path, default=Path("rl_loop.png"), help="the plot to write (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not arguments.image.parent.is_dir():
        parser.error(f"there is no folder {arguments.image.parent}")
    if not torch.cuda.is_available():
        raise SystemExit("vLLM's engine needs a GPU, and torch sees none.")
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        curves = train(arguments.recipe, arguments.steps, arguments.lora, folder)
    plot(curves, arguments.image)
    for label, curve in curves.items():
        print(f"{label}: {curve[0]:.3g} at the first step, {curve[-1]:.3g} at the last")


if __name__ == "__main__":
    main()
