"""Tests `enable_lora`, through vLLM's own adapter managers."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same_bits, relative_error

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import Sampler, assert_has_the_trainers_bits, tokens, weights_in  # isort: skip
from model_files import KINDS, add_adapter, each_kind_and_recipe, save_in_4_bits, saved, take_a_step
from models import experts_of, tiny
from vllm.forward_context import set_forward_context
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest

from prime_kernels import moe
from prime_kernels.transformers import freeze_experts, load_model

COUNT = len(tokens())


def frozen(kind="qwen3_moe", recipe="nvfp4_a16", **changes):
    freeze_experts(model := tiny(kind, **changes), recipe)
    return model


def started(folder, kind="qwen3_moe", recipe="nvfp4_a16", changes=None, **arguments):
    saved(folder, kind, recipe, **changes or {})
    return Sampler(folder, f"prime_{recipe}", enable_lora=True, **arguments)


def assert_each_token_has_its_trainers_bits(sampler, trainers, folders, layer=0, **options):
    """`folders` has each token's adapter, or None. `trainers` maps each of those to a model."""
    sampler.use_adapters(folders, **options)
    x = tokens(len(folders))
    got, ids, weights = sampler(x, layer=layer)
    wants = {
        folder: [module for module in model.modules() if hasattr(module, "experts")][layer].experts(
            x, ids, weights
        )
        for folder, model in trainers.items()
    }
    assert all(relative_error(want, wants[None]) > 0.01 for folder, want in wants.items() if folder)
    want = torch.stack([wants[folder][token] for token, folder in enumerate(folders)])
    if shared := getattr(sampler.blocks[layer], "shared_experts", None):
        with torch.no_grad():
            want = want + shared(x)
    assert_same_bits(got, want)


def trained(folder, adapters, kind="qwen3_moe", recipe="nvfp4_a16", **changes):
    """Saves an adapter for each dict of settings. Returns the models by folder, and the base under None."""
    trainers = {None: frozen(kind, recipe, **changes)}
    for seed, settings in enumerate(adapters):
        path = folder / f"adapter{seed}"
        trainers[path] = add_adapter(frozen(kind, recipe, **changes), path, seed, **settings).get_base_model()
    return trainers


@each_kind_and_recipe
def test_several_adapters_and_none_in_one_batch(tmp_path, kind, recipe):
    adapters = [
        {"r": 16, "target_modules": ["q_proj", "o_proj"]},
        {"r": 4, "use_rslora": True},
        {"parameters": ["gate_up_proj"]},
        {"parameters": ["down_proj"]},
    ]
    trainers = trained(tmp_path, adapters, kind, recipe, num_hidden_layers=2)
    sampler = started(tmp_path, kind, recipe, {"num_hidden_layers": 2}, max_loras=4)
    for layer in range(2):
        assert_each_token_has_its_trainers_bits(sampler, trainers, [*trainers] * 7, layer)
    assert_each_token_has_its_trainers_bits(sampler, trainers, [None] * 5)


def test_an_adapter_on_a_4_bit_checkpoint(tmp_path):
    save_in_4_bits(tmp_path, "qwen3_moe", "modelopt")
    path = tmp_path / "adapter"
    trainers = {None: load_model(tmp_path), path: add_adapter(load_model(tmp_path), path).get_base_model()}
    sampler = Sampler(tmp_path, "prime_nvfp4_a16", enable_lora=True)
    assert_each_token_has_its_trainers_bits(sampler, trainers, [*trainers] * 7)


@pytest.mark.parametrize("targets", [None, ["qkv_proj", "o_proj"]], ids=["all", "attention"])
def test_an_adapter_on_attention_alone(tmp_path, targets):
    tuned = add_adapter(frozen(), tmp_path / "adapter", parameters=[], target_modules=["o_proj"])
    sampler = started(tmp_path, lora_target_modules=targets)
    assert isinstance(sampler.block.experts, BaseLayerWithLoRA) == (targets is None)
    sampler.use_adapters([tmp_path / "adapter"] * COUNT)
    assert_has_the_trainers_bits(sampler, frozen())
    ours, theirs = (
        model.model.layers[0].self_attn.o_proj for model in (sampler.model, tuned.get_base_model())
    )
    assert_same_bits(ours.lora_a_stacked[0][0, 0, :8], theirs.lora_A.default.weight.bfloat16())


def test_the_layer_runs_the_router_that_has_the_adapters(tmp_path):
    block = started(tmp_path).block
    assert isinstance(block.gate, BaseLayerWithLoRA) and block.experts.base_layer.gate is block.gate


def test_an_adapter_is_replaced_in_the_same_memory(tmp_path):
    """RL gives each step's adapter either the same id or a new one."""
    sampler = started(tmp_path)
    # Add dummy adapters first, as vLLM does when it warms up.
    with sampler.adapters.dummy_lora_cache():
        for id in (1, 2):
            sampler.adapters.add_dummy_lora(LoRARequest("warmup", id, "none"), 8)
            sampler.adapters.set_active_adapters({LoRARequest("warmup", id, "none")}, None)
    addresses = [part.data_ptr() for pair in sampler.block.experts.slots for part in pair]
    for step, settings in enumerate(({"r": 16}, {"r": 4}, {"parameters": ["down_proj"]}, {})):
        path = tmp_path / f"adapter{step // 2}"
        trainers = {None: frozen(), path: add_adapter(frozen(), path, step, **settings).get_base_model()}
        assert_each_token_has_its_trainers_bits(sampler, trainers, [*trainers] * 3, load_inplace=True)
    assert [part.data_ptr() for pair in sampler.block.experts.slots for part in pair] == addresses


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_weights_under_an_adapter_are_updated(tmp_path, kind):
    sampler, path = started(tmp_path, kind), tmp_path / "adapter"
    for seed, update in enumerate((sampler.layerwise, sampler.in_buckets)):
        trainer = tiny(kind)
        torch.manual_seed(seed)
        take_a_step(trainer, tmp_path)
        # Send only the experts, since vLLM 0.26 cannot reload its own layers once LoRA has wrapped them.
        update(weights_in(tmp_path, lambda name: ".experts." in name))
        freeze_experts(trainer, "nvfp4_a16")
        tuned = add_adapter(trainer, path).get_base_model()
        assert_each_token_has_its_trainers_bits(sampler, {None: frozen(kind), path: tuned}, [path] * 5)


@torch.no_grad()
def test_a_block_that_takes_adapters_is_one_compiled_graph(tmp_path):
    trainers = trained(tmp_path, [{}])
    sampler = started(tmp_path, lora_target_modules=["experts"])
    # As on a GPU, where the layer is an op that the compiler does not look into.
    sampler.block.experts.base_layer._forward_entry = torch.ops.vllm.moe_forward
    compiled = torch.compile(sampler.block, fullgraph=True, backend="aot_eager")
    for folders in ([*trainers] * 3, [*trainers][::-1] * 3):
        sampler.use_adapters(folders)
        with set_forward_context(None, sampler.config):
            got = compiled(tokens(6))
        assert_same_bits(got, sampler(tokens(6))[0])


def test_ranks_and_scales_by_pattern(tmp_path):
    settings = {"rank_pattern": {"experts.gate_up_proj": 4}, "alpha_pattern": {"experts.down_proj": 5}}
    trainers = trained(tmp_path, [settings, settings | {"parameters": ["gate_up_proj"]}])
    sampler = started(tmp_path, max_loras=2)
    if hasattr(PEFTHelper, "get_rank_and_scaling"):
        assert_each_token_has_its_trainers_bits(sampler, trainers, [*trainers] * 3)
    else:
        with pytest.raises(ValueError, match="ignores an adapter's rank_pattern"):
            sampler.use_adapters([*trainers])


def save_for_each_expert(folder, stem, names, rank):
    """Saves an adapter as Prime-RL does. Returns A and the scaled B for the gate, up and down projections."""
    folder.mkdir()
    tensors, changes = {}, []
    for name, (n, k) in zip(names, ((96, 64), (96, 64), (64, 96)), strict=True):
        a, b = torch.randn(4, rank, k) / 10, torch.randn(4, n, rank) / 10
        # The last expert has no pair.
        a[3], b[3] = 0, 0
        for expert in range(3):
            path = f"base_model.model.model.layers.0.{stem}.experts.{expert}.{name}"
            tensors |= {
                f"{path}.lora_A.weight": a[expert].clone(),
                f"{path}.lora_B.weight": b[expert].clone(),
            }
        changes.append((a, b * (11 / rank)))
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"r": rank, "lora_alpha": 11, "target_modules": names})
    )
    return changes


@pytest.mark.parametrize(
    ("kind", "stem", "names"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ],
)
def test_a_pair_for_each_experts_projection(tmp_path, kind, stem, names):
    sampler, x = started(tmp_path, kind, "bf16"), tokens()
    gate, up, down = save_for_each_expert(tmp_path / "adapter", stem, names, 8)
    sampler.use_adapters([tmp_path / "adapter"] * COUNT)
    got, ids, weights = sampler(x)
    experts = experts_of(tiny(kind))
    plain = experts.gate_up_proj, experts.down_proj, ids, weights
    both = torch.cat([gate[0], up[0]], 1), torch.stack([*map(torch.block_diag, gate[1], up[1])])
    pairs = ([part.bfloat16() for part in pair] for pair in (both, down))
    assert_same_bits(got, moe(x, *plain, **dict(zip(("gate_up_lora", "down_lora"), pairs, strict=True))))
    experts.gate_up_proj.data = experts.gate_up_proj + torch.cat([gate[1] @ gate[0], up[1] @ up[0]], 1)
    experts.down_proj.data = experts.down_proj + down[1] @ down[0]
    assert relative_error(got, experts(x.float(), ids.long(), weights)) < 0.01

    save_for_each_expert(tmp_path / "wide", stem, names, 16)
    with pytest.raises(ValueError, match="needs a max_lora_rank of 32 for this adapter, but has 16"):
        sampler.use_adapters([tmp_path / "wide"])


def test_an_adapter_that_does_not_fit_is_refused_and_the_others_still_run(tmp_path):
    trainers, bad = trained(tmp_path, [{}]), tmp_path / "bad"
    sampler = started(tmp_path)
    add_adapter(frozen(moe_intermediate_size=128), bad)
    for message in ("must fit exactly one of", "must be half of a LoRA pair"):
        with pytest.raises(ValueError, match=message):
            sampler.use_adapters([bad])
        assert_each_token_has_its_trainers_bits(sampler, trainers, [*trainers] * 3)
        tensors = load_file(file := bad / "adapter_model.safetensors")
        save_file({name: tensor for name, tensor in tensors.items() if "lora_A" in name}, file)
