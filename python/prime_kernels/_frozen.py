"""Frozen weights, as `moe` and `linear` take them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checks import check_beside, check_flag, checked_weight, wrong_shape
from ._formats import FORMATS, Operand, dequantize_weight
from ._gemm import Weight
from ._recipe import Recipe, checked_recipe

_AXES = ("E", "N", "K")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class QuantizedExperts(torch.nn.Module):
    """Frozen weights `[E, N, K]`. `packed` is their transpose, as a grouped GEMM takes it.

    As part of a module they move with it, are in its `state_dict`, and keep their dtypes when it is cast.
    """

    def __init__(self, packed: Any) -> None:
        super().__init__()
        format = next((format for format in FORMATS.values() if format.holds(packed)), None)
        if format is None:
            raise TypeError(f"packed must be a result of quantize_weights, but got {type(packed).__name__}")
        self._format = format.name
        for prefix, operand in zip(("", "transposed_"), format.unpack(packed), strict=True):
            if operand is not None:
                for name, part in zip(format.buffers, operand.tensors(), strict=True):
                    self.register_buffer(prefix + name, part)

    @property
    def packed(self) -> Any:
        format, parts = FORMATS[self._format], self._buffers

        def operand(prefix: str) -> Operand:
            tensors: list[Any] = [parts[prefix + name] for name in format.buffers]
            return Operand(format.name, *tensors)

        return format.pack(operand(""), operand("transposed_") if "transposed_codes" in parts else None)

    def dequantize(self) -> Tensor:
        """BF16, `[E, N, K]`."""
        return dequantize_weight(FORMATS[self._format].unpack(self.packed)[0])

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QuantizedExperts":  # type: ignore[override]
        """A new one, as for a tensor."""
        return QuantizedExperts(self.packed.to(device=device, non_blocking=non_blocking))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(part.shape)}" for name, part in self.named_buffers())

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedExperts":
        # A module's casts leave integers alone.
        return super()._apply(
            lambda part: function(part.view(_INTEGERS[part.itemsize])).view(part.dtype), recurse
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Either may have a global scale for each expert, or for each row.
        own, saved = self._buffers.get("global_scales"), state.get(f"{prefix}global_scales")
        if own is not None and saved is not None and saved.shape != own.shape:
            rows = self.get_buffer("codes").shape[:2]
            if saved.shape in (rows, rows[:1]):
                self.global_scales = own.new_empty(saved.shape)
        super()._load_from_state_dict(state, prefix, *others)

    # A saved file holds nothing of torch's modules.
    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedExperts.__init__(self, state["packed"])


# Saved files name the class by its module: keep that the public one, wherever this file moves.
QuantizedExperts.__module__ = "prime_kernels"
torch.serialization.add_safe_globals([QuantizedExperts])


def quantize_experts(
    weight: Tensor,
    recipe: str,
    *,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    forward_only: bool = False,
) -> QuantizedExperts:
    """Quantizes `weight [E, N, K]`, to stand in for `gate_up` or `down` in `moe` under the same recipe.

    `forward_only` halves MXFP8's memory, as in `mxfp8_moe.quantize_weights`.
    """
    weight = checked_weight("weight", weight, _AXES).detach()
    format = checked_recipe(recipe, four_over_six, arithmetic).forward.b
    check_flag("forward_only", forward_only)
    return QuantizedExperts(format.freeze(weight, forward_only))


def checked_forms(
    name: str,
    weight: Tensor | QuantizedExperts,
    quantized: QuantizedExperts | None,
    recipe: Recipe,
    x: Tensor,
) -> Weight:
    """From a layer's arguments `name` and `name_quantized`."""
    if isinstance(weight, QuantizedExperts):
        if quantized is not None:
            raise ValueError(f"{name}_quantized must be None when {name} is already quantized, but got both")
        return _checked_frozen(name, weight, recipe, x)
    original = checked_weight(name, weight, _AXES)
    check_beside(name, original, "x", x)
    if quantized is None:
        return Weight(tuple(original.shape), original)
    shape, _, rows, columns = _checked_frozen(f"{name}_quantized", quantized, recipe, x)
    if original.shape != shape:
        raise wrong_shape(f"{name}_quantized", shape, f"have the shape of {name}, {list(original.shape)}")
    return Weight(shape, original, rows, columns)


def _checked_frozen(name: str, weight: object, recipe: Recipe, x: Tensor) -> Weight:
    packed = weight.packed if isinstance(weight, QuantizedExperts) else None
    if not recipe.forward.b.holds(packed):
        got = type(weight).__name__ if packed is None else f"one that holds a {type(packed).__name__}"
        raise TypeError(
            f"{name} must be a result of quantize_experts for recipe={recipe.name!r}, but got {got}"
        )
    return Weight.checked(name, recipe.forward.b, packed, "x", x)
