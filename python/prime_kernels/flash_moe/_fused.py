"""Runs the expert layer from the buffers of `moe_align`, and writes the result into the caller's tensor."""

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
# Hopper's FP8 tensor cores need the four blocks in each 128 values to be rebased to one scale (see
# docs/numerics.md). The caller's weights are not rebased, and rebasing them inside the GEMM is slower than
# using the BF16 tensor cores, which `exact` selects.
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
    """Runs a SwiGLU expert layer in BF16, on the routing buffers of `moe_align`.

    The result and the gradients have the same bits as those of `moe`. `K` and `I` are multiples of 32.

    The routing buffers are not trusted, and no value in them can cause an access outside the tensors. On the
    CPU, a wrong value raises `ValueError`. On a GPU, a token gets NaN if one of its slots is listed twice or
    under an expert that is out of range. All tokens get NaN if a slot or the total length is out of range.

    Args:
        x: the tokens, `[T, K]` in BF16.
        w: the gate and up weights, `[E, 2I, K]` in BF16, with the gate's rows first.
        w2: the down weights, `[E, K, I]` in BF16.
        sorted_token_ids, expert_ids, num_tokens_post_padded: the three results of `moe_align`.
        topk_weights: the routing weights, `[T, top_k]` in FP32.
        out: the tensor that receives the result, `[T, K]` in BF16.
        top_k: the number of experts that each token chose.
        block_m: the `block_m` that `moe_align` was given.
        block_n, warp_n, stages, bpc, cpc: tiling hints, which are accepted for compatibility and ignored.
        split: if True, the result overwrites `out`. If False, it is added to `out`.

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
    """Runs a SwiGLU expert layer on tokens and weights that are already in MXFP8, for inference only.

    The result has the bits of `moe` with `recipe="mxfp8"` and `exact=True`. A backward pass through it raises
    `RuntimeError`. The arguments that are not listed here are those of `fused_moe_bf16`. Codes and scales may
    also be passed as uint8.

    Args:
        x, w, w2: the codes in `float8_e4m3fn`, of shapes `[T, K]`, `[E, 2I, K]` and `[E, K, I]`.
        x_scales: the tokens' row-major scales, `[T, K/32]` in `float8_e8m0fnu`.
        w_scales, w2_scales: the weights' scales, as `pack_scales_blocked` returns them.

    Returns:
        `out`, which is `[T, K]` in BF16.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> def quantized(*shape):
        ...     codes, scales = mxfp8_moe.quantize_rows(torch.randn(shape).flatten(0, -2))
        ...     return codes.view(shape), flash_moe.pack_scales_blocked(scales.view(*shape[:2], -1))
        >>> x, w, w2 = mxfp8_moe.quantize_rows(torch.randn(5, 64)), quantized(4, 64, 64), quantized(4, 64, 32)
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> buffers, out = flash_moe.moe_align(ids, 4), torch.empty(5, 64, dtype=torch.bfloat16)
        >>> flash_moe.fused_moe_mxfp8(*x, *w, *w2, *buffers, weights, out, 2).shape
        torch.Size([5, 64])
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
    """Checks the arguments that both variants share, and recovers `topk_ids` from the routing buffers.

    The layer then sorts those ids itself, so that no GEMM has to trust an index from the buffers.
    """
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
