"""Tests loading a quantized checkpoint with trainable experts, against values decoded in plain torch."""

import json

import pytest
import torch
from checkpoints import write
from support import assert_same_bits, relative_error

transformers = pytest.importorskip("transformers")

from fp8_files import save_in_fp8, twin_in_bf16  # noqa: E402
from model_files import add_adapter  # noqa: E402
from models import (  # noqa: E402
    FAMILIES,
    edit_config,
    experts_of,
    logits,
    packed_parts,
    pretrained,
    stored_tensors,
    tiny,
    with_vision,
)

from prime_kernels.transformers import PrimeConfig, freeze_experts, load_model  # noqa: E402

IS_OLD = transformers.__version__.startswith("5.6.")
THEIRS = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
OURS = {"quantization_config": PrimeConfig(dequantize=True)}


def publish_in_fp8(folder, width):
    """Writes random block FP8 as DeepSeek does, with a scale of its own for a last, partial square."""
    tiny("qwen3_moe", hidden_size=width, moe_intermediate_size=width).save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        shape = tensors[name].shape
        tensors[name] = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand([-(-size // 128) for size in shape]) / 1000
    write(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})


def assert_trains_from(model, values):
    got = model.state_dict()
    assert got.keys() == values.keys() and not packed_parts(model)
    assert_same_bits([got[key] + 0 for key in values], [weight + 0 for weight in values.values()])
    logits(model).float().square().mean().backward()
    assert (
        all(weight.requires_grad for weight in model.parameters()) and experts_of(model).down_proj.grad.any()
    )


@pytest.mark.parametrize("width", [192, 320])
@pytest.mark.parametrize(
    ("arguments", "implementation"),
    [
        (OURS | {"experts_implementation": "eager"}, "eager"),
        (OURS | {"experts_implementation": "prime_fp8_block"}, "prime_fp8_block"),
        (THEIRS | {"experts_implementation": "prime_fp8_block"}, "prime_fp8_block"),
        (THEIRS | {"prime_options": {"recipe": "mxfp8"}}, "prime_mxfp8"),
        ({"experts_implementation": "prime_nvfp4_a16"}, "prime_nvfp4_a16"),
    ],
)
def test_fp8_with_partial_squares_is_dequantized_exactly(device, tmp_path, width, arguments, implementation):
    """Transformers' own dequantizer misplaces the scales at a width of 192, and raises at 320."""
    publish_in_fp8(tmp_path, width)
    model, info = pretrained(tmp_path, device_map=device, output_loading_info=True, **arguments)
    assert not any(info.values()) and model.config._experts_implementation == implementation
    assert_trains_from(model, pretrained(twin_in_bf16(tmp_path, tmp_path / "twin")).state_dict())


def test_dequantized_fp8_experts_train_from_the_results_of_the_frozen_ones(tmp_path):
    save_in_fp8(tmp_path, "fp8")
    model = pretrained(tmp_path, experts_implementation="prime_fp8_block", **THEIRS)
    logits(model).square().mean().backward()
    assert experts_of(model).down_proj.grad.any()
    assert relative_error(logits(model), logits(load_model(tmp_path, attn_implementation="eager"))) < 0.03


@pytest.mark.skipif(IS_OLD, reason="this transformers lacks some of the families")
@pytest.mark.parametrize("recipe", ["nvfp4_a16", "mxfp4_a16", "mxfp8", "fp8_block"])
@pytest.mark.parametrize("kind", [*sorted(FAMILIES.keys() - {"llama4_text"}), "qwen3_vl_moe", "step3p7"])
def test_every_export_is_dequantized_and_saved_as_an_ordinary_checkpoint(tmp_path, kind, recipe):
    model = with_vision(kind=kind) if kind in ("qwen3_vl_moe", "step3p7") else tiny(kind)
    model.save_pretrained(tmp_path / "original")
    freeze_experts(model, recipe)
    model.save_pretrained(tmp_path / "export")
    got = pretrained(tmp_path / "export", **OURS)
    assert experts_of(got).config._experts_implementation == f"prime_{recipe}"
    assert_trains_from(got, model.state_dict())
    got.save_pretrained(tmp_path / "saved")
    assert stored_tensors(tmp_path / "saved").keys() == stored_tensors(tmp_path / "original").keys()
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert not {"quantization_config", "transformers_weights"} & config.keys()
    assert_trains_from(pretrained(tmp_path / "saved", experts_implementation="eager"), model.state_dict())


def test_layers_in_bf16_and_whole_checkpoints_in_bf16_load_as_they_are(tmp_path):
    (model := tiny("mixtral", num_hidden_layers=2)).save_pretrained(tmp_path / "bf16")
    assert_trains_from(pretrained(tmp_path / "bf16", **OURS), model.state_dict())
    freeze_experts(model, "nvfp4_a16", layers={"0": "bf16"})
    model.save_pretrained(tmp_path / "export")
    as_json = OURS["quantization_config"].to_dict()
    got = pretrained(tmp_path / "export", quantization_config=as_json, dtype=torch.float32)
    assert_trains_from(got, {key: (weight + 0).float() for key, weight in model.state_dict().items()})


def test_an_adapter_of_dequantized_experts_comes_back_on_those(tmp_path):
    peft = pytest.importorskip("peft")
    publish_in_fp8(source := tmp_path / "fp8", 192)
    base = pretrained(source, experts_implementation="prime_fp8_block", **OURS)
    bare, want = logits(base), logits(add_adapter(base, adapter := tmp_path / "adapter"))
    assert relative_error(bare, want) > 0.1
    for arguments in ({}, OURS, THEIRS):
        got = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, attn_implementation="eager", **arguments)
        assert_same_bits(logits(got), want)
    with pytest.warns(
        UserWarning, match="trained under .*frozen=False, but the model runs under .*frozen=True"
    ):
        peft.PeftModel.from_pretrained(load_model(source), adapter)


def test_dequantizing_takes_no_recipe():
    for arguments in ({"recipe": "nvfp4_a16"}, {"layers": {"0": "bf16"}}):
        with pytest.raises(ValueError, match="dequantize must come without a recipe or options"):
            PrimeConfig(dequantize=True, **arguments)
    with pytest.raises(TypeError, match="dequantize must be a bool"):
        PrimeConfig(dequantize="no")
