"""`Experts`, the module."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from layers import ACTIVATIONS, UNGATED, each_recipe
from support import assert_same_bits, count_weight_quantizations, relative_error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.utils.parametrize import register_parametrization

from prime_kernels import Experts, moe, optim

E, K, INNER = 5, 64, 96


def made(device="cpu", recipe="nvfp4", dtype=torch.bfloat16, **options):
    return Experts(E, K, INNER, recipe=recipe, device=device, dtype=dtype, **options)


def inputs(device="cpu", axes=(3, 7), dtype=torch.bfloat16):
    weights, ids = torch.randn(*axes, E, device=device).softmax(-1).topk(2)
    return torch.randn(*axes, K, device=device, dtype=dtype).requires_grad_(), ids, weights.requires_grad_()


def step(experts, x, ids, weights, call=None):
    """The output, and each gradient."""
    out = (experts if call is None else call)(x, ids, weights)
    leaves = [x, weights, *(parameter for parameter in experts.parameters() if parameter.requires_grad)]
    return [out.detach(), *torch.autograd.grad(out, leaves, x.detach())]


def by_moe(experts, x, ids, weights):
    gate_up, down = experts.gate_up_proj.bfloat16(), experts.down_proj.bfloat16()
    routing = ids.reshape(-1, 2), weights.reshape(-1, 2)
    return (
        moe(x.reshape(-1, K).bfloat16(), gate_up, down, *routing, recipe=experts.recipe)
        .view_as(x)
        .to(x.dtype)
    )


def in_fp64(experts, x, ids, weights):
    gate_up, first, down, second = (parameter.double()[ids] for parameter in experts.parameters())
    hidden = torch.einsum("...k,...jnk->...jn", x.double(), gate_up) + first
    hidden = ACTIVATIONS[experts.activation](*hidden.split(INNER, -1))
    return ((torch.einsum("...jn,...jkn->...jk", hidden, down) + second) * weights[..., None]).sum(-2)


@pytest.mark.parametrize("activation", ["swiglu", *UNGATED])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_it_matches_fp64(device, activation, dtype):
    experts, given = (
        made(device, "bf16", dtype, activation=activation, bias=True),
        inputs(device, dtype=dtype),
    )
    got, want = step(experts, *given), step(experts, *given, partial(in_fp64, experts))
    assert got[0].dtype == dtype and len(got) == 7
    assert all(relative_error(*pair) < 0.015 for pair in zip(got, want, strict=True))


@pytest.mark.parametrize("axes", [(), (9,), (2, 3, 4), (2, 0)])
def test_any_leading_axes(device, axes):
    experts, given = made(device), inputs(device, axes)
    assert_same_bits(step(experts, *given), step(experts, *given, partial(by_moe, experts)))


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_cache_follows_every_change(device, recipe, dtype):
    experts, given = made(device, recipe, dtype, four_over_six=True), inputs(device, dtype=dtype)
    for change in (
        lambda: None,
        lambda: experts.down_proj.data.mul_(1.5),
        lambda: experts.gate_up_proj.detach()[0, 0, :1].fill_(3),
        lambda: experts.load_state_dict(made(device, recipe, dtype).state_dict(), assign=True),
    ):
        change()
        got, count = count_weight_quantizations(partial(step, experts, *given))
        assert count == 0
        assert_same_bits(got, step(experts, *given, partial(by_moe, experts)))


def test_where_there_is_no_cache(device, one_rank):
    off, parametrized, sharded = made(device, cache_weights=False), made(device), made(device)
    register_parametrization(parametrized, "down_proj", torch.nn.Tanh())
    fully_shard(sharded, mesh=init_device_mesh(device.type, (1,)))
    for experts in (off, parametrized, sharded):
        assert count_weight_quantizations(partial(experts, *inputs(device)))[1] == 2
    for experts in (parametrized, sharded, made("meta")):
        with pytest.raises(ValueError, match="freeze needs whole weights"):
            experts.freeze()


def test_its_result_may_be_changed_in_place_under_fsdp(device, one_rank):
    given, whole = inputs(device), made(device)
    sharded = fully_shard(
        copy.deepcopy(whole), mesh=init_device_mesh(device.type, (1,)), reshard_after_forward=True
    )
    for experts in (whole, sharded):
        experts(*given).add_(1).sum().backward()
    assert_same_bits(sharded.down_proj.grad.to_local(), whole.down_proj.grad)


def test_copies_and_files_hold_no_cache():
    experts, given = made(), inputs()
    size, want = len(pickle.dumps(experts)), step(experts, *given)
    assert len(pickle.dumps(experts)) == pytest.approx(size, abs=100)
    assert list(experts.state_dict()) == ["gate_up_proj", "down_proj"]
    twins = copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))
    experts.reset_parameters()
    assert not torch.equal(experts(*given), want[0])
    for twin in twins:
        assert_same_bits(step(twin, *given), want)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_freezing_changes_no_output_and_weights_still_load(device, recipe, dtype):
    experts, other = (made(device, recipe, dtype, bias=True) for _ in range(2))
    given = inputs(device, dtype=dtype)
    want = step(experts, *given)
    out, *gradients = step(experts.freeze().freeze(), *given)
    assert_same_bits(out, want[0])
    # MXFP8's backward pass now starts from the quantized weights.
    assert len(gradients) == 2 and relative_error(gradients[0], want[1]) < (
        0.07 if recipe == "mxfp8" else 1e-6
    )
    share = {"bf16": 1, "mxfp8": 0.6, "fp8_block": 0.6}.get(recipe, 0.35)
    assert experts.down_proj.nbytes <= share * 2 * experts.down_proj.numel()
    torch.save(experts.state_dict(), file := io.BytesIO())
    for state, result in (
        (other.state_dict(), other(*given)),
        (torch.load(io.BytesIO(file.getvalue())), out),
    ):
        experts.load_state_dict(state)
        with torch.inference_mode():
            assert_same_bits(experts(*given), result.detach())


def test_frozen_weights_of_another_format_are_refused(device):
    experts, other = (made(device, recipe).freeze() for recipe in ("mxfp8", "nvfp4"))
    want = experts(*(given := inputs(device)))
    with pytest.raises(ValueError, match="gate_up_proj must be in mxfp8 or not quantized, but is in nvfp4"):
        experts.load_state_dict(other.state_dict())
    assert_same_bits(experts(*given), want)


def test_compiled(device):
    torch.compiler.reset()
    experts, given = made(device, dtype=torch.float32), inputs(device)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        experts.down_proj.data.mul_(1.5)
        assert_same_bits(step(experts, *given, compiled), step(experts, *given, partial(by_moe, experts)))
    assert_same_bits(experts(*given).detach(), (experts.freeze(), compiled(*given))[1].detach())


def test_gradients_accumulate_in_fp32_under_grad_dtype(device):
    exact, rounded = (Experts(E, K, 32, device=device, dtype=torch.bfloat16) for _ in range(2))
    rounded.load_state_dict(exact.state_dict())
    exact.down_proj.grad_dtype, want, gradients = torch.float32, 0, []
    rounded.down_proj.register_hook(gradients.append)
    for _ in range(64):
        x, *routing = (tensor.detach() for tensor in inputs(device, (8,)))
        for experts in (exact, rounded):
            experts(x, *routing).backward(x, inputs=[experts.down_proj])
        want = want + gradients.pop().double()
    assert relative_error(exact.down_proj.grad, want) < 1e-6
    assert 0.004 < relative_error(rounded.down_proj.grad, want) < 0.03
    before = exact.down_proj.detach().clone()
    optim.AdamW(exact.parameters(), lr=0.01, weight_decay=0).step()
    assert relative_error(before - exact.down_proj.detach(), 0.01 * want.sign()) < 0.05


def test_wrong_arguments(device, one_rank):
    for sizes, options, kind, message in (
        ((E, 48, INNER), {}, ValueError, "^hidden_size must be a positive multiple of 32"),
        ((E, K, 0), {}, ValueError, "^intermediate_size must be a positive multiple of 32"),
        ((0, K, INNER), {}, ValueError, "from 1 to 1024 experts"),
        ((E, 64.0, INNER), {}, TypeError, "hidden_size must be an int"),
        ((E, K, INNER), {"recipe": "fp4"}, ValueError, "recipe must be one of"),
        ((E, K, INNER), {"activation": "tanh"}, ValueError, "activation must be one of"),
    ):
        with pytest.raises(kind, match=message):
            Experts(*sizes, **options)
    experts, (x, ids, weights) = made(device), inputs(device)
    with pytest.raises(ValueError, match=r"topk_ids must have the leading axes of x, \[3, 7\]"):
        experts(x, ids.transpose(0, 1), weights)
    with pytest.raises(ValueError, match=r"x must have shape \[..., 64\]"):
        experts(x[..., :32], ids, weights)
    mesh = init_device_mesh(device.type, (1,))
    experts.down_proj = torch.nn.Parameter(distribute_tensor(experts.down_proj, mesh, [Shard(2)]))
    with pytest.raises(ValueError, match="down_proj must be sharded by experts alone"):
        experts(x, ids, weights)
