"""A format's description, and the tensor type that carries it."""

import pytest
import torch
from support import Problem, assert_same_bits, relative_error

from prime_kernels import Recipe, quantize_experts
from prime_kernels.formats import BF16, FORMATS, NVFP4, QuantizedTensor
from prime_kernels.layers.gemm import Gemm

each_format = pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "nvfp4_a8", "mxfp4_a16"])


@pytest.mark.parametrize("name", ["mxfp8", "fp8_block", "nvfp4", "mxfp4_a16"])
def test_the_description_gives_the_quantizers_shapes_and_dtypes(device, name):
    weight = torch.randn(3, 136, 160, device=device).bfloat16()
    format, packed = FORMATS[Recipe(name).weight_format], quantize_experts(weight, name).packed
    described = format.empty(weight, format.weight_shapes(*weight.shape))
    assert [(part.shape, part.dtype) for part in packed.parts] == [
        (part.shape, part.dtype) for part in described
    ]
    assert packed.format is format and packed.shape == weight.shape and packed.data.dtype == format.element
    assert_same_bits(QuantizedTensor(format, *packed.parts).dequantize(), packed.dequantize())


def test_rows_with_global_scales_are_refused_by_weights_with_none(device):
    problem = Problem.random(device)
    rows = NVFP4.quantize_rows(problem.matrix, Recipe("nvfp4"), problem.offsets)
    with pytest.raises(ValueError, match="weight must have global scales"):
        Gemm(rows, quantize_experts(problem.weight.mT, "mxfp8").packed, problem.offsets).run()


@each_format
@pytest.mark.parametrize("options", [{}, {"four_over_six": True}, {"scale_search": True}], ids=str)
def test_a_shard_under_the_wholes_amax_has_the_wholes_values(device, name, options):
    weight = (
        torch.randn(3, 272, 192, device=device) * torch.rand(1, 272, 192, device=device).exp() ** 3
    ).bfloat16()
    whole, amax = quantize_experts(weight, name, **options).dequantize(), weight.abs().amax((1, 2))
    for axis in (1, 2):
        shards = [quantize_experts(shard, name, amax=amax, **options) for shard in weight.chunk(2, axis)]
        assert torch.equal(torch.cat([shard.dequantize() for shard in shards], axis), whole)


@pytest.mark.parametrize("name", ["mxfp8", "fp8_block"])
def test_grouped_fp8_rows_are_refused_and_not_misread(name):
    format, x = FORMATS[name], torch.randn(5, 128).bfloat16()
    whole, offsets = format.quantize_rows(x, Recipe(name)), torch.tensor([2, 5], dtype=torch.int32)
    assert relative_error(whole.dequantize(), x) < 0.05
    grouped = QuantizedTensor(format, *format.quantize_rows(x, Recipe(name), offsets).parts, offsets=offsets)
    with pytest.raises(ValueError, match="must be one group to be dequantized, but offsets makes 2"):
        grouped.dequantize()


def test_bf16_weights_in_two_halves_are_dequantized_whole():
    weight = torch.randn(2, 16, 32).bfloat16()
    gate, up = weight.chunk(2, 1)
    assert torch.equal(QuantizedTensor(BF16, gate, up=up).dequantize(), weight.mT)
