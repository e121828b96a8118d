"""Tests `prime_rl.apply` on stand-ins for Prime-RL's MoE layers, both before and with `set_compute`."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from layers import RECIPES, each_recipe, has_fp8_rows
from support import assert_same_bits, count_ops, count_weight_quantizations, join, relative_error
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from trainer import DIM, EXPERTS, TOP_K, Later, Lora, Older, parallelize, with_lora

from prime_kernels import Recipe, moe
from prime_kernels.prime_rl import apply

# The layers whose tokens go straight to `moe`, bypassing Prime-RL's dispatch.
WHOLE = {
    "older": Older.MoE,
    "older-latent": Older.LatentMoE,
    "older-gpt_oss": Older.GptOssMoE,
    "older-lora": partial(with_lora, Older.MoE),
    "older-latent-lora": partial(with_lora, Older.LatentMoE),
    "older-gpt_oss-lora": partial(with_lora, Older.GptOssMoE),
    "later": Later.MoE,
    "later-fused": partial(Later.MoE, fused=True),
    "later-biased": partial(Later.MoE, activation="clamped_swiglu", bias=True),
    "later-ungated": partial(Later.MoE, activation="relu2", gated=False, bias=True),
    "later-gelu": partial(Later.MoE, activation="gelu", gated=False, bias=True),
}
LAYERS = WHOLE | {
    "older-scores_first": partial(Older.MoE, before=True),
    "later-scores_first": partial(Later.MoE, before=True),
    "later-dispatched": partial(Later.MoE, "TorchTokenDispatcher", fused=True, bias=True),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
LIMITS = {"bf16": 0.02, "mxfp8": 0.12, "fp8_block": 0.12, "nvfp4": 0.35, "nvfp4_a16": 0.3}
LIMITS |= {"nvfp4_a8": 0.3, "mxfp4_a16": 0.35, "mxfp4_a8": 0.35}


def made(kind, device="cpu", recipe=None, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    layer = LAYERS[kind]().to(device)
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    if recipe:
        apply(layer, recipe, **options)
    return layer


def step(layer, call=None, seed=1, dtype=torch.bfloat16, **arguments):
    """Runs a forward and a backward, and returns the output and each gradient by name."""
    x, gradient = torch.randn(2, 3, 20, DIM, generator=torch.Generator().manual_seed(seed))
    x = x.to(next(layer.parameters()).device, dtype).requires_grad_()
    layer.zero_grad()
    out = (layer if call is None else call)(x, **arguments)
    out = out[0] if isinstance(out, tuple) else out
    out.backward(gradient.to(out))
    gradients = {
        name: parameter.grad for name, parameter in layer.named_parameters() if parameter.grad is not None
    }
    return {"out": out.detach(), "x": x.grad} | {
        name: parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        for name, parameter in gradients.items()
    }


def worst_error(got, want):
    assert got.keys() == want.keys()
    errors = [relative_error(got[name], want[name]) for name in want]
    return torch.tensor(errors).max().item()


@each_layer
@each_recipe
def test_a_layer_stays_close_to_its_own_forward_and_keeps_its_parameters(device, kind, recipe):
    theirs, ours = made(kind, device), made(kind, device)
    parameters = dict(ours.named_parameters())
    apply(ours, recipe)
    assert [(name, id(parameter)) for name, parameter in ours.named_parameters()] == [
        (name, id(parameter)) for name, parameter in parameters.items()
    ]
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    replay = (
        {} if "gpt_oss" in kind else {"routed_experts": torch.randint(EXPERTS, (3, 20, TOP_K), device=device)}
    )
    for arguments in ({}, replay):
        got, counts = count_ops(partial(step, ours, **arguments))
        assert LIMITS[recipe] / 20 < worst_error(got, step(theirs, **arguments)) < LIMITS[recipe]
        assert counts["prime_rl::_gather_activate"] and bool(counts["prime_rl::_sort_slots"]) == (
            kind in WHOLE
        )
    assert_same_bits(list(ours.buffers()), list(theirs.buffers()))


@each_recipe
@pytest.mark.parametrize("kind", ["older", "later"])
def test_the_routed_output_has_the_bits_of_moe(device, kind, recipe):
    options = {"four_over_six": True, "arithmetic": "prime", "exact": True}
    layer, x = made(kind, device, recipe, **options), torch.randn(50, DIM, device=device).bfloat16()
    gate, up, down = layer.experts.parameters()
    scores, ids, *_ = layer.router(x)
    want = moe(x, torch.cat([gate, up], 1), down, ids, scores, recipe=recipe, **options)
    assert_same_bits(layer.routed(x, scores, ids), want)


@pytest.mark.parametrize("kind", ["older", "later-dispatched"])
def test_fp32_weights_and_tokens_are_cast_as_prime_rl_casts_them(kind):
    got, want = (
        step(made(kind, "cpu", recipe, torch.float32), dtype=torch.float32) for recipe in ("bf16", None)
    )
    assert got["out"].dtype == torch.float32 and worst_error(got, want) < LIMITS["bf16"]


@pytest.mark.parametrize("kind", ["older", "older-latent", "older-gpt_oss", "later-biased"])
def test_under_fsdp_compile_and_checkpointing(device, one_rank, kind):
    torch.compiler.reset()
    want, layers = (
        step(made(kind, device, "nvfp4")),
        [made(kind, device, "nvfp4", torch.float32) for _ in range(2)],
    )
    for index, layer in enumerate(layers):
        block = checkpoint_wrapper(layer, preserve_rng_state=False)
        # With no fusion, torch's own ops round as in eager mode.
        block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager")
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fully_shard(block, mesh=init_device_mesh(device.type, (1,)), mp_policy=policy)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert worst_error(step(layer, block), want) < 0.01


def sharded(kind, device, recipe, is_compiled=False, is_parallel=False, **options):
    """Sets a model up in the order of Prime-RL's `setup_model`, with `apply` where the docs put it."""
    model, mesh = (
        torch.nn.Sequential(made(kind, device, dtype=torch.float32)),
        init_device_mesh(device.type, (1,)),
    )
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    apply(model, recipe, **options)
    experts = model[0].experts
    if is_parallel:
        grid = init_device_mesh(device.type, (1, 1), mesh_dim_names=("shards", "experts"))
        for name, parameter in experts.named_parameters():
            setattr(
                experts, name, torch.nn.Parameter(distribute_tensor(parameter, grid["experts"], [Shard(0)]))
            )
        fully_shard(experts, mesh=grid["shards"], mp_policy=policy)
    model[0] = checkpoint_wrapper(model[0], preserve_rng_state=False)
    if is_compiled:
        (experts if is_parallel else model[0]).compile(fullgraph=not is_parallel, backend="aot_eager")
    fully_shard(model[0], mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


@pytest.mark.parametrize(
    ("kind", "recipe", "setting"),
    [
        *((kind, "nvfp4", {}) for kind in LAYERS),
        ("older", "mxfp8", {}),
        ("older", "nvfp4_a8", {}),
        ("older", "mxfp4_a16", {}),
        ("older-gpt_oss", "mxfp4_a16", {}),
        ("older-gpt_oss", "mxfp8", {"is_compiled": True}),
        ("older", "nvfp4_a16", {"is_compiled": True}),
        ("later-dispatched", "nvfp4", {"is_compiled": True, "is_parallel": True}),
    ],
)
def test_fsdp_gathers_the_experts_packed_by_default(device, one_rank, kind, recipe, setting):
    torch.compiler.reset()
    ours = sharded(kind, device, recipe, **setting)
    theirs = sharded(kind, device, recipe, quantize_shards=False, **setting | {"is_compiled": False})
    step(ours)
    for model in (ours, theirs):
        for parameter in model.parameters():
            parameter.data.to_local().data.mul_(1.1)
    (got, count), (want, their_count) = (
        count_weight_quantizations(partial(step, model)) for model in (ours, theirs)
    )
    # Under "nvfp4_a8", the backward pass makes each weight's form along N from the gathered one.
    assert worst_error(got, want) == 0 and count == 2 * (recipe == "nvfp4_a8") < their_count


@pytest.mark.parametrize("kind", ["older", "older-latent"])
def test_selective_checkpointing_of_routed_experts_still_recomputes_them(device, kind):
    layer = made(kind, device, "mxfp8")
    want, before = count_ops(partial(step, layer))
    layer._prime_rl_selective_ac_patched_methods = frozenset({"_run_routed_experts"})
    got, after = count_ops(partial(step, layer))
    assert worst_error(got, want) == 0
    assert after["prime_rl::_gather_activate"] == 2 * before["prime_rl::_gather_activate"] > 0


@each_layer
def test_copies_are_independent_and_a_second_apply_replaces_the_recipe(kind):
    layer = made(kind, "cpu", "nvfp4")
    want, copies = step(layer), (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    apply(layer, "mxfp8")
    assert worst_error(step(layer), step(made(kind, "cpu", "mxfp8"))) == 0
    torch.nn.init.zeros_(next(layer.experts.parameters()))
    assert [worst_error(step(copied), want) for copied in copies] == [0, 0]


@pytest.mark.parametrize("kind", ["older", "later"])
def test_each_layer_takes_its_own_recipe(device, kind):
    model = torch.nn.Sequential(*(made(kind, device) for _ in range(4)))
    model.config = SimpleNamespace(prime_options={"recipe": "nvfp4", "layers": {"0": "bf16"}})
    plain, searched = Recipe("nvfp4"), Recipe("nvfp4", scale_search=True)
    for options, recipes in (
        ({}, ["bf16", plain, plain, plain]),
        ({"layers": {"1-2": "mxfp8", "3": {"scale_search": True}}}, [plain, "mxfp8", "mxfp8", searched]),
    ):
        apply(model, **options)
        for layer, recipe in zip(model, recipes, strict=True):
            assert worst_error(step(layer), step(made(kind, device, recipe))) == 0
    with pytest.raises(ValueError, match="must name MoE layers, but layers has '4'"):
        apply(model, layers={"4": "bf16"})


def compare_with_one_process(rank, folder):
    join("gloo", folder, rank, 2)
    mesh = init_device_mesh("cpu", (2,))
    for kind, recipe in [*(("older", recipe) for recipe in RECIPES), ("older-latent", "bf16")]:
        layer, whole = made(kind, "cpu", recipe), made(kind, "cpu", recipe)
        parallelize(layer.experts, mesh)
        got, each = step(layer, seed=rank), [step(whole, seed=seed) for seed in range(2)]
        want = {
            name: each[0][name] + each[1][name] if name.startswith("experts") else result
            for name, result in each[rank].items()
        }
        # MXFP8's weight gradient takes its blocks from both ranks' rows.
        assert worst_error(got, want) < (0.06 if has_fp8_rows(recipe) else 0.01), (kind, recipe)
    dist.destroy_process_group()


def test_two_processes_with_expert_parallelism_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_with_one_process, (tmp_path,), nprocs=2)


class Wrapped(torch.Tensor):
    pass


class OwnForward(Later.GroupedExperts):
    def forward(self, x, counts):
        return Later.in_torch(self, x, counts)


def with_experts(layer, change):
    layer.experts = change(layer.experts) or layer.experts
    return layer


REFUSED = {
    "1.experts must have no LoRA": lambda: with_experts(Older.MoE(), Lora),
    "1.experts must have a LoRA dropout of 0": lambda: with_lora(Older.MoE, dropout=0.1),
    "1.experts must not be quantized by Prime-RL too": lambda: with_experts(
        Older.MoE(), lambda experts: setattr(experts, "fp8", True)
    ),
    "1.experts.w2 must be a plain tensor, but is a Wrapped": lambda: with_experts(
        Older.MoE(),
        lambda experts: setattr(experts, "w2", torch.nn.Parameter(experts.w2.data.as_subclass(Wrapped))),
    ),
    "1.experts cannot run, since its hidden_dim must be a positive multiple of 32": lambda: Older.MoE(
        inner=48
    ),
    "1.experts.activation, SimpleNamespace, is none of": lambda: Later.MoE(activation="relu2"),
    "1.experts.activation, SimpleNamespace, is none of .*: relu2": lambda: Later.MoE(gated=False),
    **{
        f"1.experts must have a dispatcher that is known .* but has a {name}": partial(Later.MoE, name)
        for name in ("FusedTokenDispatcher", "MegaMoeTokenDispatcher", "OverlappedMoETokenDispatcher")
    },
    "1.experts must be one of Prime-RL's grouped experts classes, but is a Linear": lambda: with_experts(
        Later.MoE(), lambda _: torch.nn.Linear(2, 2)
    ),
    "1.experts must have the forward of .* but has that of OwnForward": lambda: with_experts(
        Later.MoE(), lambda _: OwnForward()
    ),
    "1.experts must have set_compute, or a weight named w2": lambda: with_experts(
        Older.MoE(), lambda experts: delattr(experts, "w2")
    ),
    "1 must be the `experts` of a MoE layer": Older.GroupedExperts,
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unsupported_layer_is_refused_and_no_layer_changes(message):
    model = torch.nn.Sequential(made("older"), REFUSED[message]())
    with pytest.raises(ValueError, match=message):
        apply(model, "nvfp4")
    assert worst_error(step(model[0]), step(made("older"))) == 0


def test_wrong_arguments():
    for arguments, kind, message in (
        ({"recipe": "fp4"}, ValueError, "recipe must be one of"),
        ({"backward": "fp8"}, ValueError, "backward must be one of"),
        ({"weight_cache": {}}, TypeError, "a recipe takes the options .*, but got weight_cache"),
        ({"model": torch.nn.Linear(2, 2)}, ValueError, "Linear has none"),
    ):
        with pytest.raises(kind, match=message):
            apply(**{"model": made("later"), "recipe": "nvfp4"} | arguments)


def test_apply_takes_a_model_on_the_meta_device():
    with torch.device("meta"):
        layer = Later.MoE().bfloat16()
        apply(layer, "nvfp4")
    layer.load_state_dict((want := made("later", "cpu", "nvfp4")).state_dict(), assign=True)
    assert worst_error(step(layer), step(want)) == 0


def test_later_setup_cannot_undo_apply_silently(one_rank, device):
    layer = made("later", device, "nvfp4")
    layer.experts.compute = Later.in_torch
    with pytest.raises(ValueError, match="call apply after configure_moe_runtime"):
        step(layer)
    (layer := made("later", device, "nvfp4")).set_token_dispatcher(Later.OverlappedMoETokenDispatcher())
    with pytest.raises(ValueError, match="but has a OverlappedMoETokenDispatcher"):
        step(layer)
    with pytest.raises(ValueError, match="call apply after LoRA is added"):
        step(with_experts(made("older", device, "nvfp4"), Lora))
    layer, mesh = made("later", device, "nvfp4"), init_device_mesh(device.type, (1,))
    layer.experts.down_proj = torch.nn.Parameter(distribute_tensor(layer.experts.down_proj, mesh, [Shard(2)]))
    with pytest.raises(ValueError, match="down_proj must be sharded by experts alone"):
        step(layer)
