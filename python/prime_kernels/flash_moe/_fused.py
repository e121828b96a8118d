"""The layer, from padded routing buffers into a given output."""

import torch
from torch import Tensor

from .._runtime.checks import (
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
from .._runtime.library import no_gradient_in, without_gradient
from ..formats import MXFP8, QuantizedTensor, scale_layout
from ..layers.autograd import needs_gradient
from ..layers.pipeline import Layer
from ..layers.rollout import infer
from ..layers.weights import check_projections, checked_projection
from ..recipe import Recipe
from ._buffers import BLOCK_M, _swizzle_scales, _unsort_slots

_ACTIVATION = "swiglu"
_BF16 = Recipe("bf16")
# The caller's weights have not been rebased, which makes Hopper's FP8 tensor cores the slower way.
_EXACT_MXFP8 = Recipe("mxfp8", exact=True)
_without_gradient = without_gradient("_fused_moe_mxfp8_result", no_gradient_in("fused_moe_mxfp8"))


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
    """Runs the SwiGLU layer on the routing buffers of `moe_align`, with the bits and the gradients of `moe`.

    Args:
        x, w, w2: `[T, K]`, `[E, 2I, K]` and `[E, K, I]` in BF16.
        sorted_token_ids, expert_ids, num_tokens_post_padded: the results of `moe_align` under `block_m`.
        topk_weights: `[T, top_k]` in FP32.
        out: `[T, K]`. `split=True` overwrites it, and `split=False` adds to it.
        block_n, warp_n, stages, bpc, cpc: tiling hints, which are ignored.

    Returns:
        `out`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> x, w, w2 = (torch.randn(s).bfloat16() for s in ((5, 64), (4, 64, 64), (4, 64, 32)))
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> buffers = flash_moe.moe_align(ids.int(), 4)
        >>> flash_moe.fused_moe_bf16(x, w, w2, *buffers, weights, torch.empty_like(x), 2).shape
        torch.Size([5, 64])
    """
    x = autocast_input(x)
    check_tensor("x", x, torch.bfloat16, ("T", "K"))
    first, first_shape = checked_projection("w", _BF16, x, w)
    second, second_shape = checked_projection("w2", _BF16, x, w2)
    check_projections(x, ("w", first_shape), ("w2", second_shape), _ACTIVATION)
    buffers = sorted_token_ids, expert_ids, num_tokens_post_padded
    topk_ids = _checked_ids(x, buffers, topk_weights, out, w.shape[0], top_k, block_m, split)
    return _write(out, Layer(_BF16, _ACTIVATION, first, second).run(x, topk_ids, topk_weights), split)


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
    """Runs `fused_moe_bf16` on E4M3 codes. A backward pass through it raises.

    `x_scales` is row-major, and the weights' scales come from `pack_scales_blocked`. The other arguments, the
    result and the errors are those of `fused_moe_bf16`.

    Example:
        >>> flash_moe.fused_moe_mxfp8(*x, *w, *w2, *buffers, weights, out, 2)  # doctest: +SKIP
    """
    for name, codes, axes in (("x", x, ("T", "K")), ("w", w, ("E", "N", "K")), ("w2", w2, ("E", "N", "K"))):
        check_dtype(name, codes, MXFP8.codes_dtype, torch.uint8)
        check_rank(name, codes, axes)
        check_beside(name, codes, "x", x)
        if name != "x":
            check_weight_shape(name, codes.shape, axes)
    check_projections(x, ("w", w.shape), ("w2", w2.shape), _ACTIVATION)
    for name, scales, shape in (
        ("x_scales", x_scales, (x.shape[0], x.shape[1] // MXFP8.block[1])),
        ("w_scales", w_scales, MXFP8.weight_shapes(*w.shape)[1]),
        ("w2_scales", w2_scales, MXFP8.weight_shapes(*w2.shape)[1]),
    ):
        check_dtype(name, scales, MXFP8.scale_dtype, torch.uint8)
        check_like(name, scales, scales.dtype, shape, x)
    buffers = sorted_token_ids, expert_ids, num_tokens_post_padded
    topk_ids = _checked_ids(x, buffers, topk_weights, out, w.shape[0], top_k, block_m, split)
    x_scales = _swizzle_scales(x_scales, scale_layout.grouped_rows(x.shape[0], 1))
    rows = QuantizedTensor(MXFP8, x, x_scales)
    weights = QuantizedTensor(MXFP8, w, w_scales), QuantizedTensor(MXFP8, w2, w2_scales)
    result = infer(_EXACT_MXFP8, _ACTIVATION, rows, *weights, topk_ids, topk_weights)
    if needs_gradient(x, w, w2, topk_weights):
        result = _without_gradient(result, [x, w, w2, topk_weights])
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
    return _unsort_slots(*buffers, topk_weights, experts, block_m)


def _write(out: Tensor, result: Tensor, split: bool) -> Tensor:
    return out.copy_(result) if split else out.add_(result)
