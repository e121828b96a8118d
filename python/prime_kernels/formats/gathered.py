"""The tensor that FSDP2 gives a module in place of a weight that was quantized before the all-gather."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import wrapper_tensor

# A tensor's shape, strides and storage offset.
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


class GatheredWeight(Tensor):
    """A tensor that has the parameter's shape and takes its gradient, but holds only quantized parts.

    A layer reads the parts. A view or a dtype cast returns another `GatheredWeight` with the same parts. Any
    other op raises, because the unquantized values were never gathered.
    """

    # The recipe that the parts were quantized under, as JSON.
    recipe_text: str
    # The names of the attributes that hold the parts.
    part_names: tuple[str, ...]
    geometry: Geometry
    # The views of the parameter that the parts stand for: one for a whole weight, or two for its gate and up
    # halves. A half that lies in another parameter is None.
    quantized_views: tuple[Geometry | None, ...]
    # For each of `quantized_views`, whether this tensor is exactly that view.
    matches: tuple[bool, ...]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self.part_names), (self.recipe_text, self.quantized_views, self.geometry, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: tuple[Any, ...], *_: object) -> Tensor:
        return gathered_weight(list(parts.values()), *context)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        # In inference mode, torch passes composite ops such as `to` and `mT` without decomposing them.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(weight, GatheredWeight):
            if op.name() == "aten::_to_copy" and kwargs.get("device", weight.device) == weight.device:
                return _like(weight, weight.geometry, kwargs.get("dtype") or weight.dtype)
            if op.is_view and isinstance(view := op(_on_meta(weight), *args[1:], **kwargs), Tensor):
                return _like(weight, geometry_of(view), view.dtype)
        raise RuntimeError(
            f"{op.name()} cannot read a weight that quantize_shards has gathered in its quantized form: "
            "pass the weight to moe or grouped_experts as it is, and read its values from the state_dict"
        )


def gathered_weight(
    parts: list[Tensor],
    recipe_text: str,
    quantized_views: tuple[Geometry | None, ...],
    geometry: Geometry,
    dtype: torch.dtype,
) -> GatheredWeight:
    weight = wrapper_tensor(GatheredWeight, *geometry, dtype=dtype, device=parts[0].device)
    weight.recipe_text, weight.quantized_views, weight.geometry = recipe_text, quantized_views, geometry
    weight.matches = tuple(view == geometry for view in quantized_views)
    weight.part_names = tuple(f"part_{index}" for index in range(len(parts)))
    vars(weight).update(zip(weight.part_names, parts, strict=True))
    return weight


def gathered_parts(weight: GatheredWeight) -> list[Tensor]:
    """Returns the parts of the form along K, followed by the parts of the form along N if there is one."""
    return [getattr(weight, name) for name in weight.part_names]


def geometry_of(tensor: Tensor) -> Geometry:
    return tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), int(tensor.storage_offset())


def _on_meta(weight: GatheredWeight) -> Tensor:
    """Returns a meta tensor with the geometry of `weight`, to find out what a view op does to it."""
    shape, strides, offset = weight.geometry
    size = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return torch.empty(size, dtype=weight.dtype, device="meta").as_strided(shape, strides, offset)


def _like(weight: GatheredWeight, geometry: Geometry, dtype: torch.dtype) -> GatheredWeight:
    # Torch requires a view to be an inference tensor exactly when its base is one.
    with torch.inference_mode(weight.is_inference()):
        return gathered_weight(
            gathered_parts(weight), weight.recipe_text, weight.quantized_views, geometry, dtype
        )
