"""What a checkpoint's `config.json` says about its quantized weights."""

import json
from pathlib import Path
from typing import Any

_BLOCK_FORMATS = {
    *("NVFP4", "W4A16_NVFP4", "MXFP8"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("mxfp4", "mxfp8"),
}
_FP8_FORMATS = {
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("float-quantized", "naive-quantized"),
    "fp8",
}


def format_of(quantization_config: dict[str, Any]) -> Any:
    """Returns the name of a checkpoint's format, which each library keeps under a key of its own.

    Args:
        quantization_config: that key of `config.json`, or the contents of ModelOpt's `hf_quant_config.json`.

    Example:
        >>> checkpoint.format_of({"quant_method": "modelopt", "quant_algo": "NVFP4"})
        'NVFP4'
    """
    config = _flattened(quantization_config)
    return next(filter(None, map(config.get, ("quant_algo", "format", "quant_method"))), None)


def can_read(quantization_config: dict[str, Any], *, fp8_alone: bool = True) -> bool:
    """Returns whether a checkpoint's quantized weights are all in NVFP4, MXFP4, MXFP8 or FP8.

    Args:
        quantization_config: as in `format_of`. Add the model's `expert_dtype` to it, if the model has one.
        fp8_alone: whether a checkpoint counts if it has no other format than FP8.

    Raises:
        ValueError: it has a `transform_config`, so the weights were rotated or permuted.

    Example:
        >>> checkpoint.can_read({"quant_method": "mxfp4"}), checkpoint.can_read({"quant_method": "awq"})
        (True, False)
    """
    config, formats = _flattened(quantization_config), {format_of(quantization_config)}
    _check_not_transformed(config)
    if formats == {"fp8"} and config.get("expert_dtype") == "fp4":
        # DeepSeek-V4 names the format of its dense layers.
        formats = {"mxfp4"}
    elif formats == {"MIXED_PRECISION"}:
        # Some list their layers only in `hf_quant_config.json`. The tensors then tell.
        formats = {"NVFP4", *map(format_of, config.get("quantized_layers", {}).values())}
    elif formats == {"mixed-precision"}:
        formats = {group.get("format") for group in config.get("config_groups", {}).values()}
    counted = formats if fp8_alone else formats & _BLOCK_FORMATS
    return bool(counted) and formats <= _BLOCK_FORMATS | _FP8_FORMATS


def check_folder(folder: Path | None) -> None:
    """Rotated weights have the names and shapes of any others, so only the config tells."""
    config = config_in(folder) if folder else {}
    # The second is the key that compressed-tensors wrote at first, and still reads.
    for key in ("quantization_config", "compression_config"):
        _check_not_transformed(config.get(key) or {})


def _check_not_transformed(quantization_config: dict[str, Any]) -> None:
    if _flattened(quantization_config).get("transform_config"):
        raise ValueError(
            "quantization_config must have no transform_config, since its weights are rotated and moe "
            "rotates no activations: quantize the original model with `python -m prime_kernels quantize`"
        )


def config_in(folder: Path) -> dict[str, Any]:
    """Returns the folder's `config.json` over its `text_config`, or nothing if there is no such file."""
    if not (file := folder / "config.json").exists():
        return {}
    try:
        config = json.loads(file.read_bytes())
        return (config.get("text_config") or {}) | {key: value for key, value in config.items() if value}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{file} must hold a JSON object, but gave {error!r}") from None


def _flattened(quantization_config: dict[str, Any]) -> dict[str, Any]:
    nested = quantization_config.get("quantization")
    return quantization_config | (nested if isinstance(nested, dict) else {})
