"""NVFP4 checkpoints. Their experts come to us as they are, and every other layer keeps vLLM's own method."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.utils import set_weight_attrs

from .._checkpoint import CONVENTIONS, Convention, Stack, format_of
from ._config import PrimeConfig
from ._method import PROJECTIONS, PrimeMoEMethod
from ._weights import PARTS

_BLOCK = 16


def stored_config(ours: PrimeConfig, stored: dict[str, Any]) -> Any:
    format = format_of(stored)
    if format not in _CONFIGS or not ours.recipe.startswith("nvfp4") or stored.get("transform_config"):
        raise ValueError(
            f"{ours.get_name()} cannot serve a checkpoint in {format}: it takes BF16, or under an NVFP4 "
            f"recipe {', '.join(_CONFIGS)} with no transform_config"
        )
    config = _CONFIGS[format].from_config(stored)
    config.ours = ours
    return config


class _OurExperts:
    ours: PrimeConfig
    convention: ClassVar[Convention]

    def is_packed(self, layer: Any, prefix: str) -> bool:
        raise NotImplementedError

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return self.ours.get_supported_act_dtypes()

    def maybe_update_config(self, *args: Any, **kwargs: Any) -> None:
        super().maybe_update_config(*args, **kwargs)  # type: ignore[misc]
        self.ours.maybe_update_config(*args, **kwargs)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if self.is_packed(layer, prefix):
            return PackedMoEMethod(layer, prefix, self.ours.recipe, self.ours.options, self.convention)
        return PrimeMoEMethod(layer, prefix, "bf16", self.ours.options)


class CompressedTensorsExperts(_OurExperts, CompressedTensorsConfig):  # type: ignore[misc]
    convention = CONVENTIONS["compressed-tensors"]

    def is_packed(self, layer: Any, prefix: str) -> bool:
        self._add_fused_moe_to_target_scheme_map()
        scheme = self.get_scheme_dict(layer, f"{prefix}.0.{layer.ckpt_down_proj_name}")
        return scheme is not None


class ModelOptExperts(_OurExperts, ModelOptNvFp4Config):  # type: ignore[misc]
    convention = CONVENTIONS["modelopt"]

    def is_packed(self, layer: Any, prefix: str) -> bool:
        return not self.is_layer_excluded(prefix)


_CONFIGS: dict[Any, Any] = {
    "nvfp4-pack-quantized": CompressedTensorsExperts,
    "NVFP4": ModelOptExperts,
    "W4A16_NVFP4": ModelOptExperts,
}


class PackedMoEMethod(PrimeMoEMethod):
    uses_meta_device = False

    def __init__(
        self, layer: Any, prefix: str, recipe: str, options: dict[str, Any], convention: Convention
    ) -> None:
        super().__init__(layer, prefix, recipe, options)
        if self.moe.has_bias or self.gating.interleaved:
            raise ValueError(
                f"{prefix} must have no biases or alternating rows, to be served from NVFP4 files"
            )
        self.convention = convention
        # We scale each token by itself, but the loader needs somewhere to put these.
        self.unused = "input_global_scale" if convention.divides else "input_scale"

    def create_weights(self, layer: Any, *args: Any, weight_loader: Any, **kwargs: Any) -> None:
        experts, dim, inner = (
            self.moe.num_local_experts,
            self.moe.hidden_dim,
            self.moe.intermediate_size_per_partition,
        )
        halves = 2 if self.moe.is_act_and_mul else 1
        shapes = (halves * inner, dim, (halves,)), (dim, inner, ())
        for projection, (rows, width, factors) in zip(PROJECTIONS, shapes, strict=True):
            for name, shape, dtype, kind in (
                (self.convention.codes, (rows, width // 2), torch.uint8, None),
                ("weight_scale", (rows, width // _BLOCK), torch.float8_e4m3fn, "group"),
                (self.convention.global_scale, factors, torch.float32, "tensor"),
                (self.unused, factors, torch.float32, "tensor"),
            ):
                # NaN shows a scale that no file had.
                values = torch.full((experts, *shape), torch.nan if kind == "tensor" else 0, dtype=dtype)
                parameter = torch.nn.Parameter(values, requires_grad=False)
                layer.register_parameter(f"{projection}_{name}", parameter)
                set_weight_attrs(parameter, {"weight_loader": weight_loader, "quant_method": kind})

    def process_weights_after_loading(self, layer: Any) -> None:
        for projection in PROJECTIONS:
            names = self.convention.codes, "weight_scale", self.convention.global_scale, self.unused
            codes, scales, factors, _ = (layer._parameters.pop(f"{projection}_{name}").data for name in names)
            factors = (1 / factors if self.convention.divides else factors).view(len(codes), -1)
            if not factors.isfinite().all():
                raise ValueError(
                    f"{self.prefix} must have a finite {names[2]} for each expert, but lacks one"
                )
            # Always one for each row, so that a reload finds the same shape.
            factors = factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1)
            parts = codes, Stack(codes, scales.view(torch.uint8), factors).packed().block_scales, factors
            for suffix, part in zip(PARTS[self.recipe], parts, strict=True):
                layer.register_parameter(
                    f"{projection}_{suffix}", torch.nn.Parameter(part, requires_grad=False)
                )
