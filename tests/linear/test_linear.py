"""The linear layer."""

import random

import pytest
import torch
from dense import Dense, activate, each_activation, exact_nvfp4, one_group
from layers import RECIPES, each_recipe, has_fp8_rows
from reference import round_to_mxfp8
from support import (
    assert_mxfp8_product,
    assert_refused,
    assert_same_bits,
    each_view,
    has_block_scaled_cores,
    ops,
    relative_error,
    saved_bytes,
)
from torch.utils.checkpoint import checkpoint

from prime_kernels import backend, linear, quantize_experts, quantize_weight


@each_recipe
@pytest.mark.parametrize("seed", range(5))
def test_every_tile_gives_one_product_rounded_once(device, each_tile, seed, recipe):
    rng = random.Random(seed)
    rows = [1, 8, 13, 130, 300][seed]
    dense = Dense.random(device, rows, 32 * rng.randint(1, 60), 8 * rng.randint(1, 70)).but(bias=None)
    for exact in (False, True)[: 1 + has_fp8_rows(recipe)]:
        first, *others = [dense.forward(recipe=recipe, exact=exact) for _ in each_tile()]
        assert_mxfp8_product(first, dense.product(recipe), exact or not has_fp8_rows(recipe))
        assert_same_bits(others, [first] * len(others))


def test_a_depth_of_many_stages_goes_round_the_ring(device, each_tile):
    dense = Dense.random(device, 5, 8224, 136).but(bias=None)
    for _ in each_tile():
        for recipe in ("nvfp4_a16", "mxfp8", "fp8_block", "nvfp4_a8", "mxfp4_a16"):
            assert_mxfp8_product(dense.forward(recipe=recipe, exact=True), dense.product(recipe), True)


@each_recipe
@each_activation
def test_an_epilogue_follows_the_rounded_product(device, each_tile, activation, recipe):
    dense = Dense.random(device, 141, 96, 200)
    hidden = dense.but(bias=None).forward(recipe=recipe).cpu().double() + dense.bias.cpu()
    first, *others = [dense.forward(recipe=recipe, activation=activation) for _ in each_tile()]
    torch.testing.assert_close(
        first.cpu().double(), activate(hidden, activation), rtol=2**-8 + 1e-4, atol=1e-9
    )
    assert_same_bits(others, [first] * len(others))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_of_every_finite_value(device, activation):
    bias = torch.arange(1 << 16).short().view(torch.bfloat16).nan_to_num(0, 0, 0).to(device)
    got = linear(bias.new_zeros(1, 32), bias.new_zeros(len(bias), 32), bias, activation=activation)[0]
    want = activate(bias.cpu().double(), activation)
    torch.testing.assert_close(got.cpu().double(), want, rtol=2**-8 + 1e-4, atol=1e-11)


@each_recipe
def test_a_row_has_the_trainers_bits_alone_and_every_way_in(device, recipe):
    dense, options = Dense.random(device, 700), {"recipe": recipe, "activation": "gelu"}
    want, frozen = dense.step(**options)[0], dense.frozen(recipe)
    for rows in (1, 7, 40, 129, 700):
        for case in (dense, frozen):
            assert_same_bits(case.but(x=dense.x[-rows:]).forward(**options), want[-rows:])
    assert_same_bits(dense.step(**options, weight_quantized=frozen.weight), dense.step(**options))
    assert_same_bits(dense.but(x=dense.x.view(7, 4, 25, -1)).forward(**options), want.view(7, 4, 25, -1))
    assert_same_bits(dense.but(x=dense.x[3]).forward(**options), want[3])


@each_activation
@pytest.mark.parametrize(
    ("recipe", "backward"),
    [(recipe, "dequant_bf16") for recipe in RECIPES if recipe != "nvfp4"]
    + [("nvfp4", backward) for backward in ("dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8")],
)
def test_gradients_against_fp64(device, recipe, backward, activation):
    dense = Dense.random(device, 200, 160, 104)
    hidden = (dense.product(recipe) + dense.bias.cpu()).requires_grad_()
    (gradient,) = torch.autograd.grad(activate(hidden, activation), hidden, dense.gradient.cpu().double())
    x, weight = dense.operands(recipe if not has_fp8_rows(recipe) and "dequant" in backward else "bf16")
    if recipe.endswith("_a8"):
        weight = dense.operands(recipe)[1]
    want, limit = (gradient @ weight, gradient.T @ x), 6e-3
    if has_fp8_rows(recipe) or "fp8" in backward:
        rounded = [
            (round_to_mxfp8(gradient.bfloat16(), axis), round_to_mxfp8(part.bfloat16(), 0))
            for axis, part in ((1, weight), (0, x))
        ]
        if recipe == "fp8_block":
            rounded[0] = rounded[0][0], dense.operands(recipe)[1]
        # Under an activation, the hidden values' rounding moves some of the gradient's codes.
        want, limit = (
            (rounded[0][0] @ rounded[0][1], rounded[1][0].T @ rounded[1][1]),
            0.025 if activation else 6e-3,
        )
    got = dense.step(recipe=recipe, backward=backward, activation=activation)[1:]
    errors = [relative_error(*pair) for pair in zip(got, (*want, gradient.sum(0)), strict=True)]
    assert max(errors) < limit, errors


@each_recipe
def test_frozen_weights_pass_the_other_gradients(device, recipe):
    dense = Dense.random(device)
    x, bias = dense.x.clone().requires_grad_(), dense.bias.clone().requires_grad_()
    out = dense.frozen(recipe).but(x=x, bias=bias).forward(recipe=recipe)
    _, grad_x, _, grad_bias = dense.step(recipe=recipe)
    assert_same_bits(torch.autograd.grad(out, (x, bias), dense.gradient), (grad_x, grad_bias))


def test_nvfp4_saves_only_packed_operands(device):
    dense = Dense.random(device, 1024, 1024, 1024)
    assert saved_bytes(dense.step) < 0.3 * (dense.x.nbytes + dense.weight.nbytes)


@each_recipe
@pytest.mark.parametrize(("rows", "columns"), [(3, 32), (141, 416)])
def test_a_bound_stands_for_each_rows_largest_value(device, each_tile, rows, columns, recipe):
    dense, options = Dense.random(device, rows, 64, columns), {"recipe": recipe, "activation": "gelu"}
    out = dense.forward(**options)
    want = ops.quantize_nvfp4_activations(out.cpu(), one_group(out).cpu())
    assert_same_bits(dense.forward(**options, quantize_output=True).parts, want)
    for _ in each_tile():
        assert_same_bits(
            dense.forward(**options, quantize_output=True, output_bound=out.abs().amax(1)).parts, want
        )


def test_one_bound_serves_all_rows_and_what_passes_it_saturates(device):
    dense = Dense.random(device)
    out = dense.forward().cpu().double()
    for bound, rounded in ((1000.1, 1004), (2, 2)):
        got = dense.forward(quantize_output=True, output_bound=bound)
        as_tensor = dense.forward(quantize_output=True, output_bound=dense.x.new_tensor(rounded))
        assert_same_bits(got.parts, as_tensor.parts)
        assert relative_error(exact_nvfp4(*got.parts), out.clamp(-bound, bound)) < 0.11
        assert relative_error(got.dequantize(), exact_nvfp4(*got.parts)) < 3e-3


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("rows", [5, 200])
def test_a_quantized_output_feeds_the_next_layer_and_its_gradient_comes_back(device, rows, bounded):
    first, second = Dense.random(device, rows, 64, 160), Dense.random(device, rows, 160, 72)
    bound = first.forward(activation="gelu").abs().amax(1) if bounded else None

    def chain(**options):
        return lambda *leaves: linear(
            linear(*leaves, activation="gelu", **options), second.weight, second.bias
        )

    case, fused = first.but(gradient=second.gradient), chain(quantize_output=True, output_bound=bound)
    want = case.step(chain())
    assert_same_bits(case.step(fused), want)
    assert_same_bits(case.forward(fused), want[0])
    hidden = first.forward(activation="gelu", quantize_output=True, output_bound=bound)
    weight = second.weight.clone().requires_grad_()
    (got,) = torch.autograd.grad(linear(hidden, weight), weight, second.gradient)
    assert relative_error(got, second.gradient.double().T @ hidden.dequantize().double()) < 3e-3


@each_recipe
@pytest.mark.parametrize("rows", [1, 20, 150])
def test_a_split_depth_is_right_and_repeatable(device, each_tile, rows, recipe):
    dense, options = Dense.random(device, rows, 5152, 96), {"recipe": recipe, "batch_invariant": False}
    product = dense.product(recipe)
    for _ in each_tile():
        got = dense.but(bias=None).forward(**options)
        assert_mxfp8_product(got, product, not has_fp8_rows(recipe))
        biased = got + dense.bias
        assert_same_bits(dense.step(**options)[0], biased)
        quantized = dense.forward(**options, quantize_output=True, output_bound=biased.abs().amax(1))
        assert_same_bits(quantized.parts, ops.quantize_nvfp4_activations(biased, one_group(biased)))


@pytest.mark.parametrize(
    ("rows", "options", "kernels"),
    [
        (8, {"recipe": "nvfp4_a16"}, ["narrow_gemm"]),
        (8, {"recipe": "nvfp4"}, ["round_rows", "narrow_gemm"]),
        (8, {"recipe": "mxfp8"}, ["round_rows", "narrow_gemm"]),
        (8, {"recipe": "nvfp4_a8"}, ["round_rows", "narrow_gemm"]),
        (8, {"recipe": "mxfp4_a16"}, ["narrow_gemm"]),
        (
            40,
            {"recipe": "nvfp4_a16", "batch_invariant": False},
            ["narrow_gemm", "reduce_partials", "epilogue_rows"],
        ),
    ],
)
def test_what_a_layer_of_few_rows_launches(gpu, rows, options, kernels, launches):
    if has_block_scaled_cores(gpu):
        pytest.skip("Blackwell's own GEMMs have no narrow tiles")
    dense, bound = (
        Dense.random(gpu, rows, 8192).frozen(options["recipe"]),
        torch.ones(1, device=gpu).bfloat16(),
    )
    names = launches(
        lambda: dense.forward(**options, activation="gelu", quantize_output=True, output_bound=bound)
    )
    assert len(names) == len(kernels) and all(map(str.__contains__, names, kernels)), (backend(gpu), names)


@each_recipe
@pytest.mark.parametrize("rows", [9, 300])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_touches_no_other(device, value, rows, recipe, zeroed_memory):
    dense, second = Dense.random(device, rows), Dense.random(device, rows, 96, 8)
    x = dense.x.clone()
    x[4, 77] = value
    others = torch.arange(rows, device=device) != 4
    for options in ({}, {"activation": "gelu"}, {"quantize_output": True, "output_bound": 30.0}):
        got, want = (case.forward(recipe=recipe, **options) for case in (dense.but(x=x), dense))
        if "output_bound" in options:
            got, want = (second.but(x=part).forward() for part in (got, want))
        assert not got[4].isfinite().any()
        assert_same_bits(got[others], want[others])


@each_recipe
def test_no_rows(device, recipe):
    dense = Dense.random(device, 0)
    out, grad_x, grad_weight, grad_bias = dense.step(recipe=recipe, activation="gelu")
    assert (out.shape, grad_x.shape) == ((0, 96), (0, 160)) and not grad_weight.any() and not grad_bias.any()
    quantized = dense.forward(recipe=recipe, quantize_output=True, output_bound=1.0)
    assert quantized.dequantize().shape == (0, 96) and not quantized.parts[1].view(torch.uint8).any()


@each_view
@each_recipe
def test_any_view_gives_the_result_of_a_copy(device, recipe, view):
    dense, options = Dense.random(device, 70), {"recipe": recipe, "activation": "gelu"}
    viewed, want = Dense(*map(view, vars(dense).values())), dense.step(**options)
    assert_same_bits([part.contiguous() for part in viewed.step(**options)], want)
    assert_same_bits(viewed.forward(**options), want[0])


def test_autocast_casts_every_operand(device):
    dense = Dense.random(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = Dense(dense.x.float(), dense.weight.float(), dense.bias.float(), dense.gradient).step()
    assert [part.dtype for part in got] == [torch.bfloat16, *[torch.float32] * 3]
    assert_same_bits([part.bfloat16() for part in got], dense.step())


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "mxfp8"},
        {"recipe": "nvfp4_a16"},
        {"quantize_output": True},
        {"quantize_output": True, "output_bound": 9.0},
    ],
    ids=["mxfp8", "nvfp4_a16", "unbounded", "bounded"],
)
def test_compiled_and_checkpointed_layers_give_eagers_bits(device, options):
    second = Dense.random(device, 1, 96, 96).weight

    def layers(x, weight, bias):
        return linear(linear(x, weight, bias, activation="gelu", **options), second)

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for rows in (5, 200):
        dense = Dense.random(device, rows)
        want = dense.step(layers)
        assert_same_bits(dense.step(compiled), want)
        assert_same_bits(dense.forward(compiled), want[0])
        assert_same_bits(dense.step(lambda *leaves: checkpoint(layers, *leaves, use_reentrant=False)), want)


@each_recipe
def test_a_graph_of_layers_that_overlap_sees_new_values(gpu, recipe, undirtied_memory):
    dense, graph = Dense.random(gpu, 4, 2048, 2048), torch.cuda.CUDAGraph()

    def stack(between):
        x = dense.x
        for invariant in (True, False, True, False):
            x = dense.but(x=x).forward(recipe=recipe, activation="gelu", batch_invariant=invariant)
            between()
        return x

    with torch.cuda.graph(graph):
        got = stack(lambda: None)
    for _ in range(3):
        dense.x.normal_()
        dense.weight.normal_(std=0.02)
        graph.replay()
        assert got.any()
        assert_same_bits(got, stack(torch.cuda.synchronize))


def test_wrong_arguments_are_refused_before_any_launch(device):
    dense = Dense.random(device)
    x, weight, bias = dense.x, dense.weight, dense.bias
    rows, quantized = dense.forward(quantize_output=True), {"quantize_output": True}
    cases = [
        ({"x": x.float()}, TypeError, "x must have dtype torch.bfloat16"),
        ({"x": x[0, 0]}, ValueError, "x must have shape [..., K]"),
        ({"x": x[:, :128]}, ValueError, "weight must be [N, K] with K = 128, the width of x"),
        ({"x": rows, "recipe": "mxfp8"}, ValueError, "recipe must be 'nvfp4', which x is quantized for"),
        ({"weight": weight[None]}, ValueError, "weight must have shape [N, K]"),
        ({"weight": weight[:90]}, ValueError, "with N a positive multiple of 8"),
        ({"weight": weight[:, :48], "x": x[:, :48]}, ValueError, "with K a positive multiple of 32"),
        ({"weight": weight.to("meta")}, ValueError, "weight must be on"),
        ({"weight": quantize_weight(weight, "mxfp8")}, TypeError, "for recipe='nvfp4'"),
        ({"weight": quantize_experts(weight.expand(2, -1, -1), "nvfp4")}, ValueError, "must hold one expert"),
        ({"weight_quantized": quantize_weight(weight[:8], "nvfp4")}, ValueError, "have the shape of weight"),
        ({"bias": bias[:8]}, ValueError, "bias must have shape [96]"),
        ({"recipe": "fp4"}, ValueError, "recipe must be one of"),
        ({"activation": "relu"}, ValueError, "activation must be one of None, 'gelu', 'gelu_tanh'"),
        ({"batch_invariant": 0}, TypeError, "batch_invariant must be a bool"),
        ({"output_bound": 1.0}, ValueError, "output_bound must be None unless quantize_output"),
        (quantized | {"output_bound": -1.0}, ValueError, "output_bound must be positive and finite"),
        (quantized | {"output_bound": x[:, 0].float()}, TypeError, "output_bound must have dtype"),
        (quantized | {"output_bound": x[:9, 0]}, ValueError, "have one value, or shape [150]"),
        (
            quantized | {"weight": weight[:40], "bias": None},
            ValueError,
            "multiple of 32 to quantize the output",
        ),
    ]
    assert_refused(linear, {"x": x, "weight": weight, "bias": bias}, cases)


@pytest.mark.parametrize(("recipe", "exact"), [("bf16", False), ("mxfp8", False), ("mxfp8", True)])
@pytest.mark.parametrize(("rows", "k", "columns"), [(2049, 32, 8), (9000, 288, 328), (300_000, 32, 72)])
def test_the_weight_gradient_of_many_rows_is_rounded_once_and_repeatable(
    device, rows, k, columns, recipe, exact
):
    x, gradient = torch.randn(rows, k).bfloat16(), torch.randn(rows, columns).bfloat16()
    weight = torch.randn(columns, k).bfloat16().to(device).requires_grad_()
    got, again = (
        torch.autograd.grad(
            linear(x.to(device), weight, recipe=recipe, exact=exact), weight, gradient.to(device)
        )[0]
        for _ in range(2)
    )
    x, gradient = (
        matrix.double() if recipe == "bf16" else round_to_mxfp8(matrix, 0) for matrix in (x, gradient)
    )
    assert relative_error(got, gradient.T @ x) < (2.2e-3 if recipe == "mxfp8" and not exact else 1.9e-3)
    assert_same_bits(again, got)


def test_the_weight_gradient_of_2_to_the_24_rows_of_one_sign(gpu):
    x, gradient = torch.rand(2, 1 << 24, 32, device=gpu, dtype=torch.bfloat16)
    weight = torch.ones(32, 32, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    linear(x, weight, recipe="bf16").backward(gradient)
    want = sum(a.double().T @ b.double() for a, b in zip(gradient.chunk(64), x.chunk(64), strict=True))
    assert relative_error(weight.grad, want) < 3e-3
