"""Runs a real model with its experts under each recipe, and reports the loss of quality against BF16.

Each row gives the perplexity, the KL divergence from the BF16 model with its standard error, the size of the
experts, two mismatches, and a sample.

The mismatches matter for RL. Each is the KL divergence from a sampler under the recipe to a trainer: first a
trainer in BF16, and then one under the same recipe. The sampler uses eager attention and the trainer does
not, so the two differ in their last bits, as a real sampler and trainer do.

The script needs transformers: `pip install transformers`.
"""

import argparse
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import prime_kernels
from prime_kernels.transformers import freeze_experts

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "In Python, a decorator is"
# The rows of the report, each with its arguments for `freeze_experts`. "eager" runs transformers' own
# experts.
VARIANTS: dict[str, dict[str, Any]] = {
    "eager": {},
    "bf16": {"recipe": "bf16"},
    "mxfp8": {"recipe": "mxfp8"},
    "fp8_block": {"recipe": "fp8_block"},
    "nvfp4_a16": {"recipe": "nvfp4_a16"},
    "nvfp4_a16, search": {"recipe": "nvfp4_a16", "scale_search": True},
    "nvfp4_a8": {"recipe": "nvfp4_a8"},
    "nvfp4_a8, search": {"recipe": "nvfp4_a8", "scale_search": True},
    "mxfp4_a16": {"recipe": "mxfp4_a16"},
    "mxfp4_a8": {"recipe": "mxfp4_a8"},
    "nvfp4": {"recipe": "nvfp4"},
    "nvfp4, 4over6": {"recipe": "nvfp4", "four_over_six": True},
    "nvfp4, search": {"recipe": "nvfp4", "scale_search": True},
}


def expert_bytes(model: torch.nn.Module) -> int:
    modules = [module for module in model.modules() if hasattr(module, "has_gate")]
    return sum(part.nbytes for module in modules for part in module.state_dict().values())


def divergence_of(p: Tensor, q: Tensor) -> Tensor:
    """Returns KL(p || q) for each token, in nats. Both arguments are log-probabilities."""
    return (p.exp() * (p - q)).sum(-1)


def report(arguments: argparse.Namespace, device: str) -> Iterator[str]:
    text = (
        arguments.text.read_text("utf-8-sig")
        if arguments.text
        else "\n".join(pydoc_data.topics.topics.values())
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, truncation=True, max_length=arguments.tokens, return_tensors="pt").input_ids.to(
        device
    )
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    if ids.numel() < 2 or prompt.input_ids.numel() < 1:
        raise ValueError("the text must have at least two tokens, and the prompt at least one")

    yield f"back end {prime_kernels.backend(device)}, {ids.numel()} tokens"
    header = f"{'experts':<18}{'perplexity':>11}{'KL, nats':>10}{'+-':>8}{'MiB':>9}"
    yield f"{header}{'mismatch: BF16':>16}{'same':>8}  after {arguments.prompt!r}"
    reference: Tensor | None = None
    # "eager" always runs, and runs first, since it is the reference for the other rows.
    for name in tqdm(dict.fromkeys(["eager", *arguments.rows]), unit="recipe", leave=False):
        model: Any = AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=torch.bfloat16, experts_implementation="eager"
        )
        model.to(device)
        if options := VARIANTS[name]:
            freeze_experts(model, **options)
        predicted = model(ids).logits[0].float().log_softmax(-1)
        reference = predicted if reference is None else reference
        perplexity = torch.nn.functional.nll_loss(predicted[:-1], ids[0, 1:]).exp()
        divergence = divergence_of(reference, predicted)
        error = divergence.std() / len(divergence) ** 0.5
        generated = model.generate(prompt.input_ids, max_new_tokens=arguments.new_tokens, do_sample=False)
        sample = tokenizer.decode(generated[0, prompt.input_ids.shape[1] :])
        figures = f"{perplexity:>11.3f}{divergence.mean():>10.4f}{error:>8.4f}"
        model.set_attn_implementation("eager")
        sampled = model(ids).logits[0].float().log_softmax(-1)
        unequal, equal = (divergence_of(sampled, trainer).mean() for trainer in (reference, predicted))
        figures += f"{expert_bytes(model) / 2**20:>9.4g}{unequal:>16.4f}{equal:>8.4f}"
        yield f"{name:<18}{figures}  {sample!r}"
        del model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file to score (default: Python's language reference)"
    )
    parser.add_argument(
        "--tokens", type=int, default=1024, help="the number of tokens to score (default: %(default)s)"
    )
    parser.add_argument("--prompt", default=PROMPT, help="the text that the sample continues")
    parser.add_argument(
        "--new-tokens", type=int, default=16, help="the sample's length in tokens (default: %(default)s)"
    )
    parser.add_argument(
        "--rows", nargs="+", choices=VARIANTS, default=VARIANTS, help="the rows to report (default: all)"
    )
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.new_tokens < 1:
        parser.error("--tokens must be at least 2, and --new-tokens at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        prime_kernels.load("flash_moe", device)
        with torch.no_grad():
            for line in report(arguments, device):
                tqdm.write(line)
    except UnicodeDecodeError as error:
        raise SystemExit(f"{arguments.text} must be UTF-8: {error}") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"{arguments.model}: {error}") from None


if __name__ == "__main__":
    main()
