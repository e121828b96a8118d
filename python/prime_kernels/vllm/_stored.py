"""4-bit checkpoints. Their experts come to us as they are, and every other layer keeps vLLM's own method."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

from .. import Recipe
from ..checkpoint import CONVENTIONS, format_of
from ._host import scheme_of_experts
from ._method import PrimeMoEMethod
from ._packed import Mxfp4MoEMethod, Nvfp4MoEMethod, PackedMoEMethod

_MXFP4 = "mxfp4-pack-quantized"


def stored_config(ours: Any, stored: dict[str, Any]) -> Any:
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
    ours: Any

    def packed_method(self, layer: Any, prefix: str, recipe: Recipe) -> PackedMoEMethod | None:
        """None for a layer that the checkpoint left in BF16."""
        raise NotImplementedError

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return self.ours.get_supported_act_dtypes()

    def maybe_update_config(self, *args: Any, **kwargs: Any) -> None:
        super().maybe_update_config(*args, **kwargs)  # type: ignore[misc]
        self.ours.maybe_update_config(*args, **kwargs)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        packed = self.packed_method(layer, prefix, self.ours.recipes.of_layer(prefix))
        return packed or PrimeMoEMethod(layer, prefix, Recipe("bf16"))


class CompressedTensorsExperts(_OurExperts, CompressedTensorsConfig):  # type: ignore[misc]
    def packed_method(self, layer: Any, prefix: str, recipe: Recipe) -> PackedMoEMethod | None:
        if scheme_of_experts(self, layer, prefix) is None:
            return None
        convention = CONVENTIONS["compressed-tensors"]
        if self.quant_format == _MXFP4:
            return Mxfp4MoEMethod(layer, prefix, recipe, convention.codes)
        return Nvfp4MoEMethod(layer, prefix, recipe, convention)


class ModelOptExperts(_OurExperts, ModelOptNvFp4Config):  # type: ignore[misc]
    def packed_method(self, layer: Any, prefix: str, recipe: Recipe) -> PackedMoEMethod | None:
        is_packed = not self.is_layer_excluded(prefix)
        return Nvfp4MoEMethod(layer, prefix, recipe, CONVENTIONS["modelopt"]) if is_packed else None


class GptOssExperts(_OurExperts, GptOssMxfp4Config):  # type: ignore[misc]
    def packed_method(self, layer: Any, prefix: str, recipe: Recipe) -> PackedMoEMethod | None:
        return Mxfp4MoEMethod(layer, prefix, recipe, "weight")


class DeepseekV4Experts(_OurExperts, DeepseekV4FP8Config):  # type: ignore[misc]
    """Its files say FP8, which only the dense layers are."""

    def packed_method(self, layer: Any, prefix: str, recipe: Recipe) -> PackedMoEMethod | None:
        if self.expert_dtype != "fp4" or self.moe_quant_algo:
            raise ValueError(
                f"{prefix} must be in MXFP4, but is in {self.moe_quant_algo or self.expert_dtype}"
            )
        if is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping):
            return None
        return Mxfp4MoEMethod(layer, prefix, recipe, "weight")


_CONFIGS: dict[Any, Any] = {
    "nvfp4-pack-quantized": CompressedTensorsExperts,
    "NVFP4": ModelOptExperts,
    "W4A16_NVFP4": ModelOptExperts,
    _MXFP4: CompressedTensorsExperts,
    "gpt_oss_mxfp4": GptOssExperts,
    "deepseek_v4_fp8": DeepseekV4Experts,
}
