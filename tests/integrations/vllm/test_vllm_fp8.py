"""Tests block FP8: our bytes against vLLM's, serving FP8 checkpoints, and our exports in stock vLLM."""

import importlib.util
import json

import pytest
import torch
from checkpoints import write
from support import assert_same_bits

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import Sampler, assert_has_the_trainers_bits, engine_config, weights_in  # isort: skip
from fp8_files import WRITERS, decoded, save_in_fp8, uneven
from model_files import saved, update_config
from models import experts_of, frozen
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
    CompressedTensorsW8A8Fp8MoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.utils.deep_gemm import per_block_cast_to_fp8

from prime_kernels import Recipe, quantize_experts
from prime_kernels.checkpoint import Stack, row_scales
from prime_kernels.formats import FP8_BLOCK, scale_layout
from prime_kernels.transformers import freeze_experts, load_model, quantize_model
from prime_kernels.vllm._host import selecting_no_kernel

# The CPU has no kernel for compressed-tensors' dense layers.
EXPERTS = r"\.experts\..*(weight)$"
METHODS = {"modelopt": Fp8MoEMethod, "compressed-tensors": CompressedTensorsW8A8Fp8MoEMethod}


def test_our_bytes_are_those_of_vllms_quantizers(tmp_path):
    values = (torch.randn(328, 416) * torch.randn(328, 1).exp()).bfloat16()
    with torch.compiler.set_stance("force_eager"):
        for weight in (values, values * 1e-9):
            codes, scales = per_block_cast_to_fp8(weight, [128, 128])
            want = Stack(codes[None], row_scales("scales", scales, codes.shape)[None]).packed()
            assert_same_bits(quantize_experts(weight[None], "fp8_block").packed.parts, want.parts)
    saved(tmp_path)
    with set_current_vllm_config(engine_config(tmp_path, None)):
        quantizer = QuantFP8(False, GroupShape(1, 128), use_ue8m0=False, compile_native=False)
    codes, scales = quantizer.forward_native(values)
    got = FP8_BLOCK.quantize_rows(values, Recipe("fp8_block"))
    ours = scale_layout.unswizzle(got.block_scales, *got.block_scales.shape)[0, :328].view(torch.float32)
    # vLLM's GPU kernels multiply by 1 / 448, as we do. Its `forward_native` divides by 448, so a scale may
    # differ in its last bit.
    assert (ours.view(torch.int32) - scales.view(torch.int32)).abs().max() <= 1
    is_same = (ours == scales).repeat_interleave(128, 1)[:, :416]
    assert is_same.float().mean() > 0.3
    assert_same_bits(*(part.view(torch.uint8)[is_same] for part in (got.codes, codes)))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_checkpoint_is_served_with_its_own_values_and_updated(tmp_path, writer):
    # For compressed-tensors, the gate's rows end inside a 128 x 128 block, which vLLM's own method refuses.
    shape = {} if writer == "fp8" else {"hidden_size": 160, "moe_intermediate_size": 224}
    save_in_fp8(tmp_path, writer, **{"targets": EXPERTS} if shape else {}, **shape)
    sampler, model = Sampler(tmp_path, "prime_fp8_block"), load_model(tmp_path)
    assert_has_the_trainers_bits(sampler, model)
    before, trainer = sampler.addresses(), uneven(implementation="prime_fp8_block", **shape)
    trainer.save_pretrained(tmp_path / "plain")
    sampler.in_buckets(weights_in(tmp_path / "plain", lambda name: ".experts." in name), finish=False)
    assert_has_the_trainers_bits(sampler, trainer)
    sampler.reload(tmp_path, lambda name: ".experts." in name)
    assert_has_the_trainers_bits(sampler, model)
    assert sampler.addresses() == before


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "glm4_moe"])
def test_an_export_with_a_scale_for_each_row_is_served(tmp_path, kind):
    (model := frozen(kind, "fp8_block", hidden_size=160)).save_pretrained(tmp_path)
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_fp8_block"), model)


def test_a_layer_in_fp8_among_others_in_4_bits(tmp_path):
    uneven(num_hidden_layers=2).save_pretrained(tmp_path / "plain")
    arguments = {"layers": {"0": "fp8_block"}, "convention": "compressed-tensors", "scale_search": False}
    quantize_model(tmp_path / "plain", export := tmp_path / "export", **arguments)
    sampler = Sampler(export, "prime_nvfp4_a16", hf_overrides={"prime_options": {}})
    assert_has_the_trainers_bits(sampler, load_model(export))


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    def assert_refused(message, recipe="fp8_block"):
        with pytest.raises(ValueError, match=message):
            Sampler(tmp_path, f"prime_{recipe}")

    tensors = save_in_fp8(tmp_path, "fp8", targets=EXPERTS)
    assert_refused("cannot serve a checkpoint in FP8: use prime_fp8_block", "nvfp4_a16")
    saved(tmp_path / "plain", recipe="fp8_block", hidden_size=256, moe_intermediate_size=384)
    with pytest.raises(ValueError, match="must come in BF16, or in the format"):
        Sampler(tmp_path / "plain", "prime_fp8_block").reload(tmp_path, lambda name: "scale_inv" in name)
    name = "model.layers.0.mlp.experts.2.up_proj.weight_scale_inv"
    write(tmp_path, tensors | {name: tensors[name] / 0})
    assert_refused("w13_weight_scale_inv must give finite weights")
    write(tmp_path, {other: tensors[other] for other in tensors if other != name})
    assert_refused("lacks w13_weight_scale_inv of this rank's expert 2")
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    update_config(tmp_path, quantization_config=stored | {"weight_block_size": [64, 64]})
    assert_refused("is stored for Fp8MoEMethod, and not in")
    frozen("gpt_oss", "fp8_block").save_pretrained(tmp_path)
    assert_refused("cannot be read from FP8 in this model")


def assert_vllm_holds(folder, model, method, monkeypatch):
    """vLLM's own methods have no kernels for the CPU, so the values that they loaded are compared."""
    for kind in (method, UnquantizedFusedMoEMethod):
        monkeypatch.setattr(kind, "process_weights_after_loading", lambda self, layer: None)
    with selecting_no_kernel():
        sampler = Sampler(folder, None)
    for index, layer in enumerate(sampler.layers):
        for name, weight in zip(("w13", "w2"), experts_of(model, index).parameters(), strict=True):
            got = getattr(layer, f"{name}_weight").data
            if weight.format is FP8_BLOCK:
                ending = "scale_inv" if type(layer.quant_method) is Fp8MoEMethod else "scale"
                got = torch.stack([*map(decoded, got, getattr(layer, f"{name}_weight_{ending}").data)])
            assert got.any() and torch.equal(got, weight.dequantize())
    assert type(sampler.layers[-1].quant_method) is method
    dense = [module for module in sampler.model.modules() if isinstance(module, LinearBase)]
    assert {type(module.quant_method) for module in dense} == {UnquantizedLinearMethod}


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "glm4_moe", "granitemoe"])
@pytest.mark.parametrize("convention", METHODS)
def test_vllms_own_method_loads_our_export(tmp_path, monkeypatch, kind, convention):
    (model := uneven(kind, num_hidden_layers=2)).save_pretrained(tmp_path / "bf16")
    options = {"recipe": "fp8_block", "layers": {"0": "bf16"}}
    quantize_model(tmp_path / "bf16", tmp_path / "export", convention=convention, **options)
    freeze_experts(model, **options)
    assert_vllm_holds(tmp_path / "export", model, METHODS[convention], monkeypatch)


def test_vllms_own_method_loads_our_export_of_a_scale_for_each_channel(tmp_path, monkeypatch):
    save_in_fp8(tmp_path, "FP8_DYNAMIC")
    (model := load_model(tmp_path)).save_pretrained(tmp_path / "export", convention="compressed-tensors")
    assert_vllm_holds(tmp_path / "export", model, CompressedTensorsW8A8Fp8MoEMethod, monkeypatch)
