"""Reads what a checkpoint's `config.json` says about its quantized weights."""

import json
from pathlib import Path
from typing import Any

# What the libraries call NVFP4, MXFP4 and MXFP8. Each line holds the values of one key: `quant_algo`
# (ModelOpt), `format` (compressed-tensors) and `quant_method`.
_BLOCK_FORMATS = {
    *("NVFP4", "W4A16_NVFP4", "MXFP8"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("mxfp4", "mxfp8"),
}
# What the libraries call FP8 with a scale for each block, channel or tensor, under the same three keys.
_FP8_FORMATS = {
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("float-quantized", "naive-quantized"),
    "fp8",
}


def format_of(quantization_config: dict[str, Any]) -> Any:
    """Returns the name that a checkpoint's config gives to its quantization format.

    Args:
        quantization_config: the `quantization_config` entry of `config.json`, or the contents of ModelOpt's
            `hf_quant_config.json`.

    Returns:
        The value of `quant_algo`, `format` or `quant_method`, whichever is set first in that order, since
        each library uses a different key. The result is None if none is set.

    Example:
        >>> checkpoint.format_of({"quant_method": "modelopt", "quant_algo": "NVFP4"})
        'NVFP4'
    """
    config = _flattened(quantization_config)
    return next(filter(None, map(config.get, ("quant_algo", "format", "quant_method"))), None)


def can_read(quantization_config: dict[str, Any], *, fp8_alone: bool = True) -> bool:
    """Returns whether a checkpoint's quantized weights are all in NVFP4, MXFP4, MXFP8 or FP8.

    Args:
        quantization_config: the same dict that `format_of` takes. If the model's config has an
            `expert_dtype`, as DeepSeek-V4's does, add that key to the dict.
        fp8_alone: with False, the result is False for a checkpoint whose only quantized format is FP8.

    Raises:
        ValueError: the config has a `transform_config`, which means that the weights were rotated or
            permuted.

    Example:
        >>> checkpoint.can_read({"quant_method": "mxfp4"}), checkpoint.can_read({"quant_method": "awq"})
        (True, False)
    """
    config, formats = _flattened(quantization_config), {format_of(quantization_config)}
    _check_not_transformed(config)
    if formats == {"fp8"} and config.get("expert_dtype") == "fp4":
        # DeepSeek-V4's `quant_method` describes only its dense layers. Its experts are in MXFP4.
        formats = {"mxfp4"}
    elif formats == {"MIXED_PRECISION"}:
        # Some of ModelOpt's checkpoints list their layers only in `hf_quant_config.json`. Those are accepted
        # as NVFP4 here, and each layer's real format is found later from its tensors.
        formats = {"NVFP4", *map(format_of, config.get("quantized_layers", {}).values())}
    elif formats == {"mixed-precision"}:
        formats = {group.get("format") for group in config.get("config_groups", {}).values()}
    counted = formats if fp8_alone else formats & _BLOCK_FORMATS
    return bool(counted) and formats <= _BLOCK_FORMATS | _FP8_FORMATS


def check_folder(folder: Path | None) -> None:
    """Raises `ValueError` if the folder's config says that the weights are rotated.

    Rotated weights have the same names and shapes as ordinary ones, so only the config reveals them.
    """
    config = config_in(folder) if folder else {}
    # Early versions of compressed-tensors wrote `compression_config`, and the library still reads that key.
    for key in ("quantization_config", "compression_config"):
        _check_not_transformed(config.get(key) or {})


def _check_not_transformed(quantization_config: dict[str, Any]) -> None:
    if _flattened(quantization_config).get("transform_config"):
        raise ValueError(
            "quantization_config must have no transform_config, since its weights are rotated and moe "
            "rotates no activations: quantize the original model with `python -m prime_kernels quantize`"
        )


def config_in(folder: Path) -> dict[str, Any]:
    """Returns the folder's `config.json` merged with its `text_config`, or `{}` if there is no such file.

    Where both have a key, the outer config wins unless its value is empty.
    """
    if not (file := folder / "config.json").exists():
        return {}
    try:
        config = json.loads(file.read_bytes())
        return (config.get("text_config") or {}) | {key: value for key, value in config.items() if value}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{file} must hold a JSON object, but gave {error!r}") from None


def _flattened(quantization_config: dict[str, Any]) -> dict[str, Any]:
    """Lifts the settings that `hf_quant_config.json` nests under "quantization" to the top level."""
    nested = quantization_config.get("quantization")
    return quantization_config | (nested if isinstance(nested, dict) else {})
