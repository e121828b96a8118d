"""`QuantizedExperts` and `quantize_experts`: frozen weights, which are kept only in quantized form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import (
    check_dtype,
    check_flag,
    check_is_tensor,
    check_like,
    checked_weight,
    wrong_shape,
)
from .._runtime.torch_private import buffers_of
from ..recipe import Recipe, as_recipe
from .base import FORMATS, Format, QuantizedTensor, as_integers
from .bf16 import bf16
from .parameter import FrozenWeight, parts_of
from .shuffled import forward_only_format

# The prefix of the buffers that hold the form along N.
_TRANSPOSED = "transposed_"


class QuantizedExperts(torch.nn.Module):
    """Frozen (quantized and untrained) weights `[E, N, K]`, as a module whose buffers are their parts.

    `moe`, `grouped_experts` and `linear` take this module in place of a weight. `quantize_experts` is the
    usual way to make one. As a submodule of a model, the weights move with the model, appear in its
    `state_dict` in the standard layout, and keep their dtypes when the model is cast.

    Args:
        packed: a `QuantizedTensor` of weights, such as a result of `nvfp4_moe.quantize_weights` or
            `mxfp8_moe.quantize_weights`, or BF16 weights `[E, K, N]`.
        forward_only: converts the weights to the form that `quantize_experts(forward_only=True)` gives.
            Leave it False for "nvfp4_a8", whose every call would have to convert them back on Hopper.

    Attributes:
        format: the `formats.Format` of the weights.

    Raises:
        TypeError: `packed` is anything else, or `forward_only` is not a bool.

    Example:
        >>> weight = QuantizedExperts(nvfp4_moe.quantize_weights(torch.ones(2, 64, 8, dtype=torch.bfloat16)))
        >>> weight.shape, list(weight.state_dict())
        ((2, 8, 64), ['codes', 'block_scales', 'global_scales'])
    """

    # Saved files record the class's module. Naming the public one keeps them loadable if this file moves.
    __module__ = "prime_kernels"

    def __init__(self, packed: Any, *, forward_only: bool = False) -> None:
        super().__init__()
        weight = bf16(packed.mT) if isinstance(packed, Tensor) else packed
        if not isinstance(weight, QuantizedTensor) or weight.offsets is not None:
            raise TypeError(f"packed must be a result of quantize_weights, but got {type(packed).__name__}")
        check_flag("forward_only", forward_only)
        if forward_only:
            along_k = QuantizedTensor(weight.format, *weight.parts)
            weight = forward_only_format(weight.format, weight.codes.device).convert(along_k)
        self._forward_only = forward_only or weight.format is not weight.format.standard
        # Whether a CUDA graph has captured the buffers' addresses. A load must then write them in place.
        self._is_captured = False
        # Each part's true dtype, by its name. The buffer of an FP8 part holds bytes: see `_as_buffer`.
        self._dtypes: dict[str, torch.dtype] = {}
        # Buffers that a load has replaced, and that a CUDA graph may still read: see `_fit_global_scales`.
        self._retired: list[Tensor] = []
        self._hold(weight)

    def _hold(self, weight: QuantizedTensor) -> None:
        self.format: Format = weight.format
        for name, part in _named_parts(weight).items():
            self.register_buffer(name, _as_buffer(part.detach()))
            self._dtypes[name] = part.dtype

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return _as_part(value, self._dtypes[name]) if name in self.__dict__.get("_dtypes", ()) else value

    def forward(self) -> list[Any]:
        """Returns the buffers, starting with those of the form along K.

        Layers get the buffers by calling the module, so that any hooks on the module run first.
        """
        buffers = buffers_of(self)
        parts = [buffers[name] for name in self._dtypes]
        if (
            not torch.compiler.is_compiling()
            and parts[0].is_cuda
            and torch.cuda.is_current_stream_capturing()
        ):
            self._is_captured = True
        return parts

    @property
    def packed(self) -> Any:
        """The weights as a grouped GEMM takes them, without a copy.

        This is an `NVFP4Tensor`, an `MXFP8Tensor`, a `QuantizedTensor` in block FP8 or MXFP4, or a BF16
        tensor `[E, K, N]`.
        """
        return self.format.view(self._weight())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, `(E, N, K)`."""
        return QuantizedTensor(self.format, getattr(self, self.format.part_names[0])).shape

    def dequantize(self) -> Tensor:
        """Returns the values in BF16, as `[E, N, K]`."""
        return self.format.dequantize_weight(tensor_of(self))

    def to(  # type: ignore[override]
        self, device: Any = None, *others: Any, non_blocking: bool = False, **options: Any
    ) -> "QuantizedExperts":
        """Returns a new `QuantizedExperts` on `device`, and leaves this one where it is.

        In this the method follows `Tensor.to`, not `Module.to`. A dtype is accepted and ignored.
        """
        parts = _named_parts(tensor_of(self))
        first = next(iter(parts.values())).new_empty(0)
        target = first.to(*([] if device is None else [device]), *others, **options).device
        moved = [
            part.to(target, non_blocking=non_blocking).view(self._dtypes[name])
            for name, part in parts.items()
        ]
        return QuantizedExperts(_from_parts(self.format, moved), forward_only=self._forward_only)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in self._dtypes)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedExperts":
        """Runs when a model that holds these weights is moved or cast. The parts keep their dtypes."""

        def move(part: Tensor) -> Tensor:
            # A module's casts skip integer tensors. The exception is `Module.type`, so if the dtype has
            # changed, only the move to the new device is kept.
            integers = as_integers(part)
            moved = function(integers)
            return (moved if moved.dtype == integers.dtype else integers.to(moved.device)).view(part.dtype)

        super()._apply(move, recurse)
        # The layout of forward-only weights depends on the device.
        if self._forward_only:
            weight = self._weight()
            format = forward_only_format(self.format, weight.codes.device)
            if format is not self.format:
                self._hold(format.convert(weight))
        return self

    def _weight(self) -> QuantizedTensor:
        return _from_parts(self.format, [getattr(self, name) for name in self._dtypes])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        parts = _named_parts(self.format.to_standard(self._weight()))
        destination.update({prefix + name: part.detach() for name, part in parts.items()})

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
        if self.format is not self.format.standard and "codes" in parts:
            codes = parts["codes"] if assigns else parts["codes"].to(self.get_buffer("codes").device)
            parts["codes"] = self.format.convert(QuantizedTensor(self.format.standard, codes)).codes
        if parts.keys() == set(self.format.part_names) != self._dtypes.keys():
            # The state has only the form along K, but this module holds both forms. Rebuild the form along N,
            # or it would keep the old values. A backward pass that had no such form would make the same one.
            weight = _from_parts(self.format, list(parts.values()))
            weight.transposed = self.format.freeze(weight.dequantize().mT, Recipe(), False).transposed
            parts = _named_parts(weight)
        metadata = metadata | {"assign_to_params_buffers": assigns}
        state = state | {
            prefix + name: _as_buffer(part) if _is_bytes(buffers_of(self)[name]) else part
            for name, part in parts.items()
        }
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _checked_part(self, prefix: str, name: str, saved: Tensor) -> Tensor:
        """Checks one part of a `state_dict`, before any part is loaded.

        Left alone, torch would convert a part of the wrong dtype, and would load the other parts even if one
        has the wrong shape.
        """
        check_is_tensor(prefix + name, saved)
        held, saved = getattr(self, name), _as_part(saved, self._dtypes[name]).detach()
        if name == "codes":
            held = self.format.to_standard(QuantizedTensor(self.format, held.to("meta"))).codes
        if name != "weight":
            check_dtype(prefix + name, saved, held.dtype)
        rows = self.codes.shape[:2] if name == "global_scales" else None
        if saved.shape not in ([held.shape] if rows is None else [rows, rows[:1]]):
            raise wrong_shape(prefix + name, saved.shape, f"have shape {list(held.shape)}")
        return saved

    def _fit_global_scales(self, prefix: str, parts: dict[str, Tensor], assigns: bool) -> None:
        """Gives the loaded global scales and this module's the same shape, by changing either.

        Each of the two may have one scale for each expert, `[E]`, or one for each row, `[E, N]`.
        """
        saved = parts.get("global_scales")
        if saved is None or saved.ndim == (held := self.get_buffer("global_scales")).ndim:
            return
        if saved.ndim == 1:
            parts["global_scales"] = saved[:, None].expand(held.shape).contiguous()
        elif not self._is_captured:
            # The buffer must grow. A CUDA graph may have captured it without our knowledge, for example
            # through `packed`. Such a graph must read neither freed memory nor stale scales, so the old
            # buffer is kept alive and filled with NaN.
            self._retired += [] if assigns else [held.fill_(torch.nan)]
            self.global_scales = held.new_empty(saved.shape)
        elif bool((saved == saved[:, :1]).all()):
            parts["global_scales"] = saved[:, 0]
        else:
            raise ValueError(
                f"{prefix}global_scales must have one value for each expert, as when a CUDA graph "
                "captured these weights, but has one for each row: load such a state before the capture"
            )

    # A saved file holds only the weights, and none of the internal state of `torch.nn.Module`.
    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed} | ({"forward_only": True} if self._forward_only else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedExperts.__init__(self, **state)


# The two kinds of frozen weights that a layer takes.
FROZEN = QuantizedExperts, FrozenWeight


def tensor_of(weights: QuantizedExperts | FrozenWeight) -> QuantizedTensor:
    """Returns frozen weights as the `QuantizedTensor` that a layer reads. FP8 parts are viewed as uint8."""
    if isinstance(weights, FrozenWeight):
        return QuantizedTensor(FORMATS[weights.format_name], *parts_of(weights))
    return _from_parts(weights.format, [_as_part(buffer) for buffer in weights()])


def _from_parts(format: Format, parts: list[Tensor]) -> QuantizedTensor:
    count = len(format.part_names)
    transposed = QuantizedTensor(format, *parts[count:]) if len(parts) > count else None
    return QuantizedTensor(format, *parts[:count], transposed=transposed)


def _named_parts(weight: QuantizedTensor) -> dict[str, Tensor]:
    return {
        prefix + name: part
        for prefix, form in (("", weight), (_TRANSPOSED, weight.transposed))
        if form is not None
        for name, part in zip(weight.format.part_names, form.parts, strict=True)
    }


def _as_buffer(part: Tensor) -> Tensor:
    """Returns an FP8 part as uint8 with a last axis of length 1, and any other part unchanged.

    Buffers hold bytes because collectives refuse FP8. The module's attribute of the same name is still FP8.
    The extra axis makes a copy between the two fail, where it would otherwise convert values silently.
    """
    return part.view(torch.uint8)[..., None] if part.is_floating_point() and part.itemsize == 1 else part


def _is_bytes(buffer: Any) -> bool:
    return buffer.dtype is torch.uint8 and buffer.ndim > 0 and buffer.shape[-1] == 1


def _as_part(buffer: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Undoes `_as_buffer`, and views the bytes as `dtype` if one is given.

    A tensor without the extra axis passes through, since code that wraps the module may have stored the FP8
    attribute in the buffer's place.
    """
    if not _is_bytes(buffer):
        return buffer
    return buffer.squeeze(-1) if dtype is None else buffer.squeeze(-1).view(dtype)


torch.serialization.add_safe_globals([QuantizedExperts])


def quantize_experts(
    weight: Tensor,
    recipe: Recipe | str,
    *,
    forward_only: bool = False,
    amax: Tensor | None = None,
    **options: Any,
) -> QuantizedExperts:
    """Quantizes a weight once, so that `moe` can take it as `gate_up` or `down` under the same recipe.

    Args:
        weight: `[E, N, K]` in BF16. `K` is a multiple of 32, and `N` a multiple of 8.
        recipe, options: a `Recipe` or its name, and any of its options as keywords.
        forward_only: stores the weights for inference. MXFP8 then leaves out the copy that is quantized along
            N for the input gradient, which halves the memory. "nvfp4" and "nvfp4_a16" on Hopper take a
            layout that decodes faster. The forward's results do not change. A backward pass still works, but
            first has to make the form that it reads. See docs/rollouts.md#forward-only-weights.
        amax: `[E]` in BF16, for a `weight` that is a shard of a larger one. Pass the largest magnitude of
            each whole expert, and the shard gets the values that it would have if the whole were quantized.
            Only NVFP4 reads this, for its global scales. In block FP8, a shard gets those values only if it
            is cut at multiples of 128 along `N` and `K`.

    Returns:
        The frozen weights, on the device of `weight`. They share no memory with `weight`, and get no
        gradient.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype or value.

    Example:
        >>> weight = torch.randn(4, 64, 32, dtype=torch.bfloat16)
        >>> shard = quantize_experts(weight[:, :32], "nvfp4", amax=weight.abs().amax((1, 2)))
        >>> torch.equal(shard.dequantize(), quantize_experts(weight, "nvfp4").dequantize()[:, :32])
        True
    """
    weight, recipe = checked_weight("weight", weight, ("E", "N", "K")).detach(), as_recipe(recipe, options)
    check_flag("forward_only", forward_only)
    if amax is not None:
        check_like("amax", amax, torch.bfloat16, weight.shape[:1], weight)
        amax = amax.detach()
    # The kernels for four-bit weights by FP8 activations read the weights as training stores them.
    format, forward_only = FORMATS[recipe.weight_format], forward_only and not recipe.expands_weights
    format = forward_only_format(format, weight.device) if forward_only else format
    return QuantizedExperts(format.freeze(weight, recipe, forward_only, amax), forward_only=forward_only)
