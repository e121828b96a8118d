"""gpt-oss has a loader of its own in vLLM, which knows one format for each checkpoint, and not NVFP4."""

from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import WeightsMapper

# ModelOpt's names for the scales of all experts, and the parameters that they belong in.
_SCALES = {
    f"{stored}_{end}": f"{projection}_{end}"
    for stored, projection in (("gate_up_proj", "w13"), ("down_proj", "w2"))
    for end in ("weight_scale", "weight_scale_2")
}
# The loader skips a name that is no parameter's, and hands over the whole tensor for one that is.
SCALE_NAMES = WeightsMapper(
    orig_to_new_suffix={f".mlp.experts.{name}": f".mlp.experts.routed_experts.{name}" for name in _SCALES}
)


def more_inlets(loader: Any) -> dict[str, str]:
    """Returns the names that ModelOpt's scales need, each with the parameter that it stands for."""
    if not loader.layout.interleaved or len(loader.stored.names("w2")) < 3:
        return {}
    if "w2_weight_scale_2" not in loader.stored.parameters:
        raise ValueError(
            f"{loader.prefix} must be in ModelOpt's NVFP4, since vLLM reads no other for gpt-oss"
        )
    _check_whole_experts(loader, "NVFP4")
    return _SCALES


def as_parameter(loader: Any, name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Returns the name and the values of the parameter that a tensor from gpt-oss's loader stands for."""
    layer = loader.layer
    if name in _SCALES:
        name, experts = _SCALES[name], layer.global_num_experts
        shape = loader.stored.parameters[name].shape[1:]
        if tensor.ndim == 3:
            tensor = tensor.mT
        else:
            tensor = (tensor.reshape(experts if tensor.numel() > 1 else 1, -1) if shape else tensor).expand(
                experts, *shape
            )
        return name, tensor if layer.expert_map is None else tensor[(layer.expert_map >= 0).to(tensor.device)]
    if layer.quant_config.get_name() == "gpt_oss_mxfp4" and name.endswith("weight") and tensor.itemsize > 1:
        # The loader took BF16 `[E, K, N]` for codes, and only viewed it in another shape.
        _check_whole_experts(loader, "BF16 after an MXFP4 checkpoint")
        if tensor.ndim != 3:
            raise ValueError(f"{loader.prefix} must get BF16 in one tensor for all experts, after MXFP4")
        experts, rows, width = loader.plain.parameters[name].shape
        return name, tensor.reshape(experts, width, rows).mT
    return name, tensor


def _check_whole_experts(loader: Any, what: str) -> None:
    if loader.layer.moe_config.tp_size > 1:
        raise ValueError(
            f"{loader.prefix} cannot take {what} under tensor parallelism, since vLLM's loader for gpt-oss "
            "cuts it wrongly: use enable_expert_parallel"
        )
