"""Tells `torch.utils.flop_counter.FlopCounterMode` how many FLOPs each of our GEMM ops does.

Each formula takes the op's name, its arguments by name and its result, and returns the number of
multiply-adds. `_register` counts two FLOPs for each.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._runtime.torch_private import is_traced, schema_arguments
from ..formats import FORMATS
from ..formats.scale_layout import TILE_ROWS

# The ops that multiply rows by grouped weights, each with the name of the argument that holds the rows.
_GROUPED = {
    "_gather_activate": "matrix",
    "_gather_differentiate": "matrix",
    "_multiply": "matrix",
    "grouped_bf16_gemm": "matrix",
    "grouped_mxfp8_gemm": "activations",
    "grouped_nvfp4_gemm": "activations",
    "grouped_nvfp4_input_gradient": "gradient",
    "grouped_nvfp4_weight_only_gemm": "matrix",
}


def _has_values(tensor: Tensor) -> bool:
    return not (is_traced(tensor) or tensor.is_meta)


def _live_rows(offsets: Tensor, most: int) -> int:
    """Returns the number of rows that are not padding, or `most` if the offsets have no values.

    Reading the offsets waits for the GPU, which is acceptable while FLOPs are being counted.
    """
    return min(int(offsets[-1]), most) if _has_values(offsets) else most


def _expert_values(weight: Any, format: str) -> int:
    """Returns N times K for one expert. BF16 weights may come as two halves."""
    parts = weight if isinstance(weight, list | tuple) else [weight]
    return (
        parts[0].shape[1] * parts[0].shape[2] * (len(parts) if format == "bf16" else FORMATS[format].packing)
    )


def _by_weights(name: str, arguments: dict[str, Any], result: Any) -> int:
    rows = arguments[_GROUPED[name]] if arguments.get("tokens") is None else arguments["tokens"]
    values = _expert_values(arguments["weight"], arguments.get("weight_format") or name.split("_")[1])
    if arguments.get("outer") is not None:
        values += _expert_values(arguments["outer"], "bf16")
    return _live_rows(arguments["offsets"], (rows if isinstance(rows, Tensor) else rows[0]).shape[0]) * values


def _weight_gradient(name: str, arguments: dict[str, Any], result: Tensor) -> int:
    gradient, offsets, tokens = arguments["gradient"], arguments["offsets"], arguments.get("tokens")
    gradient = gradient if isinstance(gradient, Tensor) else gradient[0]
    if arguments.get("format", name.split("_")[1]) == "bf16":
        most = (gradient if tokens is None else tokens).shape[0]
    else:
        # An MXFP8 operand is stored transposed, with room to pad each group to a whole tile of rows.
        most = gradient.shape[1] - (TILE_ROWS - 1) * offsets.shape[0]
    return _live_rows(offsets, most) * (result.numel() // offsets.shape[0])


def _layer(name: str, arguments: dict[str, Any], result: Tensor) -> int:
    ids, weights = arguments["topk_ids"], ("gate_up", "down")
    experts = arguments["down"][0].shape[0]
    rows = int(((ids >= 0) & (ids < experts)).sum()) if _has_values(ids) else ids.numel()
    values = sum(_expert_values(arguments[weight], arguments[f"{weight}_format"]) for weight in weights)
    pairs = [arguments.get(f"{weight}_{part}") for weight in weights for part in "ab"]
    lora = sum(part.shape[1:].numel() for part in pairs if part is not None) // arguments.get(
        "adapter_count", 1
    )
    return rows * (values + lora)


def _linear(name: str, arguments: dict[str, Any], result: Any) -> int:
    return (
        arguments["x"][0].numel() * FORMATS[arguments["x_format"]].packing * arguments["weight"][0].shape[1]
    )


def _plain_fp8(name: str, arguments: dict[str, Any], result: Any) -> int:
    return arguments["a"].numel() * arguments["b"].shape[1]


def _register(name: str, products: Callable[[str, dict[str, Any], Any], int]) -> None:
    op = getattr(torch.ops.prime_rl, name)
    names = [argument.name for argument in schema_arguments(op.default)]

    def formula(*values: Any, out_val: Any, **keywords: Any) -> int:
        return 2 * products(name, dict(zip(names, values, strict=False)) | keywords, out_val)

    register_flop_formula(op, get_raw=True)(formula)


def register_formulas() -> None:
    """Registers the formulas with torch. Call it only after every op that they name has been defined."""
    formulas = dict.fromkeys(_GROUPED, _by_weights) | {"_infer": _layer, "_linear": _linear}
    gradients = "_weight_gradient", "grouped_bf16_weight_gradient", "grouped_mxfp8_weight_gradient"
    formulas |= dict.fromkeys(gradients, _weight_gradient) | dict.fromkeys(
        ("fp8_matmul", "fp8_accumulate"), _plain_fp8
    )
    for name, products in formulas.items():
        _register(name, products)
