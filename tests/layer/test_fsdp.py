"""Tests `quantize_shards` against the same model with its weights gathered in BF16."""

import copy
import io
import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same_bits, count_weight_quantizations, join
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from prime_kernels import Experts, Recipe, _native, moe, optim, quantize_shards
from prime_kernels.formats.gathered import gathered_parts

WIDTH, POLICY = 64, MixedPrecisionPolicy(torch.bfloat16, torch.float32)
RECIPES = {
    "nvfp4": Recipe("nvfp4", four_over_six=True),
    "nvfp4_a16": Recipe("nvfp4_a16", scale_search=True),
    "mxfp8": Recipe("mxfp8"),
    "fp8_block": Recipe("fp8_block"),
    "dequant_mxfp8": Recipe("nvfp4", backward="dequant_mxfp8"),
    "mxfp8_backward": Recipe("nvfp4_a16", backward="mxfp8"),
    "nvfp4_a8": Recipe("nvfp4_a8", scale_search=True),
    "mxfp4_a16": Recipe("mxfp4_a16"),
    "mxfp4_a8": Recipe("mxfp4_a8"),
}
# Only these quantize weights in the backward, where they derive the input gradient's operand from the
# gathered weights. They do so for each weight of each micro-batch.
REQUANTIZING = "dequant_mxfp8", "fp8_block", "nvfp4_a8", "mxfp4_a8"


class Block(nn.Module):
    def __init__(self, recipe, experts, width):
        super().__init__()
        self.experts, self.choices = Experts(experts, width, width, recipe=recipe), experts
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        weights, ids = x[:, : self.choices].float().softmax(-1).topk(2)
        return x + self.experts(x * self.scale.to(x.dtype), ids, weights)


def made(device, recipe, experts=4, width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(recipe, experts, width) for _ in range(2))).to(device)


def sharded(model, mesh, mp_policy=POLICY, **options):
    for block in model:
        fully_shard(block, mesh=mesh, mp_policy=mp_policy, **options)
    return fully_shard(model, mesh=mesh, mp_policy=mp_policy)


def pair(device, recipe="nvfp4", **options):
    """Returns two equal sharded models. Only the first has had `quantize_shards` called on it."""
    models = [sharded(made(device, recipe), init_device_mesh(device.type, (1,)), **options) for _ in range(2)]
    quantize_shards(models[0])
    return models


def tokens(device, width=WIDTH, seed=0):
    generator = torch.Generator().manual_seed(seed + 100 * dist.get_rank())
    return torch.randn(24, width, generator=generator).to(device, torch.bfloat16).requires_grad_()


def step(model, device, width=WIDTH):
    """Runs two micro-batches. Returns their outputs, and the input and local weight gradients."""
    model.zero_grad()
    results = []
    for seed in range(2):
        (out := model(x := tokens(device, width, seed))).backward(x.detach())
        results += [out.detach(), x.grad]
    return results + [parameter.grad.to_local() for parameter in model.parameters()]


def assert_alike(ours, theirs, device, width=WIDTH):
    got, count = count_weight_quantizations(partial(step, ours, device, width))
    assert_same_bits(got, step(theirs, device, width))
    assert all(result.any() for result in got if result.numel())
    return count


@pytest.fixture
def refills(monkeypatch):
    """Records, for each call of the shards' quantizer, whether the shard had changed."""
    flags, refill = [], _native.refill
    monkeypatch.setattr(
        _native,
        "refill",
        lambda changed, *others: (flags.append(bool(changed[-1])), refill(changed, *others)),
    )
    return flags


def through_data(model):
    """Updates the weights as Prime-RL's offloading optimizers do, unseen by hooks and version counters."""
    for parameter in model.parameters():
        parameter.data.to_local().data.sub_(parameter.grad.to_local(), alpha=0.01)


@pytest.mark.parametrize("name", RECIPES)
def test_each_step_quantizes_once_and_keeps_the_bits(device, one_rank, refills, name):
    models = pair(device, RECIPES[name])
    for update in (
        lambda model: torch.optim.SGD(model.parameters(), 0.01).step(),
        through_data,
        lambda model: optim.AdamW(model.parameters()).step(),
        # No value changes, so only the version counter sees this.
        lambda model: [parameter.detach().mul_(1) for parameter in model.parameters()],
        lambda model: None,
    ):
        refills.clear()
        assert assert_alike(*models, device) == (8 if name in REQUANTIZING else 0)
        assert (sum(refills), len(refills)) == (4, 16)
        for model in models:
            update(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_no_mixed_precision(device, one_rank, dtype):
    models = [model.to(dtype) for model in pair(device, mp_policy=MixedPrecisionPolicy())]
    assert assert_alike(*models, device) == 0


def test_a_rank_that_is_alone_makes_no_copy_of_its_quantized_shard(device, one_rank):
    model, _ = pair(device, "mxfp8")
    model[0].unshard()
    shard = model._prime_shards.shards[model[0].experts, ("down_proj",)]
    parts = gathered_parts(model[0].experts.down_proj)
    assert {part.untyped_storage().data_ptr() for part in parts} == {shard.buffer.data_ptr()}


def test_one_changed_value_and_inference_mode(device, one_rank):
    models = pair(device)
    assert_alike(*models, device)
    for model in models:
        with torch.no_grad():
            model[0].experts.down_proj.to_local()[0, 0, 0] = 9
    with torch.inference_mode():
        assert_same_bits(*(model(tokens(device)) for model in models))
    assert assert_alike(*models, device) == 0


def test_the_master_weights_and_their_checkpoints_stay_plain(device, one_rank, tmp_path):
    ours, theirs = pair(device)
    step(ours, device)
    through_data(ours)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    with torch.no_grad():
        local = ours[0].experts.down_proj.to_local()
    torch.save(local, file := io.BytesIO())
    assert type(local) is torch.Tensor and len(file.getvalue()) < local.nbytes + 4000
    assert_same_bits([torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(local)], [local, local])
    dcp.save(ours.state_dict(), checkpoint_id=tmp_path / "saved")
    ours.to_empty(device=device)
    for model in (ours, theirs):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "saved")
    assert assert_alike(ours, theirs, device) == 0


def test_the_call_may_come_before_sharding_and_the_recipe_may_change(device, one_rank):
    mesh, ours = init_device_mesh(device.type, (1,)), made(device, "nvfp4")
    quantize_shards(ours)
    models = sharded(copy.deepcopy(ours), mesh), sharded(made(device, "nvfp4"), mesh)
    assert assert_alike(*models, device) == 0
    for name in ("mxfp8", "bf16", "nvfp4_a16"):
        for block in (*models[0], *models[1]):
            block.experts.recipe = Recipe(name)
        quantize_shards(models[0])
        assert assert_alike(*models, device) == 0


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "fp8_block", "mxfp4_a8"])
def test_compiled_and_checkpointed(device, one_rank, name):
    torch.compiler.reset()
    mesh, ours = init_device_mesh(device.type, (1,)), made(device, name)
    for index, block in enumerate(ours):
        ours[index] = checkpoint_wrapper(block, preserve_rng_state=False)
        ours[index].compile(fullgraph=True, backend="aot_eager")
    theirs = sharded(copy.deepcopy(made(device, name)), mesh)
    quantize_shards(sharded(ours, mesh))
    with torch._dynamo.config.patch(recompile_limit=1):
        # The first step compiles, and tracing calls ops that the count would include.
        assert_alike(ours, theirs, device)
        for _ in range(2):
            through_data(ours), through_data(theirs)
            assert assert_alike(ours, theirs, device) == (8 if name in REQUANTIZING else 0)


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "prime_kernels"]


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (
            "not whole experts",
            {"shard_placement_fn": lambda parameter: Shard(1) if parameter.ndim == 3 else None},
        ),
        ("backward='bf16'", {"recipe": Recipe("nvfp4", backward="bf16")}),
        ("offloads the shards", {"offload_policy": CPUOffloadPolicy(pin_memory=False)}),
        ("round the weights to FP16", {"mp_policy": MixedPrecisionPolicy(torch.float16)}),
    ],
)
def test_what_cannot_be_packed_is_gathered_as_before_with_one_warning(
    device, one_rank, caplog, message, options
):
    assert assert_alike(*pair(device, **options), device) == 8
    (line,) = logged(caplog)
    assert "0.experts.gate_up_proj are gathered unquantized" in line and message in line


def test_a_call_that_comes_too_early_or_on_an_inner_module_warns(device, one_rank, caplog):
    mesh, (early, inner) = init_device_mesh(device.type, (1,)), (made(device, "nvfp4") for _ in range(2))
    quantize_shards(early)
    for model in (early, inner):
        fully_shard(model, mesh=mesh, mp_policy=POLICY)
    quantize_shards(inner[0])
    assert assert_alike(early, inner, device) == 8
    assert [line.split(": ")[2][:19] for line in logged(caplog)] == [
        "their FSDP2 module ",
        "FSDP2 gathered them",
    ]


def test_a_gathered_weight_is_never_misread(device, one_rank):
    model, x = pair(device)[0], tokens(device)
    model[0].unshard()
    gate_up, down, routing = *model[0].experts.parameters(), x[:, :4].float().topk(2)[::-1]
    for call, kind, message in (
        (down.sum, RuntimeError, "aten::sum cannot read a weight that quantize_shards has gathered"),
        (partial(down.detach().mul_, 2), RuntimeError, "cannot read a weight"),
        (partial(moe, x, gate_up, down, *routing), ValueError, "gate_up must be quantized under this call's"),
        (
            partial(moe, x, gate_up, down.mT, *routing, recipe="nvfp4"),
            ValueError,
            "down must be the weight as",
        ),
        (partial(quantize_shards, model, down="w2"), ValueError, "has 0 such"),
        (partial(quantize_shards, model, modules=[model[0].experts, model]), ValueError, "has 1 such"),
        (partial(quantize_shards, model, exact=True), TypeError, "exact must come with a recipe"),
    ):
        with pytest.raises(kind, match=message):
            call()


def with_bytes_sent(call):
    sent, gather = [], dist.all_gather_into_tensor

    def counting(output_tensor, input_tensor, **options):
        sent.append(input_tensor.nbytes)
        return gather(output_tensor, input_tensor, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather_into_tensor", counting)
        return call(), sum(sent)


def with_expert_parallelism(model, mesh):
    """Each rank runs its tokens on its own experts alone, which spares the test an all-to-all."""
    for block in model:
        for name, parameter in block.experts.named_parameters():
            setattr(
                block.experts, name, nn.Parameter(distribute_tensor(parameter, mesh["experts"], [Shard(0)]))
            )
        block.choices //= 2
        fully_shard(block.experts, mesh=mesh["shards"], mp_policy=POLICY)
    return sharded(model, init_device_mesh("cpu", (mesh.size(),)))


def compare_ranks(rank, ranks, folder):
    join("gloo", folder, rank, ranks)
    logging.disable()
    flat = init_device_mesh("cpu", (ranks,))
    grid = init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("experts", "shards"))
    # The recipe, the number of experts, the sharding, and the share of BF16's bytes that it sends.
    cases = [
        ("nvfp4", 4, partial(sharded, mesh=flat), 0.28),
        ("mxfp8", 4, partial(sharded, mesh=flat), 1.03),
        ("fp8_block", 4, partial(sharded, mesh=flat), 0.52),
        ("mxfp4_a8", 4, partial(sharded, mesh=flat), 0.27),
        # With four ranks, the third has one expert and the last has none.
        ("nvfp4_a16", 5, partial(sharded, mesh=flat), 0.28),
        (
            "nvfp4",
            4,
            partial(sharded, mesh=flat, shard_placement_fn=lambda parameter: Shard(parameter.ndim // 2)),
            1,
        ),
        ("nvfp4", 4, partial(with_expert_parallelism, mesh=grid), 0.28 if ranks == 4 else 1),
    ]
    if ranks == 4:
        cases += [
            ("nvfp4", 4, partial(sharded, mesh=grid), 0.28),
            ("nvfp4", 4, partial(sharded, mesh=flat, reshard_after_forward=2), 1),
        ]
    for number, (recipe, experts, shard, share) in enumerate(cases):
        models = [shard(made("cpu", recipe, experts, 128)) for _ in range(2)]
        quantize_shards(models[0])
        for model in models:
            model(tokens("cpu", 128)).sum().backward()
            through_data(model)
        (got, sent), (want, sent_in_bf16) = (
            with_bytes_sent(partial(step, model, "cpu", 128)) for model in models
        )
        assert_same_bits(got, want)
        assert sent / sent_in_bf16 == pytest.approx(share, abs=0.005), number
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_processes_send_the_packed_bytes_and_keep_the_bits(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_ranks, (ranks, tmp_path), nprocs=ranks)
