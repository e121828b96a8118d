"""Tests that the models, adapters and options saved at commit 5e82110 still give the same logits."""

import pytest
import torch
from support import STORED, relative_error

transformers = pytest.importorskip("transformers", "5.27")

from prime_kernels.transformers import freeze_experts, load_model  # noqa: E402

each_model = pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
EAGER = {"attn_implementation": "eager"}


def folder(kind, name):
    return STORED / "5e82110-models" / kind / name


def assert_gives(model, kind, name):
    """Checks the model's logits against the stored logits `name`.

    The match is not exact, since torch's layers may round differently on another CPU. Any two of the stored
    results differ by far more than the tolerance.
    """
    logits = torch.load(folder(kind, "logits.pt"), weights_only=True)
    got = model(torch.arange(32)[None], use_cache=False).logits
    assert min(logits, key=lambda other: relative_error(got, logits[other])) == name
    assert relative_error(got, logits[name]) < 0.01


@each_model
def test_an_exported_model(kind):
    assert_gives(load_model(folder(kind, "exported"), **EAGER), kind, "frozen")


@each_model
def test_the_options_in_a_config(kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder(kind, "trained"), experts_implementation="prime_nvfp4_a16", **EAGER
    )
    assert_gives(model, kind, "frozen")


@each_model
@pytest.mark.parametrize("base", ["exported", "trained"])
def test_an_adapter(kind, base):
    """Each stored adapter was trained on the result of `load_model` for its base checkpoint."""
    peft = pytest.importorskip("peft")
    model = peft.PeftModel.from_pretrained(
        load_model(folder(kind, base), **EAGER), folder(kind, f"{base}-adapter")
    )
    assert_gives(model, kind, f"{base}-adapter")
    (model := load_model(folder(kind, base), **EAGER)).load_adapter(str(folder(kind, f"{base}-adapter")))
    assert_gives(model, kind, f"{base}-adapter")


@each_model
def test_plain_from_pretrained_reads_an_exported_model(kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder(kind, "exported"), **EAGER)
    assert_gives(model, kind, "frozen")


@each_model
def test_the_state_dict_of_a_frozen_model(kind):
    config = transformers.AutoConfig.from_pretrained(folder(kind, "trained"))
    freeze_experts(model := transformers.AutoModelForCausalLM.from_config(config, **EAGER), "mxfp8")
    model.load_state_dict(torch.load(folder(kind, "mxfp8-state.pt"), weights_only=True))
    assert_gives(model, kind, "mxfp8")
