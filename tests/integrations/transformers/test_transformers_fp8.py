"""Tests whole models in FP8: other libraries' files, our exports, and `quantize` from FP8."""

import json
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from checkpoints import write
from support import assert_same_bits, relative_error

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from fp8_files import WIDE, WRITERS, in_bf16, save_by_transformers, save_in_fp8, twin_in_bf16, uneven  # noqa: E402
from model_files import add_adapter  # noqa: E402
from models import (  # noqa: E402
    FAMILIES,
    edit_config,
    experts_of,
    frozen,
    logits,
    packed_parts,
    pretrained,
    stored_tensors,
    tiny,
    with_vision,
)
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer  # noqa: E402

from prime_kernels import load_experts  # noqa: E402
from prime_kernels.transformers import PrimeConfig, freeze_experts, load_model, quantize_model  # noqa: E402

IS_OLD = transformers.__version__.startswith("5.6.")
PREFIX = "model.layers.0.mlp.experts"


def assert_quantized_alike(source, twin, **arguments):
    """`quantize` writes the same tensors from an FP8 checkpoint as from its twin in BF16.

    Each result goes into "<folder> out". Returns the line that `quantize` reports for `source`.
    """
    quantize_model(twin, want := twin.with_name(f"{twin.name} out"), **arguments)
    line = quantize_model(source, got := source.with_name(f"{source.name} out"), **arguments)
    got, want = stored_tensors(got), stored_tensors(want)
    assert got.keys() == want.keys()
    assert_same_bits([got[name] for name in want], want.values())
    return line


def values_of(model):
    weights = dict(model.named_parameters())
    return [weights[key].detach().clone().bfloat16() + 0 for key in sorted(weights)]


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_model_loads_with_every_value_and_saves_them(device, tmp_path, writer):
    save_in_fp8(tmp_path, writer, "mixtral")
    model, info = load_model(
        tmp_path, output_loading_info=True, attn_implementation="eager", device_map=device
    )
    assert not any(info.values()) and model.config.prime_options["recipe"] == "fp8_block"
    twin = pretrained(twin_in_bf16(tmp_path, tmp_path / "twin"))
    assert_same_bits(values_of(model), values_of(twin))
    assert relative_error(logits(model), logits(twin)) < 0.05
    for convention in ("modelopt", "compressed-tensors"):
        model.save_pretrained(tmp_path / convention, convention=convention)
        assert_same_bits(packed_parts(pretrained(tmp_path / convention)), packed_parts(model))


@pytest.mark.skipif(IS_OLD, reason="this transformers cuts FP8 experts to pieces as it saves them")
@pytest.mark.parametrize("apart", [True, False])
def test_what_transformers_quantizes_and_saves(tmp_path, apart):
    """Transformers saves the codes for each expert if `apart`, and always saves the scales stacked."""
    want = in_bf16(save_by_transformers(tmp_path, save_original_format=apart))
    assert_same_bits(values_of(load_model(tmp_path)), [want[key] + 0 for key in sorted(want)])
    gate_up, _ = load_experts(tmp_path, PREFIX, experts=[2, 0])
    assert_same_bits(gate_up.dequantize(), want[f"{PREFIX}.gate_up_proj"][[2, 0]])
    quantize_model(tmp_path, tmp_path / "out", recipe="mxfp8")
    assert (
        relative_error(experts_of(pretrained(tmp_path / "out")).down_proj, want[f"{PREFIX}.down_proj"]) < 0.04
    )


def test_qwen3_vl_has_transposed_stacks(tmp_path):
    (model := with_vision()).save_pretrained(tmp_path)
    tensors = {
        name: part.clone() for name, part in stored_tensors(tmp_path).items() if ".experts." not in name
    }
    prefix = "model.language_model.layers.0.mlp.experts"
    for name, weight in experts_of(model).named_parameters():
        tensors[f"{prefix}.{name}"] = (64 * weight.detach().mT).contiguous().to(torch.float8_e4m3fn)
        tensors[f"{prefix}.{name}_scale_inv"] = torch.rand(4, 1, 2 if name == "gate_up_proj" else 1)
    write(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    want = [in_bf16(tensors)[f"{prefix}.{name}"].mT for name in ("gate_up_proj", "down_proj")]
    for got in (load_experts(tmp_path, prefix), experts_of(load_model(tmp_path)).parameters()):
        assert_same_bits([weight.dequantize() for weight in got], want)


def test_fp8_stays_with_transformers_unless_our_recipe_is_named(tmp_path):
    save_in_fp8(tmp_path, "fp8")
    assert not packed_parts(pretrained(tmp_path))
    for arguments in (
        {"experts_implementation": "prime_fp8_block"},
        {"prime_options": {"recipe": "fp8_block"}},
    ):
        assert experts_of(pretrained(tmp_path, **arguments)).down_proj.format.name == "fp8_block"
    with pytest.raises(ValueError, match="recipe must be for weights in fp8_block"):
        load_model(tmp_path, "nvfp4_a16")
    load_model(tmp_path).save_pretrained(tmp_path / "ours")
    assert packed_parts(pretrained(tmp_path / "ours"))


@pytest.mark.parametrize(("kind", "layers"), [("qwen3_moe", {}), ("mixtral", {"0": "bf16"})])
def test_transformers_own_quantizer_loads_our_exports(tmp_path, kind, layers):
    """Passing `experts_implementation="eager"` leaves the whole load to transformers."""
    (model := uneven(kind, num_hidden_layers=2)).save_pretrained(tmp_path / "bf16")
    freeze_experts(model, "fp8_block", layers=layers)
    quantize_model(tmp_path / "bf16", tmp_path / "quantized", recipe="fp8_block", layers=layers)
    model.save_pretrained(tmp_path / "saved")
    for folder in (tmp_path / "quantized", tmp_path / "saved"):
        for config in [None] if IS_OLD else [None, transformers.FineGrainedFP8Config(dequantize=True)]:
            # Without this patch, transformers would dequantize under both configs on a machine with no GPU.
            with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
                got, info = pretrained(
                    folder,
                    quantization_config=config,
                    experts_implementation="eager",
                    output_loading_info=True,
                )
            read = in_bf16({key: weight.detach() for key, weight in got.named_parameters()})
            assert not any(info.values()) and got.model.layers[1].mlp.experts.down_proj.itemsize == 1 + bool(
                config
            )
            assert_same_bits([read[key].bfloat16() + 0 for key in sorted(read)], values_of(model))


def test_transformers_is_stopped_where_it_would_misread_an_export(tmp_path):
    """The three cases are a partial square, a scale for each row, and our names for Granite's experts."""
    models = [frozen(recipe="fp8_block", hidden_size=160, moe_intermediate_size=inner) for inner in (128, 96)]
    models += [] if IS_OLD else [frozen("granitemoe", "fp8_block", **WIDE)]
    for model in models:
        model.save_pretrained(tmp_path)
        assert_same_bits(logits(pretrained(tmp_path)), logits(model))
        theirs = transformers.FineGrainedFP8Config
        for arguments in ({"experts_implementation": "eager"}, {"quantization_config": theirs()}):
            with pytest.raises(ValueError, match=r"would misread .* pass PrimeConfig\(\)"):
                pretrained(tmp_path, **arguments)
        got = pretrained(
            tmp_path, quantization_config=theirs(dequantize=True), experts_implementation="eager"
        )
        assert_same_bits(values_of(got), values_of(model))
        assert_same_bits(logits(pretrained(tmp_path, quantization_config=PrimeConfig())), logits(model))


@pytest.mark.skipif(IS_OLD, reason="this transformers lacks some of the families")
@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize(
    "kind", [*sorted(FAMILIES.keys() - {"llama4_text"}), "aria_text", "hy_v4", "qwen3_vl_moe", "step3p7"]
)
def test_quantize_reads_our_fp8_export_of_every_family(tmp_path, kind, convention):
    """The export names each expert's tensors, also in a family whose BF16 checkpoints stack them."""
    model = with_vision(kind=kind) if kind in ("qwen3_vl_moe", "step3p7") else tiny(kind)
    model.save_pretrained(tmp_path / "bf16")
    quantize_model(tmp_path / "bf16", source := tmp_path / "fp8", recipe="fp8_block", convention=convention)
    for name, weight in experts_of(load_model(source)).named_parameters():
        getattr(experts_of(model), name).data = (weight + 0).contiguous()
    model.save_pretrained(twin := tmp_path / "twin")
    line = assert_quantized_alike(source, twin, recipe="nvfp4_a16")
    plain = stored_tensors(twin)
    packed = [
        tensor
        for name, tensor in stored_tensors(source).items()
        if name not in plain or tensor.dtype != plain[name].dtype
    ]
    assert f"went from {sum(tensor.nbytes for tensor in packed) / 2**20:.4g} to" in line


@pytest.mark.skipif(IS_OLD, reason="this transformers gives Granite no experts interface")
@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
def test_an_fp8_export_of_stacked_experts_takes_an_adapter_and_other_formats(tmp_path, kind):
    (model := frozen(kind, "fp8_block", num_hidden_layers=3)).save_pretrained(source := tmp_path / "fp8")
    state = {key: weight + 0 for key, weight in model.state_dict().items()}
    (twin := tiny(kind, num_hidden_layers=3)).load_state_dict(state)
    twin.save_pretrained(tmp_path / "twin")
    add_adapter(twin, adapter := tmp_path / "adapter")
    assert_quantized_alike(
        source, tmp_path / "twin", recipe="nvfp4_a16", layers={"1": "bf16"}, adapter=adapter
    )
    quantize_model(source, tmp_path / "kept")
    assert_same_bits(packed_parts(pretrained(tmp_path / "kept")), packed_parts(model))
    with pytest.raises(ValueError, match="recipe must not be 'fp8_block' to merge an adapter"):
        quantize_model(source, tmp_path / "refused", adapter=adapter)


@pytest.mark.parametrize("writer", ["fp8", "FP8"])
def test_quantize_reads_fp8_as_the_bf16_that_it_stands_for(tmp_path, writer):
    """The second layer is in the files but not in the config, like a multi-token-prediction layer."""
    save_in_fp8(source := tmp_path / "fp8", writer, num_hidden_layers=2)
    edit_config(source, num_hidden_layers=1)
    write(source, {name: tensor.clone() for name, tensor in stored_tensors(source).items()}, shards=3)
    (source / "model.safetensors").unlink()
    (source / "hf_quant_config.json").write_text("{}")
    line = assert_quantized_alike(source, twin_in_bf16(source, tmp_path / "twin"), scale_search=False)
    assert "went from 1.125 to" in line
    assert config_in(tmp_path / "fp8 out") == config_in(tmp_path / "twin out")
    assert not (tmp_path / "fp8 out" / "hf_quant_config.json").exists()


@pytest.mark.parametrize(("writer", "recipe"), [("fp8", "fp8_block"), ("FP8_DYNAMIC", "nvfp4_a16")])
def test_quantize_reports_the_bytes_of_the_experts_in_each_checkpoint(tmp_path, writer, recipe):
    save_in_fp8(source := tmp_path / "fp8", writer)
    line = quantize_model(source, out := tmp_path / "out", recipe=recipe)
    before, after = (
        sum(tensor.nbytes for name, tensor in stored_tensors(folder).items() if ".experts." in name) / 2**20
        for folder in (source, out)
    )
    assert f"went from {before:.4g} to {after:.4g} MiB" in line


def test_quantize_keeps_the_values_of_layers_that_stay_in_fp8(tmp_path):
    save_in_fp8(source := tmp_path / "fp8", "FP8_DYNAMIC", num_hidden_layers=2)
    layers, out = {"0": "fp8_block"}, tmp_path / "out"
    with pytest.raises(
        ValueError, match="convention must be 'compressed-tensors' for layers in fp8_block and"
    ):
        quantize_model(source, out, layers=layers)
    quantize_model(source, out, layers=layers, convention="compressed-tensors", scale_search=False)
    got, model = pretrained(out), load_model(source)
    assert_same_bits(packed_parts(experts_of(got)), packed_parts(experts_of(model)))
    assert experts_of(got, 1).down_proj.format.name == "nvfp4"


def test_an_adapter_trains_on_an_fp8_model_and_merges_into_4_bits(device, tmp_path):
    save_in_fp8(source := tmp_path / "fp8", "fp8")
    twin, adapter = twin_in_bf16(source, tmp_path / "twin"), tmp_path / "adapter"
    model, reference = (
        add_adapter(base, adapter)
        for base in (
            pretrained(twin, device_map=device),
            load_model(source, attn_implementation="eager", device_map=device),
        )
    )
    gradients = []
    for tuned in (model, reference):
        logits(tuned).float().square().mean().backward()
        gradients.append(
            torch.cat([part.grad.flatten() for part in tuned.parameters() if part.requires_grad])
        )
    assert relative_error(*gradients) < 0.15
    with pytest.raises(ValueError, match="recipe must not be 'fp8_block' to merge an adapter"):
        quantize_model(source, tmp_path / "out", adapter=adapter)
    for folder in (source, twin):
        quantize_model(folder, tmp_path / f"{folder.name} out", adapter=adapter, recipe="nvfp4_a16")
    assert_same_bits(*(packed_parts(pretrained(tmp_path / f"{name} out")) for name in ("fp8", "twin")))


@pytest.mark.parametrize("has_powers_of_two", [False, True])
def test_mxfp8_takes_an_adapter_unless_it_holds_the_fp8_values_exactly(tmp_path, has_powers_of_two):
    save_in_fp8(source := tmp_path / "fp8", "fp8")
    if has_powers_of_two:
        tensors = {
            name: tensor.log2().ceil().exp2() if name.endswith("scale_inv") else tensor.clone()
            for name, tensor in stored_tensors(source).items()
        }
        write(source, tensors)
    add_adapter(load_model(source), adapter := tmp_path / "adapter")
    with (
        pytest.raises(ValueError, match="recipe must not be 'mxfp8'") if has_powers_of_two else nullcontext()
    ):
        quantize_model(source, tmp_path / "out", adapter=adapter, recipe="mxfp8")
    assert (tmp_path / "out").exists() != has_powers_of_two
