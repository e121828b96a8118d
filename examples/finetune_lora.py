"""Fine-tunes a Mixture-of-Experts model on a text, by LoRA on its experts, which stay in 4 bits.

Needs `pip install "prime-kernels[transformers]" peft`.
"""

import argparse
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from tqdm import trange
from transformers import AutoTokenizer

from prime_kernels.transformers import add_lora, load_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def windows_of(arguments: argparse.Namespace) -> Tensor:
    text = (
        arguments.text.read_text("utf-8-sig")
        if arguments.text
        else "\n".join(pydoc_data.topics.topics.values())
    )
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0]
    if len(ids) < 2 * arguments.tokens:
        raise ValueError(f"the text must have twice --tokens, {2 * arguments.tokens}, but has {len(ids)}")
    return ids.unfold(0, arguments.tokens, arguments.tokens)


def train(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    held_out, *windows = windows_of(arguments).to(device)[:, None]
    config = LoraConfig(r=arguments.rank, lora_alpha=arguments.rank, target_modules=[])
    config.target_parameters = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
    model: Any = add_lora(load_model(arguments.model, device_map=device), config)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], arguments.lr
    )

    @torch.no_grad()
    def evaluate() -> float:
        return model.eval()(held_out, labels=held_out).loss.item()

    before = evaluate()
    model.train()
    for _ in (progress := trange(arguments.steps, unit="step")):
        ids = windows[int(torch.randint(len(windows), ()))]
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item(), refresh=False)
    print(f"loss on {arguments.tokens} tokens held out: {before:.3f} before, {evaluate():.3f} after")
    if arguments.out:
        model.save_pretrained(arguments.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--out", type=Path, help="a folder for the adapter")
    for name, default in (("steps", 100), ("tokens", 512), ("rank", 16), ("lr", 5e-4)):
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.tokens - 1, arguments.rank) < 1:
        parser.error("--steps and --rank must be at least 1, and --tokens at least 2")
    try:
        train(arguments)
    except UnicodeDecodeError as error:
        raise SystemExit(f"{arguments.text} must be UTF-8: {error}") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"{arguments.model}: {error}") from None


if __name__ == "__main__":
    main()
