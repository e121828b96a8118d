"""The forms in which a layer's experts come: BF16, NVFP4, MXFP4, MXFP8 or FP8. vLLM's method loads each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from .. import ExpertLayout
from ..checkpoint import CONVENTIONS, Convention, Stack, as_nvfp4, row_scales
from ..formats import BF16, FP8_BLOCK, MXFP8, NVFP4, Format
from ._host import selecting_no_kernel

PROJECTIONS = "w13", "w2"
_SIDE = FP8_BLOCK.block[1]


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
        ends = self.convention.codes, "weight_scale", "weight_scale_inv", self.convention.global_scale
        return [name for end in ends if (name := f"{projection}_{end}") in self.parameters]

    def read(self, prefix: str, projection: str, loaded: Mapping[str, Tensor], layout: ExpertLayout) -> Any:
        """Returns a projection with the gate's rows first, as a BF16 tensor or as a `Stack`."""
        names = self.names(projection)
        rows = [loaded[name].data for name in names[:2]]
        if self.format is FP8_BLOCK:
            return self._fp8_stack(f"{prefix}.{names[1]}", projection, *rows)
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

    def _fp8_stack(self, name: str, projection: str, codes: Tensor, scales: Tensor) -> Stack:
        """The gate and the other half each have scales of their own, and count their squares from row 0."""
        halves = 2 if projection == PROJECTIONS[0] and self.method.moe.is_act_and_mul else 1
        experts, rows, width = codes.shape
        scales = scales.view(experts * halves, -1, *scales.shape[2:])
        scales = row_scales(name, scales, (experts * halves, rows // halves, width))
        return Stack(codes, scales.reshape(experts, rows, -1))


def stored_form(layer: Any, method: Any) -> Any:
    """Returns the `Form` that a method loads, or None if it is another format. No method means BF16."""
    config = layer.moe_config
    if method is None:
        with selecting_no_kernel():
            method = UnquantizedFusedMoEMethod(config)
    # Some methods read this, which the layer sets only once it has chosen its method.
    layer.intermediate_size_per_partition = config.intermediate_size_per_partition
    inner, block = config.intermediate_size_per_partition, getattr(method, "weight_block_size", None)
    if has_spans := block in ([_SIDE, _SIDE], [1, _SIDE]):
        # vLLM's kernels take no short square, so its methods refuse one, or ask for finer scales.
        inner, method.weight_scale_refine = -(-inner // block[0]) * block[0], None
    before = dict(layer.named_parameters(recurse=False))
    with torch.device("meta"):
        method.create_weights(
            layer=layer,
            num_experts=config.num_local_experts,
            global_num_experts=config.num_experts,
            hidden_size=config.hidden_dim,
            unpadded_hidden_size=config.hidden_dim_unpadded,
            intermediate_size_per_partition=inner,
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
    scales_name = "w13_weight_scale" if "w13_weight_scale" in found else "w13_weight_scale_inv"
    is_fp8 = found.get("w13_weight") == mxfp8[0] and found.get(scales_name, [None])[0] == torch.float32
    if is_fp8 and (has_spans or block is None):
        if inner != config.intermediate_size_per_partition:
            # Only the scales are to have the rounded width.
            for name, plain in stored_form(layer, None).parameters.items():
                parameters[name].data = plain.data.to(parameters[name].dtype)
        return Form(method, parameters, CONVENTIONS["modelopt"], FP8_BLOCK)
    for convention in CONVENTIONS.values():
        is_nvfp4 = f"w13_{convention.global_scale}" in found
        scales = (NVFP4.scale_dtype, NVFP4.block[1]) if is_nvfp4 else (torch.uint8, MXFP8.block[1])
        has_codes = found.get(f"w13_{convention.codes}") == (torch.uint8, (width // 2,))
        if has_codes and found.get("w13_weight_scale") == (scales[0], (width // scales[1],)):
            return Form(method, parameters, convention, NVFP4)
    return None
