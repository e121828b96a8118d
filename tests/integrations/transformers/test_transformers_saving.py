"""Tests that transformers' usual calls load what `save_pretrained` wrote as the model that was saved."""

import itertools
import json
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from reference import decode_nvfp4
from safetensors.torch import load_file
from support import assert_same_bits, relative_error
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

transformers = pytest.importorskip("transformers")

from models import (  # noqa: E402
    FAMILIES,
    OTHERS,
    contents,
    experts_of,
    frozen,
    logits,
    packed_parts,
    pretrained,
    tiny,
    with_vision,
)

from prime_kernels import model_recipe  # noqa: E402
from prime_kernels.checkpoint import StoredModel  # noqa: E402
from prime_kernels.transformers import freeze_experts, load_model, quantize_model  # noqa: E402

# Llama-4 does not use the experts interface.
KINDS = [kind for kind in [*FAMILIES, *OTHERS, "qwen3_vl_moe", "step3p7"] if kind != "llama4_text"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_loads_as_it_was_frozen_or_converted(tmp_path, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    model = tiny(kind) if kind in FAMILIES | OTHERS else with_vision(kind=kind)
    if not any("has_gate" in vars(module) for module in model.modules()):
        pytest.skip("does not use the experts interface in this transformers")
    model.save_pretrained(tmp_path / "bf16")
    model = pretrained(tmp_path / "bf16")
    freeze_experts(model, "nvfp4")
    model.save_pretrained(tmp_path / "saved")
    quantize_model(tmp_path / "bf16", tmp_path / "converted", recipe="nvfp4", scale_search=False)
    for name in ("saved", "converted"):
        again, info = pretrained(tmp_path / name, output_loading_info=True)
        assert not any(info.values()) and len(packed_parts(model)) == 6
        assert_same_bits([*packed_parts(again), logits(again)], [*packed_parts(model), logits(model)])


def test_gpt_oss_is_written_as_modelopt_writes_it_and_is_read_with_its_gate_first(tmp_path):
    model, prefix = frozen("gpt_oss"), "model.layers.0.mlp.experts."
    model.save_pretrained(tmp_path)
    weight, tensors = model.get_parameter(f"{prefix}gate_up_proj"), load_file(tmp_path / "model.safetensors")
    codes, scales, factors = (
        tensors[f"{prefix}gate_up_proj{ending}"] for ending in ("", "_weight_scale", "_weight_scale_2")
    )
    # In transformers, the weight is [E, K, 2I], and its columns alternate between the gate and up.
    decoded = decode_nvfp4(codes[1].T.contiguous(), scales[1].T.contiguous().view(torch.uint8)) * factors[1]
    assert decoded.any() and torch.allclose(weight[1].T.double(), decoded.double(), rtol=2**-8, atol=0)
    with StoredModel(tmp_path) as stored:
        assert_same_bits(stored.read_experts(prefix, "gate_up_proj").parts, weight.packed.parts)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_a_trained_model_exports_with_the_values_of_its_training(device, tmp_path, kind, recipe, convention):
    model = tiny(kind, device, f"prime_{recipe}", num_hidden_layers=2, tie_word_embeddings=True)
    model.config.prime_options = {"four_over_six": True, "arithmetic": "flashinfer-exact"}
    want = logits(model)
    freeze_experts(model, recipe)
    model.save_pretrained(tmp_path, max_shard_size="60KB", convention=convention)
    assert len(list(tmp_path.glob("model-*"))) > 2 and not hasattr(model.config, "quantization_config")
    stored = json.loads((tmp_path / "config.json").read_text()).get("quantization_config")
    assert stored is None if recipe == "bf16" else stored["quant_method"] == convention
    again = load_model(tmp_path, device_map=device, attn_implementation="eager")
    assert_same_bits([*packed_parts(again), logits(again)], [*packed_parts(model), want])
    again.save_pretrained(tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_same_bits(logits(pretrained(tmp_path, device_map=device)), want)


@pytest.mark.parametrize(
    "make", [lambda name: tiny("mixtral", implementation=name), with_vision], ids=["text", "vision"]
)
def test_a_trainable_model_records_its_recipe(tmp_path, make):
    (model := make("prime_nvfp4")).save_pretrained(tmp_path / "trained")
    assert not hasattr(model.config, "prime_options")
    quantize_model(tmp_path / "trained", tmp_path / "converted")
    again = pretrained(tmp_path / "trained")
    assert_same_bits([logits(again), logits(pretrained(tmp_path / "converted"))], [logits(model)] * 2)
    assert experts_of(again).down_proj.requires_grad

    model.config.prime_options = options = {"four_over_six": True}
    automatic = (
        transformers.AutoModelForImageTextToText if make is with_vision else transformers.AutoModelForCausalLM
    )
    got = automatic.from_pretrained(tmp_path / "trained", prime_options=options, attn_implementation="eager")
    assert_same_bits(logits(got), logits(model))
    got = pretrained(tmp_path / "trained", experts_implementation="prime_mxfp8")
    assert_same_bits(logits(got), logits(make("prime_mxfp8")))

    again.set_experts_implementation("eager")
    for plain in (again, pretrained(tmp_path / "trained", experts_implementation="eager")):
        plain.save_pretrained(tmp_path / "plain")
        assert relative_error(logits(pretrained(tmp_path / "plain")), logits(make("eager"))) < 0.02


@pytest.mark.parametrize(
    "make", [lambda name: tiny("mixtral", implementation=name), with_vision], ids=["text", "vision"]
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_config_that_is_saved_alone_names_the_recipe_that_runs(tmp_path, make, is_frozen):
    first = make("prime_nvfp4_a16")
    if is_frozen:
        freeze_experts(first, "nvfp4_a16")
    first.save_pretrained(tmp_path / "first")
    (switched := pretrained(tmp_path / "first")).set_experts_implementation("prime_nvfp4")
    for model in (switched, pretrained(tmp_path / "first", experts_implementation="prime_nvfp4")):
        model.config.save_pretrained(tmp_path / "config")
        config = transformers.AutoConfig.from_pretrained(tmp_path / "config")
        assert model_recipe(config).default.name == "nvfp4"
    if is_frozen:
        switched.set_experts_implementation("eager")
        switched.save_pretrained(tmp_path / "second")
        assert_same_bits(logits(pretrained(tmp_path / "second")), logits(model))


def test_a_layer_under_checkpoint_wrapper_saves(tmp_path):
    model = tiny("mixtral", num_hidden_layers=2)
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    model.model.layers[0].mlp.experts = checkpoint_wrapper(model.model.layers[0].mlp.experts)
    freeze_experts(model, "nvfp4", layers={"1": "mxfp8"})
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(pretrained(tmp_path)), logits(model))


def test_a_failed_save_changes_nothing(tmp_path):
    frozen().save_pretrained(tmp_path)
    before, model = contents(tmp_path), frozen("mixtral")
    full = mock.patch("transformers.modeling_utils.safe_save_file", side_effect=[None, OSError("no space")])
    with full, pytest.raises(OSError, match="no space"):
        model.save_pretrained(tmp_path, max_shard_size="30KB")
    model.save_pretrained(tmp_path, is_main_process=False)
    with pytest.raises(ValueError, match="convention must be"):
        model.save_pretrained(tmp_path, convention="gguf")
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    with pytest.raises(ValueError, match="no quantization_config of its own"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_the_old_or_the_new_checkpoint_is_whole_wherever_a_save_stops(tmp_path, monkeypatch):
    """The test copies the folder at the moment of Ctrl-C, which shows what a kill would have left."""

    def interrupting(stop, folder, killed):
        def replace(source, target):
            if next(steps) == stop:
                shutil.copytree(folder, killed)
                raise KeyboardInterrupt
            os.replace(source, target)

        steps = itertools.count()
        return replace

    def holds(place, files):
        return files.items() <= contents(place).items()

    model = frozen("mixtral")
    frozen().save_pretrained(tmp_path / "old", max_shard_size="50KB")
    model.save_pretrained(tmp_path / "new", max_shard_size="50KB")
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for stop in range(len(old) + len(new)):
        folder, killed = shutil.copytree(tmp_path / "old", tmp_path / f"{stop}"), tmp_path / f"killed-{stop}"
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(folder), "replace", interrupting(stop, folder, killed))
            model.save_pretrained(folder, max_shard_size="50KB")
        assert contents(folder) == new
        places = [killed, *filter(type(killed).is_dir, killed.rglob("*"))]
        assert any(holds(place, old) or holds(place, new) for place in places)
        assert holds(killed, old) or not (killed / "config.json").exists()
    model.save_pretrained(killed, max_shard_size="50KB")
    assert contents(killed) == new


def test_saving_is_linear_in_the_layers(tmp_path):
    """The test counts function calls, since timings vary too much on a shared machine."""

    def calls(layers):
        model, counted = (
            frozen("mixtral", num_hidden_layers=layers, hidden_size=32, intermediate_size=32),
            [0],
        )
        sys.setprofile(lambda *_: counted.__setitem__(0, counted[0] + 1))
        try:
            model.save_pretrained(tmp_path)
        finally:
            sys.setprofile(None)
        return counted[0]

    calls(1)
    few, more, most = map(calls, (8, 32, 56))
    assert 0 < most - more < 1.05 * (more - few)


@pytest.mark.parametrize(
    ("kind", "is_frozen"), [("qwen3_moe", False), ("mixtral", False), ("mixtral", True), ("gpt_oss", True)]
)
def test_trainer_resumes_exactly(tmp_path, kind, is_frozen):
    pytest.importorskip("accelerate")

    def train(model, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, per_device_train_batch_size=2,
            use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).view(8, 12)]
        transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
        return logits(model.eval())

    def start():
        return frozen(kind, "nvfp4") if is_frozen else tiny(kind, implementation="prime_nvfp4")

    want = train(start())
    assert relative_error(want, logits(start())) > 0.1
    assert_same_bits(logits(pretrained(tmp_path / "checkpoint-4")), want)
    assert_same_bits(train(negated(start()), str(tmp_path / "checkpoint-2")), want)
    if not is_frozen:
        # A model that was built without the recipe still gets the trained experts.
        train(plain := negated(tiny(kind)), str(tmp_path / "checkpoint-2"))
        assert relative_error(logits(plain.eval()), want) < 0.5 * relative_error(logits(start()), want)


def negated(model):
    model.load_state_dict({name: -weight for name, weight in model.state_dict().items()})
    return model


@pytest.mark.parametrize(
    ("kind", "convention"),
    [("mixtral", convention) for convention in (None, "modelopt", "compressed-tensors")]
    + [("gpt_oss", "modelopt"), ("gpt_oss", "compressed-tensors")],
)
def test_shards_that_cut_through_a_layer_load_one_by_one(tmp_path, kind, convention):
    """`Trainer` resumes from a sharded checkpoint by loading one shard at a time."""
    models = [frozen(kind) if convention else tiny(kind, implementation="prime_nvfp4") for _ in range(2)]
    models[0].save_pretrained(
        tmp_path, max_shard_size="14KB", **{"convention": convention} if convention else {}
    )
    holders = [
        file
        for file in tmp_path.glob("*.safetensors")
        if any(".experts." in name for name in load_file(file))
    ]
    assert len(holders) > 1
    transformers.trainer_utils.load_sharded_checkpoint(negated(models[1]), tmp_path, strict=False)
    assert_same_bits(*map(logits, models))
