"""Tests that each setting on a transformers model either takes effect or raises."""

import copy

import pytest
import torch
from layers import each_recipe
from support import assert_same_bits

transformers = pytest.importorskip("transformers")

from models import experts_of, logits, packed_parts, pretrained, tiny, with_vision  # noqa: E402

from prime_kernels import FourOverSix, Recipe, moe  # noqa: E402
from prime_kernels.transformers import PrimeConfig, freeze_experts, load_model, quantize_model  # noqa: E402

OPTIONS = {"four_over_six": True}


@each_recipe
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_trainers_state_is_quantized_in_place(device, kind, recipe):
    trainer, sampler = (tiny(kind, device, f"prime_{recipe}") for _ in range(2))
    trainer.config.prime_options = sampler.config.prime_options = OPTIONS
    freeze_experts(sampler, recipe)
    assert_same_bits(logits(sampler), logits(trainer))
    sampler = copy.deepcopy(sampler)
    before = [part.data_ptr() for part in packed_parts(sampler)]
    for convert in (lambda weight: weight, lambda weight: weight.cpu().float()):
        for param in trainer.parameters():
            param.detach().mul_(torch.rand_like(param) + 0.5)
        sampler.load_state_dict({name: convert(weight) for name, weight in trainer.state_dict().items()})
        assert_same_bits(logits(sampler), logits(trainer))
    assert [part.data_ptr() for part in packed_parts(sampler)] == before
    with pytest.raises(
        RuntimeError, match=r"experts\.down_proj cannot be loaded: it must be floats of shape"
    ):
        sampler.load_state_dict(tiny(kind, intermediate_size=32, moe_intermediate_size=32).state_dict())


def test_an_option_that_freezing_names_replaces_the_models():
    model, want = tiny("mixtral"), logits(tiny("mixtral", implementation="prime_nvfp4"))
    model.config.prime_options = OPTIONS
    freeze_experts(model, "nvfp4", four_over_six=False)
    assert_same_bits(logits(model), want)


@pytest.mark.parametrize("options", [{"four_over_six": FourOverSix(256, "mse")}, {"scale_search": True}])
def test_a_quantizers_settings_survive_the_config_file(tmp_path, options):
    trainer, frozen = tiny("mixtral", implementation="prime_nvfp4"), tiny("mixtral")
    trainer.config.prime_options = OPTIONS
    other = logits(trainer)
    trainer.config.prime_options = options
    trainer.save_pretrained(tmp_path / "trained")
    freeze_experts(frozen, "nvfp4", **options)
    frozen.save_pretrained(tmp_path / "frozen")
    eager = {"attn_implementation": "eager"}
    models = [
        frozen,
        type(trainer).from_pretrained(tmp_path / "trained", experts_implementation="prime_nvfp4", **eager),
        *(load_model(tmp_path / name, "nvfp4", **eager) for name in ("trained", "frozen")),
    ]
    assert_same_bits(map(logits, models), [want := logits(trainer)] * 4)
    assert not torch.equal(want, other)


def test_options_reach_the_experts_of_a_text_config(tmp_path):
    outer, inner = with_vision("prime_nvfp4"), with_vision("prime_nvfp4")
    plain = logits(outer)
    outer.config.prime_options = inner.config.text_config.prime_options = OPTIONS
    outer.save_pretrained(tmp_path)
    loaded = type(outer).from_pretrained(
        tmp_path, experts_implementation="prime_nvfp4", attn_implementation="eager"
    )
    frozen = copy.deepcopy(outer)
    freeze_experts(frozen.model.language_model, "nvfp4")
    assert_same_bits(map(logits, (outer, loaded, frozen)), [want := logits(inner)] * 3)
    assert not torch.equal(want, plain)
    inner.config.prime_options = {"four_over_six": False}
    with pytest.raises(ValueError, match="prime_options must agree"):
        logits(inner)


def test_an_implementation_is_set_or_refused():
    model = with_vision("eager")
    for name in ("prime_nvfp4", "eager", {"text_config": "prime_mxfp8"}):
        model.set_experts_implementation(name)
        assert_same_bits(logits(model), logits(with_vision(name if isinstance(name, str) else "prime_mxfp8")))
    with torch.device("meta"):
        config = transformers.Llama4Config(
            text_config={"num_hidden_layers": 1}, vision_config={"num_hidden_layers": 1}
        )
        llama = transformers.Llama4ForConditionalGeneration(config)
    for name in ("prime_nvfp4", {"text_config": "prime_nvfp4"}):
        with pytest.raises(ValueError, match="would have no effect"):
            llama.set_experts_implementation(name)
    assert "prime_nvfp4" not in (config._experts_implementation, config.text_config._experts_implementation)


def test_the_model_around_a_frozen_one_saves_its_experts_and_their_recipe(tmp_path):
    model = tiny("mixtral")
    freeze_experts(model.model, "mxfp8")
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(pretrained(tmp_path)), logits(tiny("mixtral", implementation="prime_mxfp8")))


def test_freezing_a_sampler_leaves_the_trainer_whose_config_it_shares():
    trainer = tiny("mixtral", implementation="prime_mxfp8")
    want = logits(trainer)
    sampler = transformers.AutoModelForCausalLM.from_config(trainer.config, dtype=torch.bfloat16)
    freeze_experts(sampler, "nvfp4", four_over_six=True)
    sampler.load_state_dict(trainer.state_dict())
    assert_same_bits(logits(trainer), want)
    assert sampler.config is sampler.model.config is experts_of(sampler).config
    freeze_experts(trainer, "nvfp4", four_over_six=True)
    assert_same_bits(logits(sampler), logits(trainer))


def test_every_call_honours_the_recipes_of_layers(tmp_path):
    recipe, layers = Recipe("nvfp4", four_over_six=True), {"0": "bf16", "2": Recipe("mxfp8")}
    options = recipe.to_dict() | {"layers": {"0": "bf16", "2": "mxfp8"}}
    (original := tiny("qwen3_moe", num_hidden_layers=3)).save_pretrained(source := tmp_path / "bf16")
    freeze_experts(in_memory := copy.deepcopy(original), recipe, layers=layers)
    quantize_model(source, tmp_path / "converted", recipe=recipe, layers=layers)
    trainable = pretrained(source, prime_options=options)
    trainable.save_pretrained(tmp_path / "trainable")
    quantize_model(tmp_path / "trainable", tmp_path / "later", convention="compressed-tensors")
    in_memory.save_pretrained(tmp_path / "frozen")
    models = [
        in_memory,
        trainable,
        pretrained(source, quantization_config=PrimeConfig(recipe, layers=layers)),
        load_model(source, recipe, prime_options={"layers": options["layers"]}),
        load_model(tmp_path / "trainable"),
        *(pretrained(tmp_path / name) for name in ("converted", "trainable", "later", "frozen")),
    ]
    x, ids, weights = torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    for layer, wanted in enumerate(("bf16", recipe, "mxfp8")):
        experts = experts_of(original, layer)
        want = moe(x, experts.gate_up_proj, experts.down_proj, ids, weights, recipe=wanted)
        assert_same_bits([experts_of(model, layer)(x, ids, weights) for model in models], [want] * 9)


def test_options_that_change_in_place_take_effect():
    model = tiny("mixtral", implementation="prime_nvfp4", prime_options={"layers": {"0": "nvfp4"}})
    logits(model)
    model.config.prime_options["layers"]["0"] = "mxfp8"
    assert_same_bits(logits(model), logits(tiny("mixtral", implementation="prime_mxfp8")))


def test_a_config_that_counts_its_experts_by_layer_is_not_asked_for_one_count():
    if "dots3_note" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("dots3_note")
        model = transformers.AutoModel.from_config(config, experts_implementation="prime_bf16")
    assert model.config._experts_implementation == "prime_bf16"


def test_with_peft(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("mixtral"), peft.LoraConfig(target_modules=["q_proj"]))
    freeze_experts(model, "nvfp4")
    assert_same_bits(logits(model), logits(tiny("mixtral", implementation="prime_nvfp4")))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_bits(
        logits(load_model(tmp_path / "merged", "nvfp4", attn_implementation="eager")), logits(model)
    )

    model = peft.get_peft_model(
        tiny("mixtral"), peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    )
    want = logits(model)
    with pytest.raises(ValueError, match="must have no adapter"):
        freeze_experts(model, "nvfp4")
    assert_same_bits(logits(model), want)
    freeze_experts(merged := model.merge_and_unload(), "nvfp4")
    assert not any(weight.requires_grad for weight in experts_of(merged).parameters())
