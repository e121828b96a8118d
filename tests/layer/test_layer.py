"""`moe` against FP64 autograd."""

import random

import pytest
import torch
from layers import (
    ACTIVATIONS,
    EVERY_ACTIVATION,
    RECIPES,
    WITH_PARAMETERS,
    Layer,
    each_main_recipe,
    each_recipe,
    has_fp8_rows,
)
from support import assert_same_bits, relative_error

from prime_kernels import backend, moe, quantize_experts
from prime_kernels._bench.peers import plain_layer

FORCED_TILES = ("wide",)
# One GEMM that did not quantize its operands would be off by 0.035.
MXFP8_LIMIT = 0.025


def assert_is_right(layer, recipe, **options):
    # A value that rounds the other way can take the next code.
    has_mxfp8_gradients = has_fp8_rows(recipe) or "fp8" in options.get("backward", "")
    forward_limit = 1.5e-2 if has_fp8_rows(recipe) else 1e-2 if recipe == "nvfp4" else 4e-3
    limits = [forward_limit] + [MXFP8_LIMIT if has_mxfp8_gradients else 2 * forward_limit] * len(
        layer.leaves()
    )
    errors = map(
        relative_error, layer.step(recipe=recipe, **options), layer.exact_step(recipe=recipe, **options)
    )
    named = zip(["out", *layer.leaves()], errors, limits, strict=True)
    assert {name: error for name, error, limit in named if not error < limit} == {}


@each_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_biases(device, activation, recipe):
    assert_is_right(Layer.random(device, activation=activation, biased=True), recipe)


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4_a16"])
@pytest.mark.parametrize("activation", WITH_PARAMETERS, ids=str)
def test_each_activation_with_parameters(device, activation, recipe):
    assert_is_right(Layer.random(device, activation=activation, biased=True), recipe)


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = (
        rng.choice([17, 100, 700]),
        rng.choice([1, 2, 9]),
        rng.randint(1, 6),
        32 * rng.randint(1, 12),
        32 * rng.randint(1, 12),
    )
    assert_is_right(
        Layer.random(device, *sizes, rng.choice(list(ACTIVATIONS)), rng.random() < 0.3),
        RECIPES[seed % len(RECIPES)],
    )


@pytest.mark.parametrize("top_k", range(1, 17))
def test_each_top_k(device, top_k):
    assert_is_right(Layer.random(device, 40, 20, top_k, 64, 64), "bf16")


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_a16", "nvfp4_a8", "mxfp4_a16"])
@pytest.mark.parametrize("backward", ["dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8"])
def test_each_four_bit_backward_with_4over6(device, backward, recipe):
    assert_is_right(Layer.random(device), recipe, backward=backward, four_over_six=True)


@pytest.mark.parametrize(
    "options",
    [{"recipe": "mxfp8"}, {"recipe": "nvfp4_a16", "backward": "dequant_mxfp8"}, {"recipe": "nvfp4_a8"}],
    ids=["mxfp8", "nvfp4", "nvfp4_a8"],
)
def test_a_backward_in_bf16_would_not_pass_for_one_in_mxfp8(device, options):
    layer = Layer.random(device)
    got, unquantized = layer.step(**options), layer.exact_step(**options, quantizes_gradients=False)
    assert min(map(relative_error, got[1:4], unquantized[1:4])) > MXFP8_LIMIT


@each_recipe
def test_many_tiles_for_each_thread_block(device, recipe):
    tokens, experts = (5000, 40) if device.type == "cuda" else (500, 6)
    assert_is_right(Layer.random(device, tokens, experts, 4, 576, 320), recipe)


@each_recipe
def test_a_wide_layer(device, recipe):
    assert_is_right(Layer.random(device, 300, 3, 3, 96, 800), recipe)


@each_main_recipe
def test_1024_experts(device, recipe):
    assert_is_right(Layer.random(device, 300, 1024, 2, 32, 64), recipe)


@each_recipe
def test_one_expert_in_all_of_a_tokens_slots(device, recipe):
    layer = Layer.random(device, top_k=8)
    assert_is_right(layer.but(topk_ids=layer.topk_ids[:, :1].expand(-1, 8)), recipe)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_with_no_expert_give_zeros_and_reach_nothing(device, dtype, recipe):
    layer = Layer.random(device, biased=True)
    ids = layer.topk_ids
    ids[::3, 0], ids[::4, 1], ids[7], ids[-1] = -1, len(layer.down), -1, len(layer.down)
    layer, empty = layer.but(topk_ids=ids.to(dtype)), (ids < 0) | (ids == len(layer.down))
    assert_is_right(layer, recipe)
    want, idle = layer.step(recipe=recipe), empty.all(-1)
    layer.topk_weights[empty] = layer.x[idle] = layer.gradient[idle] = torch.nan
    out, grad_x, grad_gate_up, grad_down, grad_weights, *_ = got = layer.step(recipe=recipe)
    assert_same_bits(got, want)
    assert not any(
        part.any() for part in (out[idle], grad_x[idle], grad_weights[empty], grad_gate_up[-1], grad_down[-1])
    )


def test_the_bf16_error_is_no_more_than_torchs(device):
    layer = Layer.random(device, 300, 12, 8, 512, 256)
    want = layer.exact_step(rounding=lambda values: values)
    on_cpu = Layer(*(part.cpu() if torch.is_tensor(part) else part for part in vars(layer).values()))
    torchs = on_cpu.step(
        lambda x, gate_up, down, topk_ids, topk_weights, **_: plain_layer(
            x, gate_up, down, topk_ids, topk_weights
        )
    )
    for ours, theirs, exact in zip(layer.step(), torchs, want, strict=True):
        assert relative_error(ours, exact) < 1.1 * relative_error(theirs, exact)


@pytest.mark.parametrize(
    ("recipe", "limit"),
    [
        ("bf16", 0.01),
        ("mxfp8", 0.1),
        ("fp8_block", 0.1),
        ("nvfp4", 0.35),
        ("nvfp4_a16", 0.25),
        ("nvfp4_a8", 0.25),
        ("mxfp4_a16", 0.3),
        ("mxfp4_a8", 0.3),
    ],
)
def test_a_router_gets_the_gradient_of_an_unquantized_layer(device, recipe, limit):
    layer = Layer.random(device)
    router = torch.randn(5, 160, dtype=torch.float64, requires_grad=True)
    weights, ids = (layer.x.cpu().double() @ router.T / 12).softmax(-1).topk(3)
    routed = layer.but(topk_weights=weights.to(device, torch.float32), topk_ids=ids.to(device))
    (want,) = torch.autograd.grad(weights, router, routed.exact_step()[4], retain_graph=True)
    (got,) = torch.autograd.grad(routed.forward(recipe=recipe), router, layer.gradient)
    assert relative_error(got, want) < limit


@each_recipe
def test_weights_quantized_before_give_the_same_bits(device, recipe):
    layer = Layer.random(device, biased=True)
    want = layer.step(recipe=recipe)
    gate_up, down = quantize_experts(layer.gate_up, recipe), quantize_experts(layer.down, recipe)
    assert relative_error(down.dequantize(), layer.down) < (0.125 if "mxfp4" in recipe else 0.1)
    assert_same_bits(layer.forward(recipe=recipe), want[0])
    assert_same_bits(layer.step(recipe=recipe, gate_up_quantized=gate_up, down_quantized=down), want)
    assert_same_bits(layer.but(gate_up=gate_up, down=down).step(recipe=recipe), want[:2] + want[4:])


def test_frozen_forward_only_weights_still_pass_a_gradient(device):
    layer = Layer.random(device)
    frozen = layer.frozen("mxfp8", forward_only=True)
    assert relative_error(frozen.step(recipe="mxfp8")[1], layer.exact_step(recipe="mxfp8")[1]) < 0.08


def test_gate_and_up_may_have_their_own_global_scales(device):
    layer = Layer.random(device)
    gate_up, down = (quantize_experts(weight, "nvfp4") for weight in (layer.gate_up, layer.down))
    want = layer.but(gate_up=gate_up, down=down).forward(recipe="nvfp4")
    halves = torch.tensor([1.0, 4.0], device=device).repeat_interleave(layer.down.shape[2])
    gate_up.global_scales = gate_up.global_scales[:, None] * halves
    assert_same_bits(layer.but(gate_up=gate_up, down=down).forward(recipe="nvfp4"), 4 * want)


@each_recipe
def test_one_gradient_alone_is_the_same(device, recipe):
    layer = Layer.random(device, biased=True)
    for (name, leaf), want in zip(layer.leaves().items(), layer.step(recipe=recipe)[1:], strict=True):
        leaf = leaf.detach().requires_grad_()
        layer.but(**{name: leaf}).forward(recipe=recipe).backward(layer.gradient)
        assert_same_bits(leaf.grad, want)


@each_recipe
@pytest.mark.parametrize("activation", EVERY_ACTIVATION, ids=str)
@pytest.mark.parametrize("inner", [320, 832], ids=["gathered in loads", "gathered into a copy"])
def test_hoppers_fused_kernels_give_the_bits_of_the_separate_ones(
    gpu, monkeypatch, inner, activation, recipe
):
    if backend(gpu) != "sm90":
        pytest.skip("only Hopper fuses")
    layer = Layer.random(gpu, 900, 6, 4, 352, inner, activation, biased=True)
    fused = layer.step(recipe=recipe, exact=True)
    monkeypatch.setenv("PRIME_KERNELS_BACKEND", "sm80")
    monkeypatch.setenv("PRIME_KERNELS_TILE", "wide")
    assert_same_bits(fused, layer.step(recipe=recipe, exact=True))


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "mxfp8"},
        {"recipe": "fp8_block"},
        {"recipe": "nvfp4_a16", "backward": "dequant_mxfp8"},
        {"recipe": "nvfp4_a8"},
        {"recipe": "mxfp4_a8"},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(10))
def test_epilogues_that_write_fp8_give_the_bits_of_the_quantizers(device, seed, options, monkeypatch):
    """With a bias, they write BF16."""
    monkeypatch.setenv("PRIME_KERNELS_TILE", "wide")
    rng, activation = random.Random(seed), list(EVERY_ACTIVATION)[seed]
    tokens, inner = rng.choice([30, 300, 1100] if device.type == "cuda" else [30]), 128 * rng.randint(1, 3)
    layer = Layer.random(device, tokens, 7, 3, 32 * rng.randint(1, 20), inner, activation)
    layer.gradient.mul_(torch.randn(tokens, 1).mul(seed).exp2().to(device))
    layer.gate_up.mul_(torch.randn(layer.gate_up.shape[1], 1).mul(seed / 3).exp2().to(device))
    layer.topk_ids[::5, 0] = -1
    zeros = layer.gate_up.new_zeros(layer.gate_up.shape[:2])
    want = layer.but(gate_up_bias=zeros).step(**options)[:5]
    assert_same_bits(layer.step(**options), want)
    assert_same_bits(layer.forward(**options), want[0])


def test_an_mxfp8_step_quantizes_only_the_tokens_and_the_weights(gpu, launches):
    if backend(gpu) != "sm90":
        pytest.skip("only Hopper fuses")
    layer = Layer.random(gpu, 2000, 4, 2, 256, 256)
    names = launches(lambda: layer.step(recipe="mxfp8"))
    # Each weight, `x` and its gradient are read in BF16 once.
    assert [sum(kernel in name for name in names) for kernel in ("quantize_operand", "transpose_rows")] == [
        4,
        2,
    ]


def test_a_graph_can_be_kept_but_not_differentiated_twice(device):
    layer = Layer.random(device)
    x = layer.x.requires_grad_()
    loss = moe(**layer.arguments()).square().sum()
    (first,), (second,) = (torch.autograd.grad(loss, x, create_graph=True) for _ in range(2))
    assert_same_bits(second, first)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
