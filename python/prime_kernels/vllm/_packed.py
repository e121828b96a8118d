"""The methods that load experts which a checkpoint holds in 4 bits. No value changes."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.utils import set_weight_attrs

from .. import Recipe
from ..checkpoint import Convention, Stack, as_nvfp4
from ._loading import check_loaded
from ._method import PROJECTIONS, PrimeMoEMethod
from ._weights import part_names


class _Stored(NamedTuple):
    """One tensor of an expert's projection. A scale's `fill` is NaN, which shows that no file had it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: float = 0
    # What vLLM's loader takes a scale to cover.
    extent: str | None = None
    is_needed: bool = True


class PackedMoEMethod(PrimeMoEMethod):
    uses_meta_device = False

    @abstractmethod
    def stored(self, rows: int, width: int, halves: tuple[int, ...]) -> list[_Stored]: ...

    @abstractmethod
    def converted(self, name: str, *stored: Tensor) -> Stack:
        """From a projection's needed tensors."""

    def create_weights(self, layer: Any, *args: Any, weight_loader: Any, **kwargs: Any) -> None:
        for projection, tensors in self._projections():
            for stored in tensors:
                shape = (self.moe.num_local_experts, *stored.shape)
                fill = 1 if self._may_be_dummy else stored.fill
                parameter = _register(
                    layer, f"{projection}_{stored.name}", torch.full(shape, fill, dtype=stored.dtype)
                )
                set_weight_attrs(parameter, {"weight_loader": weight_loader, "quant_method": stored.extent})
                self._values += parameter.numel() * stored.is_needed

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM counts a reload's values, but not the first load's.
        check_loaded(self.prefix, layer, self._values, True)
        for projection, tensors in self._projections():
            parts = [
                getattr(layer, f"{projection}_{stored.name}").data for stored in tensors if stored.is_needed
            ]
            for stored in tensors:
                delattr(layer, f"{projection}_{stored.name}")
            if projection == PROJECTIONS[0] and self.layout.interleaved:
                parts = [self.layout.gate_first(part) for part in parts]
            if self.moe.has_bias:
                _register(layer, f"{projection}_bias", parts.pop())
            stack = self.converted(f"{self.prefix}.{projection}", *parts)
            # Always a factor for each row, so that a reload finds the same shape.
            parts = [stack.codes, stack.packed().block_scales, stack.factors.contiguous()]
            for suffix, part in zip(part_names(self.recipe), parts, strict=True):
                _register(layer, f"{projection}_{suffix}", part)

    def _projections(self) -> Iterator[tuple[str, list[_Stored]]]:
        dim, inner = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        halves = 2 if self.moe.is_act_and_mul else 1
        shapes = (halves * inner, dim, (halves,)), (dim, inner, ())
        for projection, shape in zip(PROJECTIONS, shapes, strict=True):
            bias = [_Stored("bias", shape[:1], torch.bfloat16)] if self.moe.has_bias else []
            yield projection, self.stored(*shape) + bias


class Nvfp4MoEMethod(PackedMoEMethod):
    def __init__(self, layer: Any, prefix: str, recipe: Recipe, convention: Convention) -> None:
        super().__init__(layer, prefix, recipe)
        if self.moe.has_bias or self.layout.interleaved:
            raise ValueError(
                f"{prefix} must have no biases or alternating rows, to be served from NVFP4 files"
            )
        self.convention = convention

    def stored(self, rows: int, width: int, halves: tuple[int, ...]) -> list[_Stored]:
        # We scale each token by itself, but the loader needs somewhere to put these.
        unused = "input_global_scale" if self.convention.divides else "input_scale"
        return [
            _Stored(self.convention.codes, (rows, width // 2), torch.uint8),
            _Stored("weight_scale", (rows, width // 16), torch.float8_e4m3fn, extent="group"),
            _Stored(self.convention.global_scale, halves, torch.float32, torch.nan, "tensor"),
            _Stored(unused, halves, torch.float32, torch.nan, "tensor", is_needed=False),
        ]

    def converted(self, name: str, *stored: Tensor) -> Stack:
        codes, scales, factors = stored
        factors = (1 / factors if self.convention.divides else factors).view(len(codes), -1)
        if not factors.isfinite().all():
            raise ValueError(
                f"{name} must have a finite {self.convention.global_scale} for each expert, but lacks one"
            )
        factors = factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1)
        return Stack(codes, scales.view(torch.uint8), factors)


class Mxfp4MoEMethod(PackedMoEMethod):
    # gpt-oss's loader reads this, when a reload sends one expert at a time.
    weight_dtype = "mxfp4"

    def __init__(self, layer: Any, prefix: str, recipe: Recipe, codes: str) -> None:
        super().__init__(layer, prefix, recipe)
        self.codes = codes

    def stored(self, rows: int, width: int, halves: tuple[int, ...]) -> list[_Stored]:
        return [
            _Stored(self.codes, (rows, width // 2), torch.uint8),
            _Stored("weight_scale", (rows, width // 32), torch.uint8, 0xFF, "group"),
        ]

    def converted(self, name: str, *stored: Tensor) -> Stack:
        codes, scales = stored
        return Stack(codes, *as_nvfp4(f"{name}_weight_scale", codes, scales))


def _register(layer: Any, name: str, values: Tensor) -> Tensor:
    layer.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
    return getattr(layer, name)
