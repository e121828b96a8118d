"""`FourOverSix` and `scale_search`."""

import re

import pytest
import torch
from layers import Layer
from reference import search_nvfp4, swizzle_activations, swizzle_weights
from support import (
    ARITHMETICS,
    ROOT,
    Problem,
    assert_refused,
    assert_same_bits,
    bits,
    load_vectors,
    offsets_of,
    ops,
    relative_error,
    wild_values,
)

from prime_kernels import FourOverSix, dense, grouped_experts, moe, nvfp4_moe

GOLDEN = load_vectors("options_46")
FILES = sorted({key.split(".")[0] for key in GOLDEN})
SETTINGS = FourOverSix(448, "mse"), FourOverSix(256, "mae"), FourOverSix(256, "mse")
OPTIONS = {"four_over_six": SETTINGS[2]}, {"scale_search": True}
each_option = pytest.mark.parametrize("options", [*OPTIONS, OPTIONS[0] | OPTIONS[1]], ids=str)


def parts(quantized):
    return quantized.data, quantized.block_scales, quantized.global_scales


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("arithmetic", ARITHMETICS[:2])
@pytest.mark.parametrize("name", FILES)
def test_flashinfers_bytes(device, name, arithmetic, settings):
    key, vectors = f"{name}.{settings.error}{settings.bound}", load_vectors(name)
    want = {part: bits(GOLDEN[f"{key}.{part}"]) for part in ("codes", "scales", "global")}
    if arithmetic == "flashinfer-exact":
        want = {part: value ^ GOLDEN.get(f"{key}.nofast.{part}_xor", 0) for part, value in want.items()}
    values, options = (
        vectors["x"].view(torch.bfloat16).to(device),
        {"four_over_six": settings, "arithmetic": arithmetic},
    )
    if "offsets" in vectors:
        got = nvfp4_moe.quantize_activations(values, vectors["offsets"].to(device), **options)
        want["scales"] = swizzle_activations(want["scales"], vectors["offsets"])
    else:
        got = nvfp4_moe.quantize_weights(values.mT, **options)
        want["scales"] = swizzle_weights(want["scales"])
    assert_same_bits(parts(got), want.values())


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_gpu_gives_the_bytes_of_the_cpu(gpu, arithmetic):
    """A GPU estimates 4over6's errors. Sparse and coarse values make them tie, exactly or nearly."""
    values = torch.randn(4, 1024, 1056)
    values[1], values[2] = (values[1] - 1).relu().square(), (4 * values[2]).round()
    values *= torch.empty(4, 1024, 1).uniform_(-36, 36).exp2()
    values[3] = wild_values(1024, 1056)
    values[3, ::50, 7], values[3, ::70, 99], values[3, ::90, 32:48] = torch.inf, torch.nan, torch.nan
    matrix, offsets = values.bfloat16().flatten(0, 1), offsets_of([4096])

    def quantize(device):
        rows, options = matrix.to(device), {"arithmetic": arithmetic}
        weight = rows.view(-1, 8, 1056).mT
        results = [nvfp4_moe.quantize_weights(weight, scale_search=True, **options)]
        for settings in (True,) if arithmetic == "prime" else (True, *SETTINGS):
            options["four_over_six"] = settings
            results.append(nvfp4_moe.quantize_weights(weight, **options))
            results.append(nvfp4_moe.quantize_activations(rows, offsets.to(device), **options))
        return [part for result in results for part in parts(result)]

    assert_same_bits(quantize(gpu), quantize("cpu"))


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_the_default_settings_are_true(arithmetic):
    weight = wild_values(8, 32, 64)
    got, want = (
        parts(nvfp4_moe.quantize_weights(weight, four_over_six=setting, arithmetic=arithmetic))
        for setting in (FourOverSix(), True)
    )
    assert_same_bits(got, want)


def test_the_model_of_the_reciprocal_lists_every_operand_that_a_recipe_reaches():
    measured = load_vectors("rcp_approx")["delta"].int()
    source = (ROOT / "src/format/reciprocal.rs").read_text()
    listed = torch.zeros_like(measured)
    for ulps, text in zip(
        (1, -1), re.findall(r"const ONE_ULP_\w+: &\[u32\] = &\[(.*?)\]", source, re.S), strict=True
    ):
        listed[[int(mantissa, 16) for mantissa in re.findall(r"0x\w+", text)]] = ulps

    def rcp(x):
        x = x[(x >= 2.0**-126) & (x <= 2.0**126)]
        mantissas = x.view(torch.int32) & 0x7FFFFF
        assert torch.equal(listed[mantissas], measured[mantissas])
        return ((1 / x).view(torch.int32) + measured[mantissas]).view(torch.float32)

    largest = torch.arange(1, 0x7F80, dtype=torch.int16).view(torch.bfloat16).float()
    scales = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None]
    prime = largest / torch.tensor([2688.0])
    rcp(6 * prime)
    decodes = [prime, largest * (1 / torch.tensor([2688.0]))]
    for limit in torch.tensor([[2688.0], [1536.0]]):
        decodes += rcp(rcp(largest * (1 / limit))), rcp(limit / largest.clamp(min=1e-8))
    for decode in decodes:
        rcp(scales * decode)


@pytest.mark.parametrize("name", [*(name for name in FILES if name.startswith("wgt")), "wild"])
def test_the_search_is_that_of_the_numerics_page(device, name):
    weight = wild_values(300, 8, 96) if name == "wild" else load_vectors(name)["x"].view(torch.bfloat16)
    codes, scales, global_scales = search_nvfp4(weight)
    for arithmetic, four_over_six in zip(ARITHMETICS, (False, SETTINGS[2], True), strict=True):
        got = nvfp4_moe.quantize_weights(
            weight.to(device).mT, scale_search=True, arithmetic=arithmetic, four_over_six=four_over_six
        )
        assert_same_bits(parts(got), (codes, swizzle_weights(scales), global_scales))


@pytest.mark.parametrize("name", ["wgt_real", "wgt_gauss"])
def test_the_search_takes_a_quarter_off_the_squared_error(name):
    weight = load_vectors(name)["x"].view(torch.bfloat16).mT
    plain, searched = (
        relative_error(nvfp4_moe.quantize_weights(weight, scale_search=searches).dequantize(), weight)
        for searches in (False, True)
    )
    assert 0.7 < (searched / plain) ** 2 < 0.76


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_search_hides_no_value_that_is_not_finite(device, value):
    weight = torch.randn(2, 32, 8, device=device).bfloat16()
    weight[1, 5, 3] = value
    restored = nvfp4_moe.quantize_weights(weight, scale_search=True).dequantize()
    assert restored[0].isfinite().all() and not restored[1, 5, 3].isfinite()


@each_option
def test_a_gemm_multiplies_what_the_quantizers_give(device, options):
    problem = Problem.random(device)
    matrix, weight, offsets = problem.matrix, problem.weight, problem.offsets
    four_over_six = options.get("four_over_six", False)
    rows = nvfp4_moe.quantize_activations(matrix, offsets, four_over_six=four_over_six)
    codes, scales, global_scales = parts(nvfp4_moe.quantize_weights(weight, **options))
    want = ops.grouped_nvfp4_gemm(
        rows.data, codes.mT, rows.block_scales, scales, offsets, rows.global_scales, global_scales
    )
    at_hand = nvfp4_moe.quantize_expert_weight(weight.mT, **options)
    for given in ({}, {"weight_quantized": at_hand}, {"weight_cache": {}}):
        assert_same_bits(nvfp4_moe.grouped_gemm(matrix, weight, offs=offsets, **options, **given), want)
    assert not torch.equal(want, nvfp4_moe.grouped_gemm(matrix, weight, offs=offsets, four_over_six=True))


@each_option
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_a16"])
def test_every_layer_is_made_of_those_gemms(device, recipe, options):
    layer = Layer.random(device, tokens=20, experts=1, top_k=1, activation="relu2")
    layer, offsets = layer.but(topk_weights=torch.ones(20, 1, device=device)), offsets_of([20]).to(device)

    def gemm(rows, weight):
        return nvfp4_moe.grouped_gemm(rows, weight.mT, offs=offsets, weight_only=recipe != "nvfp4", **options)

    hidden = gemm(layer.x, layer.gate_up)
    want, settings = gemm(hidden.float().relu().square().bfloat16(), layer.down), options | {"recipe": recipe}
    assert_same_bits(
        [
            layer.forward(**settings),
            layer.step(**settings)[0],
            layer.step(**settings, weight_cache={})[0],
            layer.frozen(recipe, **options).forward(**settings),
            grouped_experts(layer.x, layer.gate_up, layer.down, offsets, activation="relu2", **settings),
        ],
        [want] * 5,
    )
    weights = layer.gate_up[0], dense.quantize_weight(layer.gate_up[0], recipe, **options)
    assert_same_bits([dense.linear(layer.x, weight, **settings) for weight in weights], [hidden] * 2)


def test_quantized_rows_follow_the_settings(device):
    x, weight = (torch.randn(rows, 64, device=device).bfloat16().requires_grad_() for rows in (9, 32))
    options = {"recipe": "nvfp4", "four_over_six": SETTINGS[2]}
    normed = dense.rmsnorm_quantize(x, x.new_ones(64), **options)[0]
    product = dense.linear(x, weight, quantize_output=True, **options)
    wholes = torch.rms_norm(x.float(), [64], eps=1e-6).bfloat16(), dense.linear(x, weight, **options)
    for rows, whole in zip((normed, product), wholes, strict=True):
        want = nvfp4_moe.quantize_activations(
            whole.detach(), offsets_of([9]).to(device), four_over_six=SETTINGS[2]
        )
        assert torch.equal(rows.dequantize(), want.dequantize())


def test_the_compiler_takes_them():
    layer, options = Layer.random("cpu", tokens=9), OPTIONS[0] | OPTIONS[1] | {"recipe": "nvfp4"}
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    for settings in SETTINGS[1:]:
        options["four_over_six"] = settings
        assert_same_bits(layer.step(compiled, **options), layer.step(**options))

    def block(x, weight):
        rows, _ = dense.rmsnorm_quantize(x, weight[0], four_over_six=FourOverSix(256, "mse"))
        return dense.linear(rows, weight, **options)

    arguments = layer.x.requires_grad_(), layer.gate_up[0]
    assert_same_bits(torch.compile(block, fullgraph=True, backend="aot_eager")(*arguments), block(*arguments))


def test_bad_settings_are_refused_by_name():
    arguments = Layer.random("cpu", tokens=3).arguments() | {"recipe": "nvfp4", "four_over_six": True}
    cases = [
        ({"four_over_six": (256, "mse")}, TypeError, "four_over_six must be a bool or a FourOverSix"),
        ({"four_over_six": FourOverSix(255)}, ValueError, "four_over_six.bound must be one of 448, 256"),
        ({"four_over_six": FourOverSix(error="rms")}, ValueError, "four_over_six.error must be one of"),
        ({"four_over_six": SETTINGS[0], "arithmetic": "prime"}, ValueError, "under arithmetic='prime'"),
        ({"scale_search": 1}, TypeError, "scale_search must be a bool"),
    ]
    assert_refused(moe, arguments, cases)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"four_over_six": True, "bound": 0}, "bound must be one of 448, 256"),
        ({"four_over_six": True, "error": "MSE"}, "error must be one of 'mae', 'mse'"),
        ({"bound": 256}, "unless four_over_six is True"),
        ({"four_over_six": True, "error": "mse", "arithmetic": "prime"}, "under arithmetic='prime'"),
    ],
)
def test_an_op_refuses_settings_that_it_would_not_use(options, message):
    with pytest.raises(ValueError, match=message):
        ops.quantize_nvfp4_weights(torch.ones(1, 8, 32).bfloat16(), **options)
