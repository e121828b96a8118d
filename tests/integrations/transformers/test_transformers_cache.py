"""Tests that `cache_weights` never gives a stale result."""

import copy

import pytest
import torch
from support import assert_same_bits, count_weight_quantizations
from torch.distributed import checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("transformers")

from models import experts_of, tiny

from prime_kernels.optim import AdamW
from prime_kernels.transformers import cache_weights, freeze_experts


def step(model):
    """Runs a forward and a backward pass, and returns the logits and the gradients."""
    ids = torch.arange(60, device=model.device).view(2, -1)
    model.zero_grad()
    (result := model(ids, labels=ids, use_cache=False)).loss.backward()
    return [
        result.logits,
        *(parameter.grad for parameter in model.parameters() if parameter.grad is not None),
    ]


def pair(kind="mixtral", device="cpu", recipe="mxfp8"):
    cached, plain = (tiny(kind, device, f"prime_{recipe}") for _ in range(2))
    cache_weights(cached)
    return cached, plain


def assert_agree(cached, plain):
    got, quantizations = count_weight_quantizations(lambda: step(cached))
    assert_same_bits(got, step(plain))
    assert quantizations == 0


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("optimizer", [AdamW, torch.optim.SGD])
def test_it_follows_an_optimizer(device, kind, recipe, optimizer):
    models = pair(kind, device, recipe)
    optimizers = [optimizer(model.parameters(), lr=0.05) for model in models]
    for model in models:
        model.gradient_checkpointing_enable()
    for _ in range(2):
        assert_agree(*models)
        for stepper in optimizers:
            stepper.step()


def negated(model):
    return {name: -tensor for name, tensor in model.state_dict().items()}


CHANGES = {
    "load": lambda model: model.load_state_dict(negated(model)),
    "assign": lambda model: model.load_state_dict(negated(model), assign=True),
    "in_place": lambda model: experts_of(model).down_proj.detach().neg_(),
    "data": lambda model: experts_of(model).down_proj.data.neg_(),
    "recipe": lambda model: model.set_experts_implementation("prime_nvfp4"),
    "options": lambda model: setattr(model.config, "prime_options", {"exact": True}),
    "freeze": lambda model: freeze_experts(model, "mxfp8"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_follows_any_change(change):
    models = pair()
    assert_agree(*models)
    for model in models:
        change(model)
    assert_agree(*models)


@pytest.mark.parametrize("change", ["load", "data"])
def test_under_compile_and_in_a_copy(device, change):
    torch.compiler.reset()
    models = pair(device=device)
    step(models[0])
    models = copy.deepcopy(models)
    experts_of(models[0]).compile(fullgraph=True)
    # The first step traces the graph that fills the cache, and the second traces the graph that reads it.
    step(models[0]), step(models[0])
    for model in models:
        CHANGES[change](model)
    assert_agree(*models)


def test_a_weight_that_an_adapter_computes_is_not_cached():
    class Scaled(torch.nn.Module):
        factor = 1

        def forward(self, weight):
            return weight * self.factor

    models, adapter = pair(), Scaled()
    for model in models:
        torch.nn.utils.parametrize.register_parametrization(experts_of(model), "down_proj", adapter)
    for adapter.factor in (1, -2):
        assert_same_bits(*(step(model) for model in models))


def test_it_can_be_turned_off_and_names_a_model_that_it_cannot_serve():
    model, _ = pair()
    step(model)
    cache_weights(model, False)
    model.load_state_dict(model.state_dict())
    assert all(count_weight_quantizations(lambda: step(model))[1] > 0 for _ in range(2))
    with pytest.raises(ValueError, match="Linear does not"):
        cache_weights(torch.nn.Linear(2, 2))


def test_it_follows_a_shard_under_fsdp_and_dcp(device, one_rank, tmp_path):
    models = pair(device=device)
    for model in models:
        fully_shard(model.model.layers[0], mesh=init_device_mesh(device.type, (1,)))
    dcp.save(models[1].state_dict(), checkpoint_id=tmp_path / "saved")
    for change in (
        lambda model: None,
        lambda model: experts_of(model).down_proj.detach().neg_(),
        lambda model: dcp.load(model.state_dict(), checkpoint_id=tmp_path / "saved"),
    ):
        for model in models:
            change(model)
        assert_same_bits(*(step(model)[0] for model in models))


def test_it_follows_a_model_that_was_built_in_inference_mode(device):
    with torch.inference_mode():
        models, ids = pair(device=device), torch.arange(30, device=device)[None]
        for _ in range(2):
            assert_same_bits(*(model(ids).logits for model in models))
            for model in models:
                experts_of(model).down_proj.neg_()


def test_the_reference_policy_is_the_base_after_peft_merges_and_unmerges():
    peft = pytest.importorskip("peft")
    config = {"target_modules": [], "target_parameters": ["experts.down_proj"], "init_lora_weights": False}
    logits, ids = [], torch.arange(30)[None]
    for base in pair():
        torch.manual_seed(0)
        (model := peft.get_peft_model(base, peft.LoraConfig(**config))).merge_adapter()
        tuned = model(ids).logits
        model.unmerge_adapter()
        with model.disable_adapter():
            logits.append((tuned, model(ids).logits))
    assert_same_bits(*logits)
    assert not torch.equal(*logits[0])
