"""Tiny random models of transformers, against its own eager experts."""

import copy
import gc
import weakref

import pytest
import torch
from layers import RECIPES, each_recipe
from support import assert_same_bits, relative_error

transformers = pytest.importorskip("transformers")

from models import MODELS, experts_of, tiny  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

from prime_kernels.transformers import freeze_experts  # noqa: E402

each_model = pytest.mark.parametrize("kind", MODELS)
# Against eager BF16. With one layer, the routing is the same under every recipe.
LIMITS = {"bf16": 0.03, "mxfp8": 0.15, "nvfp4": 0.45, "nvfp4_a16": 0.35}


def step(model):
    """The logits, and each parameter's gradient."""
    ids = torch.randint(96, (3, 40), generator=torch.Generator().manual_seed(1)).to(model.device)
    model.zero_grad()
    result = model(ids, labels=ids)
    result.loss.backward()
    return {"logits": result.logits} | {
        name: p.grad for name, p in model.named_parameters() if p.requires_grad
    }


@each_model
@each_recipe
def test_forward_and_backward_against_eager(device, kind, recipe):
    want, got = step(tiny(kind, device)), step(tiny(kind, device, f"prime_{recipe}"))
    errors = {
        name: relative_error(got[name], want[name])
        for name in want
        if "experts" in name or "attn" not in name
    }
    assert {name: error for name, error in errors.items() if not error < LIMITS[recipe]} == {}
    assert recipe == "bf16" or errors["logits"] > LIMITS[recipe] / 20


@each_model
def test_a_saved_model_loads_by_our_name_and_generates(device, kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="prime_nvfp4", attn_implementation="eager"
    ).to(device)
    assert_same_bits(step(model)["logits"], step(tiny(kind, device, "prime_nvfp4"))["logits"])
    prompt = torch.tensor([[5, 6, 7]], device=device)
    want = model.generate(prompt, min_new_tokens=5, max_new_tokens=5, do_sample=False)
    freeze_experts(model, "nvfp4")
    assert want.shape == (1, 8) and torch.equal(
        model.generate(prompt, min_new_tokens=5, max_new_tokens=5, do_sample=False), want
    )


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_freezing_frees_the_originals_and_keeps_the_bits(device, kind, recipe):
    live, model = tiny(kind, device, f"prime_{recipe}"), tiny(kind, device)
    live.config.prime_options = {"four_over_six": True}
    original, before = weakref.ref(experts_of(model).gate_up_proj), experts_of(model).gate_up_proj.nbytes
    freeze_experts(model, recipe, four_over_six=True)
    gc.collect()
    assert (
        original() is None
        and sum(part.nbytes for part in experts_of(model).gate_up_proj.buffers()) < 0.6 * before
    )
    want, got = step(live), step(model)
    assert_same_bits(got["logits"], want["logits"])
    assert relative_error(got["model.embed_tokens.weight"], want["model.embed_tokens.weight"]) < 0.08

    other = copy.deepcopy(model)
    experts_of(other).down_proj.codes.zero_()
    other.load_state_dict(model.state_dict())
    assert_same_bits(step(other)["logits"], want["logits"])
    with pytest.raises(ValueError, match="already frozen"):
        freeze_experts(model, recipe)


def test_the_experts_compile_whole(device):
    torch.compiler.reset()
    experts = experts_of(tiny("gpt_oss", device, "prime_nvfp4"))
    arguments = (
        torch.randn(9, 64, device=device).bfloat16(),
        torch.randint(4, (9, 2), device=device),
        torch.rand(9, 2, device=device),
    )
    first = torch.compile(experts)(*arguments)
    torch.compiler.reset()
    assert_same_bits([torch.compile(experts, fullgraph=True)(*arguments), first], [experts(*arguments)] * 2)
    experts.limit = 0.5
    eager = experts_of(tiny("gpt_oss", device))
    eager.limit = 0.5
    assert (
        relative_error(experts(*arguments), eager(*arguments))
        < 0.3
        < relative_error(first, eager(*arguments))
    )


def custom_experts(function, **flags):
    @use_experts_implementation(**flags)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, function
            first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            for name, rows, k in ((first, 64 if "gate" in first else 32, 96), ("down_proj", 96, 32)):
                weight = torch.randn(3, rows, k) / k**0.5
                weight = weight.mT.contiguous() if flags.get("is_transposed") else weight
                setattr(self, name, torch.nn.Parameter(weight.bfloat16()))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(3, rows).bfloat16()))

    return Experts(transformers.PretrainedConfig())


def run(experts, implementation, ids=None):
    torch.manual_seed(2)
    experts.config._experts_implementation = implementation
    x, own_ids, weights = (
        torch.randn(50, 96).bfloat16(),
        torch.randint(3, (50, 2)),
        torch.rand(50, 2).bfloat16(),
    )
    return experts(x, own_ids if ids is None else ids, weights)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"])
def test_each_flag_and_activation(name, has_bias, is_transposed):
    flags = {"has_gate": name != "relu2", "has_bias": has_bias, "is_transposed": is_transposed}
    experts = custom_experts(transformers.activations.ACT2FN[name], **flags)
    assert relative_error(run(experts, "prime_bf16"), run(experts, "batched_mm")) < 0.01


def test_other_ranks_experts_give_nothing():
    experts, ids = custom_experts(torch.nn.SiLU(), has_bias=True), torch.randint(6, (50, 2))
    experts._is_expert_parallel = True
    assert_same_bits(
        run(experts, "prime_bf16", ids), run(experts, "prime_bf16", ids.masked_fill(ids >= 3, -1))
    )


def test_what_we_cannot_run_is_refused_by_name():
    for function, flags in (
        (torch.nn.ReLU(), {}),
        (torch.nn.SiLU(), {"has_gate": False}),
        (torch.nn.PReLU(), {}),
    ):
        with pytest.raises(
            ValueError, match=rf"Experts\.\w+, with act_fn={type(function).__name__}.* is none of"
        ):
            run(custom_experts(function, **flags), "prime_bf16")
    experts = custom_experts(torch.nn.SiLU())
    run(experts, "prime_bf16")
    experts._apply_gate = lambda both: (
        experts.act_fn(both[:, : both.shape[1] // 2].clamp(max=1000)) * both.chunk(2, -1)[1]
    )
    with pytest.raises(ValueError, match=r"Experts\._apply_gate"):
        run(experts, "prime_bf16")
    experts.has_post_expert_norm = True
    with pytest.raises(ValueError, match="has_post_expert_norm"):
        run(experts, "prime_bf16")
    with pytest.raises(ValueError, match="prime_fp4"):
        tiny("mixtral", implementation="prime_fp4")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "relu"}, r"MixtralExperts\._apply_gate, with act_fn=ReLU"),
        (
            {"intermediate_size": 48},
            r"MixtralExperts cannot run on prime_kernels, since its hidden_dim must be a positive multiple",
        ),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_at_load(change, message, tmp_path):
    model = tiny("mixtral", **change)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="prime_bf16")
    with pytest.raises(ValueError, match=message):
        model.set_experts_implementation("prime_bf16")
    assert model.config._experts_implementation == "eager"


def test_a_model_that_cannot_be_frozen_is_left_as_it_was():
    model = tiny("mixtral", num_hidden_layers=2)
    want = step(model)["logits"]
    last = model.model.layers[1].mlp.experts
    last.act_fn, own = torch.nn.Tanh(), last.act_fn
    with pytest.raises(ValueError, match="Tanh"):
        freeze_experts(model, "nvfp4")
    last.act_fn = own
    assert_same_bits(step(model)["logits"], want)
    with pytest.raises(TypeError, match=r"must have dtype torch\.bfloat16"):
        freeze_experts(model.float(), "nvfp4")


def test_a_model_with_experts_of_its_own_is_refused():
    config = transformers.AutoConfig.for_model(
        "jetmoe", num_hidden_layers=1, hidden_size=32, intermediate_size=32, vocab_size=32
    )
    with pytest.raises(ValueError, match="would have no effect"):
        transformers.AutoModelForCausalLM.from_config(config, experts_implementation="prime_nvfp4")
