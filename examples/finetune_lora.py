"""Fine-tunes a Mixture-of-Experts model on a text, with LoRA on its experts, which stay frozen in 4 bits.

The script prints the loss on a held-out piece of the text, before and after training. It needs transformers
and PEFT: `pip install transformers peft`.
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
    """Tokenizes the text, and cuts it into rows of `--tokens` tokens that do not overlap."""
    text = (
        arguments.text.read_text("utf-8-sig")
        if arguments.text
        else "\n".join(pydoc_data.topics.topics.values())
    )
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0]
    if len(ids) < 2 * arguments.tokens:
        raise ValueError(
            f"the text must have twice --tokens, which is {2 * arguments.tokens} tokens, but has {len(ids)}: "
            "use a longer text, or lower --tokens"
        )
    return ids.unfold(0, arguments.tokens, arguments.tokens)


def train(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    held_out, *windows = windows_of(arguments).to(device)[:, None]
    config = LoraConfig(r=arguments.rank, lora_alpha=arguments.rank, target_modules=[])
    # Experts with a gate have `gate_up_proj`, and experts without one have `up_proj`.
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
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file to train on (default: Python's language reference)"
    )
    parser.add_argument(
        "--out", type=Path, help="the folder to save the adapter in (default: it is not saved)"
    )
    for name, default, meaning in (
        ("steps", 100, "the number of training steps"),
        ("tokens", 512, "the number of tokens in each step"),
        ("rank", 16, "the rank of the LoRA"),
        ("lr", 5e-4, "the learning rate"),
    ):
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help=f"{meaning} (default: %(default)s)"
        )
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
