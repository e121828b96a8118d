"""Tests our experts in tiny random models, against the eager experts of transformers."""

import copy
import gc
import weakref

import pytest
import torch
from layers import RECIPES, each_recipe
from support import assert_same_bits, relative_error

transformers = pytest.importorskip("transformers")

from models import MODELS, experts_of, frozen, logits, tiny  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

from prime_kernels import load_experts, save_experts  # noqa: E402
from prime_kernels.transformers import freeze_experts  # noqa: E402

each_model = pytest.mark.parametrize("kind", MODELS)
# The relative error that each recipe may have against eager BF16. The models have one layer, so the routing
# is the same under every recipe.
LIMITS = {"bf16": 0.03, "mxfp8": 0.15, "fp8_block": 0.15, "nvfp4": 0.45, "nvfp4_a16": 0.35}
LIMITS |= {"nvfp4_a8": 0.35, "mxfp4_a16": 0.45, "mxfp4_a8": 0.45}


def step(model):
    """Runs a forward and a backward pass, and returns the logits and each parameter's gradient."""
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
        and sum(part.nbytes for part in experts_of(model).gate_up_proj.packed.parts) < 0.6 * before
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
    x, drawn_ids, weights = (
        torch.randn(50, 96).bfloat16(),
        torch.randint(3, (50, 2)),
        torch.rand(50, 2).bfloat16(),
    )
    return experts(x, drawn_ids if ids is None else ids, weights)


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
    last.act_fn, function = torch.nn.Tanh(), last.act_fn
    with pytest.raises(ValueError, match="Tanh"):
        freeze_experts(model, "nvfp4")
    last.act_fn = function
    assert_same_bits(step(model)["logits"], want)
    with pytest.raises(ValueError, match="the model's MoE layers are"):
        freeze_experts(model, "nvfp4", layers={"2": "bf16"})
    with pytest.raises(TypeError, match="must be in BF16, FP32 or FP16"):
        freeze_experts(model.double(), "nvfp4")
    assert model.config._experts_implementation == "eager" and not hasattr(model.config, "prime_options")


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_in_another_dtype_runs_and_freezes_as_its_bf16_form(device, kind, dtype):
    model = tiny(kind, device, "prime_nvfp4").to(dtype)
    rounded = copy.deepcopy(model).bfloat16()
    x, ids, weights = (
        part.to(device)
        for part in (torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2))
    )
    want, trained = experts_of(rounded)(x, ids, weights).to(dtype), step(model)
    assert_same_bits(experts_of(model)(x.to(dtype), ids, weights), want)
    assert trained["model.layers.0.mlp.experts.down_proj"].any()
    freeze_experts(model, "nvfp4")
    assert_same_bits(step(model)["logits"], trained["logits"])
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_a_frozen_model_compiles_whole_and_takes_new_weights(device):
    torch.compiler.reset()
    trainer, model = tiny("gpt_oss", device, "prime_nvfp4_a16"), frozen("gpt_oss", device=device)
    arguments = [
        part.to(device)
        for part in (torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2))
    ]
    compiled = torch.compile(experts_of(model), fullgraph=True)
    for _ in range(2):
        with torch.no_grad():
            assert_same_bits(compiled(*arguments), experts_of(trainer)(*arguments))
            experts_of(trainer).down_proj.mul_(-3)
        model.load_state_dict(trainer.state_dict())


def test_a_cuda_graph_of_frozen_experts_sees_new_weights(gpu):
    trainer, model = tiny("mixtral", gpu, "prime_nvfp4_a16"), frozen("mixtral", device=gpu)
    arguments = [
        part.to(gpu) for part in (torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2))
    ]
    with torch.no_grad():
        experts_of(model)(*arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = experts_of(model)(*arguments)
        experts_of(trainer).down_proj.mul_(-3)
        model.load_state_dict(trainer.state_dict())
        graph.replay()
        assert_same_bits(got, experts_of(trainer)(*arguments))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_frozen_experts_are_parameters_that_transformers_own_code_can_read(kind):
    model, plain = frozen(kind), tiny(kind)
    shapes = [[(name, weight.shape) for name, weight in one.named_parameters()] for one in (model, plain)]
    assert shapes[0] == shapes[1] and list(model.state_dict()) == list(plain.state_dict())
    want = logits(model)
    plain.load_state_dict(model.state_dict())
    model.set_experts_implementation("eager")
    assert_same_bits(logits(model), logits(plain))
    assert relative_error(logits(plain), want) < 0.02 < relative_error(logits(tiny(kind)), want)


def test_weights_from_load_experts_can_be_assigned(tmp_path):
    (source := frozen("gpt_oss")).save_pretrained(tmp_path)
    model = frozen("gpt_oss")
    experts, names = experts_of(model), list(model.state_dict())
    experts.down_proj.codes.zero_(), experts.gate_up_proj.codes.zero_()
    gate_up, down = load_experts(tmp_path, "model.layers.0.mlp.experts")
    experts.down_proj, experts.gate_up_proj = down, gate_up
    assert_same_bits(
        (logits(model), experts.gate_up_proj.dequantize()), (logits(source), gate_up.dequantize())
    )
    assert list(model.state_dict()) == names
    save_experts(tmp_path / "layer", "experts", experts.gate_up_proj, experts.down_proj)
    again = load_experts(tmp_path / "layer", "experts")
    assert_same_bits([weight.dequantize() for weight in again], [gate_up.dequantize(), down.dequantize()])


def test_a_model_with_experts_of_its_own_is_refused():
    config = transformers.AutoConfig.for_model(
        "jetmoe", num_hidden_layers=1, hidden_size=32, intermediate_size=32, vocab_size=32
    )
    with pytest.raises(ValueError, match="would have no effect"):
        transformers.AutoModelForCausalLM.from_config(config, experts_implementation="prime_nvfp4")
