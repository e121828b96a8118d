"""Every private name of transformers that we use. A test checks that each exists."""

from typing import Any

from transformers.utils.hub import cached_file


def gate_of(module: Any) -> Any:
    """Returns the function that takes an experts module's first product to its second GEMM's rows."""
    return module._apply_gate


def is_expert_parallel(module: Any) -> bool:
    return getattr(module, "_is_expert_parallel", False)


def implementation_of(config: Any) -> Any:
    return config._experts_implementation


def set_implementation(config: Any, name: str) -> None:
    config._experts_implementation_internal = name


def can_set_implementation(model: Any) -> bool:
    return model._can_set_experts_implementation()


def has_own_adapter(model: Any) -> bool:
    """Whether the model got an adapter through transformers' `add_adapter` or `load_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def mark_initialized(module: Any) -> None:
    """Keeps the loader from filling the module's weights with random values."""
    module._is_hf_initialized = True


def forget_quantizer(module: Any) -> None:
    for attribute in ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions"):
        vars(module).pop(attribute, None)


def find_file(name: str, file: str, **hub: Any) -> str | None:
    """Returns the path of one of a model's files, or None if the model has no such file."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
