"""Describes the public interface. At a release, `python tests/helpers/interface.py` stores it."""

import importlib.util
import inspect
import json
from pathlib import Path

import torch

import prime_kernels

MODULES = [
    "",
    ".checkpoint",
    ".dense",
    ".flash_moe",
    ".formats",
    ".fp8",
    ".moe_experts",
    ".mxfp8_moe",
    ".nvfp4_moe",
    ".optim",
]
MODULES += [".prime_rl", ".transformers", *[".vllm"] * bool(importlib.util.find_spec("vllm"))]


def parameters(function):
    """Each one's name and kind, and the repr of any default."""
    return [
        [
            parameter.name,
            parameter.kind.name,
            None if parameter.default is parameter.empty else repr(parameter.default),
        ]
        for parameter in inspect.signature(function).parameters.values()
    ]


def public_names():
    """By dotted name: the parameters of a function, class or method, and None for anything else."""
    names = {}
    for suffix in MODULES:
        module = importlib.import_module(f"prime_kernels{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names[path] = parameters(value) if callable(value) else None
            for base in reversed(value.__mro__) if inspect.isclass(value) else ():
                for key, member in vars(base).items() if base.__module__.startswith("prime_kernels") else ():
                    if not key.startswith("_"):
                        names[f"{path}.{key}"] = parameters(member) if inspect.isfunction(member) else None
    return names


def public_ops():
    """The schema of each."""
    found = [name.split("::") for name in sorted(torch._C._dispatch_get_all_op_names())]
    return {
        f"{space}::{name}": str(getattr(getattr(torch.ops, space), name).default._schema)
        for space, name in found
        if space in ("prime_rl", "prime_moe") and not name.startswith("_")
    }


if __name__ == "__main__":
    entries = [
        f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (public_names() | public_ops()).items()
    ]
    with open(
        Path(__file__).parents[1] / "stored" / f"{prime_kernels.__version__}-interface.json", "x"
    ) as file:
        file.write("{\n" + ",\n".join(entries) + "\n}\n")
