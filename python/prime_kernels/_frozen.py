"""Frozen weights, as `moe` and `linear` take them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checks import check_beside, check_dtype, check_flag, check_is_tensor, checked_weight, wrong_shape
from ._formats import FORMATS, GradientFormat, Operand, as_integers, dequantize_weight
from ._formats.options import FourOverSix
from ._gemm import Weight
from ._recipe import Recipe, checked_recipe

_AXES = ("E", "N", "K")
_TRANSPOSED = "transposed_"


class QuantizedExperts(torch.nn.Module):
    """Frozen weights `[E, N, K]`. `packed` is their transpose, as a grouped GEMM takes it.

    As part of a module they move with it, are in its `state_dict`, and keep their dtypes when it is cast.
    """

    def __init__(self, packed: Any) -> None:
        super().__init__()
        format = next((format for format in FORMATS.values() if format.holds(packed)), None)
        if format is None:
            raise TypeError(f"packed must be a result of quantize_weights, but got {type(packed).__name__}")
        self._format, self._is_captured = format.name, False
        self._dtypes: dict[str, torch.dtype] = {}
        self._retired: list[Tensor] = []
        for name, part in _named_parts(*format.unpack(packed)).items():
            self.register_buffer(name, _as_buffer(part.detach()))
            self._dtypes[name] = part.dtype

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return _as_part(value, self._dtypes[name]) if name in self.__dict__.get("_dtypes", ()) else value

    def forward(self) -> list[Any]:
        """The buffers, in the order of `_named_parts`. Layers call the module for them, so that hooks run."""
        buffers: dict[str, Any] = self._buffers
        parts = [buffers[name] for name in self._dtypes]
        if (
            not torch.compiler.is_compiling()
            and parts[0].is_cuda
            and torch.cuda.is_current_stream_capturing()
        ):
            self._is_captured = True
        return parts

    def _forms(self) -> tuple[Operand, Operand | None]:
        """Along K and along N, with FP8 as bytes."""
        parts: list[Any] = [_as_part(buffer) for buffer in self()]
        count = len(FORMATS[self._format].buffers)
        rows = Operand(self._format, *parts[:count])
        if len(parts) == count:
            return rows, None
        return rows, Operand(self._format, parts[count], parts[count + 1], along_columns=True)

    @property
    def packed(self) -> Any:
        return self._pack({name: getattr(self, name) for name in self._dtypes})

    def dequantize(self) -> Tensor:
        """BF16, `[E, N, K]`."""
        rows = self._forms()[0]
        return rows.data.clone() if rows.scales is None else dequantize_weight(rows)

    def to(  # type: ignore[override]
        self, device: Any = None, *others: Any, non_blocking: bool = False, **options: Any
    ) -> "QuantizedExperts":
        """A new one, as for a tensor. A dtype changes nothing."""
        parts = _named_parts(*self._forms())
        first = next(iter(parts.values())).new_empty(0)
        target = first.to(*([] if device is None else [device]), *others, **options).device
        return QuantizedExperts(
            self._pack(
                {
                    name: part.to(target, non_blocking=non_blocking).view(self._dtypes[name])
                    for name, part in parts.items()
                }
            )
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in self._dtypes)

    def _pack(self, parts: dict[str, Any]) -> Any:
        format = FORMATS[self._format]
        prefixes = [prefix for prefix in ("", _TRANSPOSED) if prefix + format.buffers[0] in parts]
        return format.pack(
            *(Operand(format.name, *(parts[prefix + name] for name in format.buffers)) for prefix in prefixes)
        )

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedExperts":
        def move(part: Tensor) -> Tensor:
            # A module's casts leave integers alone, all but `type`.
            integers = as_integers(part)
            moved = function(integers)
            return (moved if moved.dtype == integers.dtype else integers.to(moved.device)).view(part.dtype)

        return super()._apply(move, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: getattr(self, name).detach() for name in self._dtypes})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        assigns = metadata.get("assign_to_params_buffers", False) and not self._is_captured
        try:
            parts = {
                name: self._checked_part(prefix, name, state[prefix + name])
                for name in self._dtypes
                if prefix + name in state
            }
            self._fit_global_scales(prefix, parts, assigns)
        except (TypeError, ValueError) as error:
            errors.append(str(error))
            return
        format = FORMATS[self._format]
        if isinstance(format, GradientFormat) and parts.keys() == set(format.buffers) != self._dtypes.keys():
            # The form along N must not stay behind. This is what a backward pass makes when there is none.
            rows = format.unpack(self._pack(parts))[0]
            parts = _named_parts(rows, format.unpack(format.freeze(dequantize_weight(rows), False))[1])
        metadata = metadata | {"assign_to_params_buffers": assigns}
        state = state | {
            prefix + name: _as_buffer(part) if _is_bytes(self._buffers[name]) else part
            for name, part in parts.items()
        }
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _checked_part(self, prefix: str, name: str, saved: Tensor) -> Tensor:
        """Torch would convert another dtype, and load the parts that fit when one does not."""
        check_is_tensor(prefix + name, saved)
        own, saved = getattr(self, name), _as_part(saved, self._dtypes[name]).detach()
        if name != "weight":
            check_dtype(prefix + name, saved, own.dtype)
        rows = self.codes.shape[:2] if name == "global_scales" else None
        if saved.shape not in ([own.shape] if rows is None else [rows, rows[:1]]):
            raise wrong_shape(prefix + name, saved.shape, f"have shape {list(own.shape)}")
        return saved

    def _fit_global_scales(self, prefix: str, parts: dict[str, Tensor], assigns: bool) -> None:
        """Either side may have one for each expert, or one for each row."""
        saved = parts.get("global_scales")
        if saved is None or saved.ndim == (own := self.get_buffer("global_scales")).ndim:
            return
        if saved.ndim == 1:
            parts["global_scales"] = saved[:, None].expand(own.shape).contiguous()
        elif not self._is_captured:
            # A graph that we did not see, as through `packed`, must not read freed memory or the old scales.
            self._retired += [] if assigns else [own.fill_(torch.nan)]
            self.global_scales = own.new_empty(saved.shape)
        elif bool((saved == saved[:, :1]).all()):
            parts["global_scales"] = saved[:, 0]
        else:
            raise ValueError(
                f"{prefix}global_scales must have one value for each expert, as when a CUDA graph "
                "captured these weights, but has one for each row: load such a state before the capture"
            )

    # A saved file holds nothing of torch's modules.
    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedExperts.__init__(self, state["packed"])


def _named_parts(rows: Operand, columns: Operand | None) -> dict[str, Tensor]:
    return {
        prefix + name: part
        for prefix, operand in (("", rows), (_TRANSPOSED, columns))
        if operand is not None
        for name, part in zip(FORMATS[rows.format].buffers, operand.tensors(), strict=True)
    }


def _as_buffer(part: Tensor) -> Tensor:
    """Collectives refuse FP8, so a buffer holds its bytes.

    The extra axis makes a copy between the buffer and the FP8 attribute fail, where it would convert values.
    """
    return part.view(torch.uint8)[..., None] if part.is_floating_point() and part.itemsize == 1 else part


def _is_bytes(buffer: Any) -> bool:
    return buffer.dtype is torch.uint8 and buffer.ndim > 0 and buffer.shape[-1] == 1


def _as_part(buffer: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Undoes `_as_buffer`. A wrapper may have put the attribute in the buffer's place."""
    if not _is_bytes(buffer):
        return buffer
    return buffer.squeeze(-1) if dtype is None else buffer.squeeze(-1).view(dtype)


# Saved files name the class by its module: keep that the public one, wherever this file moves.
QuantizedExperts.__module__ = "prime_kernels"
torch.serialization.add_safe_globals([QuantizedExperts])


def quantize_experts(
    weight: Tensor,
    recipe: str,
    *,
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
    forward_only: bool = False,
) -> QuantizedExperts:
    """Quantizes `weight [E, N, K]`, to stand in for `gate_up` or `down` in `moe` under the same recipe.

    `forward_only` halves MXFP8's memory, as in `mxfp8_moe.quantize_weights`.
    """
    weight = checked_weight("weight", weight, _AXES).detach()
    format = checked_recipe(recipe, four_over_six, arithmetic, scale_search=scale_search).forward.b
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
    return with_quantized(name, Weight(tuple(original.shape), original), quantized, recipe, x)


def with_quantized(
    name: str, weight: Weight, quantized: QuantizedExperts | None, recipe: Recipe, x: Tensor
) -> Weight:
    if quantized is None:
        return weight
    forms = _checked_frozen(f"{name}_quantized", quantized, recipe, x)
    if weight.shape != forms.shape:
        raise wrong_shape(f"{name}_quantized", forms.shape, f"have the shape of {name}, {list(weight.shape)}")
    return weight._replace(rows=forms.rows, columns=forms.columns)


def _checked_frozen(name: str, weight: object, recipe: Recipe, x: Tensor) -> Weight:
    format = recipe.forward.b
    if isinstance(weight, QuantizedExperts) and weight._format == format.name:
        rows, columns = weight._forms()
        return Weight.checked(name, format, rows, columns, "x", x)
    got = type(weight).__name__
    if isinstance(weight, QuantizedExperts):
        got = f"one that holds a {type(weight.packed).__name__}"
    raise TypeError(f"{name} must be a result of quantize_experts for recipe={recipe.name!r}, but got {got}")
