"""The layer, from padded routing buffers into a given output."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import (
    autocast_input,
    check_beside,
    check_dtype,
    check_flag,
    check_int,
    check_is_tensor,
    check_like,
    check_rank,
    check_tensor,
    check_weight_shape,
)
from .._formats import Mxfp8, Operand
from .._frozen import checked_forms
from .._gemm import needs_gradient
from .._layer import check_projections, infer, run
from .._library import without_gradient
from .._recipe import checked_recipe
from . import _ops
from ._routing import BLOCK_M
from ._scales import _swizzle_scales

_ACTIVATION = "swiglu"
_without_gradient = without_gradient("fused_moe_mxfp8")


def fused_moe_bf16(
    x: Tensor,
    w: Tensor,
    w2: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    out: Tensor,
    top_k: int,
    block_m: int = BLOCK_M,
    block_n: int = 64,
    warp_n: int = 4,
    stages: int = 2,
    bpc: int = 1,
    cpc: int = 1,
    split: bool = True,
) -> Tensor:
    """The SwiGLU layer of `x [T, K]`, `w [E, 2I, K]` and `w2 [E, K, I]`, on the results of `moe_align`.

    `split=True` overwrites `out`, and `split=False` adds to it. The tiling hints are ignored.
    """
    x, recipe = autocast_input(x), checked_recipe("bf16")
    check_tensor("x", x, torch.bfloat16, ("T", "K"))
    first, second = checked_forms("w", w, None, recipe, x), checked_forms("w2", w2, None, recipe, x)
    check_projections(x, ("w", first.shape), ("w2", second.shape), _ACTIVATION)
    buffers = sorted_token_ids, expert_ids, num_tokens_post_padded
    topk_ids = _checked_ids(x, buffers, topk_weights, out, w.shape[0], top_k, block_m, split)
    return _write(out, run(recipe, _ACTIVATION, x, first, second, topk_ids, topk_weights), split)


def fused_moe_mxfp8(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    out: Tensor,
    top_k: int,
    block_m: int = BLOCK_M,
    block_n: int = 64,
    warp_n: int = 4,
    stages: int = 4,
    bpc: int = 1,
    split: bool = True,
) -> Tensor:
    """`fused_moe_bf16` on E4M3 codes, with no gradient. `x_scales` is row-major; the others are packed."""
    for name, codes, axes in (("x", x, ("T", "K")), ("w", w, ("E", "N", "K")), ("w2", w2, ("E", "N", "K"))):
        check_dtype(name, codes, Mxfp8.codes_dtype, torch.uint8)
        check_rank(name, codes, axes)
        check_beside(name, codes, "x", x)
        if name != "x":
            check_weight_shape(name, codes.shape, axes)
    check_projections(x, ("w", w.shape), ("w2", w2.shape), _ACTIVATION)
    for name, scales, shape in (
        ("x_scales", x_scales, (x.shape[0], x.shape[1] // Mxfp8.block)),
        ("w_scales", w_scales, Mxfp8.weight_shapes(*w.shape)[1]),
        ("w2_scales", w2_scales, Mxfp8.weight_shapes(*w2.shape)[1]),
    ):
        check_dtype(name, scales, Mxfp8.scales_dtype, torch.uint8)
        check_like(name, scales, scales.dtype, shape, x)
    buffers = sorted_token_ids, expert_ids, num_tokens_post_padded
    topk_ids = _checked_ids(x, buffers, topk_weights, out, w.shape[0], top_k, block_m, split)
    x_scales = _swizzle_scales(x_scales, _scale_layout.grouped_rows(x.shape[0], 1))
    operands = (
        Operand(Mxfp8.name, x, x_scales),
        Operand(Mxfp8.name, w, w_scales),
        Operand(Mxfp8.name, w2, w2_scales),
    )
    # These weights have not been rebased, which makes Hopper's FP8 tensor cores the slower way.
    recipe = checked_recipe("mxfp8", exact=True)
    result = infer(recipe, _ACTIVATION, *operands, topk_ids, topk_weights)
    for source in (x, w, w2, topk_weights):
        result = _without_gradient(result, source) if needs_gradient(source) else result
    return _write(out, result, split)


def _checked_ids(
    x: Tensor,
    buffers: tuple[Tensor, Tensor, Tensor],
    topk_weights: Tensor,
    out: Tensor,
    experts: int,
    top_k: int,
    block_m: int,
    split: bool,
) -> Tensor:
    """Each slot's expert. The layer sorts them again, and so trusts nothing in the buffers."""
    for name, buffer in zip(
        ("sorted_token_ids", "expert_ids", "num_tokens_post_padded"), buffers, strict=True
    ):
        check_is_tensor(name, buffer)
        check_beside(name, buffer, "x", x)
    check_int("top_k", top_k)
    check_int("block_m", block_m)
    check_flag("split", split)
    check_like("topk_weights", topk_weights, torch.float32, (x.shape[0], top_k), x)
    check_like("out", out, torch.bfloat16, x.shape, x)
    return _ops._unsort_slots(*buffers, topk_weights, experts, block_m)


def _write(out: Tensor, result: Tensor, split: bool) -> Tensor:
    return out.copy_(result) if split else out.add_(result)
