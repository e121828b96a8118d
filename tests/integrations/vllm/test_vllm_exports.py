"""Tests that vLLM's own methods load our exports.

Those methods have no kernels for the CPU, so the tests compare the values that were loaded.
"""

import importlib.util

import pytest
import torch
from checkpoints import decode_mxfp4
from reference import decode_nvfp4

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import HAS_DEEPSEEK_V4, Sampler  # isort: skip
import vllm
from models import experts_of, save_as_deepseek_v4, stored_tensors, tiny
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_mxfp4 import (  # noqa: E501
    CompressedTensorsW4A4Mxfp4MoEMethod,
)

from prime_kernels.transformers import freeze_experts, load_model, quantize_model

METHODS = {"nvfp4_a16": modelopt.ModelOptNvFp4FusedMoE, "mxfp8": modelopt.ModelOptMxFp8FusedMoE}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    for name in ("select_nvfp4_moe_backend", "select_mxfp8_moe_backend"):
        monkeypatch.setattr(modelopt, name, lambda *_, **__: (None, None))
    for method in (*METHODS.values(), UnquantizedFusedMoEMethod):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda self, layer: None)


def values_in(layer, name):
    """Decodes one of vLLM's weights, as its kernels are to read it."""
    codes, scales = getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_weight_scale").view(torch.uint8)
    if codes.dtype != torch.uint8:
        return codes.float() * (scales.float() - 127).exp2().repeat_interleave(32, 2)
    # vLLM takes the gate's global scale for both halves.
    factors = getattr(layer, f"{name}_weight_scale_2").view(len(codes), -1)[:, :1, None]
    return torch.stack([*map(decode_nvfp4, codes, scales)]) * factors


def assert_holds(folder, model, recipes):
    if model.config.model_type == "granitemoe" and vllm.__version__.startswith("0.26."):
        pytest.skip("this vLLM's Granite reads no tensors of single experts")
    loaded = Sampler(folder, None).model
    layers = [module.experts.routed_experts for module in loaded.modules() if hasattr(module, "experts")]
    for index, (layer, recipe) in enumerate(zip(layers, recipes, strict=True)):
        assert isinstance(layer.quant_method, METHODS.get(recipe, UnquantizedFusedMoEMethod))
        # Otherwise vLLM would scale the activations by numbers that the export does not have.
        assert recipe != "nvfp4_a16" or layer.quant_method.use_a16
        for name, weight in zip(("w13", "w2"), experts_of(model, index).parameters(), strict=True):
            got = getattr(layer, f"{name}_weight") if recipe == "bf16" else values_in(layer, name)
            assert got.any() and torch.equal(got.bfloat16(), weight.dequantize())
    dense = [module for module in loaded.modules() if isinstance(module, LinearBase)]
    assert {type(module.quant_method) for module in dense} == {UnquantizedLinearMethod}
    key = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(loaded.get_parameter(key), stored_tensors(folder)[key])


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "glm4_moe", "granitemoe"])
@pytest.mark.parametrize("recipe", METHODS)
def test_stock_vllm_loads_what_save_pretrained_writes(tmp_path, kind, recipe):
    freeze_experts(model := tiny(kind), recipe)
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, model, [recipe])


def test_stock_vllm_raises_on_gpt_oss_instead_of_skipping_its_scales(tmp_path):
    freeze_experts(model := tiny("gpt_oss"), "nvfp4_a16")
    model.save_pretrained(tmp_path)
    with pytest.raises(KeyError, match="bias"):
        Sampler(tmp_path, None)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "granitemoe"])
@pytest.mark.parametrize("others", [["bf16"], ["mxfp8", "bf16"]], ids="-".join)
def test_stock_vllm_loads_an_export_with_other_recipes_for_some_layers(tmp_path, kind, others):
    layers = {str(index): recipe for index, recipe in enumerate(others)}
    (model := tiny(kind, num_hidden_layers=len(others) + 1)).save_pretrained(tmp_path / "bf16")
    quantize_model(tmp_path / "bf16", tmp_path / "export", layers=layers)
    freeze_experts(model, "nvfp4_a16", scale_search=True, layers=layers)
    assert_holds(tmp_path / "export", model, [*others, "nvfp4_a16"])


def assert_holds_mxfp4(folder, model, method, monkeypatch):
    """Checks the last layer's experts, and returns vLLM's model."""
    for name in filter(lambda name: name.startswith("select_"), dir(mxfp4)):
        monkeypatch.setattr(mxfp4, name, lambda *_, **__: (mxfp4.Mxfp4MoeBackend.NONE, None))
    monkeypatch.setattr(method, "process_weights_after_loading", lambda self, layer: None)
    sampler = Sampler(folder, None)
    layer, experts = sampler.layers[-1], experts_of(model, -1)
    assert type(layer.quant_method) is method
    for name, weight in (("w13", experts.gate_up_proj), ("w2", experts.down_proj)):
        codes = getattr(layer, f"{name}_weight_packed", getattr(layer, f"{name}_weight", None))
        # vLLM keeps gpt-oss's rows alternating, as transformers does.
        want = weight.read().mT if weight.transposed else weight.read()
        got = decode_mxfp4(codes.data, getattr(layer, f"{name}_weight_scale").data)
        # vLLM may pad the weights with zeros, to a size that its kernels take.
        want = torch.nn.functional.pad(
            want, (0, got.shape[2] - want.shape[2], 0, got.shape[1] - want.shape[1])
        )
        assert got.any() and torch.equal(got, want.double())
    dense = [module for module in sampler.model.modules() if isinstance(module, LinearBase)]
    assert {type(module.quant_method) for module in dense} == {UnquantizedLinearMethod}
    return sampler.model


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "glm4_moe", "granitemoe", "gpt_oss"])
def test_stock_vllm_loads_our_mxfp4(tmp_path, monkeypatch, kind):
    if kind == "granitemoe" and vllm.__version__.startswith("0.26."):
        pytest.skip("this vLLM's Granite reads no tensors of single experts")
    # From 0.36, vLLM has a separate method for compressed-tensors' MXFP4 by BF16 activations.
    packed = getattr(mxfp4, "PackedMxfp4MoEMethod", CompressedTensorsW4A4Mxfp4MoEMethod)
    method = mxfp4.GptOssMxfp4MoEMethod if kind == "gpt_oss" else packed
    options = {"recipe": "mxfp4_a16", "layers": {} if kind == "gpt_oss" else {"0": "bf16"}}
    sizes = {} if kind == "gpt_oss" else {"intermediate_size": 128, "moe_intermediate_size": 128}
    (model := tiny(kind, num_hidden_layers=2, **sizes)).save_pretrained(tmp_path / "bf16")
    quantize_model(tmp_path / "bf16", tmp_path / "converted", **options)
    freeze_experts(model, **options)
    model.save_pretrained(tmp_path / "saved")
    for folder in ("converted", "saved"):
        assert_holds_mxfp4(tmp_path / folder, model, method, monkeypatch)


def test_stock_vllm_raises_on_a_bf16_layer_in_the_mxfp4_of_gpt_oss(tmp_path, monkeypatch):
    freeze_experts(model := tiny("gpt_oss", num_hidden_layers=2), "mxfp4_a16", layers={"0": "bf16"})
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size"):
        assert_holds_mxfp4(tmp_path, model, mxfp4.GptOssMxfp4MoEMethod, monkeypatch)


@pytest.mark.skipif(not HAS_DEEPSEEK_V4, reason="this vLLM has no DeepSeek-V4 for the CPU")
def test_stock_vllm_loads_our_deepseek_v4(tmp_path, monkeypatch):
    save_as_deepseek_v4(tmp_path / "published", 30)
    (model := load_model(tmp_path / "published")).save_pretrained(tmp_path / "again")
    loaded = assert_holds_mxfp4(tmp_path / "again", model, mxfp4.Mxfp4MoEMethod, monkeypatch)
    theirs, ours = loaded.model.layers[0], model.model.layers[0]
    assert torch.equal(theirs.ffn.shared_experts.down_proj.weight, ours.mlp.shared_experts.down_proj.weight)
    assert torch.equal(theirs.attn.wo_b.weight, ours.self_attn.o_b_proj.weight)
