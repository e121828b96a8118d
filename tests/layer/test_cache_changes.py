"""A call with a `weight_cache` has the bits of one without it, however the weights were changed."""

import gc
import random
from functools import partial

import pytest
import torch
from layers import Layer
from support import assert_same_bits, each_view

from prime_kernels import linear, moe, nvfp4_moe, quantize_experts
from prime_kernels.optim import AdamW

RECIPES = {
    "mxfp8": {"recipe": "mxfp8"},
    "fp8_block": {"recipe": "fp8_block"},
    "nvfp4": {"recipe": "nvfp4"},
    "nvfp4_a16-dequant_mxfp8": {"recipe": "nvfp4_a16", "backward": "dequant_mxfp8", "scale_search": True},
    "nvfp4-mxfp8": {"recipe": "nvfp4", "backward": "mxfp8", "four_over_six": True},
    "nvfp4_a8": {"recipe": "nvfp4_a8", "scale_search": True},
    "mxfp4_a16": {"recipe": "mxfp4_a16"},
}
each_recipe = pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)
each_mode = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def maybe_compiled(function, compiles):
    return torch.compile(function, fullgraph=True) if compiles else function


@each_recipe
def test_a_write_through_data_and_then_an_optimizer(device, options):
    layer, cache = Layer.random(device), {}
    layer.down.grad = torch.ones_like(layer.down)
    for change in (lambda: None, layer.gate_up.data.neg_, AdamW([layer.down], 0.1).step):
        change()
        assert_same_bits(layer.step(weight_cache=cache, **options), layer.step(**options))


@each_recipe
def test_frozen_weights_that_are_loaded_anew(device, options):
    layer, cache = Layer.random(device), {}
    frozen = layer.frozen(options["recipe"], forward_only=True)
    for factor in (1, -1, 3):
        frozen.down.load_state_dict(
            quantize_experts(factor * layer.down, options["recipe"], forward_only=True).state_dict()
        )
        assert_same_bits(frozen.step(weight_cache=cache, **options), frozen.step(**options))


@each_view
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "mxfp4_a8"])
def test_any_view_and_any_type_that_autocast_takes(device, view, dtype, recipe):
    def halves(gate_up, **arguments):
        return moe(gate_up=(gate_up[:, ::2], gate_up[:, 1::2]), **arguments)

    layer, cache = Layer.random(device, inner=96), {}
    layer = layer.but(gate_up=view(layer.gate_up.to(dtype) * 1.001), down=view(layer.down.to(dtype)))
    with torch.autocast(device.type, torch.bfloat16):
        for function in (moe, halves) * 2:
            assert_same_bits(
                layer.step(function, recipe=recipe, weight_cache=cache), layer.step(function, recipe=recipe)
            )
            layer.gate_up.data[2].neg_(), layer.down.data[0].neg_()


def a_thousandth(rng, rows, width):
    """Yields indices of a thousandth of a matrix's values, in the patterns that a sample could miss."""
    count = -(-rows * width // 1000)
    flat, side = torch.arange(rows * width).view(rows, width), int(count**0.5) + 1
    yield flat.flatten()[(start := rng.randrange(rows * width - count)) : start + count]
    yield torch.tensor(rng.sample(range(rows * width), count))
    yield flat.flatten()[rng.randrange(1000) :: 1000]
    yield flat[rng.sample(range(rows), -(-count // width))]
    yield flat[:, (left := rng.randrange(width - 2)) : left + -(-count // rows)]
    yield flat[
        (top := rng.randrange(rows - side)) : top + side, (left := rng.randrange(width - side)) : left + side
    ]
    yield flat.view(-1, 16)[rng.sample(range(rows * width // 16), -(-count // 16))]


@pytest.mark.parametrize("seed", range(3))
def test_one_value_in_a_thousand_of_one_expert(device, seed):
    """The experts are large enough that the fingerprint reads a tenth of them."""
    rng, cache, (rows, width) = random.Random(seed), {}, (768, 1536)
    weight, x = torch.randn(2, rows, width).bfloat16().to(device), torch.randn(2, width).bfloat16().to(device)
    gemm = partial(
        nvfp4_moe.grouped_gemm, x, weight.mT, torch.tensor([1, 2], dtype=torch.int32, device=device)
    )
    before = gemm(weight_cache=cache)
    for indices in a_thousandth(rng, rows, width):
        weight.data[rng.randrange(2)].view(-1)[indices.flatten().to(device)] *= -1
        got = gemm(weight_cache=cache)
        assert not torch.equal(got, before)
        before = gemm()
        assert_same_bits(got, before)


@each_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_single_value_that_the_version_counter_sees(device, compiles, dtype):
    weight, cache = torch.nn.Parameter(torch.randn(768, 1536).to(device, dtype)), {}
    x = torch.randn(4, 1536).bfloat16().to(device)
    offs = torch.tensor([4], dtype=torch.int32, device=device)
    for layer in (
        partial(linear, x),
        lambda weight, **options: nvfp4_moe.grouped_gemm(x, weight.T[None], offs, **options),
    ):
        cached = maybe_compiled(lambda weight: layer(weight, weight_cache=cache), compiles)  # noqa: B023
        with torch.autocast(device.type, torch.bfloat16):
            for index in range(6):
                weight.detach()[100 * index, 7] += 3
                assert_same_bits(cached(weight), layer(weight))


@each_mode
@each_recipe
def test_one_dict_for_two_layers(device, compiles, options):
    first, second = Layer.random(device), Layer.random(device)
    leaves = [
        tensor.requires_grad_()
        for tensor in (first.x, first.gate_up, first.down, second.gate_up, second.down)
    ]

    def model(cache):
        hidden = first.forward(weight_cache=cache, **options)
        beside = second.but(x=first.x).forward(weight_cache=cache, **options)
        return second.but(x=hidden).forward(weight_cache=cache, **options), beside

    def step(function, cache):
        outputs = function(cache)
        return *outputs, *torch.autograd.grad(outputs, leaves, [first.gradient, second.gradient])

    cache, function = {}, maybe_compiled(model, compiles)
    for _ in range(2):
        assert_same_bits(step(function, cache), step(model, None))


@each_recipe
def test_a_backward_pass_after_another_call_refilled_the_cache(device, options):
    """That is what happens when a reference policy is scored between a policy's forward and its backward."""
    layer, cache = Layer.random(device), {}
    want, x = layer.step(**options)[1], layer.x.requires_grad_()
    out = layer.forward(weight_cache=cache, **options)
    layer.down.data.neg_()
    layer.forward(weight_cache=cache, **options)
    layer.down.data.neg_()
    assert_same_bits(torch.autograd.grad(out, x, layer.gradient)[0], want)


def test_a_write_in_compiled_code(device):
    layer, cache = Layer.random(device), {}

    def twice(cache):
        before = layer.forward(recipe="nvfp4", weight_cache=cache)
        layer.down.neg_()
        return before, layer.forward(recipe="nvfp4", weight_cache=cache)

    compiled = torch.compile(twice, fullgraph=True)
    for _ in range(3):
        want = layer.forward(recipe="nvfp4")
        assert all(map(torch.equal, compiled(cache), (want, -want)))


def test_a_refill_that_fails_leaves_nothing_stale(device, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    layer, cache = Layer.random(device), {}
    layer.forward(recipe="mxfp8", weight_cache=cache)
    layer.gate_up.neg_()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("prime_kernels._native.refill", interrupted)
        layer.forward(recipe="mxfp8", weight_cache=cache)
    assert_same_bits(layer.forward(recipe="mxfp8", weight_cache=cache), layer.forward(recipe="mxfp8"))


@each_recipe
@torch.no_grad()
def test_a_captured_forward_follows_replayed_steps_and_outlives_the_dict(gpu, options):
    layer, cache = Layer.random(gpu), {}
    layer = layer.but(down=torch.nn.Parameter(layer.down))
    layer.down.grad = torch.randn_like(layer.down)
    (optimizer := AdamW([layer.down], 0.05)).step()
    layer.forward(weight_cache=cache, **options)
    with torch.cuda.graph(forward := torch.cuda.CUDAGraph()):
        out = layer.forward(weight_cache=cache, **options)
    with torch.cuda.graph(step := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(2):
        step.replay()
        assert_same_bits(layer.forward(weight_cache=cache, **options), layer.forward(**options))
        cache.clear()
        gc.collect()
        others = [
            torch.zeros(size, dtype=torch.uint8, device=gpu) for size in (8, 5 * 160 * 96, 5 * 160 * 192) * 4
        ]
        step.replay(), forward.replay()
        assert_same_bits(out, layer.forward(**options))
        assert not any(other.any() for other in others)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_training_under_reduce_overhead(gpu, recipe):
    def run(function, cache):
        torch.manual_seed(0)
        layer, results = Layer.random(gpu), []
        weights = [torch.nn.Parameter(weight) for weight in (layer.gate_up, layer.down)]
        optimizer, x = AdamW(weights, 0.01), layer.x.requires_grad_()
        for step in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            out = function(x, *weights, layer.topk_ids, layer.topk_weights, recipe=recipe, weight_cache=cache)
            out.backward(layer.gradient)
            results += [out.detach().clone(), x.grad.clone()]
            if step % 2:
                optimizer.step()
            x.grad = weights[0].grad = weights[1].grad = None
        return results

    assert_same_bits(run(torch.compile(moe, mode="reduce-overhead", fullgraph=True), {}), run(moe, None))
