"""Quantized tensors in files."""

import copy
import io

import pytest
import torch
from reference import grouped_product
from support import STORED, Problem, assert_same_bits, relative_error

from prime_kernels import moe, mxfp8_moe, nvfp4_moe, quantize_experts


def test_quantized_tensors_survive_saving_and_moving(device):
    problem = Problem.random(device)
    tensors = [module.quantize_weights(problem.weight) for module in (mxfp8_moe, nvfp4_moe)]
    tensors.append(nvfp4_moe.quantize_activations(problem.matrix, problem.offsets))
    file = io.BytesIO()
    torch.save([tensor.to("cpu") for tensor in tensors], file)
    file.seek(0)
    loaded = [tensor.to(device) for tensor in torch.load(file, weights_only=True)]
    for got, want in zip([*loaded, loaded[0].transposed], [*tensors, tensors[0].transposed], strict=True):
        assert_same_bits(got.dequantize(), want.dequantize())


@pytest.mark.parametrize("release", ["0.1.0"])
def test_what_a_release_saved_still_opens(device, release):
    """The BF16 operands beside them hold only values that both formats keep exactly."""
    saved = torch.load(STORED / f"{release}.pt", map_location=device, weights_only=True)
    matrix, weight, offsets = saved["matrix"], saved["weight"], saved["offsets"]
    assert_same_bits(saved["nvfp4_activations"].dequantize(), matrix)
    assert_same_bits(saved["mxfp8_weights"].transposed.dequantize().mT, weight)
    want = grouped_product(matrix, weight, offsets)
    for module, name in ((nvfp4_moe, "nvfp4_weights"), (mxfp8_moe, "mxfp8_weights")):
        assert_same_bits(saved[name].dequantize(), weight)
        assert relative_error(module.grouped_gemm(matrix, saved[name], offsets), want) < 3e-3


@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4"])
def test_saved_experts_still_open(device, recipe):
    saved = torch.load(STORED / "0.1.0-experts.pt", map_location=device, weights_only=True)
    weight, experts = saved["weight"], saved[recipe]
    assert_same_bits(experts.dequantize(), weight)
    ids = torch.tensor([[0], [1]], device=device)
    got, want = (
        moe(weight[0, :2], both, both, ids, ids + 0.5, recipe=recipe, activation="relu2")
        for both in (experts, weight)
    )
    assert want.any()
    assert_same_bits(got, want)


@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4"])
def test_a_module_carries_its_experts(device, recipe):
    def module():
        weight = torch.randn(3, 40, 64).bfloat16()
        return torch.nn.ModuleDict(
            {"experts": quantize_experts(weight, recipe), "gate": torch.nn.Linear(2, 2)}
        )

    saved, loaded, file = module(), module(), io.BytesIO()
    if recipe == "nvfp4":
        saved.experts.global_scales = torch.rand(3, 40)
    want = saved.experts.dequantize()
    torch.save(copy.deepcopy(saved).to(device, torch.float16).state_dict(), file)
    file.seek(0)
    loaded.to(device).load_state_dict(torch.load(file, weights_only=True))
    assert loaded.experts.dequantize().device == device
    assert_same_bits(loaded.experts.dequantize(), want)
