"""`moe` with several LoRA adapters in one batch, against a training step with each adapter alone."""

import random

import pytest
import torch
from layers import RECIPES, Layer, each_recipe
from support import assert_refused, assert_same_bits

from prime_kernels import moe

NAMES = "gate_up_lora", "down_lora"


def stacked_pairs(layer, count=3, rank=16, names=NAMES):
    def pair(experts, n, k):
        a, b = torch.randn(experts, count, rank, k) / k**0.5, torch.randn(experts, n, count, rank) / rank**0.5
        return a.to(layer.x), b.to(layer.x)

    return {name: pair(*getattr(layer, name.removesuffix("_lora")).shape) for name in names}


def random_ids(layer, count=3, dtype=torch.int32):
    return torch.randint(-1, count, layer.x.shape[:1], dtype=dtype).to(layer.x.device)


def as_trained(layer, pairs, ids, recipe):
    """Takes each token's output from a training step with its adapter alone."""
    want = layer.step(recipe=recipe)[0]
    for adapter in set(ids.tolist()) - {-1}:
        alone = {name: (a[:, adapter], b[:, :, adapter]) for name, (a, b) in pairs.items()}
        trained = layer.step(recipe=recipe, **alone)[0]
        assert not torch.equal(trained, want)
        want = torch.where(ids[:, None] == adapter, trained, want)
    return want


@each_recipe
@pytest.mark.parametrize("tokens", [1, 20, 700])
def test_a_token_has_the_trainers_bits(device, recipe, tokens):
    layer = Layer.random(device, tokens, dim=128, inner=128)
    pairs, ids = stacked_pairs(layer), random_ids(layer)
    ids[0] = 2
    served = layer if recipe == "bf16" else layer.frozen(recipe)
    got = served.forward(recipe=recipe, adapter_ids=ids, **pairs)
    assert_same_bits(got, as_trained(layer, pairs, ids, recipe))


@pytest.mark.parametrize("seed", range(12))
def test_any_shapes_ranks_and_projections(device, each_tile, seed):
    rng = random.Random(seed)
    recipe, count = rng.choice(RECIPES), rng.choice([1, 2, 5, 9])
    widths = {name: 32 * rng.randint(1, 9) for name in ("dim", "inner")}
    activation, biased = rng.choice(["swiglu", "swiglu", "relu2", "gelu"]), rng.random() < 0.5
    layer = Layer.random(device, rng.randint(2, 300), **widths, activation=activation, biased=biased)
    layer.topk_ids[::7, 0] = -1
    pairs = stacked_pairs(layer, count, rng.choice([1, 8, 16, 40]), rng.choice([NAMES, NAMES[:1], NAMES[1:]]))
    ids = random_ids(layer, count, rng.choice([torch.int32, torch.int64]))
    want = as_trained(layer, pairs, ids, recipe)
    for _ in each_tile():
        assert_same_bits(layer.forward(recipe=recipe, adapter_ids=ids, **pairs), want)


def test_an_adapter_of_nans_harms_only_its_own_tokens(device):
    layer = Layer.random(device)
    pairs, ids = stacked_pairs(layer), random_ids(layer)
    want = layer.forward(adapter_ids=ids, **pairs)
    for a, b in pairs.values():
        a[:, 1] = b[:, :, 1] = torch.nan
    got = layer.forward(adapter_ids=ids, **pairs)
    assert got[ids == 1].isnan().all()
    assert_same_bits(got[ids != 1], want[ids != 1])


@pytest.mark.parametrize("wrong", [-2, 3, 2**40])
def test_an_id_out_of_range(device, wrong):
    layer = Layer.random(device)
    pairs, ids = stacked_pairs(layer), random_ids(layer, dtype=torch.int64)
    want = layer.forward(adapter_ids=ids, **pairs)
    ids[0] = wrong
    if not ids.is_cuda:
        with pytest.raises(ValueError, match=f"adapter_ids must hold ids below the 3 adapters.*{wrong}"):
            layer.forward(adapter_ids=ids, **pairs)
        return
    got = layer.forward(adapter_ids=ids, **pairs)
    assert got[0].isnan().all()
    assert_same_bits(got[1:], want[1:])


def test_no_tokens(device):
    layer = Layer.random(device, 0)
    assert layer.forward(adapter_ids=random_ids(layer), **stacked_pairs(layer)).shape == layer.x.shape


def test_one_compiled_graph_serves_any_batch(device):
    whole = Layer.random(device)
    pairs, compiled = stacked_pairs(whole), torch.compile(moe, fullgraph=True, dynamic=True)
    whole = whole.frozen("nvfp4_a16")
    for tokens, stance in ((20, "default"), (150, "fail_on_recompile")):
        layer = whole.of_tokens(torch.arange(tokens))
        options = {"recipe": "nvfp4_a16", "adapter_ids": random_ids(layer), **pairs}
        with torch.compiler.set_stance(stance):
            assert_same_bits(layer.forward(compiled, **options), layer.forward(**options))


def test_a_graph_replays_with_new_ids_and_new_pairs(gpu):
    layer = Layer.random(gpu, 16)
    pairs, ids, frozen = stacked_pairs(layer), random_ids(layer), layer.frozen("nvfp4_a16")
    frozen.forward(recipe="nvfp4_a16", adapter_ids=ids, **pairs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = frozen.forward(recipe="nvfp4_a16", adapter_ids=ids, **pairs)
    ids.copy_(random_ids(layer))
    pairs["down_lora"][1].neg_()
    graph.replay()
    assert_same_bits(got, as_trained(layer, pairs, ids, "nvfp4_a16"))


def test_wrong_arguments_are_refused_by_name():
    layer = Layer.random("cpu", 4)
    pairs, ids = stacked_pairs(layer), random_ids(layer)
    a, b = pairs["down_lora"]
    cases = [
        ({"adapter_ids": ids.float()}, TypeError, "adapter_ids must"),
        ({"adapter_ids": ids[:3]}, ValueError, "adapter_ids must have shape"),
        ({"adapter_ids": None}, ValueError, "gate_up_lora[0] must have shape [E, r, K]"),
        ({"down_lora": (a[:, 0], b[:, :, 0])}, ValueError, "down_lora[0] must have shape [E, S, r, K]"),
        ({"down_lora": (a, b.transpose(1, 2))}, ValueError, "down_lora[1] must have shape"),
        ({"down_lora": (a[:, :0], b[:, :, :0])}, ValueError, "at least 1 adapter"),
        ({"down_lora": (a[:, :2], b[:, :, :2])}, ValueError, "number of adapters, but got pairs for [3, 2]"),
        (dict.fromkeys(NAMES), ValueError, "adapter_ids must come with gate_up_lora"),
        ({"x": layer.x.clone().requires_grad_()}, ValueError, "where a gradient is recorded"),
    ]
    assert_refused(moe, layer.arguments() | pairs | {"adapter_ids": ids}, cases)
