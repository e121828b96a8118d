"""gpt-oss and Llama-4 keep all experts in one tensor, and have loaders of their own in vLLM.

gpt-oss's loader knows one format for each checkpoint, and not NVFP4. Llama-4's fills a global scale directly.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import WeightsMapper

from ..formats import FP8_BLOCK, MXFP8

# The end of the name of an inlet that takes ModelOpt's scales for all experts, those of other ranks too.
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
# gpt-oss's loader skips a name that is no parameter's, and cuts up a tensor whose name has "w13" or "w2".
SCALE_NAMES = WeightsMapper(orig_to_new_suffix=_GPT_OSS | _LLAMA_4)


def _parameter_of(inlet: str) -> str:
    return inlet.removesuffix(OF_ALL).replace("gate_up_proj", "w13").replace("down_proj", "w2")


def more_inlets(loader: Any) -> dict[str, str]:
    """Returns the inlets that ModelOpt's scales need, each with the parameter that it stands for."""
    is_nvfp4, is_gpt_oss = len(loader.stored.names("w2")) == 3, loader.layout.interleaved
    if loader.stored.format is MXFP8 and (is_gpt_oss or ".feed_forward." in loader.prefix):
        raise ValueError(
            f"{loader.prefix} cannot be read from MXFP8 in this model: serve its BF16 checkpoint"
        )
    if loader.stored.format is FP8_BLOCK and is_gpt_oss:
        raise ValueError(f"{loader.prefix} cannot be read from FP8 in this model: serve its BF16 checkpoint")
    if "w2_weight_scale_2" not in loader.stored.parameters:
        if is_gpt_oss and is_nvfp4:
            raise ValueError(f"{loader.prefix} must be in ModelOpt's NVFP4: vLLM reads no other for gpt-oss")
        return {}
    if is_gpt_oss:
        _check_whole_experts(loader, "NVFP4")
    paths = _GPT_OSS if is_gpt_oss else _LLAMA_4 if ".feed_forward." in loader.prefix else {}
    inlets = [path.rpartition(".")[2] for path in paths.values()]
    return {inlet: _parameter_of(inlet) for inlet in inlets}


def this_ranks_scales(loader: Any, inlet: str, scales: Tensor) -> tuple[str, Tensor]:
    """Returns a parameter's name and values, from transposed block scales or from global scales."""
    name, layer = _parameter_of(inlet), loader.layer
    if scales.ndim == 3:
        scales = scales.mT
    else:
        # The file has one for all experts, one for each, or one for each gate and each up.
        shape = layer.global_num_experts, *loader.stored.parameters[name].shape[1:]
        scales = (
            scales.reshape(*shape[:1], *[-1] * len(shape[1:])) if scales.numel() > 1 else scales
        ).expand(shape)
    return name, scales if layer.expert_map is None else scales[(layer.expert_map >= 0).to(scales.device)]


def bf16_after_mxfp4(loader: Any, name: str, weight: Tensor) -> Tensor:
    """gpt-oss's loader took a BF16 weight `[E, K, N]` for codes, and only viewed it in another shape."""
    _check_whole_experts(loader, "BF16 after an MXFP4 checkpoint")
    if weight.ndim != 3:
        raise ValueError(f"{loader.prefix} must get BF16 in one tensor for all experts, after MXFP4")
    experts, rows, width = loader.plain.parameters[name].shape
    return weight.reshape(experts, width, rows).mT


def _check_whole_experts(loader: Any, what: str) -> None:
    if loader.layer.moe_config.tp_size > 1:
        raise ValueError(
            f"{loader.prefix} cannot take {what} under tensor parallelism, since vLLM's loader for gpt-oss "
            "cuts it wrongly: use enable_expert_parallel"
        )
