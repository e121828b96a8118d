"""Tests loading the files that ModelOpt and compressed-tensors write, and MXFP4 as transformers reads it."""

import importlib.util
import json
import re
import shutil

import pytest
import torch
from checkpoints import PREFIX, mxfp4, write
from reference import decode_nvfp4
from safetensors.torch import load_file
from support import HELPERS, assert_same_bits, relative_error, run_python

transformers = pytest.importorskip("transformers")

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
)

from prime_kernels import load_experts, quantize_experts, save_experts  # noqa: E402
from prime_kernels.transformers import load_model  # noqa: E402


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    if importlib.util.find_spec("modelopt") is None:
        pytest.skip("needs ModelOpt")
    run_python(HELPERS / "export_with_modelopt.py", folder := tmp_path_factory.mktemp("modelopt"))
    return folder


def prefix_of(tensors):
    return next(found[0] for name in tensors if (found := re.match(r".*\.experts(?=\.)", name)))


def originals(kind, model):
    """Returns the model's BF16 expert weights in our layout: `[E, N, K]`, with the gate's rows first."""
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    first, down = getattr(experts, "gate_up_proj", getattr(experts, "up_proj", None)), experts.down_proj
    first, down = (first.mT, down.mT) if kind in ("gpt_oss", "llama4_text") else (first, down)
    return torch.cat([first[:, ::2], first[:, 1::2]], 1) if kind == "gpt_oss" else first, down


# All of these checks are one test, so that only one pytest worker runs the slow export.
def test_each_family_that_modelopt_exports(exported, each_backend, tmp_path):
    for kind in FAMILIES:
        model, tensors = tiny(kind), load_file(exported / kind / "model.safetensors")
        loaded = load_experts(exported / kind, prefix := prefix_of(tensors), gated=kind != "nemotron_h")
        for got, want in zip(loaded, originals(kind, model), strict=True):
            assert relative_error(got.dequantize(), want) < 0.11, kind
        assert_is_the_files(loaded[1].dequantize()[0], tensors, prefix)
        if kind == "llama4_text":
            with pytest.raises(ValueError, match="must use the experts interface"):
                load_model(exported / kind)
            continue
        for _, device in each_backend():
            ours, info = load_model(exported / kind, device_map=device, output_loading_info=True)
            assert not any(info.values()) and 0.03 < relative_error(logits(ours), logits(model)) < 0.25, kind
        ours.save_pretrained(tmp_path / kind)
        for folder in (exported, tmp_path):
            assert_same_bits(packed_parts(pretrained(folder / kind, device_map=device)), packed_parts(ours))
        if kind != "gpt_oss":
            # Like transformers, we save Qwen3.5's text model without "language_model." in its names.
            theirs = {name.replace("language_model.", "") for name in tensors}
            written = stored_tensors(tmp_path / kind).keys()
            assert {
                name for name in written ^ theirs if ".experts." in name and "input_scale" not in name
            } == set(), kind

    ours, info = load_model(exported / "dense_too", output_loading_info=True)
    want = tiny("glm4_moe").state_dict()
    errors = {
        name: relative_error(weight, want[name]) for name, weight in ours.named_parameters() if "proj" in name
    }
    assert (
        not any(info.values()) and len(errors) == 9 and all(0.05 < error < 0.12 for error in errors.values())
    )
    for folder in ("fp8_tensors", "fp8_channels"):
        ours, info = load_model(exported / folder, output_loading_info=True)
        assert not any(info.values())
        assert all(0.01 < relative_error(ours.get_parameter(name), want[name]) < 0.04 for name in errors)
    check_that_an_unsettled_layout_is_refused(exported, tmp_path)
    check_that_saving_keeps_the_layout(exported, tmp_path)


def assert_is_the_files(got, tensors, prefix):
    """Checks `got` against the first expert's down projection, decoded from the file by plain arithmetic."""
    stem = next(
        (stem for name in ("0.down_proj", "0.w2") if (stem := f"{prefix}.{name}.weight") in tensors), None
    )
    if stem:
        codes, scales, factor = (tensors[stem + end] for end in ("", "_scale", "_scale_2"))
    else:
        codes, scales, factor = (
            tensors[f"{prefix}.down_proj{end}"] for end in ("", "_weight_scale", "_weight_scale_2")
        )
        codes, scales = codes[0].T.contiguous(), scales[0].T.contiguous()
    want = decode_nvfp4(codes, scales.view(torch.uint8)).double() * factor
    torch.testing.assert_close(got.double(), want, rtol=2**-8, atol=0)


def check_that_an_unsettled_layout_is_refused(exported, folder):
    for kind, interleaved in (("gpt_oss", True), ("llama4_text", False)):
        (alone := folder / f"{kind}-alone").mkdir()
        prefix = prefix_of(load_file(shutil.copy(exported / kind / "model.safetensors", alone)))
        with pytest.raises(ValueError, match=r"^interleaved must say whether"):
            load_experts(alone, prefix)
        got, want = (
            load_experts(alone, prefix, interleaved=interleaved),
            load_experts(exported / kind, prefix),
        )
        assert_same_bits(got[0].dequantize(), want[0].dequantize())
        with pytest.raises(ValueError, match="is transposed, which save_experts does not write"):
            save_experts(alone, prefix, *got)


def check_that_saving_keeps_the_layout(exported, folder):
    before = load_file(
        file := shutil.copy(exported / "mixtral" / "model.safetensors", folder / "w1.safetensors")
    )
    save_experts(file, prefix_of(before), *load_experts(file, prefix_of(before)))
    after = load_file(file)
    assert_same_bits([after[name] for name in sorted(after)], [before[name] for name in sorted(before)])


@pytest.mark.parametrize("span", [3, 18])
def test_gpt_oss_in_mxfp4_keeps_every_value(device, tmp_path, span):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny("gpt_oss", hidden_size=128)
    model.save_pretrained(tmp_path)
    tensors, prefix = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts"
    for name in (f"{prefix}.gate_up_proj", f"{prefix}.down_proj"):
        codes, scales = mxfp4(*tensors.pop(name).mT.shape, span=span)
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(codes, scales).cpu()
    write(tmp_path, tensors)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    loaded = load_experts(tmp_path, prefix)
    assert loaded[0].global_scales.ndim == (1 if span == 3 else 2)
    for got, want in zip(loaded, originals("gpt_oss", model), strict=True):
        assert torch.equal(got.to(device).dequantize().cpu(), want)
    ours = load_model(tmp_path, device_map=device, attn_implementation="eager")
    assert relative_error(logits(ours), logits(model)) < 0.03
    with pytest.raises(ValueError, match="is MXFP4, which only MXFP4 weights may replace"):
        save_experts(tmp_path, prefix, *(quantize_experts(weight.dequantize(), "nvfp4") for weight in loaded))


def test_mxfp4_from_compressed_tensors(tmp_path):
    compressor = pytest.importorskip("compressed_tensors.compressors.mxfp4.base").MXFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, tensors, want = preset_name_to_scheme("MXFP4A16", ["Linear"]), {}, []
    for expert in range(3):
        for part in ("gate", "up", "down"):
            weight = (torch.randn(64, 64) * torch.randn(64, 1).exp()).bfloat16()
            scales, _ = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=-1), scheme.weights)
            state = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
            tensors |= {f"{PREFIX}.{expert}.{part}_proj.{name}": value for name, value in state.items()}
            want.append(compressor.decompress(state, scheme)["weight"].bfloat16())
    write(tmp_path, tensors)
    for recipe in (None, "mxfp4_a16"):
        got = torch.cat([weight.dequantize() for weight in load_experts(tmp_path, PREFIX, recipe=recipe)], 1)
        assert got.any() and torch.equal(got, torch.stack(want).view_as(got))


def deepseek_v4(span):
    tensors, want = {}, []
    for expert in range(3):
        for name in ("w1", "w3", "w2"):
            codes, scales = mxfp4(96, 96, span=span)
            stem, ones = f"{PREFIX}.{expert}.{name}", torch.full((96, 6), 0x38, dtype=torch.uint8)
            tensors[f"{stem}.weight"] = codes.flatten(1).view(torch.int8)
            tensors[f"{stem}.scale"] = scales.view(torch.float8_e8m0fnu)
            want.append(
                decode_nvfp4(codes.flatten(1), ones) * (scales - 127.0).exp2().repeat_interleave(32, 1)
            )
    return tensors, torch.stack(want).view(3, -1, 96)


def test_mxfp4_as_deepseek_v4_names_it(tmp_path):
    tensors, want = deepseek_v4(18)
    # The extra four-byte tensor moves the codes off an 8-byte boundary in the file.
    write(tmp_path, tensors | {"other": torch.ones(1)})
    assert torch.equal(
        torch.cat([weight.dequantize() for weight in load_experts(tmp_path, PREFIX)], 1).float(), want
    )


def test_an_mxfp4_row_that_nvfp4_cannot_hold_is_refused_by_name(tmp_path):
    tensors, _ = deepseek_v4(18)
    for row, change, message in (
        (7, lambda old: old + 1, r"must have scales within 18 powers of two .* row \[7\] has from 2\^-"),
        (9, lambda old: 255, "must give finite weights"),
    ):
        scales = tensors[f"{PREFIX}.1.w3.scale"].view(torch.uint8)
        scales[row, 1] = change(scales[row, 1])
        write(tmp_path, tensors)
        with pytest.raises(ValueError, match=rf"experts\.1\.w3\.scale {message}"):
            load_experts(tmp_path, PREFIX)


def compressed(weight, preset):
    """Returns a weight's tensors as compressed-tensors packs them, and the values that it reads back."""
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, layer = preset_name_to_scheme(preset, ["Linear"]), torch.nn.Linear(1, 1, bias=False)
    layer.weight, scheme.input_activations = torch.nn.Parameter(weight), None
    initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    ends = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1])).aminmax(dim=-1)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = generate_gparam(*weight.aminmax())
    layer.weight_scale.data = calculate_qparams(
        *ends, scheme.weights, getattr(layer, "weight_global_scale", None)
    )[0]
    compress_module(layer)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    return tensors, layer.weight.data


@pytest.mark.parametrize(
    ("attention", "experts", "format"),
    [("FP8_DYNAMIC", "NVFP4A16", "nvfp4-pack-quantized"), ("MXFP8", "MXFP8", "mxfp8-quantized")],
)
def test_mixed_precision_and_mxfp8_from_compressed_tensors(tmp_path, attention, experts, format):
    pytest.importorskip("compressed_tensors")
    tiny("qwen3_moe").save_pretrained(tmp_path / "theirs")
    tensors, values = {}, stored_tensors(tmp_path / "theirs")
    for name, weight in values.items():
        if "_proj." in name:
            parts, values[name] = compressed(weight, experts if ".experts." in name else attention)
            tensors |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        else:
            tensors[name] = weight
    tiny("qwen3_moe").save_pretrained(tmp_path)
    write(tmp_path / "theirs", {name: weight.bfloat16() for name, weight in values.items()})
    write(tmp_path, tensors)
    groups = {"attention": {"format": "float-quantized"}, "experts": {"format": format}}
    stored = (
        {"format": format} if attention == experts else {"format": "mixed-precision", "config_groups": groups}
    )
    edit_config(tmp_path, quantization_config={"quant_method": "compressed-tensors"} | stored)
    (model, info), want = pretrained(tmp_path, output_loading_info=True), pretrained(tmp_path / "theirs")
    assert not any(info.values()) and experts_of(model).down_proj.format.name == format[:5]
    for got, weight in zip(model.parameters(), want.parameters(), strict=True):
        # The tolerance is for compressed-tensors, which rounds its scales to BF16 before it multiplies.
        torch.testing.assert_close(got.dequantize().bfloat16(), weight, rtol=2**-6, atol=0)
    assert relative_error(logits(model), logits(want)) < 0.06
    _, down = load_experts(tmp_path, "model.layers.0.mlp.experts", experts=[3, 1])
    assert_same_bits(down.dequantize(), experts_of(model).down_proj.dequantize()[[3, 1]])


@pytest.mark.parametrize(
    ("recipe", "preset"), [("nvfp4", "NVFP4A16"), ("mxfp8", "MXFP8"), ("mxfp4_a16", "MXFP4A16")]
)
def test_compressed_tensors_reads_what_we_write(tmp_path, recipe, preset):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    (model := frozen("mixtral", recipe)).save_pretrained(tmp_path, convention="compressed-tensors")
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    ours = library.QuantizationConfig.model_validate(stored).config_groups["group_0"]
    theirs = library.preset_name_to_scheme(preset, ["Linear"]).weights
    fields = "num_bits", "type", "strategy", "group_size", "symmetric", "dynamic"
    assert [getattr(ours.weights, name) for name in fields] == [getattr(theirs, name) for name in fields]
    stem = "model.layers.0.block_sparse_moe.experts.2.w2."
    parts = {name.removeprefix(stem): part for name, part in stored_tensors(tmp_path).items() if stem in name}
    got = BaseCompressor.get_value_from_registry(stored["format"]).decompress(parts, ours)["weight"]
    torch.testing.assert_close(
        got.bfloat16(), experts_of(model).down_proj.dequantize()[2], rtol=2**-6, atol=0
    )
