"""Low-rank pairs in `moe` and `grouped_experts`, against FP64 autograd."""

from functools import partial

import pytest
import torch
from layers import ACTIVATIONS, Layer, each_recipe, exact_layer, has_fp8_rows, pairs_for
from support import assert_refused, assert_same_bits, count_ops, each_view, offsets_of, ops, relative_error
from torch.utils.checkpoint import checkpoint

from prime_kernels import grouped_experts, moe, quantize_experts

FORCED_TILES = ("wide",)
NAMES = "gate_up_lora", "down_lora"


def step(layer, pairs, function=moe, wide=False, **options):
    """The output, then the gradients of the layer's leaves and of the pairs."""

    def leaf(tensor):
        return (tensor.cpu().double() if wide else tensor).detach().requires_grad_()

    leaves = {name: leaf(tensor) for name, tensor in layer.leaves().items()}
    pairs = {name: tuple(map(leaf, pair)) for name, pair in pairs.items()}
    layer = layer.but(**leaves, topk_ids=layer.topk_ids.to(leaves["x"].device))
    out = layer.forward(function, **pairs, **options)
    sources = [*leaves.values(), *(matrix for pair in pairs.values() for matrix in pair)]
    return out.detach(), *torch.autograd.grad(out, sources, layer.gradient.to(out))


def assert_is_right(layer, pairs, recipe):
    got, want = step(layer, pairs, recipe=recipe), step(layer, pairs, exact_layer, True, recipe=recipe)
    # Under "nvfp4" the second pair's gradients start from the quantized activations, as the weight's does.
    limit = 0.035 if has_fp8_rows(recipe) else 0.12 if recipe == "nvfp4" else 0.01
    errors = list(map(relative_error, got, want))
    assert errors[0] < min(limit, 0.02) and all(error < limit for error in errors), errors
    assert_same_bits(layer.forward(recipe=recipe, **pairs), got[0])


@each_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_biases(device, recipe, activation):
    layer = Layer.random(device, activation=activation, biased=True)
    assert_is_right(layer, pairs_for(layer), recipe)


@pytest.mark.parametrize("rank", [1, 7, 32, 33, 256])
@pytest.mark.parametrize("names", [NAMES, NAMES[:1], NAMES[1:]], ids=str)
def test_each_rank_on_either_projection(device, rank, names):
    layer = Layer.random(device, dim=64, inner=96)
    assert_is_right(layer, pairs_for(layer, rank, names), "nvfp4_a16")


@pytest.mark.parametrize("columns", [8, 16, 24, 64])
@pytest.mark.parametrize("k", [296, 2600])
def test_few_columns_have_the_bits_of_many(device, each_tile, columns, k):
    offsets = offsets_of([1, 0, 700, 65, 129]).to(device)
    x, weight = (torch.randn(shape, device=device).bfloat16() for shape in ((900, k), (5, 128, k)))
    want = ops.grouped_bf16_gemm(x, weight.mT, offsets)[:, :columns]
    for _ in each_tile():
        assert_same_bits(ops.grouped_bf16_gemm(x, weight[:, :columns].contiguous().mT, offsets), want)


@pytest.mark.parametrize("rank", [16, 48])
@pytest.mark.parametrize("k_major", [False, True])
def test_a_gemm_adds_the_rounded_product_to_its_rounded_result(device, each_tile, rank, k_major):
    offsets = offsets_of([1, 0, 300, 65, 129]).to(device)
    shapes = (500, 64), (5, 328, 64), (500, rank), (5, 328, rank)
    x, weight, inner, outer = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    weight = weight.mT if k_major else weight.mT.contiguous()
    # Sums of these are exact, so CUTLASS's order gives the same.
    inner, outer = ((8 * matrix).round() / 8 for matrix in (inner, outer))
    x[495:] = inner[495:] = torch.nan
    want = ops.grouped_bf16_gemm(x, weight, offsets) + ops.grouped_bf16_gemm(inner, outer.mT, offsets)
    arguments = "bf16", [x], "bf16", [weight], True, offsets, False, None
    for _ in each_tile():
        assert_same_bits(ops._multiply(*arguments, inner, outer), want)
    for pair, message in (
        ((inner, None), "be given together"),
        ((inner[:, :8], outer[..., :8]), "multiple of 16"),
        ((inner, outer[:4]), "outer must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            ops._multiply(*arguments, *pair)


@each_recipe
def test_a_zero_adapter_changes_no_bit(device, recipe):
    layer = Layer.random(device, biased=True)
    pairs = {name: (a, torch.zeros_like(b)) for name, (a, b) in pairs_for(layer).items()}
    got, want = step(layer, pairs, recipe=recipe), layer.step(recipe=recipe)
    assert all(torch.equal(*results) for results in zip(got, want, strict=False))
    assert_same_bits(got[0], want[0])
    assert [bool(gradient.any()) for gradient in got[len(want) :]] == [False, True] * 2


@each_recipe
def test_a_token_does_not_depend_on_its_batch_nor_on_a_nan(device, recipe):
    layer = Layer.random(device, 1200, dim=96, inner=128)
    pairs = pairs_for(layer)
    layer.x[701, 3] = torch.inf
    want = layer.forward(recipe=recipe, **pairs)
    assert not want[701].isfinite().any()
    for tokens in (1, 16, 200):
        kept = slice(700 - tokens, 700)
        assert_same_bits(layer.of_tokens(kept).forward(recipe=recipe, **pairs), want[kept])


@each_recipe
@pytest.mark.parametrize("sizes", [[3, 0, 130, 1], [0] * 4])
def test_sorted_rows_have_the_bits_of_moe(device, recipe, sizes):
    def on_rows(x, topk_ids, topk_weights, **arguments):
        out = grouped_experts(x, offs=offsets_of(sizes).to(device), **arguments)
        return out.where(topk_weights > 0, topk_weights.bfloat16())

    layer = Layer.random(device, sum(sizes) + 5, 4, 1, biased=True)
    ids = torch.arange(5).repeat_interleave(torch.tensor([*sizes, 5]))[:, None].to(device)
    layer, pairs = layer.but(topk_ids=ids, topk_weights=torch.ones_like(ids).float()), pairs_for(layer)
    layer.x[-5:] = torch.nan
    got, want = (step(layer, pairs, function, recipe=recipe) for function in (on_rows, moe))
    assert all(result.isfinite().all() for result in want)
    assert_same_bits(got[:4] + got[5:], want[:4] + want[5:])
    assert_same_bits(layer.forward(on_rows, recipe=recipe, **pairs), want[0])


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_a16"])
def test_frozen_weights_are_not_dequantized(device, recipe):
    layer = Layer.random(device)
    pairs, want = (pairs := pairs_for(layer)), step(layer, pairs, recipe=recipe)
    frozen = layer.but(
        gate_up=quantize_experts(layer.gate_up, recipe), down=quantize_experts(layer.down, recipe)
    )
    got, counts = count_ops(partial(step, frozen, pairs, recipe=recipe))
    assert_same_bits(got, want[:2] + want[4:])
    assert not any("weights" in name for name in counts)


@each_view
def test_any_view_and_autocast(device, view):
    layer = Layer.random(device, 40, dim=64, inner=64)
    pairs = pairs_for(layer, 32)
    want = step(layer, pairs)
    assert_same_bits(step(layer, {name: tuple(map(view, pair)) for name, pair in pairs.items()}), want)
    with torch.autocast(device.type, torch.bfloat16):
        wide = {name: tuple(matrix.float() for matrix in pair) for name, pair in pairs.items()}
        assert_same_bits(layer.forward(**wide), want[0])


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4_a16"])
def test_compiled_and_checkpointed(device, recipe):
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True)
    for index, tokens in enumerate((70, 130, 300)):
        layer = Layer.random(device, tokens)
        pairs = pairs_for(layer)
        want = step(layer, pairs, recipe=recipe)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_same_bits(step(layer, pairs, compiled, recipe=recipe), want)
    assert_same_bits(step(layer, pairs, partial(checkpoint, moe, use_reentrant=False), recipe=recipe), want)


def test_a_graph_replays_with_new_routing(gpu):
    layer, graph = Layer.random(gpu, 900), torch.cuda.CUDAGraph()
    call = partial(step, layer, pairs_for(layer), recipe="nvfp4_a16")
    with torch.cuda.graph(graph):
        got = call()
    layer.topk_ids.random_(-1, 5)
    graph.replay()
    assert_same_bits(got, call())


def test_wrong_arguments_are_refused_before_any_work(device):
    layer = Layer.random(device)
    (a, b), other = pairs_for(layer).values()
    cases = [
        ({"gate_up_lora": a}, TypeError, "gate_up_lora must be a pair (a, b) or None"),
        ({"gate_up_lora": (a[0], b)}, ValueError, "gate_up_lora[0] must have shape [E, r, K]"),
        ({"gate_up_lora": (a[:, :0], b[..., :0])}, ValueError, "a rank of at least 1"),
        ({"gate_up_lora": other}, ValueError, "gate_up_lora[0] must have shape [5, 16, 160]"),
        ({"down_lora": (other[0], b)}, ValueError, "down_lora[1] must have shape [5, 160, 16]"),
        ({"down_lora": (other[0], other[1].float())}, TypeError, "down_lora[1] must have dtype"),
    ]
    assert_refused(moe, layer.arguments(), cases)
