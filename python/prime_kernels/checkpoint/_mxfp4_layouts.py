"""Writes a layer's MXFP4 experts in one of the three layouts that published checkpoints have."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._matrices import SCALE_NAMES, Stack, check_finite, copied, own_storage
from ._mxfp4 import BLOCK_BYTES, SCALES
from ._names import WEIGHT


class Layout(NamedTuple):
    """The last parts of the names of a matrix's codes and scales, and the dtypes that hold their bytes."""

    codes: str
    scales: str
    codes_dtype: torch.dtype = torch.uint8
    scales_dtype: torch.dtype = torch.uint8


# gpt-oss stacks all experts in one tensor for each weight. The other two have tensors for each expert.
GPT_OSS = Layout("blocks", "scales")
DEEPSEEK_V4 = Layout("weight", "scale", torch.int8, torch.float8_e8m0fnu)
COMPRESSED_TENSORS = Layout("weight_packed", "weight_scale")
LAYOUTS = {"gpt-oss": GPT_OSS, "deepseek-v4": DEEPSEEK_V4, "compressed-tensors": COMPRESSED_TENSORS}


def layout_for(convention: str | None, model_type: object) -> Layout:
    """Returns the layout that `convention` names, or else the one that the family is published in."""
    own = {"gpt_oss": GPT_OSS, "deepseek_v4": DEEPSEEK_V4}.get(str(model_type), COMPRESSED_TENSORS)
    return LAYOUTS.get(convention or "", own)


def layout_in(tensors: Mapping[str, Tensor]) -> Layout | None:
    """Returns the layout of a layer's tensors, named without their prefix, or None if they are not MXFP4."""
    if "down_proj_blocks" in tensors:
        return GPT_OSS
    dtypes = {name.split(".")[2]: tensor.dtype for name, tensor in tensors.items() if WEIGHT.fullmatch(name)}
    codes = [name for name in ("weight", "weight_packed") if dtypes.get(name) in (torch.uint8, torch.int8)]
    scales = [name for name in SCALE_NAMES if dtypes.get(name) in SCALES]
    return Layout(codes[0], scales[0], dtypes[codes[0]], dtypes[scales[0]]) if codes and scales else None


def mxfp4_tensors(
    prefix: str, stacks: Mapping[str, Stack], layout: Layout, names: Mapping[str, str], experts: Sequence[int]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and value of each tensor of a layer. `prefix` ends with a dot.

    `stacks` holds the projections under "gate" (if any), "up" and "down". `names` gives the checkpoint's name
    for each of those, and `experts` its number for each expert. gpt-oss's layout uses neither.
    """
    if layout is GPT_OSS:
        for parts in ([part for part in stacks if part != "down"], ["down"]):
            name = f"{prefix}{'_'.join(parts)}_proj_"
            # Stacking on a new axis after the rows makes the gate's rows alternate with the up rows.
            codes = torch.stack([stacks[part].codes for part in parts], 2).flatten(1, 2)
            scales = torch.stack([stacks[part].block_scales for part in parts], 2).flatten(1, 2)
            check_finite(name + layout.codes, Stack(codes, scales))
            yield name + layout.codes, codes.unflatten(2, (-1, BLOCK_BYTES))
            yield name + layout.scales, scales
        return
    for part, stack in stacks.items():
        for expert, codes, scales in zip(experts, stack.codes, stack.block_scales, strict=True):
            stem = f"{prefix}{expert}.{names[part]}."
            check_finite(stem + layout.codes, Stack(codes, scales))
            yield stem + layout.codes, own_storage(codes).view(layout.codes_dtype)
            yield stem + layout.scales, copied(scales).view(layout.scales_dtype)
