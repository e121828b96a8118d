"""`load_model`, `save_pretrained` with frozen experts, and the command that does both."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoints import write
from layers import each_recipe
from reference import decode_nvfp4
from safetensors.torch import load_file
from support import assert_same_bits, relative_error, run_python

transformers = pytest.importorskip("transformers")

from models import MODELS, experts_of, save_as_deepseek_v4, tiny  # noqa: E402

from prime_kernels import QuantizedExperts  # noqa: E402
from prime_kernels.transformers import _quantizer, freeze_experts, load_model, quantize_model  # noqa: E402

each_model = pytest.mark.parametrize("kind", MODELS)


def logits(model):
    return model(torch.arange(3, 50, device=model.device)[None], use_cache=False).logits


def loaded(folder, *recipe, **arguments):
    return load_model(folder, *recipe, attn_implementation="eager", **arguments)


def frozen(kind="qwen3_moe", recipe="nvfp4_a16", device="cpu", **changes):
    freeze_experts(model := tiny(kind, device, **changes), recipe)
    return model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@each_recipe
def test_bf16_is_quantized_as_it_loads(device, tmp_path, kind, recipe):
    trainer = tiny(kind, device, f"prime_{recipe}", num_hidden_layers=2)
    trainer.config.prime_options, trainer.generation_config.max_new_tokens = {"four_over_six": True}, 3
    trainer.save_pretrained(tmp_path, max_shard_size="100KB")
    model = loaded(tmp_path, recipe, device_map=device)
    assert isinstance(experts_of(model).down_proj, QuantizedExperts) and not model.training
    assert model.generation_config.max_new_tokens == 3 and model.name_or_path == str(tmp_path)
    assert_same_bits(logits(model), logits(trainer))
    experts_of(trainer).down_proj.data.neg_()
    model.load_state_dict(trainer.state_dict())
    assert_same_bits(logits(model), logits(trainer))


def test_the_experts_are_never_whole_in_bf16(tmp_path, monkeypatch):
    def count(recipe, module, name, weight):
        modules.add(module)
        held.append(sum(not own.is_meta for one in modules for own in one.parameters()))
        return quantized(recipe, module, name, weight)

    modules, held, quantized = set(), [], _quantizer.quantized
    monkeypatch.setattr(_quantizer, "quantized", count)
    tiny("mixtral", num_hidden_layers=3).save_pretrained(tmp_path)
    loaded(tmp_path, prime_options={"arithmetic": "prime"})
    assert held == [0] * 6 and all(own.config.prime_options["arithmetic"] == "prime" for own in modules)


@each_model
@pytest.mark.parametrize("options", [{}, {"four_over_six": True, "arithmetic": "flashinfer-exact"}], ids=str)
def test_a_trained_model_exports_with_the_values_of_its_training(device, tmp_path, kind, options):
    model = tiny(kind, device, "prime_nvfp4", num_hidden_layers=2, tie_word_embeddings=True)
    model.config.prime_options = options
    want = logits(model)
    freeze_experts(model, "nvfp4")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("model-*"))) > 2 and not hasattr(model.config, "quantization_config")
    again = loaded(tmp_path, "nvfp4", device_map=device)
    assert_same_bits(list(experts_of(again).buffers()), list(experts_of(model).buffers()))
    assert_same_bits(logits(again), want)
    again.save_pretrained(tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_same_bits(logits(loaded(tmp_path, "nvfp4", device_map=device)), want)


def test_a_failed_save_changes_nothing(tmp_path):
    frozen().save_pretrained(tmp_path)
    before, model = contents(tmp_path), frozen("mixtral")
    full = mock.patch("transformers.modeling_utils.safe_save_file", side_effect=[None, OSError("no space")])
    with full, pytest.raises(OSError, match="no space"):
        model.save_pretrained(tmp_path, max_shard_size="30KB")
    model.save_pretrained(tmp_path, is_main_process=False)
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    with pytest.raises(ValueError, match="no quantization_config of its own"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_layer_that_its_maker_left_in_bf16_stays_so(tmp_path):
    want = tiny("qwen3_moe", implementation="prime_nvfp4_a16", num_hidden_layers=2)
    want.save_pretrained(tmp_path / "bf16")
    frozen(num_hidden_layers=2).save_pretrained(tmp_path / "nvfp4")
    tensors = {}
    for layer, name in enumerate(("nvfp4", "bf16")):
        own = load_file(tmp_path / name / "model.safetensors")
        tensors |= {key: value for key, value in own.items() if f"layers.{1 - layer}." not in key}
    write(tmp_path / "nvfp4", tensors)
    model = loaded(tmp_path / "nvfp4")
    model.save_pretrained(tmp_path)
    x, ids, weights = torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    plain = tiny("qwen3_moe", implementation="prime_bf16", num_hidden_layers=2)
    for own in (model, loaded(tmp_path)):
        for layer, reference in enumerate((want, plain)):
            assert_same_bits(
                *(one.model.layers[layer].mlp.experts(x, ids, weights) for one in (own, reference))
            )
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
    tensors, stem = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn.q_proj."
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
    packed = sum(own.nbytes for own in model.state_dict().values())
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


def test_what_we_cannot_read_is_refused_by_name(tmp_path):
    frozen().save_pretrained(tmp_path)
    config, tensors = (
        json.loads((tmp_path / "config.json").read_text()),
        load_file(tmp_path / "model.safetensors"),
    )
    stem = "model.layers.0.mlp.experts.0.up_proj."
    for settings, changes, arguments, message in (
        ({"quantization_config": {"quant_method": "awq"}}, {}, {}, r"but is of awq \(awq\)"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, {}, "but is of fp8"),
        (
            {"quantization_config": config["quantization_config"] | {"transform_config": [1]}},
            {},
            {},
            "rotates",
        ),
        ({}, {stem + "weight": torch.ones(1).to(torch.float8_e4m3fn)}, {}, r"up_proj\.weight must be NVFP4"),
        ({}, {stem + "pre_quant_scale": torch.ones(1)}, {}, "scales the activations"),
        ({}, {}, {"recipe": "mxfp8"}, "recipe must be 'nvfp4_a16' or 'nvfp4'"),
        ({}, {}, {"dtype": torch.float16}, r"dtype must be torch\.bfloat16"),
        ({}, {stem + "weight_scale": None}, {}, r"up_proj\.weight_scale is missing"),
        ({"num_hidden_layers": 2}, {}, {}, r"layers\.1\.mlp\.experts\.down_proj is missing"),
        (
            {"moe_intermediate_size": 64},
            {},
            {},
            r"gate_up_proj must have shape \[4, 128, 64\], by the model's config",
        ),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        write(tmp_path, {name: own for name, own in (tensors | changes).items() if own is not None})
        with pytest.raises(ValueError, match=message):
            loaded(tmp_path, **arguments)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_trainer_saves_and_resumes(tmp_path, kind):
    pytest.importorskip("accelerate")

    def train(resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / "run", max_steps=4, save_steps=2, learning_rate=0.01, per_device_train_batch_size=2,
            use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).view(8, 12)]
        trainer = transformers.Trainer(loaded(tmp_path / "start"), arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume)
        return logits(trainer.model.eval())

    (start := frozen(kind)).save_pretrained(tmp_path / "start")
    want = train()
    assert relative_error(want, logits(start)) > 0.1
    assert_same_bits(logits(loaded(tmp_path / "run" / "checkpoint-4")), want)
    assert_same_bits(train(str(tmp_path / "run" / "checkpoint-2")), want)


def test_the_quantize_command(tmp_path):
    source, out = tmp_path / "my model", tmp_path / "out"
    (model := tiny("mixtral")).save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    command = "-m", "prime_kernels", "quantize", source, out, "--four-over-six"
    before, after, error = map(
        float, re.findall(r"\d\.\d+", run_python(*command).stdout.partition(": the")[2])
    )
    assert after / before == pytest.approx(0.29, abs=0.02) and 0.07 < error < 0.1
    freeze_experts(model, "nvfp4_a16", four_over_six=True)
    assert_same_bits(logits(loaded(out)), logits(model))
    assert (out / "tokenizer.json").exists()
    assert "must be a new or empty folder" in run_python(*command, status=1).stderr


@pytest.mark.parametrize(
    ("trained", "given", "searches"),
    [(None, {}, True), (None, {"scale_search": False}, False), ({"arithmetic": "flashinfer"}, {}, False)],
)
def test_quantizing_searches_unless_it_is_told_how_to_quantize(tmp_path, trained, given, searches):
    (model := tiny("mixtral")).config.prime_options = trained
    model.save_pretrained(tmp_path / "source")
    assert ("scale search" in quantize_model(tmp_path / "source", tmp_path / "out", **given)) == searches
    freeze_experts(model, "nvfp4_a16", scale_search=searches)
    assert_same_bits(logits(loaded(tmp_path / "out")), logits(model))


def test_quantizing_keeps_its_codes_in_files(tmp_path, monkeypatch):
    def check_and_save(tensors, *args, **kwargs):
        mapped = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if out in line]
        ranges = [range(*(int(end, 16) for end in own.split("-"))) for own in mapped]
        codes = [own for name, own in tensors.items() if name.endswith("weight_packed")]
        found.extend(any(own.data_ptr() in addresses for addresses in ranges) for own in codes)
        save(tensors, *args, **kwargs)

    tiny("mixtral", num_hidden_layers=2).save_pretrained(tmp_path / "source")
    found, out, save = [], str(tmp_path / "out"), transformers.modeling_utils.safe_save_file
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", check_and_save)
    quantize_model(tmp_path / "source", out)
    assert len(found) == 2 * 4 * 3 and all(found)
    assert not list(Path(out).glob(".*"))
