"""Tests `from_pretrained` and `load_model` on BF16 checkpoints and on quantized ones."""

import json
import re
import weakref

import pytest
import torch
from checkpoints import write
from layers import each_recipe
from reference import decode_nvfp4
from support import assert_same_bits, relative_error, run_python

transformers = pytest.importorskip("transformers")

from models import (  # noqa: E402
    edit_config,
    experts_of,
    frozen,
    logits,
    packed_parts,
    pretrained,
    save_as_deepseek_v4,
    stored_tensors,
    tiny,
    with_vision,
)

from prime_kernels import load_experts, quantize_experts  # noqa: E402
from prime_kernels.checkpoint import StoredModel  # noqa: E402
from prime_kernels.formats import FrozenWeight  # noqa: E402
from prime_kernels.transformers import PrimeConfig, _quantizer, load_model  # noqa: E402


def loaded(folder, *recipe, **arguments):
    return load_model(folder, *recipe, attn_implementation="eager", **arguments)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@each_recipe
def test_bf16_is_quantized_as_it_loads(device, tmp_path, kind, recipe):
    trainer = tiny(kind, device, f"prime_{recipe}", num_hidden_layers=2)
    trainer.config.prime_options, trainer.generation_config.max_new_tokens = {"four_over_six": True}, 3
    trainer.save_pretrained(tmp_path, max_shard_size="100KB")
    model = loaded(tmp_path, recipe, device_map=device)
    assert isinstance(experts_of(model).down_proj, FrozenWeight) and not model.training
    assert model.generation_config.max_new_tokens == 3 and model.name_or_path == str(tmp_path)
    assert_same_bits(logits(model), logits(trainer))
    experts_of(trainer).down_proj.data.neg_()
    model.load_state_dict(trainer.state_dict())
    assert_same_bits(logits(model), logits(trainer))


def test_the_experts_are_never_whole_in_bf16(tmp_path, monkeypatch):
    def count(module, name, weight, recipe):
        held.append(sum(earlier() is not None for earlier in originals))
        originals.append(weakref.ref(weight))
        return quantized(module, name, weight, recipe)

    originals, held, quantized = [], [], _quantizer.quantized
    monkeypatch.setattr(_quantizer, "quantized", count)
    tiny("mixtral", num_hidden_layers=3).save_pretrained(tmp_path)
    loaded(tmp_path)
    assert held == [0] * 6


def test_load_model_takes_the_arguments_of_from_pretrained(tmp_path):
    (model := frozen()).save_pretrained(tmp_path / "inner", variant="small")
    arguments = {"subfolder": "inner", "variant": "small", "use_cache": False, "trust_remote_code": False}
    got = loaded(tmp_path, dtype="float32", **arguments)
    assert got.config.use_cache is False and got.dtype == torch.float32
    assert_same_bits(packed_parts(got), packed_parts(model))
    assert relative_error(logits(got), logits(model)) < 0.03


def test_prime_config_freezes_a_checkpoint_that_is_not_in_safetensors(tmp_path):
    (model := tiny("gpt_oss")).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    got = pretrained(tmp_path, quantization_config=PrimeConfig("nvfp4").to_dict())
    assert_same_bits(logits(got), logits(frozen("gpt_oss", "nvfp4")))


def test_without_the_import_transformers_refuses_what_we_write(tmp_path):
    # Without this package, transformers refuses the last folder for another reason.
    pytest.importorskip("compressed_tensors")
    for kind, recipe, convention in (
        ("mixtral", "nvfp4_a16", "modelopt"),
        ("qwen3_moe", "mxfp8", "modelopt"),
        ("gpt_oss", "nvfp4", "compressed-tensors"),
    ):
        frozen(kind, recipe).save_pretrained(tmp_path / kind, convention=convention)
    program = """if True:
        import pathlib, sys, transformers
        for folder in pathlib.Path(sys.argv[1]).iterdir():
            try:
                transformers.AutoModelForCausalLM.from_pretrained(folder)
            except ValueError as error:
                print(error)
    """
    assert run_python("-c", program, tmp_path).stdout.count("import prime_kernels.transformers first") == 3


def test_a_format_that_only_hf_quant_config_names(tmp_path):
    (model := frozen("mixtral")).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=None, prime_options=None, transformers_weights=None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_same_bits(logits(pretrained(tmp_path)), logits(model))


def test_other_checkpoints_stay_with_transformers(tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=1, vocab_size=96, intermediate_size=32
    )
    (dense := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path / "dense")
    edit_config(tmp_path / "dense", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert torch.equal(pretrained(tmp_path / "dense").lm_head.weight, dense.lm_head.weight)
    tiny("mixtral").save_pretrained(tmp_path / "plain")
    assert experts_of(pretrained(tmp_path / "plain")).down_proj.requires_grad


def test_a_layer_that_its_maker_left_in_bf16_stays_so(tmp_path):
    (want := tiny("qwen3_moe", implementation="prime_nvfp4_a16", num_hidden_layers=2)).save_pretrained(
        tmp_path / "bf16"
    )
    frozen(num_hidden_layers=2).save_pretrained(tmp_path / "nvfp4")
    tensors = {}
    for layer, name in enumerate(("nvfp4", "bf16")):
        stored = stored_tensors(tmp_path / name)
        tensors |= {key: value for key, value in stored.items() if f"layers.{1 - layer}." not in key}
    write(tmp_path / "nvfp4", tensors)
    model = loaded(tmp_path / "nvfp4")
    model.save_pretrained(tmp_path, convention="compressed-tensors")
    x, ids, weights = torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    plain = tiny("qwen3_moe", implementation="prime_bf16", num_hidden_layers=2)
    for got in (model, pretrained(tmp_path)):
        for layer, reference in enumerate((want, plain)):
            assert_same_bits(*(experts_of(one, layer)(x, ids, weights) for one in (got, reference)))
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert [
        any(re.match(pattern.removeprefix("re:"), f"model.layers.{name}") for pattern in ignored)
        for name in ("0.mlp.experts.0.up_proj", "1.mlp.experts.0.up_proj", "0.mlp.shared_experts.up_proj")
    ] == [False, True, True]


@pytest.mark.parametrize(
    ("name", "shape"), [("weight_scale", ()), ("weight_scale", (192, 1)), ("scale", (2, 1))]
)
def test_dense_layers_in_fp8(tmp_path, name, shape):
    frozen(head_dim=96).save_pretrained(tmp_path)
    tensors, stem = stored_tensors(tmp_path), "model.layers.0.self_attn.q_proj."
    codes, scales = torch.randn(192, 64).to(torch.float8_e4m3fn), torch.randint(-5, 0, shape).float().exp2()
    write(
        tmp_path,
        tensors | {stem + "weight": codes, stem + name: scales, stem + "input_scale": torch.ones(())},
    )
    model, info = loaded(tmp_path, output_loading_info=True)
    rows = scales.repeat_interleave(128, 0)[:192] if name == "scale" else scales
    assert not any(info.values()) and torch.equal(
        model.get_parameter(stem + "weight").float(), codes.float() * rows
    )


def test_deepseek_v4_loads_with_every_value(tmp_path):
    if "deepseek_v4" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no DeepSeek-V4")
    tensors = save_as_deepseek_v4(tmp_path, 18)
    model, info = loaded(tmp_path, output_loading_info=True)
    assert not any(info.values())

    def stored(name):
        return tensors[f"layers.0.ffn.{name}.weight"], tensors[f"layers.0.ffn.{name}.scale"].float()

    def expert(name):
        (codes, scales), ones = stored(f"experts.2.{name}"), torch.full((128, 8), 0x38, dtype=torch.uint8)
        return decode_nvfp4(codes.view(torch.uint8), ones) * scales.repeat_interleave(32, 1)

    experts, (codes, scale) = experts_of(model), stored("shared_experts.w2")
    assert torch.equal(experts.gate_up_proj.dequantize()[2].float(), torch.cat([expert("w1"), expert("w3")]))
    assert torch.equal(experts.down_proj.dequantize()[2].float(), expert("w2"))
    assert torch.equal(
        model.model.layers[0].mlp.shared_experts.down_proj.weight.float(), codes.float() * scale
    )


def test_a_device_map_sees_the_packed_size(tmp_path):
    pytest.importorskip("accelerate")
    model = frozen(num_hidden_layers=4, num_experts=16)
    model.save_pretrained(tmp_path)
    packed = sum(
        part.nbytes for part in [*packed_parts(model), *(w for w in model.parameters() if w.requires_grad)]
    )
    got = loaded(tmp_path, device_map="auto", max_memory={"cpu": int(1.5 * packed)})
    assert_same_bits(logits(got), logits(model))


def test_other_layers_may_be_offloaded_to_disk(tmp_path):
    pytest.importorskip("accelerate")
    (model := frozen(num_hidden_layers=2)).save_pretrained(tmp_path)
    places = dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    got = loaded(
        tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert_same_bits(logits(got), logits(model))


def test_accelerate_offloads_frozen_experts_and_they_still_save(tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), frozen()
    want = logits(model)
    accelerate.cpu_offload(model, "cpu")
    assert experts_of(model).down_proj.is_meta
    assert_same_bits(model(torch.arange(3, 50)[None], use_cache=False).logits, want)
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(pretrained(tmp_path)), want)


def test_step_3_7_has_a_stack_for_each_projection(tmp_path):
    """The test builds a file in ModelOpt's layout, with a global scale for each expert and projection."""
    if "step3p7" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no Step-3.7")
    with_vision(kind="step3p7").save_pretrained(tmp_path)
    tensors, prefix, want = stored_tensors(tmp_path), "model.layers.0.moe", []
    for part in ("gate", "up", "down"):
        stem, (experts, rows, width) = f"{prefix}.{part}_proj.", tensors[f"{prefix}.{part}_proj.weight"].shape
        codes = torch.randint(256, (experts, rows, width // 2), dtype=torch.uint8)
        scales = torch.randint(0x30, 0x50, (experts, rows, width // 16), dtype=torch.uint8)
        factors = torch.randint(-9, -4, (experts,)).float().exp2()
        tensors |= {stem + "weight": codes, stem + "weight_scale": scales.view(torch.float8_e4m3fn)}
        tensors |= {stem + "weight_scale_2": factors, stem + "input_scale": torch.ones(experts)}
        want.append(torch.stack([*map(decode_nvfp4, codes, scales)]) * factors[:, None, None])
    write(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    model, info = pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    for gate_up, down in (load_experts(tmp_path, prefix), experts_of(model).parameters()):
        assert torch.equal(gate_up.dequantize().float(), torch.cat(want[:2], 1))
        assert torch.equal(down.dequantize().float(), want[2])
    model.save_pretrained(tmp_path / "again")
    again = stored_tensors(tmp_path / "again")
    assert again.keys() == {name for name in tensors if "input_scale" not in name}
    assert_same_bits(again.values(), [tensors[name] for name in again])


def test_a_state_with_a_global_scale_for_each_row_loads_and_saves(tmp_path):
    source, model = frozen(), frozen()
    down = quantize_experts(experts_of(source).down_proj.dequantize(), "nvfp4")
    down.global_scales = down.global_scales[:, None] * torch.randint(1, 3, (4, 64))
    experts_of(source).down_proj = down
    model.load_state_dict(source.state_dict())
    model.save_pretrained(tmp_path)
    assert_same_bits([logits(model), logits(pretrained(tmp_path))], [logits(source)] * 2)
    assert relative_error(logits(model), logits(frozen())) > 0.1


def test_what_we_cannot_read_is_refused_by_name(tmp_path):
    frozen().save_pretrained(tmp_path)
    config, tensors = json.loads((tmp_path / "config.json").read_text()), stored_tensors(tmp_path)
    stem, fp8 = "model.layers.0.mlp.experts.0.down_proj.", torch.float8_e4m3fn
    rotated = {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"R1": {}}}}
    for settings, changes, arguments, message in (
        (
            {"quantization_config": {"quant_method": "awq"}},
            {},
            {},
            r"but is of awq \(awq\): load the model's",
        ),
        (rotated, {}, {}, "no transform_config"),
        ({}, {stem + "weight": torch.ones(64, 96).to(fp8)}, {}, "must be for weights in fp8_block"),
        ({}, {"model.embed_tokens.weight": torch.ones(96, 64, 1).to(fp8)}, {}, "is quantized in a layout"),
        ({}, {stem + "pre_quant_scale": torch.ones(1)}, {}, "scales the activations"),
        ({}, {}, {"recipe": "mxfp8"}, "recipe must be for weights in nvfp4.*name 'nvfp4_a16'"),
        ({}, {}, {"prime_options": {"layers": {"0": "bf16"}}}, "recipe must be for weights in nvfp4"),
        ({}, {}, {"experts_implementation": "eager"}, "experts_implementation must be prime_"),
        ({}, {stem + "weight_scale": None}, {}, r"down_proj\.weight_scale is missing"),
        ({"num_hidden_layers": 2}, {}, {}, r"layers\.1\.mlp\.experts\.gate_up_proj is missing"),
        (
            {"moe_intermediate_size": 64},
            {},
            {},
            r"gate_up_proj must have shape \[4, 128, 64\], by the model's",
        ),
    ):
        edit_config(tmp_path, **config | settings)
        write(tmp_path, {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None})
        with pytest.raises(ValueError, match=message):
            loaded(tmp_path, **arguments)


@pytest.mark.parametrize("place", ["quantization_config", "text_config", "compression_config"])
def test_every_loader_refuses_rotated_weights(tmp_path, place):
    frozen().save_pretrained(tmp_path, convention="compressed-tensors")
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    prefix, file = "model.layers.0.mlp.experts", tmp_path / "model.safetensors"
    calls = [StoredModel, lambda folder: load_experts(folder, prefix), lambda _: load_experts(file, prefix)]
    calls += [pretrained, loaded] if place == "quantization_config" else []
    # Compressed-tensors writes an empty `transform_config` for a model that it did not rotate.
    edit_config(tmp_path, quantization_config=stored | {"transform_config": {}})
    for call in calls:
        call(tmp_path)
    stored["transform_config"] = {"config_groups": {"R1": {"type": "hadamard"}}}
    value = {"quantization_config": stored} if place == "text_config" else stored
    edit_config(tmp_path, **{"quantization_config": None} | {place: value})
    for call in calls:
        with pytest.raises(ValueError, match="no transform_config"):
            call(tmp_path)
