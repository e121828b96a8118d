"""What a user sets on a transformers model takes effect, or raises."""

import copy

import pytest
import torch
from layers import each_recipe
from support import assert_same_bits

transformers = pytest.importorskip("transformers")

from models import COMMON, experts_of, tiny  # noqa: E402

from prime_kernels import FourOverSix  # noqa: E402
from prime_kernels.transformers import freeze_experts, load_model  # noqa: E402

OPTIONS = {"four_over_six": True}


@torch.no_grad()
def logits(model):
    return model(torch.arange(40, device=model.device)[None]).logits


def with_vision(implementation="prime_nvfp4"):
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    text = COMMON | {"num_experts": 4, "moe_intermediate_size": 96, "head_dim": 128}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.bfloat16, experts_implementation=implementation
    )


@each_recipe
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_trainers_state_is_quantized_in_place(device, kind, recipe):
    trainer, sampler = (tiny(kind, device, f"prime_{recipe}") for _ in range(2))
    trainer.config.prime_options = sampler.config.prime_options = OPTIONS
    freeze_experts(sampler, recipe)
    assert_same_bits(logits(sampler), logits(trainer))
    sampler = copy.deepcopy(sampler)
    before = [buffer.data_ptr() for buffer in sampler.buffers()]
    for convert in (lambda own: own, lambda own: own.cpu().float()):
        for param in trainer.parameters():
            param.detach().mul_(torch.rand_like(param) + 0.5)
        sampler.load_state_dict({name: convert(own) for name, own in trainer.state_dict().items()})
        assert_same_bits(logits(sampler), logits(trainer))
    assert [buffer.data_ptr() for buffer in sampler.buffers()] == before
    with pytest.raises(RuntimeError, match=r"experts\.down_proj\.\w+ must have shape"):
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
    outer, inner = with_vision(), with_vision()
    plain = logits(outer)
    outer.config.prime_options = inner.config.text_config.prime_options = OPTIONS
    outer.save_pretrained(tmp_path)
    loaded = type(outer).from_pretrained(tmp_path, experts_implementation="prime_nvfp4")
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


def test_every_model_around_frozen_experts_refuses_what_it_cannot_save(tmp_path):
    model = tiny("mixtral")
    freeze_experts(model.model, "mxfp8")
    for part in (model, model.model):
        with pytest.raises(ValueError, match="save the model's state_dict"):
            part.save_pretrained(tmp_path)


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
    assert list(experts_of(merged).parameters()) == []
