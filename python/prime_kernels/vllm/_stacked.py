"""Works around vLLM's loaders for gpt-oss and Llama-4, whose checkpoints stack all experts in one tensor.

These models load their experts with code of their own. gpt-oss's loader assumes that every update has the
format of the first checkpoint, and does not know NVFP4. Llama-4's loader fills a global scale directly,
without the `weight_loader`. So we rename ModelOpt's scales to reach extra inlets (see `_loading.py`), and
pick out each rank's share here.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import WeightsMapper

from ..formats import FP8_BLOCK, MXFP8

# The suffix of an inlet that receives ModelOpt's scales for all experts, including those of other ranks.
OF_ALL = "_of_all"
_GPT_OSS = {
    f".mlp.experts.{stored}_{end}": f".mlp.experts.routed_experts.{stored}_{end}{OF_ALL}"
    for stored in ("gate_up_proj", "down_proj")
    for end in ("weight_scale", "weight_scale_2")
}
_LLAMA_4 = {
    name: name + OF_ALL
    for name in (f".feed_forward.experts.routed_experts.{part}_weight_scale_2" for part in ("w13", "w2"))
}
# Each new name is that of an inlet, since gpt-oss's loader skips any name that matches no parameter.
# gpt-oss's new names also avoid "w13" and "w2", which would make its loader slice the tensor.
SCALE_NAMES = WeightsMapper(orig_to_new_suffix=_GPT_OSS | _LLAMA_4)


def _parameter_of(inlet: str) -> str:
    return inlet.removesuffix(OF_ALL).replace("gate_up_proj", "w13").replace("down_proj", "w2")


def more_inlets(loader: Any) -> dict[str, str]:
    """Returns the extra inlets that ModelOpt's scales need, each mapped to the parameter that it fills.

    Raises `ValueError` if the model's loader in vLLM cannot read the checkpoint's format.
    """
    is_gpt_oss = loader.layout.interleaved
    if loader.stored.format is MXFP8 and (is_gpt_oss or ".feed_forward." in loader.prefix):
        raise ValueError(
            f"{loader.prefix} cannot be read from MXFP8 in this model: serve its BF16 checkpoint"
        )
    if loader.stored.format is FP8_BLOCK and is_gpt_oss:
        raise ValueError(f"{loader.prefix} cannot be read from FP8 in this model: serve its BF16 checkpoint")
    if "w2_weight_scale_2" not in loader.stored.parameters:
        if is_gpt_oss and "w2_weight_packed" in loader.stored.parameters:
            raise ValueError(
                f"{loader.prefix} must be in ModelOpt's NVFP4 or in gpt-oss's own MXFP4, since vLLM's loader "
                "for gpt-oss cannot read compressed-tensors' names: save the model with convention='modelopt'"
            )
        return {}
    if is_gpt_oss:
        _check_whole_experts(loader, "NVFP4")
    paths = _GPT_OSS if is_gpt_oss else _LLAMA_4 if ".feed_forward." in loader.prefix else {}
    inlets = [path.rpartition(".")[2] for path in paths.values()]
    return {inlet: _parameter_of(inlet) for inlet in inlets}


def this_ranks_scales(loader: Any, inlet: str, scales: Tensor) -> tuple[str, Tensor]:
    """Returns the name of the parameter that an extra inlet fills, and the scales of this rank's experts.

    `scales` holds either global scales, or block scales in ModelOpt's transposed shape `[E, K / 16, N]`.
    """
    name, layer = _parameter_of(inlet), loader.layer
    if scales.ndim == 3:
        scales = scales.mT
    else:
        # A file may have one global scale for all experts, one for each expert, or one for each expert's gate
        # and another for its up projection.
        shape = layer.global_num_experts, *loader.stored.parameters[name].shape[1:]
        scales = (
            scales.reshape(*shape[:1], *[-1] * len(shape[1:])) if scales.numel() > 1 else scales
        ).expand(shape)
    return name, scales if layer.expert_map is None else scales[(layer.expert_map >= 0).to(scales.device)]


def refuse_single_expert(loader: Any) -> None:
    """Raises if the layer is gpt-oss's in NVFP4. Call it when a single expert's quantized tensor arrives."""
    if loader.layout.interleaved and "w2_weight_scale_2" in loader.stored.parameters:
        raise ValueError(
            f"{loader.prefix} must be in ModelOpt's fused form, since vLLM's loader for gpt-oss cannot read "
            "separate tensors for each expert: export the model again, or serve its BF16 or MXFP4 checkpoint"
        )


def bf16_after_mxfp4(loader: Any, name: str, weight: Tensor) -> Tensor:
    """Recovers the `[E, N, K]` weight from a BF16 update to a gpt-oss engine that started in MXFP4.

    The update holds the weight as `[E, K, N]`. gpt-oss's loader mistook it for MXFP4 codes and reshaped it,
    which moved no value.
    """
    _check_whole_experts(loader, "BF16 after an MXFP4 checkpoint")
    if weight.ndim != 3:
        raise ValueError(
            f"{loader.prefix} started from an MXFP4 checkpoint, so a BF16 update must hold all of its "
            "experts in one tensor"
        )
    experts, rows, width = loader.plain.parameters[name].shape
    return weight.reshape(experts, width, rows).mT


def _check_whole_experts(loader: Any, what: str) -> None:
    if loader.layer.moe_config.tp_size > 1:
        raise ValueError(
            f"{loader.prefix} cannot take {what} under tensor parallelism, since vLLM's loader for gpt-oss "
            "cuts it wrongly: use enable_expert_parallel"
        )
