"""The MXFP8 quantizers, against bytes that torchao wrote and against the recipe in plain torch."""

import pytest
import torch
from reference import (
    decode_mxfp8,
    group_slices,
    quantize_mxfp8,
    round_to_mxfp8,
    round_up,
    swizzle,
    swizzle_activations,
    swizzle_weights,
)
from support import assert_same_bits, bits, load_vectors, offsets_of, ops, random_shape, wild_values

from prime_kernels import mxfp8_moe

each_file = pytest.mark.parametrize("name", ["mx_random", "mx_real", "mx_range", "mx_nonfinite"])
FLOATS = torch.bfloat16, torch.float16, torch.float32


def golden(name):
    vectors = load_vectors(name)
    return vectors["x"].view(torch.bfloat16), vectors["rceil.codes"], vectors["rceil.scales"]


def transposed_form(codes, scales):
    """Of activations, from each group's codes and scales along its own rows."""

    def joined(parts, step):
        return torch.cat([torch.nn.functional.pad(part, (0, -part.shape[1] % step)) for part in parts], 1)

    return joined(codes, 128), joined(scales, 4)


def assert_is_transposed_form(got, codes, scales, rows, groups):
    k = round_up(rows + 127 * groups, 128)
    codes, scales = transposed_form(codes, scales)
    codes = torch.nn.functional.pad(codes, (0, k - codes.shape[1]))
    scales = torch.nn.functional.pad(scales, (0, k // 32 - scales.shape[1]))
    assert_same_bits(got, (codes, swizzle(scales).view(-1, k // 32)))


@each_file
def test_golden_bytes_along_rows(device, name):
    values, codes, scales = golden(name)
    offsets = offsets_of([3, 0, len(values) - 3])
    for source in (values, values.float()):
        got = mxfp8_moe.quantize_rows(source.to(device))
        assert [part.dtype for part in got] == [torch.float8_e4m3fn, torch.float8_e8m0fnu]
        assert_same_bits(got, (codes, scales))
    got = ops.quantize_mxfp8_activations(values.to(device), offsets.to(device))
    assert_same_bits(got, (codes, swizzle_activations(scales, offsets)))
    got = ops.quantize_mxfp8_weights(values[None].to(device))
    assert_same_bits(got, (codes[None], swizzle(scales)[None]))


@each_file
def test_golden_bytes_along_columns(device, name):
    values, codes, scales = golden(name)
    matrix = values.T.to(device)
    got = ops.quantize_mxfp8_activations(matrix, offsets_of([0, len(matrix)]).to(device), "columns")
    assert_is_transposed_form(got, [codes], [scales], len(matrix), 2)
    assert_same_bits(
        ops.quantize_mxfp8_weights(matrix[None], "columns"), (codes[None], swizzle(scales)[None])
    )


def test_golden_dequantized_bits_and_layout(device):
    vectors = load_vectors("mx_random")
    codes, swizzled = vectors["rceil.codes"].to(device), vectors["rceil.swizzled"].to(device)
    got = mxfp8_moe.dequantize_rows(codes, vectors["rceil.scales"].to(device), torch.bfloat16)
    assert_same_bits(got, vectors["rceil.dequant"])
    assert_same_bits(ops.dequantize_mxfp8_weights(codes[None], swizzled[None])[0], got)


@pytest.mark.parametrize("name", ["mx_random", "mx_real", "mx_range"])
def test_the_reference_is_the_upstream_recipe(name):
    values, *want = golden(name)
    assert_same_bits(quantize_mxfp8(values), want)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 64), (1, 32), (301, 1056)])
def test_rows_of_any_floating_type(device, shape, dtype):
    values = (torch.randn(shape) * (3 * torch.randn(shape[0], 1)).exp().clamp(max=1e4)).to(dtype)
    assert_same_bits(mxfp8_moe.quantize_rows(values.to(device)), quantize_mxfp8(values))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantizing_every_code_under_every_scale(device, dtype):
    every = torch.arange(256).byte()
    codes, scales = every.expand(256, -1), every[:, None].expand(-1, 8)
    want = decode_mxfp8(codes, scales).float().to(dtype)
    want = bits(want).masked_fill(want.isnan(), torch.iinfo(bits(want).dtype).max)
    assert_same_bits(mxfp8_moe.dequantize_rows(codes.to(device), scales.to(device), dtype), want)
    if dtype == torch.bfloat16:
        got = ops.dequantize_mxfp8_weights(codes[None].to(device), swizzle(scales)[None].to(device))
        assert_same_bits(got[0], want)


@pytest.mark.parametrize("seed", range(10))
def test_both_forms_of_activations(device, seed):
    """No block spans two groups, and all padding is zero."""
    sizes, _, width = random_shape(seed)
    offsets, live = offsets_of(sizes), sum(sizes)
    matrix = wild_values(live + seed % 3 * 150, 576)[:, :width]
    matrix[live:] = 0
    codes, scales = quantize_mxfp8(matrix)
    by_group = [quantize_mxfp8(matrix[rows].T) for rows in group_slices(offsets) if rows.stop > rows.start]
    matrix[live:] = torch.nan
    arguments = matrix.to(device), offsets.to(device)
    both = ops.quantize_mxfp8_activations(*arguments, "both")
    assert_same_bits(both[:2], (codes, swizzle_activations(scales, offsets)))
    assert_is_transposed_form(both[2:], *zip(*by_group, strict=True), len(matrix), len(sizes))
    apart = [ops.quantize_mxfp8_activations(*arguments, along) for along in ("rows", "columns")]
    assert_same_bits(apart[0] + apart[1], both)


@pytest.mark.parametrize("shape", [(1, 8, 8), (300, 8, 96), (3, 264, 1064), (2, 1032, 160)])
def test_both_forms_of_weights(device, shape):
    weight = (torch.randn(shape) * (2 * torch.randn(shape)).exp()).bfloat16()
    forms = quantize_mxfp8(weight), quantize_mxfp8(weight.mT)
    want = [part for codes, scales in forms for part in (codes, swizzle_weights(scales))]
    assert_same_bits(ops.quantize_mxfp8_weights(weight.to(device), "both"), want)


def test_quantized_weights_hold_the_values_of_the_recipe_in_the_cpus_bytes(device):
    """Their spans are rebased only where that loses nothing."""
    uneven = (
        torch.randn(2, 136, 160) * torch.randint(-8, 1, (2, 136, 1)).exp2() * (torch.rand(2, 136, 1) < 0.9)
    )
    weight = torch.cat([wild_values(3, 136, 160), torch.randn(2, 136, 160).bfloat16(), uneven.bfloat16()]).mT
    quantized, on_cpu = mxfp8_moe.quantize_weights(weight.to(device)), mxfp8_moe.quantize_weights(weight)
    assert_same_bits(quantized.dequantize(), round_to_mxfp8(weight, 1).bfloat16())
    assert_same_bits(quantized.transposed.dequantize()[:, :136], round_to_mxfp8(weight, 2).bfloat16().mT)
    for got, want in ((quantized, on_cpu), (quantized.transposed, on_cpu.transposed)):
        assert_same_bits((got.data, got.block_scales), (want.data, want.block_scales))
    assert mxfp8_moe.quantize_weights(weight.to(device), forward_only=True).transposed is None


def test_nearly_all_spans_and_slabs_of_gaussian_weights_have_one_scale(device):
    weight = torch.randn(2, 512, 256).bfloat16().to(device)
    spans = bits(mxfp8_moe.quantize_weights(weight).block_scales).view(-1, 4)
    assert (spans == spans[:, :1]).all(1).float().mean() > 0.98
    slabs = spans.amax(1).view(-1, 32, 4)
    assert (slabs == slabs[:, :1]).all()


def transposed_rows(device, matrix, offsets, tokens):
    """The values of the form along columns that is made from the rows, and what each group's should be."""
    source_offsets = offsets if tokens is None else offsets_of([len(matrix)])
    rows = ops.quantize_mxfp8_activations(matrix.to(device), source_offsets.to(device), "rows", "never", True)
    codes, scales = ops._transpose_rows(
        *rows, offsets.to(device), None if tokens is None else tokens.to(device)
    )
    got = ops.dequantize_mxfp8_weights(codes[None], scales.view(1, -1))[0].cpu().double()
    values = round_to_mxfp8(matrix if tokens is None else matrix[tokens], 1)
    want = transposed_form([values[rows].T for rows in group_slices(offsets)], [values])[0]
    return got, torch.nn.functional.pad(want, (0, got.shape[1] - want.shape[1]))


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_rows_keep_their_values_along_columns(device, seed, gathers):
    """But for what lies far below the largest of its slab. A column out of reach has its own scale."""
    sizes, width, _ = random_shape(seed)
    tokens = torch.randint(90, (sum(sizes) + seed % 2 * 150,)).int() if gathers else None
    matrix = torch.randn(90 if gathers else sum(sizes) + seed % 2 * 150, width)
    matrix *= torch.randn(len(matrix), 1).exp2() * 2.0 ** (20 * seed - 80)
    matrix[:, 3] *= 3000
    matrix[:, 5] = 0
    got, want = transposed_rows(device, matrix.bfloat16(), offsets_of(sizes), tokens)
    error, spans = (got - want).abs().unflatten(1, (-1, 128)), want.abs().unflatten(1, (-1, 128))
    assert (error <= spans.amax(2, keepdim=True) * 2**-11).all()
    assert (got - want)[32:].norm() <= 1e-4 * want[32:].norm() and want.norm() > 0


def test_a_non_finite_block_of_a_row_spoils_only_its_columns_in_its_group(device):
    matrix, offsets = torch.randn(200, 160).bfloat16(), offsets_of([70, 130])
    matrix[3, 40], matrix[199, 159] = torch.nan, torch.inf
    got = transposed_rows(device, matrix, offsets, None)[0]
    assert got[32:64, 3].isnan().all() and got[128:, 257].isnan().all()
    got[32:64, :128] = got[128:, 256:384] = 0
    assert got.isfinite().all()
