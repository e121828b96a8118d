"""Four-bit weights, quantized again to MXFP8 along N for the input gradient, against plain torch."""

import pytest
import torch
from reference import (
    decode_e2m1,
    decode_mxfp4,
    decode_mxfp8,
    quantize_mxfp8,
    round_for_fp8,
    scale_indices,
    swizzle_weights,
)

from prime_kernels import Recipe
from prime_kernels.formats import MXFP4, MXFP8, NVFP4, QuantizedTensor

each_recipe = pytest.mark.parametrize("recipe", ["nvfp4_a16", "nvfp4_a8", "mxfp4_a8"])
each_rebasing = pytest.mark.parametrize("exact", [False, True], ids=["rebased", "exact"])


def random_weights(recipe, shape, exponents, per_row=False):
    """Returns weights whose block scales have the given exponents, and the values of their form along N.

    A tenth of the blocks are zero.
    """
    format = MXFP4 if recipe == "mxfp4_a8" else NVFP4
    blocks = *shape[:2], shape[2] // format.block[1]
    live = torch.rand(blocks) > 0.1
    codes = (torch.randint(256, (*blocks, format.block[1] // 2)) * live[..., None]).byte().flatten(2)
    scales, global_scales = torch.randint(exponents.start, exponents.stop, blocks), []
    if format is MXFP4:
        scales = ((scales + 127) * live).byte()
        values = decode_mxfp4(codes, scales)
    else:
        scales = (((scales + 7) * 8 + torch.randint(7, blocks)) * live).byte()
        global_scales = [torch.rand(shape[: 1 + per_row]) / 100 + 0.01]
        factors = scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1)
        overall = global_scales[0].view(shape[0], -1, 1)
        if recipe == "nvfp4_a8":
            values = round_for_fp8(decode_e2m1(codes) * factors).float() * overall
        else:
            values = decode_e2m1(codes).float() * (factors * overall)
    parts = codes.view(format.codes_dtype), swizzle_weights(scales).view(format.scale_dtype), *global_scales
    return QuantizedTensor(format, *parts), decode_mxfp8(*quantize_mxfp8(values.bfloat16().mT))


def transposed_values(weights, recipe, exact, device):
    """Returns the values of the form along N, and checks that the scales of its padding are zero."""
    weights = QuantizedTensor(weights.format, *(part.to(device) for part in weights.parts))
    transposed = MXFP8.requantize_weight(weights, Recipe(recipe, exact=exact))
    codes, scales = (part.view(torch.uint8).cpu() for part in transposed.parts)
    indices = scale_indices(codes.shape[1], codes.shape[2] // 32)
    assert not scales.index_fill(1, indices.flatten(), 0).any()
    return decode_mxfp8(codes, scales[:, indices])


@each_recipe
@each_rebasing
@pytest.mark.parametrize(
    ("shape", "per_row"),
    [((1, 8, 32), False), ((3, 136, 160), True), ((2, 256, 384), True)],
    ids=str,
)
def test_similar_scales_lose_nothing_beyond_mxfp8(device, recipe, exact, shape, per_row):
    weights, want = random_weights(recipe, shape, range(5), per_row)
    assert want.any() and torch.equal(transposed_values(weights, recipe, exact, device), want)


@each_recipe
@pytest.mark.parametrize("spread", range(8, 16))
def test_scales_on_both_sides_of_what_one_scale_covers(device, recipe, spread):
    weights, want = random_weights(recipe, (4, 256, 256), range(9 - spread, 9))
    assert torch.equal(transposed_values(weights, recipe, True, device), want)


def test_more_squares_than_a_gpu_has_thread_blocks(device):
    """With this spread, one scale covers some squares and not others."""
    weights, want = random_weights("nvfp4_a8", (1024, 8, 672), range(-3, 9))
    assert torch.equal(transposed_values(weights, "nvfp4_a8", True, device), want)


@pytest.mark.parametrize("first", [-124, -121, -117, -113, -109, 110])
def test_scales_at_the_ends_of_e8m0(device, first):
    weights, want = random_weights("mxfp4_a8", (2, 128, 128), range(first, first + 4))
    assert torch.equal(transposed_values(weights, "mxfp4_a8", True, device), want)


@each_recipe
@each_rebasing
def test_a_nan_scale_spoils_only_the_blocks_that_it_reaches(device, recipe, exact):
    weights, want = random_weights(recipe, (1, 256, 256), range(3))
    weights.block_scales.view(torch.uint8)[0, 0] = 255 if weights.format is MXFP4 else 0x7F
    want[0, : weights.format.block[1], :32] = torch.nan
    got = transposed_values(weights, recipe, exact, device)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
