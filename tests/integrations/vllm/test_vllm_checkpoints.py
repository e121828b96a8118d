"""Tests serving checkpoints whose experts are in NVFP4, MXFP4 or MXFP8."""

import importlib.util
import json
import pickle
import re

import pytest
import torch
from checkpoints import write
from support import assert_same_bits

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import HAS_DEEPSEEK_V4, Sampler, assert_has_the_trainers_bits, tokens, weights_in  # isort: skip
from model_files import KINDS, compressed_tensors, save_in_4_bits, saved, take_a_step, update_config
from models import save_as_deepseek_v4, tiny

from prime_kernels import load_experts, moe
from prime_kernels.transformers import freeze_experts, load_model, quantize_model

FILES = [(kind, format) for kind in KINDS for format in ("modelopt", "nvfp4", "mxfp4")]
FILES.remove(("gpt_oss", "nvfp4"))


@pytest.mark.parametrize(
    ("kind", "format", "recipe"),
    [(*file, recipe) for file in FILES for recipe in ("nvfp4", "nvfp4_a16")]
    + [(*file, "nvfp4_a8") for file in FILES[:3]]
    + [(kind, "mxfp4", recipe) for kind in ("mixtral", "gpt_oss") for recipe in ("mxfp4_a16", "mxfp4_a8")],
)
def test_a_checkpoint_is_served_with_its_own_values(tmp_path, kind, format, recipe):
    save_in_4_bits(tmp_path, kind, format)
    sampler = Sampler(tmp_path, f"prime_{recipe}")
    assert_has_the_trainers_bits(sampler, load_model(tmp_path, recipe))
    config = sampler.config.quant_config
    copy = pickle.loads(pickle.dumps(config))
    assert type(copy) is type(config) and copy.recipes.default.name == recipe


@pytest.mark.parametrize(
    ("kind", "convention"),
    [(kind, "modelopt") for kind in KINDS] + [(kind, "compressed-tensors") for kind in KINDS[:3]],
)
def test_what_a_frozen_model_saves_is_served(tmp_path, kind, convention):
    freeze_experts(model := tiny(kind), "nvfp4", four_over_six=True)
    model.save_pretrained(tmp_path, convention=convention)
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_nvfp4"), load_model(tmp_path, "nvfp4"))


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_mxfp8_is_served_with_its_own_values_and_updated(tmp_path, kind, convention):
    freeze_experts(model := tiny(kind), "mxfp8")
    model.save_pretrained(tmp_path, convention=convention)
    sampler = Sampler(tmp_path, "prime_mxfp8")
    assert_has_the_trainers_bits(sampler, model)
    take_a_step(trainer := saved(tmp_path / "plain", kind, "mxfp8"), tmp_path / "plain")
    sampler.in_buckets(weights_in(tmp_path / "plain"), finish=False)
    assert_has_the_trainers_bits(sampler, trainer)
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, model)
    with pytest.raises(ValueError, match="cannot serve a checkpoint in MXFP8: use prime_mxfp8"):
        Sampler(tmp_path, "prime_nvfp4_a16")


def test_gpt_oss_is_served_after_training_and_after_loading_its_mxfp4(tmp_path):
    trainer = saved(tmp_path / "trained", "gpt_oss", "nvfp4_a16")
    quantize_model(tmp_path / "trained", tmp_path / "export")
    assert_has_the_trainers_bits(Sampler(tmp_path / "export", "prime_nvfp4_a16"), trainer)
    save_in_4_bits(tmp_path / "published", "gpt_oss", "mxfp4")
    (model := load_model(tmp_path / "published", "nvfp4_a16")).save_pretrained(tmp_path / "again")
    assert_has_the_trainers_bits(Sampler(tmp_path / "again", "prime_nvfp4_a16"), model)


def test_gpt_oss_with_a_global_scale_for_each_row_is_refused(tmp_path):
    save_in_4_bits(tmp_path / "published", "gpt_oss", "mxfp4", span=17)
    load_model(tmp_path / "published", "nvfp4_a16").save_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match="separate tensors"):
        Sampler(tmp_path / "again", "prime_nvfp4_a16")


def test_gpt_oss_in_mxfp8_is_refused(tmp_path):
    freeze_experts(model := tiny("gpt_oss"), "mxfp8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be read from MXFP8 in this model"):
        Sampler(tmp_path, "prime_mxfp8")


@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_an_export_with_a_recipe_for_each_layer_is_served(tmp_path, convention):
    export, layers = tmp_path / "export", {"0": "bf16", "1": "mxfp8"}
    tiny("qwen3_moe", num_hidden_layers=3).save_pretrained(tmp_path / "plain")
    quantize_model(tmp_path / "plain", export, layers=layers, convention=convention)
    trainer = load_model(export)
    for overrides in ({}, {"prime_options": {}}):
        sampler = Sampler(export, "prime_nvfp4_a16", hf_overrides=overrides)
        assert [layer.quant_method.recipe.name for layer in sampler.layers] == ["bf16", "mxfp8", "nvfp4_a16"]
        assert_has_the_trainers_bits(sampler, trainer)


@pytest.mark.parametrize(
    ("kind", "layers", "convention"),
    [
        ("gpt_oss", {"0": "bf16"}, "modelopt"),
        ("qwen3_moe", {"0": "bf16", "1": "nvfp4_a8", "2": "mxfp8"}, "compressed-tensors"),
    ],
)
def test_an_export_in_mxfp4_with_other_recipes_for_some_layers_is_served(tmp_path, kind, layers, convention):
    options = {"layers": layers, "scale_search": True}
    trainer = saved(tmp_path / "plain", kind, "mxfp4_a8", options, num_hidden_layers=len(layers) + 1)
    quantize_model(tmp_path / "plain", tmp_path / "export", convention=convention)
    assert_has_the_trainers_bits(Sampler(tmp_path / "export", "prime_mxfp4_a8"), trainer)


def test_gpt_oss_in_the_mxfp4_of_compressed_tensors_is_refused(tmp_path):
    freeze_experts(model := tiny("gpt_oss"), "mxfp4_a16")
    model.save_pretrained(tmp_path, convention="compressed-tensors")
    with pytest.raises(ValueError, match="save the model with convention='modelopt'"):
        Sampler(tmp_path, "prime_mxfp4_a16")


def test_llama_4_with_one_global_scale_for_all_experts(tmp_path):
    tensors = save_in_4_bits(tmp_path, "llama4_text", "modelopt")
    want = load_experts(tmp_path, "model.layers.0.feed_forward.experts")
    write(tmp_path, {f"language_model.{name}": tensor for name, tensor in tensors.items()})
    text = json.loads((tmp_path / "config.json").read_text())
    stored = text.pop("quantization_config")
    stored["ignore"] += ["*shared_expert*", "*lm_head"]
    config = {
        "model_type": "llama4",
        "architectures": ["Llama4ForConditionalGeneration"],
        "dtype": "bfloat16",
    }
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"text_config": text, "quantization_config": stored})
    )
    served = Sampler(tmp_path, "prime_nvfp4_a16", language_model_only=True).experts.quant_method.loader.served
    assert_same_bits([part.weight.dequantize() for part in served], [weight.dequantize() for weight in want])


@pytest.mark.parametrize("algorithm", ["NVFP4", "MIXED_PRECISION"])
def test_modelopt_described_only_in_its_own_file(tmp_path, algorithm):
    save_in_4_bits(tmp_path, "qwen3_moe", "modelopt")
    trainer = load_model(tmp_path)
    update_config(tmp_path, quantization_config=None)
    stored = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "group_size": 16}
    stored["exclude_modules"] = ["lm_head", "model.layers.0.self_attn*", "model.layers.0.mlp.gate"]
    stored["quantized_layers"] = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    described = {"producer": {"name": "modelopt", "version": "0.37.0"}, "quantization": stored}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    if algorithm == "MIXED_PRECISION":
        # vLLM then reads the list of layers from ModelOpt's file.
        update_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_nvfp4_a16"), trainer)


def test_mixed_precision_with_a_format_for_each_layer(tmp_path):
    tensors, groups = {}, {}
    for layer, format in enumerate(("nvfp4", "mxfp4")):
        saved = save_in_4_bits(tmp_path / format, "qwen3_moe", format, layers=layer, num_hidden_layers=3)
        tensors |= {name: saved[name] for name in saved if bool(layer) == ("layers.1." in name)}
        groups[format] = compressed_tensors(format, rf"re:.*layers\.{layer}\..*experts\..*")["config_groups"][
            "experts"
        ]
    tiny("qwen3_moe", num_hidden_layers=3).save_pretrained(tmp_path)
    write(tmp_path, tensors)
    stored = compressed_tensors("nvfp4") | {"format": "mixed-precision", "config_groups": groups}
    update_config(tmp_path, quantization_config=stored)
    sampler = Sampler(tmp_path, "prime_nvfp4_a16")
    for layer, format in enumerate(("nvfp4", "mxfp4", "nvfp4")):
        got, ids, weights = sampler(tokens(), layer=layer)
        assert_same_bits(
            got,
            load_model(tmp_path / format, "nvfp4_a16")
            .model.layers[layer]
            .mlp.experts(tokens(), ids, weights),
        )
    assert [layer.quant_method.recipe.name for layer in sampler.layers] == ["nvfp4_a16", "nvfp4_a16", "bf16"]


def test_a_layers_recipe_holds_whatever_the_file_stores(tmp_path):
    save_in_4_bits(tmp_path, "qwen3_moe", "nvfp4", layers="[01]", num_hidden_layers=3)
    recipes = {"0": "bf16", "1": "mxfp8", "2": "nvfp4"}
    sampler = Sampler(tmp_path, "prime_nvfp4_a16", hf_overrides={"prime_options": {"layers": recipes}})
    for layer, recipe in zip(load_model(tmp_path).model.layers, recipes.items(), strict=True):
        stored = layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj
        plain = [weight.dequantize().detach().bfloat16() for weight in stored]
        got, ids, weights = sampler(tokens(), layer=int(recipe[0]))
        assert_same_bits(got, moe(tokens(), *plain, ids, weights, recipe=recipe[1]))


@pytest.mark.parametrize(("kind", "format"), [*FILES[:3], *FILES[-2:]])
def test_a_file_that_lacks_a_tensor_of_the_experts_is_refused(tmp_path, kind, format):
    tensors = save_in_4_bits(tmp_path, kind, format)
    lost = [name for name in tensors if re.search(r"experts\.(2\.up|gate_up)_proj(?!.*input_scale)", name)]
    assert len(lost) >= 2
    for names in (*([name] for name in lost), [name for name in tensors if ".experts." in name]):
        write(tmp_path, {name: tensors[name] for name in tensors if name not in names})
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts must get all .* but lacks w13_"):
            Sampler(tmp_path, "prime_nvfp4_a16")


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    def assert_refused(message, recipe="nvfp4_a16"):
        with pytest.raises(ValueError, match=message):
            Sampler(tmp_path, f"prime_{recipe}")

    save_in_4_bits(tmp_path, "qwen3_moe", "mxfp4", span=19)
    assert_refused(r"experts\.w13_weight_scale must have scales within 18 powers")
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_mxfp4_a16"), load_model(tmp_path))
    assert_refused("prime_mxfp8 cannot serve a checkpoint in MXFP4: use prime_mxfp4_a16", "mxfp8")
    update_config(tmp_path, quantization_config=compressed_tensors("mxfp4") | {"transform_config": {"a": 1}})
    assert_refused("has a transform_config")
    tensors = save_in_4_bits(tmp_path, "qwen3_moe", "nvfp4")
    assert_refused("prime_mxfp4_a8 cannot serve a checkpoint in NVFP4: use prime_nvfp4_a16", "mxfp4_a8")
    write(tmp_path, tensors | {"model.layers.0.mlp.experts.1.down_proj.weight_global_scale": torch.zeros(1)})
    assert_refused("w2_weight_global_scale must give finite weights")
    save_in_4_bits(tmp_path, "qwen3_moe", "nvfp4", layers=5)
    assert_refused("would run no layer of this model")
    save_in_4_bits(tmp_path, "gpt_oss", "nvfp4")
    assert_refused("must be in ModelOpt's NVFP4")


@pytest.mark.skipif(not HAS_DEEPSEEK_V4, reason="this vLLM has no DeepSeek-V4 for the CPU")
def test_deepseek_v4_is_served_with_its_own_values(tmp_path):
    save_as_deepseek_v4(tmp_path)
    sampler = Sampler(tmp_path, "prime_nvfp4_a16")
    assert type(sampler.block.shared_experts.down_proj.quant_method).__name__ == "Fp8LinearMethod"
    assert_has_the_trainers_bits(sampler, load_model(tmp_path, "nvfp4_a16"))
    save_as_deepseek_v4(tmp_path, 18)
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, load_model(tmp_path, "nvfp4_a16"))
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_mxfp4_a8"), load_model(tmp_path, "mxfp4_a8"))
    tensors = save_as_deepseek_v4(tmp_path, expert_dtype="fp8")
    for name in filter(re.compile(r".*\.experts\..*\.weight").fullmatch, list(tensors)):
        tensors[name] = torch.randn(128, 128).to(torch.float8_e4m3fn)
        tensors[name.replace(".weight", ".scale")] = (torch.rand(1, 1) / 16).to(torch.float8_e8m0fnu)
    write(tmp_path, tensors)
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_fp8_block"), load_model(tmp_path))
    with pytest.raises(ValueError, match="cannot serve a checkpoint in FP8: use prime_fp8_block"):
        Sampler(tmp_path, "prime_nvfp4_a16")
