"""Describes the forms in which a layer's experts can arrive: BF16, NVFP4, MXFP4, MXFP8 or FP8.

A form is a number format together with the names and shapes of the parameters that vLLM loads it into. vLLM's
own method for the format defines those parameters, and `Form.read` converts them to our layout.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from .. import ExpertLayout
from ..checkpoint import CONVENTIONS, Convention, Stack, mxfp4_stack, row_scales
from ..formats import BF16, FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format
from ._host import selecting_no_kernel

# vLLM's names for the fused gate and up projection, and for the down projection.
PROJECTIONS = "w13", "w2"
_SIDE = FP8_BLOCK.block[1]


class Form(NamedTuple):
    """One of vLLM's methods, and the parameters that it creates for a layer, on the meta device."""

    method: Any
    parameters: dict[str, Tensor]
    # Gives the names of the codes and the global scale. It is None for BF16.
    convention: Convention | None
    format: Format

    def names(self, projection: str) -> list[str]:
        """Returns the names of a projection's parameters: its codes, block scales and global scale.

        A form may lack the last two. Input scales are left out, since our kernels compute a scale for each
        token.
        """
        if self.convention is None:
            return [f"{projection}_weight"]
        suffixes = self.convention.codes, "weight_scale", "weight_scale_inv", self.convention.global_scale
        return [name for suffix in suffixes if (name := f"{projection}_{suffix}") in self.parameters]

    def read(
        self, prefix: str, projection: str, loaded: Mapping[str, Tensor], layout: ExpertLayout, served: Format
    ) -> Any:
        """Returns a projection from its `loaded` parameters, with the gate's rows before the up projection's.

        The result is a tensor for BF16, and otherwise a `Stack` of the stored codes and their scales. MXFP4
        is converted exactly to NVFP4 if that is the format `served`.
        """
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
        if self.format is MXFP4:
            return mxfp4_stack(f"{prefix}.{names[1]}", codes, scales, NVFP4 if served is NVFP4 else MXFP4)
        factors = loaded[names[2]].data.view(len(codes), -1)
        factors = 1 / factors if self.convention.divides else factors
        if not factors.isfinite().all():
            raise ValueError(f"{prefix}.{names[2]} must give finite weights, but does not")
        return Stack(codes, scales, factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1))

    def _fp8_stack(self, name: str, projection: str, codes: Tensor, scales: Tensor) -> Stack:
        """Returns FP8 codes as a `Stack`, with the checkpoint's scales expanded to every row.

        The gate and up projections are expanded separately: each has its own scales, and its 128 x 128 blocks
        start at its own first row.
        """
        halves = 2 if projection == PROJECTIONS[0] and self.method.moe.is_act_and_mul else 1
        experts, rows, width = codes.shape
        scales = scales.view(experts * halves, -1, *scales.shape[2:])
        scales = row_scales(name, scales, (experts * halves, rows // halves, width))
        return Stack(codes, scales.reshape(experts, rows, -1))


def stored_form(layer: Any, method: Any) -> Any:
    """Returns the `Form` that one of vLLM's methods loads, or None if we cannot serve that format.

    Pass None as `method` for the BF16 form.
    """
    config = layer.moe_config
    if method is None:
        with selecting_no_kernel():
            method = UnquantizedFusedMoEMethod(config)
    # Some methods read this attribute in `create_weights`, but the layer sets it only after it has chosen its
    # method.
    layer.intermediate_size_per_partition = config.intermediate_size_per_partition
    intermediate, block = config.intermediate_size_per_partition, getattr(method, "weight_block_size", None)
    if has_block_scales := block in ([_SIDE, _SIDE], [1, _SIDE]):
        # vLLM's kernels cannot run a partial 128 x 128 block, so its methods refuse such a size or switch to
        # finer scales. Ours can, so give the method a size that is rounded up to whole blocks.
        intermediate, method.weight_scale_refine = -(-intermediate // block[0]) * block[0], None
    before = dict(layer.named_parameters(recurse=False))
    with torch.device("meta"):
        method.create_weights(
            layer=layer,
            num_experts=config.num_local_experts,
            global_num_experts=config.num_experts,
            hidden_size=config.hidden_dim,
            unpadded_hidden_size=config.hidden_dim_unpadded,
            intermediate_size_per_partition=intermediate,
            intermediate_size_full=config.intermediate_size,
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
        )
    parameters = {name: part for name, part in layer.named_parameters(recurse=False) if name not in before}
    for name in parameters:
        delattr(layer, name)
    if isinstance(method, UnquantizedFusedMoEMethod):
        return Form(method, parameters, None, BF16)

    # Recognize the format by the parameters' dtypes and shapes, and not by the method's class: vLLM has many
    # classes for these formats, and keeps adding more.
    found = {name: (part.dtype, part.shape[2:]) for name, part in parameters.items()}
    width = config.hidden_dim
    mxfp8 = (MXFP8.codes_dtype, (width,)), (torch.uint8, (width // MXFP8.block[1],))
    if (found.get("w13_weight"), found.get("w13_weight_scale")) == mxfp8:
        # ModelOpt and compressed-tensors use the same names for MXFP8, so either convention will do.
        return Form(method, parameters, CONVENTIONS["modelopt"], MXFP8)
    scales_name = "w13_weight_scale" if "w13_weight_scale" in found else "w13_weight_scale_inv"
    is_fp8 = found.get("w13_weight") == mxfp8[0] and found.get(scales_name, [None])[0] == torch.float32
    if is_fp8 and (has_block_scales or block is None):
        if intermediate != config.intermediate_size_per_partition:
            # Only the scales need the rounded size. Give the codes their true shape back.
            for name, plain in stored_form(layer, None).parameters.items():
                parameters[name].data = plain.data.to(parameters[name].dtype)
        return Form(method, parameters, CONVENTIONS["modelopt"], FP8_BLOCK)
    for convention in CONVENTIONS.values():
        is_nvfp4 = f"w13_{convention.global_scale}" in found
        scales = (NVFP4.scale_dtype, NVFP4.block[1]) if is_nvfp4 else (torch.uint8, MXFP4.block[1])
        has_codes = found.get(f"w13_{convention.codes}") == (torch.uint8, (width // 2,))
        if has_codes and found.get("w13_weight_scale") == (scales[0], (width // scales[1],)):
            return Form(method, parameters, convention, NVFP4 if is_nvfp4 else MXFP4)
    return None
