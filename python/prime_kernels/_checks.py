"""Argument checks for the Python functions, which must refuse a call before the first of its ops runs."""

from collections.abc import Collection

import torch
from torch import Tensor


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
    # By name, since importing it takes a second.
    if type(value).__name__ == "DTensor":
        raise TypeError(
            f"{name} must be a plain tensor, but got a DTensor: pass its local shard, {name}.to_local()"
        )


def check_dtype(name: str, value: Tensor, *dtypes: torch.dtype) -> None:
    check_is_tensor(name, value)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, but has {value.dtype}")


def check_tensor(name: str, value: Tensor, dtype: torch.dtype, axes: tuple[str, ...]) -> None:
    check_dtype(name, value, dtype)
    check_rank(name, value, axes)


def check_like(name: str, value: Tensor, dtype: torch.dtype, shape: tuple[int, ...], x: Tensor) -> None:
    """Checks a tensor whose shape follows from other arguments, and which goes with `x`."""
    check_dtype(name, value, dtype)
    if value.shape != shape:
        raise wrong_shape(name, value.shape, f"have shape {list(shape)} to match the other arguments")
    check_beside(name, value, "x", x)


def check_rank(name: str, tensor: Tensor, axes: tuple[str, ...]) -> None:
    if tensor.ndim != len(axes):
        raise wrong_shape(name, tensor.shape, f"have shape [{', '.join(axes)}]")


def check_beside(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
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
