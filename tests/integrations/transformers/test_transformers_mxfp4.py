"""Tests models that are published in MXFP4, exports to MXFP4, and "nvfp4_a8" on stored weights."""

import json
import re
import warnings

import pytest
import torch
from checkpoints import assert_same_mxfp4
from safetensors.torch import load_file
from support import ROOT, assert_same_bits, relative_error

transformers = pytest.importorskip("transformers", "5.27")
peft = pytest.importorskip("peft")

from model_files import add_adapter, save_in_4_bits  # noqa: E402
from models import (  # noqa: E402
    contents,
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
from transformers.quantizers.quantizers_utils import should_convert_module  # noqa: E402

from prime_kernels import load_experts  # noqa: E402
from prime_kernels.transformers import PrimeConfig, freeze_experts, load_model, quantize_model  # noqa: E402

each_family = pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4", "mixtral"])


def publish(folder, kind, span=30):
    if kind == "deepseek_v4":
        return save_as_deepseek_v4(folder, span)
    return save_in_4_bits(folder, kind, "mxfp4", span=span)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def values_of(model):
    experts = experts_of(model)
    return torch.cat(
        [weight.detach().flatten().cpu() for weight in (experts.gate_up_proj, experts.down_proj)]
    )


def dequantized(folder, kind, **arguments):
    """Loads a checkpoint with transformers' own dequantizer."""
    config = transformers.Mxfp4Config if kind == "gpt_oss" else transformers.FineGrainedFP8Config
    return pretrained(folder, quantization_config=config(dequantize=True), **arguments)


@each_family
def test_a_published_model_is_saved_as_it_came(device, tmp_path, kind):
    tensors, again = publish(tmp_path, kind), tmp_path / "again"
    (model := pretrained(tmp_path, device_map=device)).save_pretrained(again)
    assert_same_mxfp4(stored_tensors(again), tensors)
    # DeepSeek-V4's dense layers are written in BF16, and so lose their scales.
    assert all(name.endswith(".scale") for name in stored_tensors(again).keys() ^ tensors.keys())
    got, want = (config_in(folder)["quantization_config"] for folder in (again, tmp_path))
    assert all(got.get(key) == want.get(key) for key in ("quant_method", "format", "scale_fmt"))
    assert config_in(again)["prime_options"]["recipe"] == "mxfp4_a16"
    loaded, info = pretrained(again, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert_same_bits(logits(loaded), logits(model))


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4"])
def test_training_for_no_steps_and_exporting_changes_no_value(tmp_path, kind):
    publish(source := tmp_path / "published", kind)
    trainer = dequantized(source, kind, experts_implementation="prime_mxfp4_a16")
    assert experts_of(trainer).down_proj.requires_grad
    assert_same_bits(logits(trainer), logits(pretrained(source)))
    trainer.save_pretrained(tmp_path / "trained")
    quantize_model(tmp_path / "trained", export := tmp_path / "export")
    assert stored_tensors(export).keys() <= stored_tensors(source).keys()
    for model in (pretrained(export), dequantized(export, kind, experts_implementation="eager")):
        assert values_of(model).any() and torch.equal(values_of(model), values_of(trainer))
    assert type(experts_of(model).down_proj) is torch.nn.Parameter
    # On a GPU, transformers replaces each module that this list leaves out with a quantized one.
    plain = config_in(export)["quantization_config"]["modules_to_not_convert"]
    candidates = torch.nn.Linear, type(experts_of(model))
    paths = [path for path, module in model.named_modules() if isinstance(module, candidates)]
    assert [path for path in paths if should_convert_module(path, plain)] == ["model.layers.0.mlp.experts"]


@pytest.mark.parametrize(
    ("kind", "recipe", "options", "convention"),
    [
        ("gpt_oss", "mxfp4_a8", {"layers": {"0": "bf16"}}, "modelopt"),
        ("gpt_oss", "mxfp4_a16", {}, "compressed-tensors"),
        ("nemotron_h", "mxfp4_a16", {}, "modelopt"),
        ("granitemoe", "mxfp4_a8", {}, "modelopt"),
        ("step3p7", "mxfp4_a16", {}, "modelopt"),
        ("mixtral", "nvfp4_a8", {"scale_search": True}, "modelopt"),
        ("mixtral", "nvfp4_a8", {"layers": {"0": "mxfp4_a8"}}, "compressed-tensors"),
        ("mixtral", "mxfp4_a16", {"layers": {"0": "nvfp4_a8"}}, "compressed-tensors"),
    ],
)
def test_a_trained_model_exports_with_its_values_and_its_recipe(
    device, tmp_path, kind, recipe, options, convention
):
    name, depth = f"prime_{recipe}", {"num_hidden_layers": 2} if "layers" in options else {}
    model = with_vision(name, kind).to(device) if kind == "step3p7" else tiny(kind, device, name, **depth)
    model.config.prime_options = options
    model.save_pretrained(tmp_path / "trained")
    model = pretrained(tmp_path / "trained", device_map=device)
    want = logits(model)
    quantize_model(tmp_path / "trained", tmp_path / "converted", convention=convention, device=device)
    freeze_experts(model, recipe)
    model.save_pretrained(tmp_path / "saved", convention=convention)
    for folder in ("converted", "saved"):
        again, info = pretrained(tmp_path / folder, device_map=device, output_loading_info=True)
        assert not any(info.values())
        assert_same_bits([*packed_parts(again), logits(again)], [*packed_parts(model), want])


def test_the_command_searches_scales_for_the_recipe_that_it_is_given(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "bf16")
    found = []
    for recipe in ("nvfp4_a8", "nvfp4_a16"):
        assert "scale search" in quantize_model(tmp_path / "bf16", tmp_path / recipe, recipe=recipe)
        freeze_experts(want := tiny("mixtral"), recipe, scale_search=True)
        assert_same_bits(packed_parts(pretrained(tmp_path / recipe)), packed_parts(want))
        found.append(values_of(want))
    assert not torch.equal(*found)


@pytest.mark.parametrize("format", ["modelopt", "mxfp4"])
def test_nvfp4_a8_takes_published_4_bit_weights(device, tmp_path, format):
    save_in_4_bits(tmp_path, "qwen3_moe", format)
    got, want = (load_model(tmp_path, recipe, device_map=device) for recipe in ("nvfp4_a8", None))
    assert experts_of(got).down_proj.format.name == "nvfp4" and torch.equal(values_of(got), values_of(want))
    assert 0 < relative_error(logits(got), logits(want)) < 0.15


def test_a_format_that_a_recipe_or_a_config_cannot_take_is_refused(tmp_path):
    frozen().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"recipe must be for weights in nvfp4.*name 'nvfp4_a16'"):
        load_model(tmp_path, "mxfp4_a16")
    freeze_experts(model := tiny("gpt_oss", num_hidden_layers=2), "mxfp4_a16", layers={"0": "nvfp4"})
    with pytest.raises(ValueError, match="convention must be 'compressed-tensors' for layers in mxfp4 and"):
        model.save_pretrained(tmp_path, convention="modelopt")


@pytest.mark.parametrize("other", ["fp8_block", "mxfp4_a16"])
def test_a_mix_that_modelopt_cannot_describe_is_saved_with_no_convention_named(tmp_path, other):
    """`Trainer` names none."""
    model = tiny("qwen3_moe", num_hidden_layers=2, moe_intermediate_size=128)
    freeze_experts(model, "nvfp4_a16", layers={"0": other})
    model.save_pretrained(tmp_path)
    assert config_in(tmp_path)["quantization_config"]["quant_method"] == "compressed-tensors"
    assert_same_bits(logits(pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("kind", "recipe"), [("gpt_oss", "mxfp4_a16"), ("mixtral", "mxfp4_a8"), ("mixtral", "mxfp8")]
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_not_exported(tmp_path, kind, recipe, value):
    experts_of(model := tiny(kind)).down_proj.data[1, 2, 3] = value
    model.save_pretrained(tmp_path / "bf16")
    with pytest.raises(ValueError, match="must be finite, but the weights hold NaN"):
        quantize_model(tmp_path / "bf16", tmp_path / "out", recipe=recipe)
    freeze_experts(model, recipe)
    with pytest.raises(ValueError, match="must be finite, but the weights hold NaN"):
        model.save_pretrained(tmp_path / "out")
    assert contents(tmp_path / "out") == {}


def test_weights_that_came_from_one_file_move_between_the_4_bit_formats(tmp_path):
    """Version 0.1.0 held MXFP4 as NVFP4, so what it saved of such a model is in NVFP4."""
    publish(tmp_path, "gpt_oss", 3)
    old, prefix = load_model(tmp_path, "nvfp4_a16"), "model.layers.0.mlp.experts"
    old.save_pretrained(tmp_path / "old", convention="compressed-tensors")
    in_parts = {
        f"{prefix}.{name}.{part}": getattr(weight.packed, part)
        for name, weight in experts_of(old).named_parameters()
        for part in ("codes", "block_scales", "global_scales")
        if "bias" not in name
    }
    for recipe, state in (
        ("mxfp4_a16", old.state_dict()),
        ("mxfp4_a16", in_parts),
        ("mxfp4_a16", stored_tensors(tmp_path / "old")),
        ("nvfp4_a16", load_model(tmp_path).state_dict()),
        ("nvfp4_a16", stored_tensors(tmp_path)),
    ):
        (model := frozen("gpt_oss", recipe)).load_state_dict(state, strict=False)
        assert torch.equal(values_of(model), values_of(old))
    experts = experts_of(model := load_model(tmp_path))
    experts.gate_up_proj, experts.down_proj = load_experts(tmp_path, prefix)
    assert_same_bits(logits(model), logits(load_model(tmp_path)))
    with pytest.raises(RuntimeError, match="must be in mxfp4, or convert to it exactly"):
        model.load_state_dict(frozen("gpt_oss").state_dict())


@each_family
@pytest.mark.parametrize("reverse", [False, True])
def test_codes_and_scales_load_from_different_shards_in_either_order(tmp_path, kind, reverse):
    """The model starts with blocks of zeros where the checkpoint has none."""
    publish(tmp_path, kind, 3)
    want, model = load_model(tmp_path), load_model(tmp_path)
    want.save_pretrained(tmp_path / "again")
    experts_of(model).down_proj.codes.zero_()
    tensors = load_file(tmp_path / "again" / "model.safetensors")
    for scales in (reverse, not reverse):
        shard = {name: part for name, part in tensors.items() if ("scale" in name) == scales}
        model.load_state_dict(shard, strict=False)
    assert_same_bits(packed_parts(model), packed_parts(want))


@pytest.mark.parametrize("recipe", ["mxfp4_a16", "nvfp4_a8"])
def test_an_adapter_reloads_and_merges_under_its_recipe(tmp_path, recipe):
    tiny("gpt_oss").save_pretrained(base := tmp_path / "base")
    tuned = add_adapter(load_model(base, recipe), adapter := tmp_path / "adapter")
    assert_same_bits(logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), logits(tuned))
    quantize_model(base, tmp_path / "merged", adapter=adapter)
    plain = peft.PeftModel.from_pretrained(pretrained(base), adapter).merge_and_unload()
    freeze_experts(plain, recipe)
    assert_same_bits(logits(pretrained(tmp_path / "merged")), logits(plain))


@pytest.mark.parametrize("recipe", [None, "mxfp4_a8", "nvfp4_a16"])
def test_a_quantization_config_of_none_is_the_same_as_none_given(tmp_path, recipe):
    if recipe is None:
        publish(tmp_path, "gpt_oss")
    else:
        frozen("gpt_oss" if recipe == "mxfp4_a8" else "qwen3_moe", recipe).save_pretrained(tmp_path)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=None, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values())
    assert_same_bits(logits(model), logits(pretrained(tmp_path)))


def test_an_adapter_brings_its_recipe_to_a_loaded_model_unless_one_was_named(tmp_path):
    publish(base := tmp_path / "base", "gpt_oss", 3)
    want = logits(add_adapter(load_model(base, "mxfp4_a8"), adapter := tmp_path / "a8"))
    add_adapter(load_model(base, "nvfp4_a16"), tmp_path / "nvfp4")
    add_adapter(load_model(base), tmp_path / "a16")
    auto = transformers.AutoModelForCausalLM.from_pretrained
    with warnings.catch_warnings(action="error"):
        assert_same_bits(logits(tuned := peft.PeftModel.from_pretrained(auto(base), adapter)), want)
        (direct := load_model(base)).load_adapter(str(adapter))
    assert direct.config._experts_implementation == "prime_mxfp4_a8"
    assert direct.config.prime_options["recipe"] == "mxfp4_a8"
    with pytest.warns(UserWarning, match="under recipe='mxfp4_a16', but .* under recipe='mxfp4_a8'"):
        tuned.load_adapter(tmp_path / "a16", "second")
    assert_same_bits(logits(tuned), want)
    (switched := auto(base)).set_experts_implementation("prime_mxfp4_a16")
    for model, folder, name in (
        (load_model(base, "mxfp4_a16"), adapter, "mxfp4_a8"),
        (auto(base, experts_implementation="prime_mxfp4_a16"), adapter, "mxfp4_a8"),
        (auto(base, prime_options={"recipe": "mxfp4_a16"}), adapter, "mxfp4_a8"),
        (switched, adapter, "mxfp4_a8"),
        (auto(base), tmp_path / "nvfp4", "nvfp4_a16"),
    ):
        with pytest.warns(UserWarning, match=f"under recipe='{name}'.* but .* under recipe='mxfp4_a16'"):
            peft.PeftModel.from_pretrained(model, folder)
        assert model.config._experts_implementation == "prime_mxfp4_a16"


def test_each_refusal_of_a_published_model_names_a_way_that_works(tmp_path):
    publish(base := tmp_path / "base", "gpt_oss", 3)
    tuned = add_adapter(load_model(base), adapter := tmp_path / "adapter")
    for call in (
        tuned.merge_and_unload,
        lambda: quantize_model(base, tmp_path / "out", adapter=adapter),
        lambda: load_model(base, "bf16"),
        lambda: pretrained(base, experts_implementation="eager"),
    ):
        with pytest.raises(ValueError, match=r"PrimeConfig\(dequantize=True\)"):
            call()
    with pytest.raises(ValueError, match="got 'gpt-oss': leave it out"):
        load_model(base).save_pretrained(tmp_path / "out", convention="gpt-oss")
    dequantized(base, "gpt_oss").save_pretrained(tmp_path / "bf16")
    quantize_model(tmp_path / "bf16", tmp_path / "out", adapter=adapter)
    plain = peft.PeftModel.from_pretrained(pretrained(tmp_path / "bf16"), adapter).merge_and_unload()
    freeze_experts(plain, "mxfp4_a16")
    assert_same_bits(logits(pretrained(tmp_path / "out")), logits(plain))


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4"])
def test_an_adapter_of_dequantized_experts_comes_back_on_those(tmp_path, kind):
    publish(base := tmp_path / "base", kind, 3)
    trainer = dequantized(base, kind, experts_implementation="prime_mxfp4_a16")
    want = logits(add_adapter(trainer, adapter := tmp_path / "adapter"))
    got = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, attn_implementation="eager")
    assert_same_bits(logits(got), want)


def test_eager_experts_multiply_the_dequantized_weights(tmp_path):
    (model := frozen("gpt_oss", "mxfp4_a8")).save_pretrained(tmp_path)
    ours = logits(model)
    assert_same_bits(logits(dequantized(tmp_path, "gpt_oss")), ours)
    model.set_experts_implementation("eager")
    want = logits(dequantized(tmp_path, "gpt_oss", experts_implementation="eager"))
    assert relative_error(logits(model), want) < 0.1 * relative_error(ours, want)
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(pretrained(tmp_path / "again")), ours)


def test_frozen_experts_neither_take_nor_record_a_recipe_for_another_format(tmp_path):
    want = logits(model := frozen("gpt_oss", "mxfp4_a16"))
    message = "recipe must be for weights in mxfp4, since .* is frozen in that format, but is 'nvfp4_a16'"
    with pytest.raises(ValueError, match=message):
        model.set_experts_implementation("prime_nvfp4_a16")
    assert_same_bits(logits(model), want)
    model.config.prime_options["layers"] = {"0": "nvfp4_a16"}
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == {}


def test_the_docs_dequantize_any_checkpoint_for_training(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "transformers.md").read_text()
    (sample,) = re.findall(r"### Dequantizing a checkpoint.*?```python\n(.*?)```", page, re.DOTALL)
    publish(source := tmp_path / "frozen", "mixtral")
    monkeypatch.chdir(tmp_path)
    exec(sample, {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "PrimeConfig": PrimeConfig})
    trainer, info = pretrained(
        tmp_path / "dequantized", output_loading_info=True, experts_implementation="prime_mxfp4_a16"
    )
    assert not any(info.values()) and experts_of(trainer).down_proj.requires_grad
    assert_same_bits(logits(trainer), logits(pretrained(source)))
