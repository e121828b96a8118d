"""`cache_weights` never gives a stale result."""

import copy

import pytest
import torch
from support import assert_same_bits, count_weight_quantizations

pytest.importorskip("transformers")

from models import experts_of, tiny

from prime_kernels.optim import AdamW
from prime_kernels.transformers import cache_weights, freeze_experts


def step(model):
    """The logits and the gradients, and how many weights were quantized for them."""

    def run():
        ids = torch.arange(60, device=model.device).view(2, -1)
        model.zero_grad()
        (result := model(ids, labels=ids, use_cache=False)).loss.backward()
        return [result.logits, *(own.grad for own in model.parameters() if own.grad is not None)]

    return count_weight_quantizations(run)


def pair(kind="mixtral", device="cpu", recipe="mxfp8"):
    cached, plain = (tiny(kind, device, f"prime_{recipe}") for _ in range(2))
    cache_weights(cached)
    return cached, plain


def assert_refills_once(cached, plain):
    want = step(plain)[0]
    (first, filling), (second, later) = step(cached), step(cached)
    assert_same_bits((first, second), (want, want))
    assert filling > 0 == later


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("optimizer", [AdamW, torch.optim.SGD])
def test_each_step_quantizes_once(device, kind, recipe, optimizer):
    models = pair(kind, device, recipe)
    optimizers = [optimizer(model.parameters(), lr=0.05) for model in models]
    for model in models:
        model.gradient_checkpointing_enable()
    for _ in range(2):
        assert_refills_once(*models)
        for own in optimizers:
            own.step()


def step_on_master_weights(model):
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    experts_of(model).down_proj.data.neg_()


def negated(model):
    return {name: -own for name, own in model.state_dict().items()}


CHANGES = {
    "load": lambda model: model.load_state_dict(negated(model)),
    "assign": lambda model: model.load_state_dict(negated(model), assign=True),
    "in_place": lambda model: experts_of(model).down_proj.detach().neg_(),
    "master_weights": step_on_master_weights,
    "recipe": lambda model: model.set_experts_implementation("prime_nvfp4"),
    "options": lambda model: setattr(model.config, "prime_options", {"exact": True}),
    "freeze": lambda model: freeze_experts(model, "mxfp8"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_clears_it(change):
    models = pair()
    assert_refills_once(*models)
    for model in models:
        change(model)
    assert_refills_once(*models)


@pytest.mark.parametrize("change", ["load", "master_weights"])
def test_under_compile_and_in_a_copy(device, change):
    torch.compiler.reset()
    models = pair(device=device)
    step(models[0])
    models = copy.deepcopy(models)
    experts_of(models[0]).compile(fullgraph=True)
    # These trace the graph that fills it, and the one that reads it.
    step(models[0]), step(models[0])
    for model in models:
        CHANGES[change](model)
    assert_refills_once(*models)


def test_a_weight_that_an_adapter_computes_is_not_cached():
    class Scaled(torch.nn.Module):
        factor = 1

        def forward(self, weight):
            return weight * self.factor

    models, adapter = pair(), Scaled()
    for model in models:
        torch.nn.utils.parametrize.register_parametrization(experts_of(model), "down_proj", adapter)
    for adapter.factor in (1, -2):
        assert_same_bits(*(step(model)[0] for model in models))


def test_it_can_be_turned_off_and_names_a_model_that_it_cannot_serve():
    model, _ = pair()
    step(model)
    cache_weights(model, False)
    model.load_state_dict(model.state_dict())
    assert step(model)[1] == step(model)[1] > 0
    with pytest.raises(ValueError, match="Linear does not"):
        cache_weights(torch.nn.Linear(2, 2))
