"""The quantizers against the installed FlashInfer itself, on the GPUs that it quantizes on.

Run again with FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1 to check its exact mode.
"""

import os

import pytest
import torch
from support import assert_same_bits, bits, offsets_of

from prime_kernels import FourOverSix, nvfp4_moe

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (10, 0):
    pytest.skip("FlashInfer's NVFP4 quantizers need a Blackwell GPU", allow_module_level=True)
flashinfer = pytest.importorskip("flashinfer", "0.7.8", reason="needs flashinfer-python 0.7.8 or later")

EXACT = os.environ.get("FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH") == "1"
ARITHMETIC = "flashinfer-exact" if EXACT else "flashinfer"

SETTINGS = [FourOverSix(bound, error) for bound in (448, 256) for error in ("mae", "mse")]

pytestmark = [
    pytest.mark.parametrize("four_over_six", [False, *SETTINGS], ids=str),
    pytest.mark.parametrize("shape", [(128, 64), (256, 2048), (1024, 7168)]),
]


def heavy_tailed(shape):
    return (torch.randn(shape) * torch.randn(shape).exp() * torch.randn(shape[0], 1).exp()).bfloat16().cuda()


def limit(four_over_six):
    return 6.0 * (four_over_six.bound if four_over_six else 448)


def theirs(values, global_factor, four_over_six, **options):
    config = None
    if four_over_six:
        bound, error = four_over_six
        config = flashinfer.quantization.NVFP44Over6Config(e4m3_max=bound, err_mode=error.upper())
    parts = flashinfer.nvfp4_quantize(values, global_factor, nvfp4_4over6=config, **options)
    return [bits(part).flatten() for part in parts]


def ours(quantize, tensors, four_over_six):
    """On the CPU, for the settings that only it has."""
    device = "cpu" if four_over_six in SETTINGS[1:] else "cuda"
    return quantize(
        *(tensor.to(device) for tensor in tensors), four_over_six=four_over_six, arithmetic=ARITHMETIC
    )


def test_activations(shape, four_over_six):
    matrix, factor = heavy_tailed(shape), torch.tensor([1 / limit(four_over_six)]).cuda()
    want = theirs(matrix, factor, four_over_six, per_token_activation=True)
    got = ours(nvfp4_moe.quantize_activations, (matrix, offsets_of([len(matrix)])), four_over_six)
    parts = got.data, got.block_scales[: len(matrix)], got.global_scales
    assert_same_bits([bits(part).flatten() for part in parts], want)


def test_weights(shape, four_over_six):
    weight = heavy_tailed(shape)
    # Tensor by tensor: torch would turn `2688 / tensor` into a reciprocal and a product.
    encode = torch.tensor([limit(four_over_six)]).cuda() / weight.abs().max().float()
    got = ours(nvfp4_moe.quantize_weights, (weight[None].mT,), four_over_six)
    parts = got.data, got.block_scales
    assert_same_bits([bits(part).flatten() for part in parts], theirs(weight, encode, four_over_six))
