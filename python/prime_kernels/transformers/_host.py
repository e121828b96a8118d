"""Collects the private names of transformers that this integration uses. A test checks that each exists."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers.utils.hub import cached_file

# The method of `PreTrainedModel` that reads the weights, given the built model, its files and its device map.
READ_WEIGHTS = "_load_pretrained_model"
# The arguments of a loading call that say where its files are, and that `find_file` takes.
HUB_ARGUMENTS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


def wraps(owner: Any, name: str | None = None) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator that replaces `owner`'s function `name` with the decorated wrapper.

    `name` defaults to the wrapper's name. The wrapper receives the original function as its first argument. A
    static method or class method stays one.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        held = inspect.getattr_static(owner, name or wrapper.__name__)
        original = getattr(held, "__func__", held)

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name or wrapper.__name__, function if held is original else type(held)(function))

    return install


def gate_of(module: Any) -> Any:
    """Returns the gated activation, which maps the first GEMM's output to the second GEMM's input."""
    return module._apply_gate


def is_expert_parallel(module: Any) -> bool:
    return getattr(module, "_is_expert_parallel", False)


def implementation_of(config: Any) -> Any:
    return config._experts_implementation


def set_implementation(config: Any, name: str | None) -> None:
    config._experts_implementation_internal = name


def can_set_implementation(model: Any) -> bool:
    return model._can_set_experts_implementation()


def has_own_adapter(model: Any) -> bool:
    """Returns whether the model got an adapter from transformers' `add_adapter` or `load_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def adapter_in(arguments: dict[str, Any]) -> str | None:
    """Returns the adapter's path from the arguments that an Auto class passes to `from_pretrained`."""
    return (arguments.get("adapter_kwargs") or {}).get("_adapter_model_path")


def optional_keys(model: Any) -> list[str]:
    """Returns the patterns of the weights that a checkpoint may lack."""
    return [*(model._keys_to_ignore_on_load_missing or ()), *unsaved_keys(model)]


def unsaved_keys(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_save or ())


def forget_quantizer(model: Any) -> None:
    """Removes the marks of a quantized model, since transformers refuses to cast one or train it compiled."""
    for part in model.modules():
        for name in ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions"):
            vars(part).pop(name, None)
        for name in ("quantization_config", "_is_quantized"):
            getattr(getattr(part, "config", None), "__dict__", {}).pop(name, None)


def find_file(name: str, file: str, **hub: Any) -> str | None:
    """Returns the path of one of a model's files, or None if the model has no such file."""
    return cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
