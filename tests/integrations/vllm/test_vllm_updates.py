"""Tests each way in which a trainer updates the sampler's weights."""

import gc
import importlib.util
import weakref
from functools import partial

import pytest
import torch

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import Sampler, assert_has_the_trainers_bits, tokens, weights_in  # isort: skip
from model_files import OPTIONS, each_kind_and_recipe, save_in_4_bits, saved, take_a_step
from models import experts_of
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

from prime_kernels.transformers import load_model

WAYS = Sampler.layerwise, Sampler.in_buckets
each_way = pytest.mark.parametrize("update", WAYS, ids=lambda way: way.__name__)
FILES = [
    ("qwen3_moe", "modelopt"),
    ("deepseek_v3", "modelopt"),
    ("mixtral", "nvfp4"),
    ("glm4_moe", "mxfp4"),
    ("gpt_oss", "mxfp4"),
    ("gpt_oss", "modelopt"),
]


@each_kind_and_recipe
def test_the_trainers_bits_before_and_after_each_way_of_updating(tmp_path, kind, recipe):
    trainer = saved(tmp_path, kind, recipe, OPTIONS, num_hidden_layers=2)
    sampler = Sampler(tmp_path, f"prime_{recipe}")
    assert_has_the_trainers_bits(sampler, trainer)
    addresses = sampler.addresses()
    for update in (*WAYS, partial(Sampler.in_buckets, size=3, finish=False), WAYS[0]):
        take_a_step(trainer, tmp_path)
        update(sampler, weights_in(tmp_path))
        assert_has_the_trainers_bits(sampler, trainer)
        assert sampler.addresses() == addresses


def test_fused_experts_in_fp32_and_in_any_order(tmp_path):
    """TRL sends `named_parameters()`, and verl puts the layer's own loader on each parameter."""
    trainer = saved(tmp_path, num_hidden_layers=2)
    sampler = Sampler(tmp_path, "prime_nvfp4")
    sampler.experts.w13_weight.weight_loader = sampler.experts.weight_loader
    take_a_step(trainer, tmp_path)
    sampler.in_buckets([(name, weight.data.float()) for name, weight in trainer.named_parameters()], 1)
    assert_has_the_trainers_bits(sampler, trainer)
    take_a_step(trainer, tmp_path)
    weights = weights_in(tmp_path)
    sampler.in_buckets([weights[index] for index in torch.randperm(len(weights))])
    assert_has_the_trainers_bits(sampler, trainer)


@torch.no_grad()
def test_a_reload_in_kernel_format(tmp_path):
    """In this kind of reload, vLLM copies a tensor into each parameter, which it finds by name.

    The tensors may be another engine's parameters, or BF16 weights in vLLM's layout.
    """
    trainer = saved(tmp_path)
    sampler, other = Sampler(tmp_path, "prime_nvfp4", load_format="dummy"), Sampler(tmp_path, "prime_nvfp4")
    for name, weight in other.model.named_parameters():
        sampler.model.get_parameter(name).copy_(weight)
    assert_has_the_trainers_bits(sampler, trainer)
    take_a_step(trainer, tmp_path)
    sampler.experts.w13_weight.copy_(experts_of(trainer).gate_up_proj)
    sampler.experts.w2_weight.copy_(experts_of(trainer).down_proj)
    assert_has_the_trainers_bits(sampler, trainer)


@pytest.mark.parametrize(
    ("kind", "format", "recipe"),
    [(*file, "nvfp4_a16") for file in FILES]
    + [(*FILES[0], "nvfp4_a8"), (*FILES[3], "mxfp4_a8"), (*FILES[4], "mxfp4_a16")],
)
def test_an_engine_that_began_in_4_bits_takes_updates_in_4_bits_and_in_bf16(
    tmp_path, monkeypatch, kind, format, recipe
):
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    changes = {"topk_method": "noaux_tc", "routed_scaling_factor": 1.0} if kind == "deepseek_v3" else {}
    # 0.26 has no latent attention for the CPU.
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    save_in_4_bits(packed, kind, format, **changes)
    sampler, trainer = Sampler(packed, f"prime_{recipe}"), saved(plain, kind, recipe)
    addresses = sampler.addresses()
    # vLLM's own method for attention under compressed-tensors cannot be processed twice.
    for seed, update in enumerate((Sampler.layerwise, partial(Sampler.in_buckets, finish=False)), 1):
        take_a_step(trainer, plain)
        update(sampler, weights_in(plain))
        assert_has_the_trainers_bits(sampler, trainer)
        # As NVFP4, each row of MXFP4 now needs a global scale of its own.
        save_in_4_bits(packed, kind, format, seed, span=18, **changes)
        for weights in (weights_in(packed), weights_in(packed)[::-1]):
            update(sampler, weights)
            assert_has_the_trainers_bits(sampler, load_model(packed, recipe))
    assert sampler.addresses() == addresses


@pytest.mark.parametrize("format", ["bf16", "modelopt"])
def test_one_layer_at_a_time_is_held_even_with_no_input_scales(tmp_path, format):
    def watched(weights):
        for name, weight in weights:
            yield name, weight
            held.append(sum(bool(layer.quant_method.loader.staged) for layer in sampler.layers))
            copies.append(weakref.ref(weight))

    if format == "bf16":
        saved(tmp_path, num_hidden_layers=3)
    else:
        save_in_4_bits(tmp_path, "qwen3_moe", format, num_hidden_layers=3)
    sampler, held, copies = Sampler(tmp_path, "prime_nvfp4_a16"), [], []
    initialize_layerwise_reload(sampler.model)
    experts = weights_in(tmp_path, lambda name: ".experts." in name and "input_scale" not in name)
    sampler.model.load_weights(watched((name, weight.clone()) for name, weight in experts))
    assert max(held) == 1 and held[-1] == 0
    assert len(copies) == len(experts) and not any(copy() is not None for copy in copies)


@each_way
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_after_a_refused_update_the_engine_has_its_old_weights_and_takes_the_next(tmp_path, kind, update):
    old, new = (saved(tmp_path / name, kind, num_hidden_layers=2) for name in ("old", "new"))
    sampler = Sampler(tmp_path / "old", "prime_nvfp4")
    take_a_step(new, tmp_path / "new")
    weights, addresses = weights_in(tmp_path / "new"), sampler.addresses()
    changed = ("2.up_proj.weight", "gate_up_proj")
    for change, error, message in (
        (lambda weight: None, ValueError, r"layers\.0\.mlp\.experts must get all .* but lacks w13_weight"),
        (lambda weight: weight.to(torch.float8_e4m3fn), ValueError, "but came as torch.float8_e4m3fn"),
        (lambda weight: weight[..., :32], ValueError, "came in shape"),
    ):
        bad = [(name, change(weight) if name.endswith(changed) else weight) for name, weight in weights]
        with pytest.raises(error, match=message):
            update(sampler, [(name, weight) for name, weight in bad if weight is not None])
        assert not any(weight.is_meta for weight in sampler.model.parameters())
        assert_has_the_trainers_bits(sampler, old)
    update(sampler, weights)
    assert_has_the_trainers_bits(sampler, new)
    assert sampler.addresses() == addresses


def test_buckets_that_stop_inside_a_layer_never_run_and_do_not_reach_the_next_update(tmp_path):
    trainer = saved(tmp_path)
    sampler = Sampler(tmp_path, "prime_nvfp4")
    sampler.in_buckets(weights_in(tmp_path, lambda name: "experts.3" not in name), finish=False)
    with pytest.raises(RuntimeError, match="lacks w13_weight of this rank's expert 3"):
        sampler(tokens())
    take_a_step(trainer, tmp_path)
    sampler.in_buckets(weights_in(tmp_path), finish=False)
    assert_has_the_trainers_bits(sampler, trainer)


@pytest.mark.parametrize(
    ("layer", "update"),
    [(0, Sampler.layerwise), (1, Sampler.layerwise), (1, partial(Sampler.in_buckets, finish=False))],
)
def test_an_incomplete_update_is_not_completed_by_the_next_one(tmp_path, layer, update):
    trainer = saved(tmp_path, num_hidden_layers=2)
    sampler, weights = Sampler(tmp_path, "prime_nvfp4"), weights_in(tmp_path)
    first = next(name for name, _ in weights if f"layers.{layer}.mlp.experts" in name)
    sampler.in_buckets([pair for pair in weights if pair[0] != first], finish=False)
    take_a_step(trainer, tmp_path)
    update(sampler, weights_in(tmp_path))
    assert_has_the_trainers_bits(sampler, trainer)


@pytest.mark.parametrize("start", [None, "modelopt"])
def test_an_update_in_another_convention_is_refused_by_name(tmp_path, start):
    old = save_in_4_bits(tmp_path / "old", "qwen3_moe", start) if start else saved(tmp_path / "old")
    save_in_4_bits(tmp_path / "new", "qwen3_moe", "nvfp4")
    sampler = Sampler(tmp_path / "old", "prime_nvfp4")
    with pytest.raises(ValueError, match="must come in BF16, or in the format and the convention"):
        sampler.reload(tmp_path / "new")
    assert_has_the_trainers_bits(sampler, load_model(tmp_path / "old", "nvfp4") if start else old)


@each_way
def test_an_update_may_leave_out_the_experts(tmp_path, update):
    trainer = saved(tmp_path)
    sampler = Sampler(tmp_path, "prime_nvfp4")
    update(sampler, weights_in(tmp_path, lambda name: ".experts." not in name))
    assert_has_the_trainers_bits(sampler, trainer)


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", None), ("gpt_oss", None), *FILES[::4]])
def test_dummy_weights_and_then_an_update(tmp_path, kind, format):
    trainer = save_in_4_bits(tmp_path, kind, format) if format else saved(tmp_path, kind, "nvfp4_a16")
    sampler = Sampler(tmp_path, "prime_nvfp4_a16", load_format="dummy")
    assert sampler(tokens())[0].isfinite().all()
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, load_model(tmp_path, "nvfp4_a16") if format else trainer)


def test_an_engine_that_is_dropped_frees_its_experts(tmp_path):
    saved(tmp_path)
    sampler = Sampler(tmp_path, "prime_nvfp4")
    loader = weakref.ref(sampler.experts.quant_method.loader)
    del sampler
    # One collection frees one layer, and that layer's entry in vLLM's reload table may keep the next alive.
    while gc.collect():
        pass
    assert loader() is None
