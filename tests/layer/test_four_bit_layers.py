"""Under "nvfp4_a8" and the MXFP4 recipes, the sampler has the trainer's bits and keeps its weights packed."""

import pytest
import torch
from layers import Layer, pairs_for
from support import assert_same_bits, offsets_of, relative_error

from prime_kernels import (
    QuantizedExperts,
    backend,
    grouped_experts,
    linear,
    quantize_experts,
    rmsnorm_quantize,
)
from prime_kernels.formats import NVFP4, SHUFFLED_NVFP4

each_recipe = pytest.mark.parametrize("recipe", ["nvfp4_a8", "mxfp4_a8", "mxfp4_a16"])
# Each of these picks another epilogue. Only a gated width that is a multiple of 128 is quantized in the GEMM.
EPILOGUES = {
    "plain": (96, "swiglu", False, False),
    "biased": (96, "swiglu_clamped", True, False),
    "quantizing": (256, "swiglu", False, False),
    "quantizing-biased": (128, "swiglu_clamped", True, False),
    "lora": (128, "swiglu", False, True),
    "lora-biased": (96, "geglu", True, True),
    "ungated": (128, "gelu", True, False),
}
each_epilogue = pytest.mark.parametrize(
    ("inner", "activation", "biased", "has_lora"), EPILOGUES.values(), ids=EPILOGUES
)


@each_recipe
@each_epilogue
@pytest.mark.parametrize("exact", [False, True])
def test_a_token_has_the_trainers_bits(device, each_tile, exact, inner, activation, biased, has_lora, recipe):
    layer = Layer.random(device, 500, 4, 2, 160, inner, activation, biased)
    options = {"recipe": recipe, "exact": exact} | (pairs_for(layer) if has_lora else {})
    want, *gradients = layer.step(**options)
    # Four-bit weights move the output by about a fifth, and a misread layout by all of it.
    assert relative_error(want, layer.forward(**options | {"recipe": "bf16"})) < 0.3
    sampler = layer.frozen(recipe, forward_only=True)
    for _ in each_tile():
        got, *others = layer.step(**options)
        assert_same_bits([got, sampler.step(**options)[0]], [want, want])
        assert all(error < 0.02 for error in map(relative_error, others, gradients))
        for kept in (slice(7, 8), slice(3, 12), slice(100, 200), slice(None)):
            assert_same_bits(sampler.of_tokens(kept).forward(**options), want[kept])
        assert_same_bits(layer.forward(**options), want)


@each_recipe
@each_epilogue
def test_a_sorted_row_has_its_tokens_bits(device, each_tile, inner, activation, biased, has_lora, recipe):
    sizes = [3, 0, 270, 70]
    layer = Layer.random(device, sum(sizes), 4, 1, 160, inner, activation, biased)
    ids = torch.arange(4).repeat_interleave(torch.tensor(sizes))[:, None].to(device)
    layer = layer.but(topk_ids=ids, topk_weights=torch.ones_like(layer.topk_weights))
    options = {"recipe": recipe} | (pairs_for(layer) if has_lora else {})
    want, sampler = layer.forward(**options), layer.frozen(recipe)
    assert want.any()

    def sorted_rows(x, gate_up, down, topk_ids, topk_weights, **others):
        return grouped_experts(x, gate_up, down, offsets_of(sizes).to(device), **others)

    trainer = layer.but(**{name: leaf.clone().requires_grad_() for name, leaf in layer.leaves().items()})
    for _ in each_tile():
        assert_same_bits([case.forward(sorted_rows, **options) for case in (trainer, sampler)], [want, want])


def shuffled(experts):
    return QuantizedExperts(SHUFFLED_NVFP4.convert(experts.packed))


@pytest.mark.parametrize("tokens", [1, 150])
def test_shuffled_weights_give_nvfp4_a8_the_same_bits(device, tokens):
    layer = Layer.random(device, tokens, biased=True).frozen("nvfp4_a8")
    want = layer.step(recipe="nvfp4_a8")
    for names in (["gate_up"], ["down"], ["gate_up", "down"]):
        other = layer.but(**{name: shuffled(getattr(layer, name)) for name in names})
        assert_same_bits(other.forward(recipe="nvfp4_a8"), want[0])
        for cache in (None, {}):
            assert_same_bits(other.step(recipe="nvfp4_a8", weight_cache=cache), want)
    weight = quantize_experts(torch.randn(1, 72, 160, device=device).bfloat16(), "nvfp4_a8")
    assert_same_bits(*(linear(layer.x, form, recipe="nvfp4_a8") for form in (shuffled(weight), weight)))


def test_forward_only_weights_stay_in_the_layout_that_nvfp4_a8_reads(device):
    weight = torch.randn(2, 8, 32).bfloat16()
    assert quantize_experts(weight.to(device), "nvfp4_a8", forward_only=True).format is NVFP4
    model = torch.nn.Sequential(quantize_experts(weight, "nvfp4_a8", forward_only=True))
    assert model.to(device)[0].format is NVFP4


@pytest.mark.parametrize("recipe", ["nvfp4_a8", "mxfp4_a8"])
def test_the_norms_rows_are_refused(device, recipe):
    """Hopper's kernels for four-bit weights need every span rebased, which the norm does not promise."""
    x = torch.randn(8, 64, device=device).bfloat16()
    with pytest.raises(ValueError, match=f"recipe must be 'mxfp8', .* but got '{recipe}'"):
        linear(rmsnorm_quantize(x, x[0], recipe="mxfp8")[0], x, recipe=recipe)
    with pytest.raises(ValueError, match="recipe must be one of"):
        rmsnorm_quantize(x, x[0], recipe=recipe)


@each_recipe
@pytest.mark.parametrize("tokens", [1, 64, 2048])
def test_a_rollout_makes_no_wider_copy_of_the_weights(gpu, each_tile, tokens, recipe):
    experts, width = 128, 1024
    gate_up, down = (
        quantize_experts(torch.randn(experts, rows, width, device=gpu, dtype=torch.bfloat16), recipe)
        for rows in (2 * width, width)
    )
    ids = torch.randint(experts, (tokens, 2), device=gpu)
    layer = Layer.random(gpu, tokens, 1, 2, width, 32).but(gate_up=gate_up, down=down, topk_ids=ids)
    for tile in each_tile():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layer.forward(recipe=recipe)
        # A copy of `down`, the smaller weight, would take half a byte for each value even in four bits.
        assert torch.cuda.max_memory_allocated() - before < experts * width * width // 2, (backend(gpu), tile)
