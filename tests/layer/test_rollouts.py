"""Few tokens: the trainer's bits under every tile, in few launches."""

import pytest
import torch
from layers import ACTIVATIONS, Layer, each_recipe, has_fp8_rows
from reference import decode_nvfp4, grouped_product
from support import (
    ARITHMETICS,
    PackedProblem,
    Problem,
    assert_rounded_once,
    assert_same_bits,
    each_kind,
    has_block_scaled_cores,
    ops,
    random_shape,
    relative_error,
    wild_values,
)

from prime_kernels import backend, moe, nvfp4_moe, quantize_experts


@each_recipe
def test_a_token_has_the_trainers_bits_alone_and_among_few(device, each_tile, recipe):
    layer = Layer.random(device, 16384, 12, 2, 160, 128, biased=True)
    layer.x[9001] *= 1000
    trained = layer.but(x=layer.x.clone().requires_grad_())
    want = trained.forward(recipe=recipe)
    assert want.requires_grad
    sampler = layer.frozen(recipe)
    for _ in each_tile():
        assert_same_bits(trained.forward(recipe=recipe), want)
        for tokens in (1, 16, 128, 512):
            kept = slice(9000, 9000 + tokens)
            for case in (layer, sampler):
                assert_same_bits(case.of_tokens(kept).forward(recipe=recipe), want[kept])


@each_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dim", "inner"), [(32, 32), (416, 96), (288, 384), (64, 832)])
def test_every_tile_gives_the_trainers_bits(device, each_tile, dim, inner, activation, recipe):
    layer = Layer.random(device, 130, 4, 3, dim, inner, activation, biased=True)
    layer.topk_ids[::7, 1] = -1
    want = layer.step(recipe=recipe)[0]
    for _ in each_tile():
        assert_same_bits(layer.forward(recipe=recipe), want)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("experts", "top_k"), [(3, 1), (8, 8), (40, 32), (40, 33), (4, 6)])
def test_one_token_needs_no_sort(device, each_tile, experts, top_k, dtype, recipe):
    """Its ids may repeat, or name no expert."""
    layer = Layer.random(device, 4, experts, top_k, 288, 128, biased=True)
    layer.topk_ids[0] = torch.randperm(max(experts, top_k))[:top_k] % experts
    layer.topk_ids[1, ::3], layer.topk_ids[1, 1::5], layer.topk_ids[2] = -1, experts, -1
    layer = layer.but(topk_ids=layer.topk_ids.to(dtype))
    want = layer.step(recipe=recipe)[0]
    assert want[0].any() and not want[2].any()
    for _ in each_tile():
        assert_same_bits([layer.of_tokens([i]).forward(recipe=recipe)[0] for i in range(4)], list(want))


@each_recipe
@pytest.mark.parametrize("wrong", [-2, 6, 1 << 32])
def test_a_wrong_id_spoils_one_token_alone_too(gpu, wrong, recipe, zeroed_memory):
    layer = Layer.random(gpu, 1, biased=True)
    layer.topk_ids[0, 1] = wrong
    assert layer.forward(recipe=recipe).isnan().all()


RECIPE_OPTIONS = [
    {"recipe": recipe, "exact": exact}
    for recipe in ("mxfp8", "fp8_block", "nvfp4_a8")
    for exact in (False, True)
] + [
    {"recipe": "nvfp4", "arithmetic": arithmetic, "four_over_six": four_over_six}
    for arithmetic in ARITHMETICS
    for four_over_six in (False, True)
]


@pytest.mark.parametrize("options", RECIPE_OPTIONS, ids=lambda options: "-".join(map(str, options.values())))
@pytest.mark.parametrize(("tokens", "dim"), [(3, 8224), (1500, 160), (2900, 32)])
def test_a_rollout_rounds_any_values_as_the_quantizers_do(device, tokens, dim, options):
    layer = Layer.random(device, tokens, 80, 3, dim, 32)
    x = wild_values(tokens, dim)
    x[0], x[-1, 5], x[-1, 16:32], x[7::50, 1] = torch.randn(dim), torch.nan, torch.nan, torch.inf
    layer = layer.but(x=x.to(device))
    got, want = layer.forward(**options), layer.but(x=layer.x.clone().requires_grad_()).forward(**options)
    assert want[0].isfinite().all() and want[-1].isnan().all()
    assert_same_bits(got, want)


@each_kind
@pytest.mark.parametrize("seed", range(4))
def test_every_tile_gives_one_product(device, each_tile, seed, kind):
    problem = PackedProblem.random(*random_shape(100 + seed), tail=5, kind=kind)
    arguments = problem.arguments(device)
    first, *others = [problem.op(**arguments) for _ in each_tile()]
    assert relative_error(first, problem.exact()) < 3e-3
    assert_same_bits(others, [first] * len(others))


@each_kind
@pytest.mark.parametrize("k", [32, 416])
def test_a_thread_block_takes_many_tiles_of_many_groups(device, each_tile, k, kind):
    problem = PackedProblem.random(torch.randint(-9, 20, (700,)).clamp(min=0).tolist(), k, 264, kind=kind)
    arguments = problem.arguments(device)
    first, *others = [problem.op(**arguments) for _ in each_tile()]
    assert relative_error(first, problem.exact()) < 3e-3
    assert_same_bits(others, [first] * len(others))


@pytest.mark.parametrize("seed", range(6))
def test_weight_only_against_fp64(device, each_tile, seed):
    sizes, k, columns = random_shape(seed)
    problem, matrix = (
        PackedProblem.random(sizes, k, columns),
        Problem.random("cpu", sizes, k, tail=3).matrix,
    )
    weight = (
        decode_nvfp4(problem.weight_codes, problem.weight_scales).double()
        * problem.expert_scales[:, None, None]
    )
    want = grouped_product(matrix, weight.mT, problem.offsets)
    arguments = {
        name: tensor for name, tensor in problem.arguments(device).items() if "activation" not in name
    }
    for _ in each_tile():
        assert_rounded_once(ops.grouped_nvfp4_weight_only_gemm(matrix.to(device), **arguments), want)


@pytest.mark.parametrize("backward", ["dequant_bf16", "bf16"])
def test_weight_only_has_every_way_in_and_both_gradients(device, backward):
    problem = Problem.random(device)
    quantized = nvfp4_moe.quantize_weights(problem.weight)
    out, *gradients = problem.step(weight_only=True, backward=backward)
    assert (
        relative_error(out, grouped_product(problem.matrix, quantized.dequantize(), problem.offsets)) < 3e-3
    )
    assert_same_bits(problem.but(weight=quantized).forward(weight_only=True), out)
    assert_same_bits(problem.forward(weight_quantized=quantized, weight_only=True), out)
    seen = problem.but(weight=quantized.dequantize()) if backward == "dequant_bf16" else problem
    assert_same_bits(gradients, seen.step(backward="bf16")[1:])


@each_recipe
def test_a_graph_sees_new_routing_and_weights_that_changed_in_place(gpu, recipe):
    layer, later, graph = Layer.random(gpu, 16), Layer.random(gpu, 16), torch.cuda.CUDAGraph()
    sampler = layer.frozen(recipe)
    with torch.cuda.graph(graph):
        got = sampler.forward(recipe=recipe)
    for name in ("x", "topk_ids", "topk_weights"):
        getattr(layer, name).copy_(getattr(later, name))
    for name in ("gate_up", "down"):
        getattr(sampler, name).load_state_dict(quantize_experts(getattr(later, name), recipe).state_dict())
    graph.replay()
    assert_same_bits(got, later.step(recipe=recipe)[0])


@each_recipe
@pytest.mark.parametrize("tokens", [1, 4])
def test_layers_that_overlap_give_their_serial_result(gpu, tokens, recipe, undirtied_memory):
    """In a graph each kernel starts before the last has ended, and memory is reused at once."""
    layer, graph = Layer.random(gpu, tokens, 16, 4, 512, 256).frozen(recipe), torch.cuda.CUDAGraph()

    def stack(between):
        x = layer.x
        for _ in range(6):
            x = moe(**layer.arguments() | {"x": x, "activation": "swiglu_clamped"}, recipe=recipe)
            between()
        return x

    with torch.cuda.graph(graph):
        got = stack(lambda: None)
    for _ in range(5):
        layer.x.normal_()
        layer.topk_ids.random_(16)
        graph.replay()
        assert got.any()
        assert_same_bits(got, stack(torch.cuda.synchronize))


@each_recipe
@pytest.mark.parametrize("tokens", [1, 24, 300, 900])
def test_overlapping_layers_with_more_tiles_than_thread_blocks(gpu, tokens, recipe, undirtied_memory):
    """The GEMMs claim their tiles from counters, and the second loads its weights before the first ends.

    In the graph, the weights and the routing change just before each layer, in the same memory.
    """
    x = torch.randn(tokens, 512, device=gpu).bfloat16()
    shares, ids = torch.rand(2, tokens, 256, device=gpu).topk(8)
    weights = [[torch.randn(256, 512, k, device=gpu).bfloat16() / 16 for k in (512, 256)] for _ in ids]
    *sources, held = (
        [quantize_experts(weight, recipe, forward_only=True) for weight in pair]
        for pair in (*weights, weights[0])
    )
    graph, held_ids, got = torch.cuda.CUDAGraph(), ids[0].clone(), []
    with torch.cuda.graph(graph):
        for which in (0, 1, 0, 1):
            held_ids.copy_(ids[which])
            for target, source in zip(held, sources[which], strict=True):
                torch._foreach_copy_(list(target.buffers()), list(source.buffers()))
            got.append(moe(x, *held, held_ids, shares[which], recipe=recipe))
    for _ in range(2):
        ids.copy_(torch.rand(2, tokens, 256, device=gpu).topk(8).indices)
        graph.replay()
        trained = x.clone().requires_grad_()
        want = [moe(trained, *weights[which], ids[which], shares[which], recipe=recipe) for which in (0, 1)]
        assert want[0].any()
        assert_same_bits(got, want * 2)


@each_recipe
@pytest.mark.parametrize("tokens", [1, 512])
def test_a_rollout_is_few_launches(gpu, tokens, recipe, launches):
    if has_block_scaled_cores(gpu) and recipe != "nvfp4":
        pytest.skip("Blackwell's count is promised for NVFP4")
    layer = Layer.random(gpu, tokens, 64, 8, 256, 128, biased=True).frozen(recipe)
    names = launches(lambda: layer.forward(recipe=recipe))
    quantized = {"sm100": 6, "sm110": 6, "sm120": 7}.get(backend(gpu), 5)
    # With 64 rows an expert, these recipes take Hopper's wide kernel, whose scales one more launch gathers.
    quantized += backend(gpu) == "sm90" and recipe.endswith("_a8") and tokens == 512
    assert len(names) == (
        quantized if recipe == "nvfp4" or has_fp8_rows(recipe) else 3 if tokens == 1 else 4
    ), names


def test_a_wrong_tile_is_refused(gpu, monkeypatch):
    if backend(gpu) in ("sm100", "sm110"):
        pytest.skip("has no tiles of ours in BF16")
    monkeypatch.setenv("PRIME_KERNELS_TILE", "8x8")
    with pytest.raises(ValueError, match=r"PRIME_KERNELS_TILE must be 16x16, deep, .*, wide or unset"):
        Layer.random(gpu).forward()
