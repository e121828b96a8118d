"""The products of "nvfp4_a8", "mxfp4_a16" and "mxfp4_a8", on weights of arbitrary bytes, against FP64."""

from dataclasses import dataclass

import pytest
import torch
from reference import (
    decode_mxfp4,
    decode_nvfp4,
    grouped_product,
    pack_e2m1,
    round_for_fp8,
    round_to_mxfp8,
    search_nvfp4,
    swizzle_weights,
)
from support import (
    RAGGED,
    assert_mxfp8_product,
    assert_same_bits,
    offsets_of,
    ops,
    random_shape,
    relative_error,
    wild_values,
)

from prime_kernels import QuantizedExperts, Recipe, linear, quantize_experts
from prime_kernels.formats import FORMATS, QuantizedTensor
from prime_kernels.layers.grouped_gemm import Names, grouped_gemm

CASES = [
    ("nvfp4_a8", False),
    ("nvfp4_a8", True),
    ("mxfp4_a8", False),
    ("mxfp4_a8", True),
    ("mxfp4_a16", False),
]
each_case = pytest.mark.parametrize(
    "recipe",
    [Recipe(name, exact=exact) for name, exact in CASES],
    ids=[name + "-exact" * exact for name, exact in CASES],
)
NAN_BYTE = 0xFF


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


@dataclass
class Weights:
    """Packed codes and row-major scale bytes, on the CPU. MXFP4 has no global scales."""

    recipe: Recipe
    codes: torch.Tensor
    scales: torch.Tensor
    global_scales: torch.Tensor | None = None

    @classmethod
    def random(cls, recipe, experts, columns, k):
        codes = random_bytes(0, 256, experts, columns, k // 2)
        if recipe.weight_format == "mxfp4":
            return cls(recipe, codes, random_bytes(118, 123, experts, columns, k // 32))
        scales = random_bytes(0x58, 0x7F, experts, columns, k // 16)
        return cls(recipe, codes, scales, (1 + torch.rand(experts, columns)) / 2688)

    def values(self):
        """What the recipe multiplies, as FP64 `[E, N, K]`."""
        if self.global_scales is None:
            return decode_mxfp4(self.codes, self.scales)
        factors = self.global_scales.view(len(self.codes), -1, 1)
        return round_for_fp8(decode_nvfp4(self.codes, self.scales)).double() * factors

    def packed(self, device):
        """Every byte of the scales' padding is NaN."""
        format = FORMATS[self.recipe.weight_format]
        scales = swizzle_weights(self.scales, NAN_BYTE).view(format.scale_dtype)
        return QuantizedTensor(format, self.codes, scales, self.global_scales).to(device)

    def multiply(self, x, offsets, device):
        names, packed = Names("x", "weight", "offsets"), self.packed(device)
        return grouped_gemm(names, self.recipe, x.to(device), packed, None, offsets.to(device), None)

    def assert_multiplies(self, x, offsets, device, each_tile):
        rows = round_to_mxfp8(x, 1) if self.recipe.expands_weights else x
        first, *others = [self.multiply(x, offsets, device) for _ in each_tile()]
        want = grouped_product(rows, self.values().mT, offsets)
        assert_mxfp8_product(first, want, exact=self.recipe.exact or not self.recipe.expands_weights)
        assert_same_bits(others, [first] * len(others))

    def assert_each_value_is_read(self, device, each_tile):
        """A row of the identity reads one column of the weights, with no sum to hide a wrong value."""
        experts, _, k = (values := self.values()).shape
        x, offsets = torch.eye(k).bfloat16().repeat(experts, 1), offsets_of([k] * experts)
        want = values.mT.flatten(0, 1)
        assert torch.equal(want.bfloat16().double(), want)
        for tile in each_tile():
            wrong = (self.multiply(x, offsets, device).cpu() != want).nonzero()
            assert len(wrong) == 0, f"under {tile!r}, {len(wrong)} are wrong, first at {wrong[0].tolist()}"


def random_rows(rows, k):
    return (torch.randn(rows, k) * torch.randn(rows, 1).exp()).bfloat16()


def every_code(experts, columns, k):
    """Each run of 16 values has the 16 codes in an order of its own."""
    return pack_e2m1(torch.rand(experts, columns, k // 16, 16).argsort(-1).flatten(2).byte())


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("sign", [0, 0x80], ids=["positive", "negative"])
@pytest.mark.parametrize("k", [32, 416])
def test_nvfp4_a8_multiplies_every_code_under_every_scale_rounded(device, each_tile, k, sign, exact):
    scales = (torch.randperm(2 * 136 * k // 16) % 0x7F).byte().view(2, 136, -1) | sign
    global_scales = torch.randint(-20, 5, (2, 136)).exp2()
    weights = Weights(Recipe("nvfp4_a8", exact=exact), every_code(2, 136, k), scales, global_scales)
    unrounded = decode_nvfp4(weights.codes, scales, global_scales)
    assert (weights.values() != unrounded).double().mean() > 0.2
    weights.assert_each_value_is_read(device, each_tile)


@pytest.mark.parametrize("recipe", [Recipe("mxfp4_a8"), Recipe("mxfp4_a8", exact=True), Recipe("mxfp4_a16")])
@pytest.mark.parametrize("k", [32, 416])
def test_mxfp4_multiplies_every_code_exactly_down_to_14_binades_below_its_span(device, each_tile, k, recipe):
    tops = random_bytes(40, 220, 2, 136, 4).repeat_interleave(4, -1)[..., : k // 32]
    scales = tops - random_bytes(0, 15, *tops.shape) * (torch.rand(tops.shape) < 0.7)
    Weights(recipe, every_code(2, 136, k), scales).assert_each_value_is_read(device, each_tile)


@each_case
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(device, each_tile, seed, recipe):
    sizes, k, columns = random_shape(seed)
    x, weights = random_rows(sum(sizes) + seed % 2 * 70, k), Weights.random(recipe, len(sizes), columns, k)
    weights.assert_multiplies(x, offsets_of(sizes), device, each_tile)


@each_case
@pytest.mark.parametrize(
    ("sizes", "k", "columns"),
    [
        ([1], 32, 8),
        ([3, 0, 5], 96, 72),
        (RAGGED, 288, 136),
        ([1, *range(15, 300, 16), 256, 0, 257, 513], 160, 72),
        ([200, 40], 7168, 136),
        ([0, 3, 17, 0, 1, 9, 0] * 70, 160, 136),
        ([3000, 2, 1300], 384, 520),
    ],
    ids=["smallest", "few rows", "ragged", "every width", "long sums", "many groups", "many tiles"],
)
def test_chosen_shapes(device, each_tile, sizes, k, columns, recipe):
    weights = Weights.random(recipe, len(sizes), columns, k)
    weights.assert_multiplies(random_rows(sum(sizes), k), offsets_of(sizes), device, each_tile)


@pytest.mark.parametrize("exact", [False, True])
def test_nvfp4_a8_with_one_global_scale_for_each_expert(device, each_tile, exact):
    weights = Weights.random(Recipe("nvfp4_a8", exact=exact), len(RAGGED), 136, 160)
    weights.global_scales = torch.randn(len(RAGGED)).exp() / 2688
    weights.assert_multiplies(random_rows(sum(RAGGED), 160), offsets_of(RAGGED), device, each_tile)


@pytest.mark.parametrize("recipe", [Recipe("mxfp4_a8"), Recipe("mxfp4_a8", exact=True), Recipe("mxfp4_a16")])
def test_mxfp4_spans_of_very_different_size_all_count(device, each_tile, recipe):
    weights, shifts = Weights.random(recipe, 2, 136, 544), torch.tensor([0, -60, 50, -15, 30])
    weights.scales = (weights.scales + shifts.repeat_interleave(4)[:17]).byte()
    x = random_rows(300, 544) * (-shifts).exp2().repeat_interleave(128)[:544].bfloat16()
    weights.assert_multiplies(x, offsets_of([20, 280]), device, each_tile)


@each_case
def test_outliers_and_rows_of_every_size(device, each_tile, recipe):
    x = random_rows(300, 416) * torch.randint(-60, 60, (300, 1)).exp2().bfloat16()
    x[torch.rand(x.shape) < 0.005] *= 3000
    x[5], x[6, :128], x[7, 32:64] = 0, 0, 0
    Weights.random(recipe, 2, 264, 416).assert_multiplies(x, offsets_of([20, 280]), device, each_tile)


@each_case
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_or_inf_in_x_spoils_its_row_alone(device, each_tile, value, recipe, zeroed_memory):
    weights, offsets = Weights.random(recipe, 2, 136, 416), offsets_of([20, 280])
    x, is_spoiled = random_rows(300, 416), torch.arange(300) % 23 == 0
    want = weights.multiply(x, offsets, device).cpu()
    # Each of the 13 blocks of a row has its turn.
    x[is_spoiled, torch.arange(14) * 31 + 5] = value
    for _ in each_tile():
        got = weights.multiply(x, offsets, device).cpu()
        assert want.isfinite().all() and not got[is_spoiled].isfinite().any()
        assert_same_bits(got[~is_spoiled], want[~is_spoiled])


@each_case
def test_a_nan_scale_spoils_its_column_alone(device, each_tile, recipe, zeroed_memory):
    weights, offsets = Weights.random(recipe, 2, 136, 416), offsets_of([20, 280])
    x, blocks = random_rows(300, 416), torch.arange(weights.scales.shape[2])
    want = weights.multiply(x, offsets, device).cpu()
    weights.scales[1, 5 * blocks, blocks] = NAN_BYTE
    is_spoiled = torch.zeros(300, 136, dtype=torch.bool)
    is_spoiled[20:, 5 * blocks] = True
    for _ in each_tile():
        got = weights.multiply(x, offsets, device).cpu()
        assert torch.equal(~got.isfinite(), is_spoiled)
        assert_same_bits(got[~is_spoiled], want[~is_spoiled])


@each_case
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_or_inf_in_a_trained_weight_reaches_the_output(device, each_tile, value, recipe, zeroed_memory):
    x, weight = random_rows(40, 160).to(device), torch.randn(72, 160, device=device).bfloat16()
    weight[9, 133] = value
    for _ in each_tile():
        assert not linear(x, weight, recipe=recipe)[:, 9].isfinite().any()


@each_case
@pytest.mark.parametrize("rows", [1, 20, 300])
def test_a_dense_layer_has_the_grouped_product_and_may_split_it(device, each_tile, rows, recipe):
    weights, x = Weights.random(recipe, 1, 136, 4128), random_rows(rows, 4128)
    want, frozen = weights.multiply(x, offsets_of([rows]), device), QuantizedExperts(weights.packed(device))
    exact = (round_to_mxfp8(x, 1) if recipe.expands_weights else x.double()) @ weights.values()[0].T
    for _ in each_tile():
        assert_same_bits(linear(x.to(device), frozen, recipe=recipe), want)
        assert (
            relative_error(linear(x.to(device), frozen, recipe=recipe, batch_invariant=False), exact) < 3e-3
        )


@pytest.mark.parametrize("name", ["nvfp4_a8", "mxfp4_a8"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("k", "columns"), [(160, 136), (416, 296)])
def test_the_input_gradient_starts_from_the_multiplied_values(device, each_tile, k, columns, exact, name):
    weights = Weights.random(Recipe(name, exact=exact), len(RAGGED), columns, k)
    x, offsets = random_rows(sum(RAGGED), k).requires_grad_(), offsets_of(RAGGED)
    gradient = random_rows(len(x), columns)
    if weights.global_scales is not None:
        # With powers of two, the multiplied values are exact in BF16.
        weights.global_scales = torch.randint(-12, -10, (len(RAGGED), columns)).exp2()
    want = grouped_product(round_to_mxfp8(gradient, 1), round_to_mxfp8(weights.values(), 1), offsets)
    for _ in each_tile():
        (got,) = torch.autograd.grad(weights.multiply(x, offsets, device), x, gradient.to(device))
        assert_mxfp8_product(got.to(device), want, exact)


@pytest.mark.parametrize("kind", ["gaussian", "wild"])
def test_the_search_for_fp8_has_the_references_bytes(device, kind):
    weight = torch.randn(3, 136, 160).bfloat16()
    if kind == "wild":
        weight = wild_values(3, 136, 160).clamp(-1e30, 1e30)
    weight[1, 3, 16:48] = 0
    codes, scales, global_scales = search_nvfp4(weight, for_fp8=True)
    want, weight = (codes, swizzle_weights(scales), global_scales), weight.to(device)
    assert_same_bits(quantize_experts(weight, "nvfp4_a8", scale_search=True).packed.parts, want)
    assert_same_bits(ops.quantize_nvfp4_weights(weight, scale_search=True, for_fp8=True), want)
    assert_same_bits(ops.quantize_nvfp4_weights(weight, for_fp8=True), ops.quantize_nvfp4_weights(weight))


def test_the_search_for_fp8_has_the_least_error_of_the_multiplied_values(device):
    weight, identity = (
        torch.randn(512, 256, device=device).bfloat16(),
        torch.eye(256, device=device).bfloat16(),
    )

    def error(recipe, **options):
        frozen = quantize_experts(weight[None], recipe, **options)
        return relative_error(linear(identity, frozen, recipe="nvfp4_a8").T, weight)

    assert error("nvfp4_a8", scale_search=True) < 0.995 * error("nvfp4", scale_search=True)
    assert error("nvfp4", scale_search=True) < 0.95 * error("nvfp4_a8")
