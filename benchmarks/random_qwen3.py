"""Builds a Qwen3-30B-A3B with random weights in transformers, for lora_speed.py and transformers_speed.py."""

import argparse
from dataclasses import replace
from typing import Any

import torch
import transformers

from prime_kernels._bench.shapes import MODELS, Model
from prime_kernels._runtime.registry import default_device

QWEN3 = next(model for model in MODELS if model.name == "qwen3")
TOY = replace(QWEN3, experts=8, hidden=128, intermediate=64, tokens=32)
DEVICE = default_device()


def random_model(shape: Model, layers: int, implementation: str, vocabulary: int = 64) -> Any:
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=vocabulary,
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.intermediate,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        num_hidden_layers=layers,
        head_dim=128,
    )
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )


def wants_toy(description: str | None) -> bool:
    """Parses the command line, and returns whether it has `--toy`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="use tiny sizes, to check that the script runs")
    return parser.parse_args().toy


def device_name() -> str:
    return torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"
