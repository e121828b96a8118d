"""The quantizers against the installed FlashInfer itself, on the GPUs that it quantizes on.

Run again with FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1 to check its exact mode.
"""

import os

import pytest
import torch
from support import assert_same_bits, bits, offsets_of, ops

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (10, 0):
    pytest.skip("FlashInfer's NVFP4 quantizers need a Blackwell GPU", allow_module_level=True)
flashinfer = pytest.importorskip("flashinfer", "0.7.8", reason="needs flashinfer-python 0.7.8 or later")

EXACT = os.environ.get("FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH") == "1"
ARITHMETIC = "flashinfer-exact" if EXACT else "flashinfer"

pytestmark = [
    pytest.mark.parametrize("four_over_six", [False, True]),
    pytest.mark.parametrize("shape", [(128, 64), (256, 2048), (1024, 7168)]),
]


def heavy_tailed(shape):
    return (torch.randn(shape) * torch.randn(shape).exp() * torch.randn(shape[0], 1).exp()).bfloat16().cuda()


def theirs(values, global_factor, four_over_six, **options):
    config = flashinfer.quantization.NVFP44Over6Config() if four_over_six else None
    parts = flashinfer.nvfp4_quantize(values, global_factor, nvfp4_4over6=config, **options)
    return [bits(part).flatten() for part in parts]


def test_activations(shape, four_over_six):
    matrix = heavy_tailed(shape)
    want = theirs(matrix, torch.tensor([1 / 2688]).cuda(), four_over_six, per_token_activation=True)
    offsets = offsets_of([len(matrix)]).cuda()
    codes, scales, global_scales = ops.quantize_nvfp4_activations(matrix, offsets, four_over_six, ARITHMETIC)
    assert_same_bits([codes.flatten(), scales[: len(matrix)].flatten(), global_scales], want)


def test_weights(shape, four_over_six):
    weight = heavy_tailed(shape)
    # Tensor by tensor: torch would turn `2688 / tensor` into a reciprocal and a product.
    encode = torch.tensor([2688.0]).cuda() / weight.abs().max().float()
    codes, scales, _ = ops.quantize_nvfp4_weights(weight[None], four_over_six, ARITHMETIC)
    assert_same_bits([codes.flatten(), scales.flatten()], theirs(weight, encode, four_over_six))
