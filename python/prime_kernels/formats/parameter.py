"""`FrozenWeight`: quantized weights as a tensor subclass, which another library can keep as a parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import wait_for_collective, wrapper_tensor
from .base import FORMATS, Format, QuantizedTensor
from .read_only import ReadOnlyTensor


class FrozenWeight(ReadOnlyTensor):
    """Quantized weights that have the shape and the dtype of the parameter that they replace.

    The class lets a host library, such as transformers, keep frozen weights where it expects a parameter.
    `moe` reads the packed codes and scales directly. Moving, copying, saving and sharding by experts keep the
    weights packed, and FSDP2 gathers them packed. Any other op reads the dequantized values, and an op that
    would change those values raises `RuntimeError`.

    Args:
        packed: a `QuantizedTensor` of weights `[E, N, K]`, or BF16 weights `[E, K, N]`. Pass the `.packed` of
            a result of `quantize_experts`, for example.
        transposed, interleaved: the layout of the host's parameter, as in `ExpertLayout`.
        dtype: the dtype of the host's parameter.
        requires_grad: only sets the flag. The weights never get a gradient.

    Raises:
        ValueError, TypeError: `packed` is anything else, or its parts do not fit together.

    Example:
        >>> packed = quantize_experts(torch.ones(2, 8, 32, dtype=torch.bfloat16), "nvfp4").packed
        >>> weight = torch.nn.Parameter(formats.FrozenWeight(packed, transposed=True), requires_grad=False)
        >>> weight.shape, weight.codes.shape, weight.sum().item()
        (torch.Size([2, 32, 8]), torch.Size([2, 8, 16]), 512.0)
    """

    # Saved files record the class's module. Naming the public one keeps them loadable if this file moves.
    __module__ = "prime_kernels.formats"
    # Besides the attributes below, each part is an attribute, under its name in the format's `part_names`.
    format_name: str
    transposed: bool
    interleaved: bool
    # FSDP2 pads each rank's shard to this many experts. The number is 0 until `_new_zeros` learns it.
    padded_experts: int

    def __new__(
        cls,
        packed: Any,
        *,
        transposed: bool = False,
        interleaved: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        requires_grad: bool = False,
    ) -> "FrozenWeight":
        if isinstance(packed, FrozenWeight):
            # The library accelerate rebuilds a parameter that it has moved, as `type(param)(param, ...)`.
            return torch.nn.Parameter(packed, requires_grad)  # type: ignore[return-value]
        if isinstance(packed, Tensor):
            packed = QuantizedTensor(FORMATS["bf16"], packed.mT)
        if not isinstance(packed, QuantizedTensor) or packed.codes.ndim != 3:
            raise TypeError(f"packed must be quantized weights [E, N, K], but got {type(packed).__name__}")
        packed.format.check_weight("packed", packed)
        packed = packed.format.to_standard(packed)
        # Store FP8 parts as bytes. Collectives and the compiler refuse FP8, and our ops accept uint8.
        parts = [part.view(torch.uint8) if part.itemsize == 1 else part for part in packed.parts]
        description = packed.format.name, transposed, interleaved, 0
        return _assembled(parts, description, dtype).requires_grad_(requires_grad)  # type: ignore[return-value]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    @property
    def format(self) -> Format:
        """The format of the weights, which is always in its standard layout."""
        return FORMATS[self.format_name]

    @property
    def packed(self) -> Any:
        """The weights as a grouped GEMM takes them. They share this tensor's memory."""
        format = self.format
        dtypes = format.codes_dtype, format.scale_dtype, torch.float32
        return format.view(QuantizedTensor(format, *map(Tensor.view, parts_of(self), dtypes)))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that the packed parts take, not the bytes that the shape and the dtype imply."""
        return sum(part.nbytes for part in parts_of(self))

    def dequantize(self) -> Tensor:
        """Returns the values in BF16, as `[E, N, K]` with the gate's rows first."""
        return self.format.dequantize_weight(QuantizedTensor(self.format, *parts_of(self)))

    def read(self) -> Tensor:
        """Returns the values as a plain tensor, in the host's layout and dtype."""
        values = self.dequantize()
        if self.interleaved:
            values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
        return (values.mT if self.transposed else values).to(self.dtype).contiguous()

    def make_room_for(self, source: "FrozenWeight") -> None:
        """Prepares these weights for `copy_(source)`.

        If `source` has a different global scale for each row, and these weights have only one for each
        expert, this method replaces their global scales by a tensor `[E, N]`. Otherwise it does nothing.
        """
        held, scales = parts_of(self)[-1], parts_of(source)[-1]
        if _are_alike(self, source) and held.ndim < scales.ndim and not is_even(scales):
            self.global_scales = _widened(self)[-1]
            # A CUDA graph may have captured the old tensor. The graph must read neither freed memory nor
            # stale scales, so the tensor is kept alive and filled with NaN.
            self.retired = held.fill_(torch.nan)

    @property
    def data(self) -> Tensor:
        """The same weights, detached. Only another `FrozenWeight` can be assigned to this attribute."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Replaces the parts too. Torch's setter would take only the new shape, dtype and device."""
        if not isinstance(value, FrozenWeight):
            raise self.refusal("assigning .data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update(vars(value.detach()))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({self.format_name}, shape={list(self.shape)}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self.format.part_names), (_description(self), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: tuple[Any, ...], *_: object) -> Tensor:
        return _assembled(list(parts.values()), *context)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = NotImplemented
        if handler := _PACKED_OPS.get(op.name()):
            first = args[0][0] if isinstance(args[0], list) else args[0]
            if isinstance(first, FrozenWeight):
                # Torch requires a view to be an inference tensor exactly when its base is one.
                with torch.inference_mode(first.is_inference()):
                    result = handler(op, *args, **kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs) if result is NotImplemented else result

    # This is the shorter of the two signatures that FSDP2 accepts. With the longer one, FSDP2 would refuse
    # the packed parts of a shard that has fewer experts than the others.
    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], Any]:
        """FSDP2 calls this hook before its all-gather, to get the packed parts of this rank's shard."""
        parts = _padded(_widened(self), max(0, self.padded_experts - len(self)))
        if mesh.size() > 1:
            return parts, None
        # On a single rank, FSDP2 hands only the first tensor to `fsdp_post_all_gather`. So join the parts
        # into one tensor, and pass their sizes, dtypes and shapes along.
        joined = torch.cat([part.flatten().view(torch.uint8) for part in parts])
        return [joined], [(part.nbytes, part.dtype, part.shape) for part in parts]

    def fsdp_post_all_gather(
        self, parts: tuple[Tensor, ...], joined: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> Any:
        """FSDP2 calls this hook after its all-gather, to wrap the gathered parts as a `FrozenWeight`."""
        # `out` is the result of an earlier call. Its parts are views of the buffers that FSDP2 has just
        # refilled, so it is current already.
        if out is not None:
            return None
        if joined is not None:
            sizes, dtypes, shapes = zip(*joined, strict=True)
            parts = tuple(map(Tensor.view, map(Tensor.view, parts[0].split(sizes), dtypes), shapes))
        return _like(self, list(parts), dtype), ()


torch.serialization.add_safe_globals([FrozenWeight])


def parts_of(weight: FrozenWeight) -> list[Tensor]:
    return [getattr(weight, name) for name in FORMATS[weight.format_name].part_names]


def _description(weight: FrozenWeight) -> tuple[str, bool, bool, int]:
    return weight.format_name, weight.transposed, weight.interleaved, weight.padded_experts


def _assembled(parts: list[Tensor], description: tuple[Any, ...], dtype: torch.dtype) -> FrozenWeight:
    """Wraps `parts` as a `FrozenWeight`, with no checks. `description` is a result of `_description`."""
    format = FORMATS[description[0]]
    experts, n, k = QuantizedTensor(format, *parts).shape
    shape = (experts, k, n) if description[1] else (experts, n, k)
    weight = wrapper_tensor(FrozenWeight, shape, dtype=dtype, device=parts[0].device)
    weight.format_name, weight.transposed, weight.interleaved, weight.padded_experts = description
    vars(weight).update(zip(format.part_names, parts, strict=True))
    return weight


def _like(weight: FrozenWeight, parts: list[Tensor], dtype: torch.dtype | None = None) -> FrozenWeight:
    return _assembled(parts, _description(weight), dtype or weight.dtype)


def _widened(weight: FrozenWeight) -> list[Tensor]:
    """Returns the parts with a global scale for each row, so that the shards of all ranks have one shape."""
    parts = parts_of(weight)
    rows = parts[0].shape[1]
    return [part[:, None].expand(-1, rows).contiguous() if part.ndim == 1 else part for part in parts]


def _padded(parts: list[Tensor], experts: int) -> list[Tensor]:
    """Appends `experts` experts of zeros to each part."""
    return [
        torch.cat([part, part.new_zeros(experts, *part.shape[1:])]) if experts else part for part in parts
    ]


def is_even(row_scales: Tensor) -> bool:
    """Returns whether, in each expert, all rows have the same global scale."""
    return bool((row_scales == row_scales[..., :1]).all())


def _are_alike(weight: FrozenWeight, other: object) -> bool:
    """Returns whether `other` has the format, the layout and the shape of `weight`, apart from `E`."""
    return (
        isinstance(other, FrozenWeight)
        and _description(other)[:3] == _description(weight)[:3]
        and other.shape[1:] == weight.shape[1:]
    )


# The functions below run an op on the packed parts, each of which has the experts on its first axis. A
# function returns NotImplemented for a call that would not keep each expert whole, and the op then runs on
# the dequantized values.


def _on_each_part(op: Any, weight: FrozenWeight, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.pop("dtype", None) or weight.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    return _like(weight, [op(part, *args, **kwargs) for part in parts_of(weight)], dtype)


def _slice(op: Any, weight: FrozenWeight, axis: int = 0, *bounds: Any) -> Any:
    is_plain = axis == 0 and bounds[2:] in ((), (1,))
    return _on_each_part(op, weight, 0, *bounds) if is_plain else NotImplemented


def _split(op: Any, weight: FrozenWeight, sizes: Any, axis: int = 0) -> Any:
    if axis != 0:
        return NotImplemented
    pieces = zip(*(op(part, sizes) for part in parts_of(weight)), strict=True)
    return [_like(weight, list(parts)) for parts in pieces]


def _view(op: Any, weight: FrozenWeight, shape: list[int]) -> Any:
    return _like(weight, parts_of(weight)) if tuple(shape) == weight.shape else NotImplemented


def _as_strided(op: Any, weight: FrozenWeight, shape: Any, strides: Any, offset: int | None = None) -> Any:
    if offset or tuple(shape[1:]) != weight.shape[1:] or tuple(strides) != weight.stride():
        return NotImplemented
    return _like(weight, [part[: shape[0]] for part in parts_of(weight)])


def _new_zeros(op: Any, weight: FrozenWeight, shape: list[int], **kwargs: Any) -> Any:
    """FSDP2 allocates a padded shard with `new_zeros`, so the result records the padded number of experts."""
    if tuple(shape[1:]) != weight.shape[1:] or kwargs.get("dtype") or kwargs.get("device"):
        return NotImplemented
    zeros = _like(weight, [part.new_zeros(shape[0], *part.shape[1:]) for part in _widened(weight)])
    zeros.padded_experts = shape[0]
    return zeros


def _pad(op: Any, weight: FrozenWeight, widths: list[int], value: float = 0) -> Any:
    if value or len(widths) != 6 or any(widths[:5]) or widths[5] < 0:
        return NotImplemented
    return _like(weight, _padded(parts_of(weight), widths[5]))


def _cat(op: Any, weights: list[FrozenWeight], axis: int = 0) -> Any:
    if axis != 0 or not all(_are_alike(weights[0], weight) for weight in weights):
        return NotImplemented
    return _like(weights[0], [torch.cat(parts) for parts in zip(*map(_widened, weights), strict=True)])


def _all_gather(op: Any, weight: FrozenWeight, *group: Any) -> FrozenWeight:
    """Gathers each part and waits at once. Torch's wrapper for a deferred wait cannot hold the parts."""
    gathered = [op(part, *group) for part in _widened(weight)]
    return _like(weight, [wait_for_collective(part) for part in gathered])


def _alias(op: Any, weight: FrozenWeight) -> FrozenWeight:
    return _like(weight, parts_of(weight))


def _copy(op: Any, weight: FrozenWeight, source: Any, non_blocking: bool = False) -> Any:
    if not _are_alike(weight, source):
        return NotImplemented
    targets, parts = parts_of(weight), parts_of(source)
    if targets[-1].ndim > parts[-1].ndim:
        parts = _widened(source)
    elif targets[-1].ndim < parts[-1].ndim:
        if not is_even(parts[-1]):
            raise weight.refusal("copying weights that have a global scale for each row")
        parts[-1] = parts[-1][:, 0]
    for target, part in zip(targets, parts, strict=True):
        target.copy_(part, non_blocking)
    return weight


_PACKED_OPS: dict[str, Callable[..., Any]] = {
    "aten::_pin_memory": _on_each_part,
    "aten::_to_copy": _on_each_part,
    "aten::alias": _on_each_part,
    "aten::as_strided": _as_strided,
    "aten::cat": _cat,
    "aten::clone": _on_each_part,
    "aten::constant_pad_nd": _pad,
    "aten::copy_": _copy,
    "aten::detach": _on_each_part,
    "aten::empty_like": _on_each_part,
    "aten::is_pinned": lambda op, weight, *args: op(parts_of(weight)[0], *args),
    "aten::new_zeros": _new_zeros,
    "aten::slice.Tensor": _slice,
    "aten::split.Tensor": _split,
    "aten::split_with_sizes": _split,
    "aten::view": _view,
    "_c10d_functional::_wrap_tensor_autograd": _alias,
    "_c10d_functional::all_gather_into_tensor": _all_gather,
    "_c10d_functional::wait_tensor": _alias,
}
