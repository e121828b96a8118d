"""The forms in which a layer's experts come: BF16, NVFP4, MXFP4 or MXFP8. vLLM's method loads each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from .. import ExpertLayout
from ..checkpoint import CONVENTIONS, Convention, Stack, as_nvfp4
from ..formats import BF16, MXFP8, NVFP4, Format
from ._host import selecting_no_kernel

PROJECTIONS = "w13", "w2"


class Form(NamedTuple):
    """One of vLLM's methods, and the parameters that it creates for a layer, on the meta device."""

    method: Any
    parameters: dict[str, Tensor]
    # A BF16 form has none.
    convention: Convention | None
    # The format that holds its values, which is NVFP4 for MXFP4 too.
    format: Format

    def names(self, projection: str) -> list[str]:
        """Returns the parameters of a projection's weights. We scale each token, so need no input scale."""
        if self.convention is None:
            return [f"{projection}_weight"]
        ends = self.convention.codes, "weight_scale", self.convention.global_scale
        return [name for end in ends if (name := f"{projection}_{end}") in self.parameters]

    def read(self, prefix: str, projection: str, loaded: Mapping[str, Tensor], layout: ExpertLayout) -> Any:
        """Returns a projection with the gate's rows first, as a BF16 tensor or as a `Stack`."""
        names = self.names(projection)
        rows = [loaded[name].data for name in names[:2]]
        rows = [layout.gate_first(part) for part in rows] if projection == PROJECTIONS[0] else rows
        if self.convention is None:
            return rows[0]
        codes, scales = (part.view(torch.uint8) for part in rows)
        if self.format is MXFP8:
            return Stack(codes.view(MXFP8.codes_dtype), scales)
        if len(names) == 2:
            return Stack(codes, *as_nvfp4(f"{prefix}.{names[1]}", codes, scales))
        factors = loaded[names[2]].data.view(len(codes), -1)
        factors = 1 / factors if self.convention.divides else factors
        if not factors.isfinite().all():
            raise ValueError(f"{prefix}.{names[2]} must give finite weights, but does not")
        return Stack(codes, scales, factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1))


def stored_form(layer: Any, method: Any) -> Any:
    """Returns the `Form` that a method loads, or None if it is another format. No method means BF16."""
    config = layer.moe_config
    if method is None:
        with selecting_no_kernel():
            method = UnquantizedFusedMoEMethod(config)
    # Some methods read this, which the layer sets only once it has chosen its method.
    layer.intermediate_size_per_partition = config.intermediate_size_per_partition
    before = dict(layer.named_parameters(recurse=False))
    with torch.device("meta"):
        method.create_weights(
            layer=layer,
            num_experts=config.num_local_experts,
            global_num_experts=config.num_experts,
            hidden_size=config.hidden_dim,
            unpadded_hidden_size=config.hidden_dim_unpadded,
            intermediate_size_per_partition=config.intermediate_size_per_partition,
            intermediate_size_full=config.intermediate_size,
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
        )
    parameters = {name: part for name, part in layer.named_parameters(recurse=False) if name not in before}
    for name in parameters:
        delattr(layer, name)
    if isinstance(method, UnquantizedFusedMoEMethod):
        return Form(method, parameters, None, BF16)

    # vLLM has many classes for these formats, and adds more. Its parameters say what a class loads.
    found = {name: (part.dtype, part.shape[2:]) for name, part in parameters.items()}
    width = config.hidden_dim
    mxfp8 = (MXFP8.codes_dtype, (width,)), (torch.uint8, (width // MXFP8.block[1],))
    if (found.get("w13_weight"), found.get("w13_weight_scale")) == mxfp8:
        # Both libraries give MXFP8 the same names.
        return Form(method, parameters, CONVENTIONS["modelopt"], MXFP8)
    for convention in CONVENTIONS.values():
        is_nvfp4 = f"w13_{convention.global_scale}" in found
        scales = (NVFP4.scale_dtype, NVFP4.block[1]) if is_nvfp4 else (torch.uint8, MXFP8.block[1])
        has_codes = found.get(f"w13_{convention.codes}") == (torch.uint8, (width // 2,))
        if has_codes and found.get("w13_weight_scale") == (scales[0], (width // scales[1],)):
            return Form(method, parameters, convention, NVFP4)
    return None
