"""Argument checks for the Python functions, which must refuse a wrong call before they launch anything."""

from collections.abc import Collection
from typing import TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .._native import K_MULTIPLE as K_MULTIPLE
from .._native import MAX_EXPERT_VALUES, MAX_WIDTH, N_MULTIPLE
from .._native import MAX_EXPERTS as MAX_EXPERTS

_CAST_BY_AUTOCAST = (torch.float32, torch.float16)

T = TypeVar("T")


def autocast_input(value: T) -> T:
    """Under autocast, casts an FP32 or FP16 tensor as `torch.mm` would. Anything else passes through."""
    if value is not None and isinstance(value, Tensor) and value.dtype in _CAST_BY_AUTOCAST:
        device = value.device.type
        if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
            return value.to(torch.get_autocast_dtype(device))  # type: ignore[return-value]
    return value


def check_is_tensor(name: str, value: object) -> None:
    """Raises if `value` is not a tensor, is a DTensor, or is a tensor whose storage was freed."""
    if type(value) is Tensor or type(value) is Parameter:
        # The ops also refuse freed storage. But we may take a view of the tensor first, and torch's error for
        # that would not name the argument.
        try:
            is_empty = not is_dynamo_compiling() and value.untyped_storage().nbytes() == 0
        except NotImplementedError:
            # The tensor has no storage to inspect: it is sparse, or a transform of torch.func wraps it.
            return
        if is_empty and value.numel() > 0 and (value.is_cpu or value.is_cuda):
            raise ValueError(
                f"{name} must be a tensor with memory, but got one whose storage was freed, as FSDP does "
                "between a module's forward and backward"
            )
    elif not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
    # The class is compared by name, since importing `DTensor` takes a second.
    elif type(value).__name__ == "DTensor":
        raise TypeError(
            f"{name} must be a plain tensor, but got a DTensor: pass its local shard, {name}.to_local()"
        )


def check_dtype(name: str, value: Tensor, *dtypes: torch.dtype) -> None:
    check_is_tensor(name, value)
    if value.dtype not in dtypes:
        raise _wrong_dtype(name, value, *dtypes)


def check_tensor(name: str, value: Tensor, dtype: torch.dtype, axes: tuple[str, ...]) -> None:
    check_is_tensor(name, value)
    if value.dtype != dtype:
        raise _wrong_dtype(name, value, dtype)
    if value.ndim != len(axes):
        raise _wrong_rank(name, value, axes)


def check_like(name: str, value: Tensor, dtype: torch.dtype, shape: tuple[int, ...], x: Tensor) -> None:
    """Checks that a tensor has `dtype`, has the `shape` that other arguments fix, and is on `x`'s device."""
    check_dtype(name, value, dtype)
    check_placed(name, value, shape, x)


def check_placed(name: str, value: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    """Checks that a tensor has `shape`, which other arguments fix, and is on the device of `x`."""
    if value.shape != shape:
        raise wrong_shape(name, value.shape, f"have shape {list(shape)} to match the other arguments")
    check_beside(name, value, "x", x)


def check_rank(name: str, tensor: Tensor, axes: tuple[str, ...]) -> None:
    if tensor.ndim != len(axes):
        raise _wrong_rank(name, tensor, axes)


def check_beside(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Checks that two tensors are on the same device."""
    if tensor.device != other.device:
        raise ValueError(
            f"{name} must be on {other.device}, the device of {other_name}, but got {tensor.device}"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, but got {value!r}")


def check_int(name: str, value: object) -> None:
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, but got {value!r}")


def check_number(name: str, value: object) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, but got {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")


def wrong_shape(name: str, shape: tuple[int, ...], wanted: str) -> ValueError:
    return ValueError(f"{name} must {wanted}, but got shape {list(shape)}")


def _wrong_dtype(name: str, value: Tensor, *dtypes: torch.dtype) -> TypeError:
    return TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, but has {value.dtype}")


def _wrong_rank(name: str, tensor: Tensor, axes: tuple[str, ...]) -> ValueError:
    return wrong_shape(name, tensor.shape, f"have shape [{', '.join(axes)}]")


def checked_weight(name: str, weight: Tensor, axes: tuple[str, ...] = ("E", "K", "N")) -> Tensor:
    """Applies autocast to a weight, checks that it is BF16 in a supported shape, and returns it."""
    weight = autocast_input(weight)
    check_tensor(name, weight, torch.bfloat16, axes)
    check_weight_shape(name, weight.shape, axes)
    return weight


def check_weight_shape(name: str, shape: tuple[int, ...], axes: tuple[str, ...] = ("E", "K", "N")) -> None:
    experts = shape[0] if "E" in axes else 1
    k, n = shape[axes.index("K")], shape[axes.index("N")]
    if not 1 <= experts <= MAX_EXPERTS:
        raise wrong_shape(name, shape, f"have from 1 to {MAX_EXPERTS} experts")
    if k % K_MULTIPLE or not 0 < k <= MAX_WIDTH:
        raise wrong_shape(name, shape, f"be [{', '.join(axes)}] with K {_supported(K_MULTIPLE)}")
    if n % N_MULTIPLE or not 0 < n <= MAX_WIDTH:
        raise wrong_shape(name, shape, f"be [{', '.join(axes)}] with N {_supported(N_MULTIPLE)}")
    if k * n > MAX_EXPERT_VALUES:
        raise wrong_shape(name, shape, f"have at most {MAX_EXPERT_VALUES} values in an expert")


def unsupported_shape_reason(dim: int, hidden_dim: int) -> str | None:
    """Says whether an expert layer can have these widths, so that a model can be refused before it is loaded.

    Both widths must be positive multiples of 32, up to 2^20. An expert's gate and up weights, `[2I, K]`, may
    have at most 2^20 rows and 2^34 values. The answer is the same for every recipe.

    Args:
        dim, hidden_dim: the model's width `K`, and the width `I` inside an expert.

    Returns:
        None if the widths are supported, or else a sentence that says why they are not.

    Example:
        >>> unsupported_shape_reason(2048, 48)
        'hidden_dim must be a positive multiple of 32, up to 1048576, but got 48'
    """
    for name, width in (("dim", dim), ("hidden_dim", hidden_dim)):
        if width % K_MULTIPLE or not 0 < width <= MAX_WIDTH:
            return f"{name} must be {_supported(K_MULTIPLE)}, but got {width}"
    if 2 * hidden_dim > MAX_WIDTH or 2 * hidden_dim * dim > MAX_EXPERT_VALUES:
        return (
            f"an expert's gate and up weights must have at most {MAX_WIDTH} rows and {MAX_EXPERT_VALUES} "
            f"values together, but would be [{2 * hidden_dim}, {dim}]"
        )
    return None


def _supported(multiple: int) -> str:
    return f"a positive multiple of {multiple}, up to {MAX_WIDTH}"
