"""The optimizer in the place of torch's: what it takes, its checkpoints, and its copies."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizers import MATRICES, everything, flat, parameters, params_of, set_gradients, train
from support import STORED, assert_same_bits, join, ops, relative_error
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from prime_kernels import linear, quantize_experts
from prime_kernels.optim import AdamW

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def ours(params, **options):
    return AdamW(params, weight_copy="fp8", seed=3, **options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "kinds", [(torch.optim.AdamW, ours), (ours, torch.optim.AdamW)], ids=["to_ours", "to_torchs"]
)
def test_dcp_resumes_between_torchs_and_ours(device, tmp_path, kinds, flatten):
    options = states.StateDictOptions(flatten_optimizer_state_dict=flatten)
    first = torch.nn.ParameterList(parameters(device, MATRICES))
    saver = train(kinds[0](first.parameters(), lr=0.05, weight_decay=0.3), range(3))
    dcp.save(states.get_optimizer_state_dict(first, saver, options=options), checkpoint_id=tmp_path)
    second = torch.nn.ParameterList([param.detach().clone() for param in first])
    loader = kinds[1](second.parameters())
    dcp.load(
        state := states.get_optimizer_state_dict(second, loader, options=options), checkpoint_id=tmp_path
    )
    states.set_optimizer_state_dict(second, loader, state, options=options)
    got, want = (flat(everything(train(optimizer, range(3, 6)))) for optimizer in (loader, saver))
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6)
    assert kinds[1] is not ours or loader.param_groups[0]["weight_copy"] == "fp8"


def test_a_state_of_version_1_in_dcp_loads_as_a_partial_one(tmp_path):
    saved = torch.load(STORED / "0.1.0-states.pt", weights_only=True)["adamw"][0]
    dcp.save(saved["state"], checkpoint_id=tmp_path)
    group = saved["state"]["param_groups"][0]
    optimizer = train(
        AdamW([saved["weight"].clone()], amsgrad=group["amsgrad"], moment_dtype=group["moment_dtype"]), [0]
    )
    dcp.load(
        state := optimizer.state_dict(),
        checkpoint_id=tmp_path,
        planner=dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    optimizer.load_state_dict(state)
    (weight,) = params_of(optimizer)
    weight.copy_(saved["weight"]).grad = saved["gradient"]
    optimizer.step()
    assert_same_bits(weight, saved["next"])


def test_its_groups_are_torchs_and_the_users():
    group = {"params": parameters("cpu"), "weight_copy": "fp8"}
    optimizer = AdamW([group])
    assert (
        optimizer.state_dict()["param_groups"]
        == torch.optim.AdamW(parameters("cpu")).state_dict()["param_groups"]
    )
    group["lr"], optimizer.param_groups[0]["seed"] = 0.5, 7
    for settings in (optimizer.param_groups[0], copy.deepcopy(optimizer).param_groups[0], group):
        assert (settings["lr"], settings["seed"], settings["weight_copy"]) == (0.5, 7, "fp8")


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {"amsgrad": True}),
        (torch.complex64, {}),
        (torch.float32, {"lr": np.float32(0.25), "eps": torch.tensor(1e-3), "amsgrad": 1}),
        (torch.float32, {"betas": (torch.tensor(0.5), torch.tensor(0.75)), "foreach": False}),
    ],
    ids=["fp64", "complex", "other_numbers", "tensor_betas"],
)
def test_it_takes_what_torchs_does(device, dtype, options):
    got, want = (
        train(make(parameters(device, dtype=dtype), **options), range(3))
        for make in (AdamW, torch.optim.AdamW)
    )
    got.load_state_dict(copy.deepcopy(got.state_dict()))
    got, want = ([tensor.cpu() for tensor in everything(train(optimizer, [3]))] for optimizer in (got, want))
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6)


def test_a_differentiable_step(device):
    def slope(make):
        start, gradient = (tensor * 1 for tensor in parameters(device, [(5,), (5,)]))
        (param := start.clone()).grad = gradient
        make([param], 0.1, eps=0.5, differentiable=True).step()
        return torch.autograd.grad(param.square().sum(), [start, gradient])

    torch.testing.assert_close(slope(AdamW), slope(torch.optim.AdamW))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_or_tied(device):
    def run(make):
        first, second = parameters(device, [(300,), (300,)])
        return flat(
            everything(train(make([first, first, second, second.detach()], 0.1, foreach=False), range(2)))
        )

    torch.testing.assert_close(run(AdamW), run(torch.optim.AdamW), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32), (torch.half, torch.float32), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_gradients_of_another_dtype(device, dtypes):
    got, want = (
        AdamW(parameters(device, dtype=dtypes[0]), 0.05, stochastic_rounding=False),
        torch.optim.AdamW(parameters("cpu", dtype=torch.float64), 0.05),
    )
    for param, reference in zip(params_of(got), params_of(want), strict=True):
        param.grad_dtype = dtypes[1]
        param.grad = torch.randn(param.shape, device=device).to(dtypes[1])
        reference.grad = param.grad.cpu().double()
    got.step(), want.step()
    for tensor, reference in zip(everything(got), everything(want), strict=True):
        torch.testing.assert_close(
            flat([tensor]), flat([reference]), rtol=torch.finfo(tensor.dtype).eps / 2 + 1e-6, atol=2e-7
        )


def run_rank(rank, folder):
    """With one expert, the second rank's shard is empty."""
    join("gloo", folder, rank, 2)
    mesh = init_device_mesh("cpu", (2,))
    for kind in ("fp8", "mxfp8"):
        plain = train(AdamW(parameters("cpu", [(1, 32, 64), (32, 64)]), 0.05), [0])
        sharded = [
            distribute_tensor(param.detach(), mesh, [Shard(0)])
            for param in parameters("cpu", [(1, 32, 64), (32, 64)])
        ]
        first, second = (param.grad for param in params_of(plain))
        sharded[0].grad = DTensor.from_local(first, mesh, [Replicate()])
        sharded[1].grad = DTensor.from_local(second / 2, mesh, [Partial()])
        optimizer = AdamW(sharded, 0.05, weight_copy=kind)
        optimizer.step()
        assert_same_bits([param.full_tensor() for param in sharded], params_of(plain))
        assert optimizer.copy_of(sharded[0]) is optimizer.copy_of(sharded[0])
    torch.distributed.destroy_process_group()


def test_shards_with_replicated_and_partial_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)


def assert_current(held, param):
    want = quantize_experts(param.detach().bfloat16()[None], "mxfp8", forward_only=True)
    assert_same_bits(held.state_dict().values(), want.state_dict().values())


def test_a_copy_that_is_held_stays_current(device):
    (param,) = params = parameters(device, [(40, 160)], torch.bfloat16)
    optimizer = AdamW(params, 0.1, weight_copy="fp8")
    held = optimizer.copy_of(param)
    plain = train(AdamW(params, 0.1), [0]).state_dict()
    version_1 = plain | {"param_groups": [plain["param_groups"][0] | {"weight_copy": None}]}
    for change in (
        lambda: optimizer.load_state_dict(plain),
        lambda: optimizer.load_state_dict(version_1) or optimizer.copy_of(param),
        lambda: optimizer.param_groups[0].update(weight_copy="mxfp8"),
        lambda: optimizer.param_groups[0].update(weight_copy=None),
    ):
        change()
        train(optimizer, [1])
        assert relative_error(held.data.float() * held.scale, param) < 0.04


def test_a_layer_never_reads_a_stale_copy(device):
    (param,), x = (
        parameters(device, [(40, 160)], torch.bfloat16),
        torch.randn(9, 160, device=device).bfloat16(),
    )
    held = AdamW([param], weight_copy="mxfp8").copy_of(param)
    for write in (lambda: param.detach().neg_(), lambda: setattr(param, "data", param.data * 3)):
        write()
        assert_same_bits(
            linear(x, param, recipe="mxfp8", weight_quantized=held), linear(x, param, recipe="mxfp8")
        )


def test_a_copy_follows_dcp_into_a_dtensor(device, one_rank, tmp_path):
    mesh = init_device_mesh(device.type, (1,))
    saved, model = (
        torch.nn.ParameterList([distribute_tensor(torch.randn(40, 160, device=device), mesh, [Shard(0)])])
        for _ in range(2)
    )
    optimizer = AdamW(model.parameters(), weight_copy="mxfp8")
    held = optimizer.copy_of(model[0])
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path / "saved")
    dcp.load(model.state_dict(), checkpoint_id=tmp_path / "saved")
    assert optimizer.copy_of(model[0]) is held
    assert_current(held, saved[0].to_local())


@pytest.mark.parametrize("fault", ["overlap", "gradient", "moment", "expanded", "sparse", "rate"])
def test_a_step_that_fails_changes_nothing(device, fault):
    memory = torch.ones(96, device=device)
    first, last = parameters(device, [(8, 32)]), [memory[:32], memory[32:64]]
    optimizer = train(AdamW([{"params": first}, {"params": last}], weight_copy="fp8"), [0])
    held = optimizer.copy_of(first[0])
    if fault == "overlap":
        last[1].data = memory[16:48]
    elif fault == "gradient":
        last[1].grad = memory[48:80]
    elif fault == "moment":
        optimizer.state[last[1]]["exp_avg"] = memory[64:65]
    elif fault == "expanded":
        last[1].data = memory[64:65].expand(32)
    elif fault == "sparse":
        last[1].grad = last[1].grad.to_sparse()
    else:
        optimizer.param_groups[1]["lr"] = torch.tensor(-1.0)
    before = copy.deepcopy([*everything(optimizer), *held])
    with pytest.raises(
        (ValueError, TypeError), match=r"which overlap|have shape|expanded|dense|not negative"
    ):
        optimizer.step()
    assert_same_bits(
        [tensor.contiguous() for tensor in (*everything(optimizer), *held)],
        [tensor.contiguous() for tensor in before],
    )


def test_the_op_refuses_each_overlap_that_it_would_write(device):
    memory, step = torch.rand(8 * 64, device=device), torch.ones((), device=device)

    def call(starts):
        lists = [[memory[start : start + 64] for start in pair] for pair in starts.view(4, 2).tolist()]
        ops.adamw_step(*lists, [], [step, step], [], [], [], None, 0.1, 0.9, 0.9, 1e-8, 0.0, False)

    for moved in range(1, 8):
        starts = torch.arange(8) * 64
        starts[moved] -= 4
        if moved == 3:
            call(starts)
        else:
            with pytest.raises(ValueError, match="which overlap"):
                call(starts)


def test_a_compiled_step(device):
    torch.compiler.reset()
    got, want = (AdamW(parameters(device, MATRICES), 0.05) for _ in range(2))
    step = torch.compile(got.step, fullgraph=True, backend="aot_eager")
    for index in range(3):
        set_gradients(got, index)
        step()
    assert_same_bits(everything(got), everything(train(want, range(3))))


def assert_follows(held, param):
    if isinstance(held, tuple):
        assert held.amax == param.abs().max() and relative_error(held.data.float() * held.scale, param) < 0.04
    else:
        assert_current(held, param)


@pytest.mark.parametrize("kind", ["fp8", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_copy_follows_writes_that_no_version_counter_sees(device, kind, dtype):
    """There are more parameters than one launch checks."""
    params = parameters(device, [(40, 160)] * 35, dtype)
    optimizer = AdamW(params, 1e-3, weight_copy=kind)
    held = [optimizer.copy_of(param) for param in params]
    for catch_up in (
        lambda: train(optimizer, [0]),
        lambda: list(map(optimizer.copy_of, params)),
        optimizer.step,
    ):
        for param in params[::17]:
            param.data.mul_(100)
        catch_up()
        optimizer.zero_grad()
        for kept, param in zip(held, params, strict=True):
            assert_follows(kept, param)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_layer_follows_a_write_through_data_and_reads_the_steps_copy(device, compiles):
    torch.compiler.reset()
    (param,), x = (
        parameters(device, [(40, 160)], torch.bfloat16),
        torch.randn(9, 160, device=device).bfloat16(),
    )
    optimizer = AdamW([param], weight_copy="mxfp8")
    held, layer = optimizer.copy_of(param), torch.compile(linear, fullgraph=True) if compiles else linear
    for _ in range(2):
        param.data.neg_()
        assert_same_bits(
            layer(x, param, recipe="mxfp8", weight_quantized=held), linear(x, param, recipe="mxfp8")
        )
    train(optimizer, [0])
    held.codes.view(torch.uint8).zero_()
    assert not layer(x, param, recipe="mxfp8", weight_quantized=held).any()


@pytest.mark.parametrize("kind", ["fp8", "mxfp8"])
def test_a_copy_follows_a_write_in_a_replayed_graph(gpu, kind):
    (param,) = parameters(gpu, [(40, 160)])
    optimizer = AdamW([param], weight_copy=kind)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        param.detach().mul_(-30)
    for _ in range(2):
        graph.replay()
        assert_follows(optimizer.copy_of(param), param)


@pytest.mark.parametrize("kind", ["fp8", "mxfp8"])
def test_a_copy_that_was_first_asked_for_in_inference_mode(device, kind):
    (param,) = params = parameters(device, [(40, 160)])
    optimizer = AdamW(params, 0.1, weight_copy=kind)
    with torch.inference_mode():
        held = optimizer.copy_of(param)
    train(optimizer, range(2))
    assert_follows(held, param)
