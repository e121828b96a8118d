"""Training across processes."""

import json
import runpy

import pytest
import torch
import torch.distributed as dist
from layers import MAIN_RECIPES, Layer, each_recipe
from support import ROOT, Problem, assert_same_bits, each_module, join, relative_error, run_python
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from prime_kernels import flash_moe, mxfp8_moe, nvfp4_moe, optim, quantize_experts

EXAMPLE = ROOT / "examples" / "train_moe.py"
SMALL = ["--width", "64", "--layers", "1", "--length", "32", "--batch", "8"]


def save_first_step(rank, ranks, folder):
    join("gloo", folder, rank, ranks)
    example, mesh, results = runpy.run_path(EXAMPLE), init_device_mesh("cpu", (ranks,)), {}
    for recipe in MAIN_RECIPES:
        model = example["sharded_model"](
            example["make_parser"]().parse_args([*SMALL, "--recipe", recipe]), mesh
        )
        loss = example["backward"](
            model, torch.randint(256, (8, 33), generator=torch.Generator().manual_seed(1)), mesh
        )
        results[recipe] = loss, {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    results = []
    for ranks in (1, 2):
        (folder := tmp_path / str(ranks)).mkdir()
        torch.multiprocessing.spawn(save_first_step, (ranks, folder), nprocs=ranks)
        results.append(torch.load(folder / "results.pt"))
    for recipe in MAIN_RECIPES:
        (want_loss, want), (loss, got) = (result[recipe] for result in results)
        assert loss == pytest.approx(want_loss, rel=1e-5)
        errors = {name: relative_error(got[name], want[name]) for name in want}
        assert len(errors) == 11 and {name: error for name, error in errors.items() if not error < 0.01} == {}


def test_the_example_learns_under_torchrun(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    processes, file = "1" if torch.cuda.device_count() == 1 else "2", tmp_path / "losses.json"
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        processes,
    ]
    printed = run_python(*launcher, EXAMPLE, *SMALL, "--steps", "60", "--losses", file).stdout
    losses = json.loads(file.read_text())
    assert "nats a byte" in printed and len(losses) == 60 and max(losses[-10:]) < 0.7 * losses[0]


@each_recipe
def test_shards_quantized_apart_are_the_whole(device, recipe):
    weight = (
        Layer.random(device, experts=6).gate_up * torch.arange(1, 7, device=device).bfloat16()[:, None, None]
    )
    shards = [
        quantize_experts(shard, recipe, four_over_six=True).state_dict() for shard in weight.split([1, 3, 2])
    ]
    for name, whole in quantize_experts(weight, recipe, four_over_six=True).state_dict().items():
        assert_same_bits(
            torch.cat([shard[name].view(torch.uint8) for shard in shards]), whole.view(torch.uint8)
        )


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    join("gloo", tmp_path, 0, 1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda tensor: torch.nn.Parameter(
        distribute_tensor(tensor, mesh, [Shard(0)]), tensor.is_floating_point()
    )
    dist.destroy_process_group()


@each_module
def test_a_gemm_asks_for_a_dtensors_local_shard(sharded, module):
    problem = Problem.random("cpu")
    weight = sharded(problem.weight.mT).mT
    for call in (
        lambda: problem.but(weight=weight).forward(module.grouped_gemm),
        lambda: problem.but(matrix=sharded(problem.matrix)).forward(module.grouped_gemm),
        lambda: module.quantize_weights(weight),
    ):
        with pytest.raises(TypeError, match="got a DTensor: pass its local shard"):
            call()
    assert_same_bits(
        problem.but(weight=weight.to_local()).forward(module.grouped_gemm),
        problem.forward(module.grouped_gemm),
    )


def test_all_else_asks_for_a_dtensors_local_shard(sharded):
    layer = Layer.random("cpu", biased=True)
    for name, tensor in (layer.leaves() | {"topk_ids": layer.topk_ids}).items():
        with pytest.raises(TypeError, match=rf"pass its local shard, {name}\.to_local"):
            layer.but(**{name: sharded(tensor)}).forward()
    for call in (
        lambda: quantize_experts(sharded(layer.down), "nvfp4"),
        lambda: nvfp4_moe.quantize_activations(sharded(layer.x), layer.topk_ids[0].int()),
        lambda: mxfp8_moe.quantize_rows(sharded(layer.x)),
        lambda: mxfp8_moe.all_to_all_dispatch(sharded(layer.x), [150], [150], None),
        lambda: flash_moe.moe_align(sharded(layer.topk_ids), 5),
    ):
        with pytest.raises(TypeError, match="pass its local shard"):
            call()


@pytest.mark.parametrize("weight_copy", [None, "fp8", "mxfp8"])
def test_adamw_updates_a_dtensors_shard(sharded, weight_copy):
    weight, gradient = torch.randn(2, 16, 64)
    got, want = sharded(weight.clone()), weight.clone()
    got.grad, want.grad = sharded(gradient).detach(), gradient
    for param in (got, want):
        optimizer = optim.AdamW([param], 0.1, weight_copy=weight_copy)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
    assert not torch.equal(want, weight)
    assert_same_bits(got.to_local(), want)
