"""The MXFP4 quantizer, against torchao's bytes and against FP64."""

import copy
import io

import pytest
import torch
from reference import decode_mxfp4, quantize_mxfp4, swizzle_weights
from support import assert_same_bits, each_view, load_vectors, relative_error, wild_values

from prime_kernels import QuantizedExperts, Recipe, quantize_experts
from prime_kernels.formats import BF16, MXFP4, QuantizedTensor


def quantize(weight):
    return quantize_experts(weight, "mxfp4_a16")


def assert_has_bytes(quantized, codes, scales):
    """The scales' padding must be zero."""
    assert_same_bits(quantized.parts, (codes, swizzle_weights(scales)))


@pytest.mark.parametrize("case", ["gauss", "ties", "zeros", "range"])
def test_torchaos_bytes(device, case):
    vectors = load_vectors("mxfp4")
    x, codes, scales, values = (vectors[f"{case}.{key}"][None] for key in ("x", "codes", "scales", "dequant"))
    x = x.view(torch.bfloat16)
    quantized = quantize(x.to(device))
    assert_has_bytes(quantized.packed, codes, scales)
    assert_same_bits(quantized.dequantize(), values)
    assert_same_bits(quantize_mxfp4(x), (codes, scales))


@pytest.mark.parametrize("shape", [(1, 8, 32), (3, 136, 160), (2, 264, 1056), (40, 24, 96)], ids=str)
def test_any_values_against_fp64(device, shape):
    weight = wild_values(shape[0] * shape[1], shape[2]).view(shape)
    codes, scales = quantize_mxfp4(weight)
    quantized = quantize(weight.to(device))
    assert_has_bytes(quantized.packed, codes, scales)
    assert_same_bits(quantized.dequantize(), decode_mxfp4(codes, scales).bfloat16())


def test_every_amax_gets_the_least_scale_that_fits(device):
    amax = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    weight = (amax[:, None].double() * torch.linspace(-1, 0.9, 32)).bfloat16().view(1, -1, 128)
    assert_has_bytes(quantize(weight.to(device)).packed, *quantize_mxfp4(weight))


def test_the_error_of_gaussian_weights(device):
    weight = torch.randn(2, 128, 512, device=device).bfloat16()
    assert relative_error(quantize(weight).dequantize(), weight) == pytest.approx(0.115, rel=0.03)


@pytest.mark.parametrize("recipe", ["mxfp4_a16", "mxfp4_a8"])
def test_no_option_changes_the_bytes(device, recipe):
    weight = torch.randn(2, 40, 96, device=device).bfloat16()
    options = {"four_over_six": True, "scale_search": True, "forward_only": True}
    quantized = quantize_experts(weight, recipe, amax=weight.new_full((2,), 100), **options)
    assert_has_bytes(quantized.packed, *quantize_mxfp4(weight))


@each_view
def test_the_weight_may_be_any_view(device, view):
    weight = torch.randn(3, 40, 96, device=device).bfloat16()
    assert_has_bytes(quantize(view(weight)).packed, *quantize_mxfp4(weight))


@pytest.mark.parametrize("rows", [8, 72, 128, 200])
def test_gate_and_up_halves_give_the_bytes_of_the_whole(device, rows):
    gate, up = (torch.randn(3, rows, 160, device=device).bfloat16() * size for size in (1, 100))
    quantized = MXFP4.quantize_weight(QuantizedTensor(BF16, gate, up=up), Recipe("mxfp4_a8"))
    assert_has_bytes(quantized, *quantize_mxfp4(torch.cat([gate, up], 1)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_or_inf_spoils_its_own_block_alone(device, value, zeroed_memory):
    weight = torch.randn(2, 40, 96).bfloat16()
    codes, scales = quantize_mxfp4(weight)
    for row in range(32):
        weight[1, row, 32 + row] = value
    codes[1, :32, 16:32], scales[1, :32, 1] = 0, 255
    quantized = quantize(weight.to(device))
    assert_has_bytes(quantized.packed, codes, scales)
    want = decode_mxfp4(codes, scales).bfloat16()
    torch.testing.assert_close(quantized.dequantize().cpu(), want, rtol=0, atol=0, equal_nan=True)


def test_quantizing_stored_values_again_changes_none(device):
    """Under a scale byte below 4, a block may be small enough to flush. Above 252, BF16 may overflow."""
    codes = torch.randint(256, (2, 249, 16, 16), dtype=torch.uint8)
    # The masks give blocks whose largest code is below 6, and so whose scale is not the quantizer's.
    codes &= torch.tensor([0xFF, 0xEE, 0xDD, 0xCC, 0xBB, 0xAA, 0x99, 0x88] * 2).byte()[:, None]
    codes, scales = codes.view(2, -1, 32), torch.arange(4, 253).byte().repeat_interleave(16).repeat(2, 1)
    scales = scales.view(2, -1, 2)
    stored = QuantizedTensor(MXFP4, codes, swizzle_weights(scales).view(MXFP4.scale_dtype))
    values = QuantizedExperts(stored.to(device)).dequantize()
    assert torch.equal(values.cpu().double(), decode_mxfp4(codes, scales))
    assert_same_bits(quantize(values).dequantize(), values)


def test_weights_survive_saving_and_copying(device):
    weight, other = torch.randn(2, 3, 40, 96, device=device).bfloat16()
    experts, loaded, file = quantize(weight), quantize(other), io.BytesIO()
    assert list(experts.state_dict()) == ["codes", "block_scales"]
    torch.save([experts, experts.packed, experts.state_dict()], file)
    file.seek(0)
    module, packed, state = torch.load(file, weights_only=True)
    loaded.load_state_dict(state)
    cast = torch.nn.Sequential(copy.deepcopy(experts)).half()[0]
    for got in (module.packed, packed, loaded.packed, cast.packed, experts.to("cpu").packed):
        assert got.format is MXFP4 and got.block_scales.dtype == torch.float8_e8m0fnu
        assert_has_bytes(got, *quantize_mxfp4(weight))


def test_a_state_in_another_format_is_refused(device):
    weight = torch.randn(3, 40, 64, device=device).bfloat16()
    experts = quantize(weight)
    with pytest.raises(RuntimeError, match="block_scales must"):
        experts.load_state_dict(quantize_experts(weight * 3, "nvfp4").state_dict(), strict=False)
    assert_has_bytes(experts.packed, *quantize_mxfp4(weight))
