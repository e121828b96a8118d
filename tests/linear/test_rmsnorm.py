"""Residual add, RMSNorm and quantization in one pass."""

import pytest
import torch
from dense import Dense, one_group
from support import ARITHMETICS, assert_refused, assert_same_bits, each_view, ops, relative_error, wild_values

from prime_kernels import linear, rmsnorm_quantize

each_format = pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8"])


def operands(device, rows=37, width=160):
    x, residual = (torch.randn(rows, width) * torch.randn(rows, 1).exp() for _ in range(2))
    return [part.bfloat16().to(device) for part in (x, 1 + torch.randn(width) / 4, residual)]


def normalized(total, weight, eps=1e-6):
    """In the order that docs/dense.md gives."""
    parts, width = total.cpu().float().unflatten(-1, (-1, 16)), len(weight)
    lanes = max(1 << (-(-width // 64) - 1).bit_length(), 8)
    squares = sum(parts[..., i].square() for i in range(16))
    sums = sum(torch.nn.functional.pad(squares, (0, 4 * lanes - width // 16)).split(lanes, -1))
    while sums.shape[-1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    mean = sums * (1 / torch.tensor(float(width))) + eps
    return (total.cpu().float() * (1 / mean.double().sqrt().float()) * weight.cpu()).bfloat16()


def quantized(values, recipe, four_over_six=False, arithmetic="flashinfer"):
    if recipe == "mxfp8":
        return ops.quantize_mxfp8_activations(values, one_group(values), "rows", "lossless", True)
    return ops.quantize_nvfp4_activations(values, one_group(values), four_over_six, arithmetic, True)


@each_format
@pytest.mark.parametrize(
    ("rows", "width"),
    [(0, 64), (1, 32), (130, 96), (67, 544), (19, 2880), (5, 7168), (3, 16384), (9000, 160)],
)
def test_the_bytes_are_those_of_quantizing_the_bf16_result(device, rows, width, recipe):
    x, weight, residual = operands(device, rows, width)
    for addend, want_total in ((residual, x + residual), (None, x)):
        got, total = rmsnorm_quantize(x, weight, addend, recipe=recipe, eps=1e-3)
        want = normalized(want_total, weight, 1e-3)
        exact = torch.nn.functional.rms_norm(want_total.double(), (width,), weight.double(), 1e-3)
        torch.testing.assert_close(want.double(), exact.cpu(), rtol=2**-8 + 1e-6, atol=0)
        assert_same_bits([*got.parts, total], [*quantized(want, recipe), want_total])


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("four_over_six", [False, True])
def test_every_nvfp4_recipe(device, four_over_six, arithmetic):
    x, weight, _ = operands(device, 40, 1056)
    got, _ = rmsnorm_quantize(x, weight, four_over_six=four_over_six, arithmetic=arithmetic)
    assert_same_bits(got.parts, quantized(normalized(x, weight), "nvfp4", four_over_six, arithmetic))


@each_format
def test_any_values_give_the_cpus_bytes(gpu, recipe):
    x, residual, weight = wild_values(600, 416), wild_values(600, 416), wild_values(1, 416)[0]
    x[0], residual[0], x[1, 3], x[2, 40] = 0, 0, torch.nan, torch.inf
    for weights in (weight, torch.randn(416).bfloat16()):
        (got, total), (want, want_total) = (
            rmsnorm_quantize(*(part.to(place) for part in (x, weights, residual)), recipe=recipe)
            for place in (gpu, "cpu")
        )
        assert_same_bits([*got.parts, total], [*want.parts, want_total])


@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_touches_no_other(device, value, recipe):
    (x, weight, _), dense = operands(device), Dense.random(device)
    want = linear(rmsnorm_quantize(x, weight, recipe=recipe)[0], dense.weight, recipe=recipe)
    x[0, 5] = value
    got = linear(rmsnorm_quantize(x, weight, recipe=recipe)[0], dense.weight, recipe=recipe)
    assert got[0].isnan().all()
    assert_same_bits(got[1:], want[1:])


@each_format
@pytest.mark.parametrize("rows", [6, 300])
def test_linear_reads_the_result(device, rows, recipe):
    (x, weight, residual), dense = operands(device, rows), Dense.random(device, rows)
    got, total = rmsnorm_quantize(x.view(2, -1, 160), weight, residual.view(2, -1, 160), recipe=recipe)
    values = normalized(x + residual, weight).to(device)
    assert total.shape == got.shape == (2, rows // 2, 160)
    assert_same_bits(
        dense.but(x=got).forward(recipe=recipe).flatten(0, 1), dense.but(x=values).forward(recipe=recipe)
    )
    assert relative_error(got.dequantize().flatten(0, 1), dense.but(x=values).operands(recipe)[0]) < 3e-3


def block_gradients(block, leaves, gradients):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    return torch.autograd.grad(block(*leaves), leaves, gradients)


@each_format
@pytest.mark.parametrize("count", [2, 3], ids=["alone", "residual"])
def test_gradients_against_fp64(device, count, recipe):
    leaves, gradients = operands(device)[:count], operands(device)[::2]

    def ours(*leaves):
        rows, total = rmsnorm_quantize(*leaves, recipe=recipe)
        return rows.dequantize(), total

    def exact(x, weight, residual=0):
        return torch.nn.functional.rms_norm(x + residual, (160,), weight, 1e-6), x + residual

    got = block_gradients(ours, leaves, gradients)
    want = block_gradients(exact, *([part.double() for part in parts] for parts in (leaves, gradients)))
    assert max(map(relative_error, got, want)) < 5e-3


def test_the_sum_alone_has_a_gradient(device):
    (x, weight, residual), gradient = operands(device), operands(device)[0]
    got = block_gradients(
        lambda x, residual: rmsnorm_quantize(x, weight, residual)[1], (x, residual), gradient
    )
    assert_same_bits(got, (gradient, gradient))


@each_format
def test_a_compiled_block_gives_eagers_bits(device, recipe):
    def block(x, weight, residual, projection):
        rows, total = rmsnorm_quantize(x, weight, residual, recipe=recipe)
        return linear(rows, projection, recipe=recipe), total

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for rows in (5, 200):
        dense = Dense.random(device, rows)
        leaves, gradients = [*operands(device, rows), dense.weight], (dense.gradient, dense.x)
        assert_same_bits(compiled(*leaves), block(*leaves))
        assert_same_bits(
            block_gradients(compiled, leaves, gradients), block_gradients(block, leaves, gradients)
        )


@each_view
def test_any_view_gives_the_result_of_a_copy(device, view):
    tensors = operands(device)
    assert_same_bits(ops.rmsnorm_quantize(*map(view, tensors)), ops.rmsnorm_quantize(*tensors))


def test_wrong_arguments_are_refused(device):
    x, weight, residual = operands(device)
    cases = [
        ({"x": x.float()}, TypeError, "x must have dtype torch.bfloat16"),
        ({"weight": weight[:32]}, ValueError, "weight must have shape [160]"),
        ({"residual": residual[1:]}, ValueError, "residual must have shape [37, 160]"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"recipe": "bf16"}, ValueError, "recipe must be one of 'nvfp4', 'mxfp8'"),
    ]
    assert_refused(rmsnorm_quantize, {"x": x, "weight": weight, "residual": residual}, cases)
    for width, eps, message in (
        (48, 0, "multiple of 32"),
        (16416, 0, "at most 16384"),
        (32, -1, "eps must be finite"),
    ):
        with pytest.raises(ValueError, match=message):
            rmsnorm_quantize(*operands(device, 2, width), eps=eps)
    with pytest.raises(ValueError, match=r"residual must have shape \[37, 160\]"):
        ops.rmsnorm_quantize(x, weight, residual[1:])
