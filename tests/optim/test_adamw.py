"""The optimizer."""

import copy
import io

import pytest
import torch
from optimizers import MATRICES, each_moment, everything, flat, parameters, params_of, set_gradients, train
from support import assert_same_bits, each_view, ops, relative_error

from prime_kernels import fp8, linear, quantize_experts
from prime_kernels.optim import AdamW


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.5, 0.6)},
        {"maximize": True, "weight_decay": 0.5, "eps": 0.01},
        {"betas": (0.0, 0.0)},
    ],
    ids=["default", "amsgrad", "maximize", "no_betas"],
)
def test_against_torch_in_fp64(device, options):
    start = flat(parameters("cpu"))
    ours = train(AdamW(parameters(device), 0.05, **options), range(8))
    theirs = train(torch.optim.AdamW(parameters("cpu", dtype=torch.float64), 0.05, **options), range(8))
    torch.testing.assert_close(flat(everything(ours)), flat(everything(theirs)), rtol=2e-6, atol=1e-6)
    assert relative_error(flat(params_of(ours)) - start, flat(params_of(theirs)) - start) < 3e-6


@each_moment
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_step_rounds_each_tensor_once(device, dtype, moment_dtype):
    params = parameters(device, dtype=dtype)
    ours = train(AdamW(params, 0.05, moment_dtype=moment_dtype, stochastic_rounding=False), range(3))
    theirs = torch.optim.AdamW([param.detach().cpu().double() for param in params_of(ours)])
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    for got, want in zip(everything(train(ours, [3])), everything(train(theirs, [3])), strict=True):
        assert got.dtype in (dtype, moment_dtype, torch.float32)
        torch.testing.assert_close(
            flat([got]), flat([want]), rtol=torch.finfo(got.dtype).eps / 2 + 1e-6, atol=2e-7
        )


def test_many_tensors_of_mixed_types_in_groups_under_a_schedule(device):
    def run(make, dtypes):
        shapes = [(index * 37 % 300,) for index in range(150)]
        first, second = (parameters(device, shapes, dtype) for dtype in dtypes)
        optimizer = make([{"params": first[:80] + second[:9]}, {"params": first[80:], "lr": 0.2}], 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=9)
        for step in range(4):
            set_gradients(optimizer, step)
            first[step].grad = None
            assert optimizer.step(lambda: 7) == 7
            schedule.step()
        return flat(first), flat(second)

    got, want = run(AdamW, (torch.float32, torch.float16)), run(torch.optim.AdamW, [torch.float64] * 2)
    assert relative_error(got[0], want[0]) < 1e-6 and relative_error(got[1], want[1]) < 1e-3


@each_moment
@pytest.mark.parametrize("weight_copy", [None, "fp8", "mxfp8"])
def test_it_resumes_from_its_state_dict_bit_for_bit(device, weight_copy, moment_dtype):
    first = AdamW(
        parameters(device, MATRICES, torch.bfloat16),
        0.01,
        amsgrad=True,
        moment_dtype=moment_dtype,
        weight_copy=weight_copy,
    )
    torch.save(train(first, range(3)).state_dict(), file := io.BytesIO())
    second = AdamW([param.detach().clone() for param in params_of(first)])
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    third = copy.deepcopy(first)
    want, *others = [everything(train(optimizer, range(3, 6))) for optimizer in (first, second, third)]
    assert_same_bits(others, [want, want])
    if weight_copy:
        got, want = (optimizer.copy_of(params_of(optimizer)[0]) for optimizer in (second, first))
        assert_same_bits(*(held if weight_copy == "fp8" else list(held.buffers()) for held in (got, want)))


def test_it_takes_over_from_torchs(device):
    theirs = train(torch.optim.AdamW(parameters(device), 0.05, weight_decay=0.3), range(3))
    ours = AdamW([param.detach().clone() for param in params_of(theirs)])
    ours.load_state_dict(theirs.state_dict())
    got, want = (flat(everything(train(optimizer, range(3, 6)))) for optimizer in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_mxfp8_copy_has_the_quantizers_bytes(device, dtype):
    params = parameters(device, MATRICES, dtype)
    params[0].data *= torch.randint(-30, 1, (160,), device=device).exp2().to(dtype)
    optimizer = AdamW(params, 1e-3, weight_copy="mxfp8")
    copies = {param: optimizer.copy_of(param) for param in params if param.ndim > 1}
    plain = train(AdamW([param.detach().clone() for param in params], 1e-3), range(3))
    assert_same_bits(everything(train(optimizer, range(3))), everything(plain))
    for param, got in copies.items():
        want = quantize_experts(param.bfloat16().view(-1, *param.shape[-2:]), "mxfp8", forward_only=True)
        assert_same_bits(list(got.buffers()), list(want.buffers()))
    x, weight = torch.randn(9, 160, device=device).bfloat16(), params[0].bfloat16()
    assert_same_bits(
        linear(x, weight, recipe="mxfp8", weight_quantized=copies[params[0]]),
        linear(x, weight, recipe="mxfp8"),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_fp8_copy_is_the_cast_and_keeps_up_from_zero(device, dtype):
    params = parameters(device, [(7, 3), (130, 77), (64, 256)], dtype)
    params[1].data.zero_()
    optimizer = AdamW(params, 0.1, weight_copy="fp8")
    copies = [optimizer.copy_of(param) for param in params]
    for step in range(4):
        if step == 2:
            params[2].detach().mul_(1000)
        train(optimizer, [step])
        for param, (data, scale, amax) in zip(params, copies, strict=True):
            assert_same_bits((data, amax), fp8.cast(param, data.dtype, scale=1 / scale, return_amax=True))
            assert 16 < amax / scale <= 448 and relative_error(data.float() * scale, param) < 0.06


@each_view
def test_any_view_is_updated_as_a_copy_would_be(device, view):
    params = parameters(device, MATRICES)
    got, want = ([make(param.detach().clone()) for param in params] for make in (view, torch.clone))
    got, want = (everything(train(AdamW(tensors, 0.1), range(2))) for tensors in (got, want))
    assert_same_bits([part.contiguous() for part in got], want)


def test_a_value_that_is_not_finite_touches_no_other(device):
    optimizers = [AdamW(parameters(device, [(300,)])) for _ in range(2)]
    for optimizer in optimizers:
        set_gradients(optimizer, 0)
    (got,), (want,) = map(params_of, optimizers)
    got.grad[:2] = torch.tensor([torch.nan, torch.inf])
    for optimizer in optimizers:
        optimizer.step()
    assert got[:2].isnan().all() and torch.equal(got[2:], want[2:])


def test_autograd_sees_that_a_step_changed_what_it_saved(device):
    optimizer = AdamW(params := parameters(device, [(5,)]))
    loss = params[0].square().sum()
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("weight_copy", ["fp8", "mxfp8"])
def test_a_graph_counts_steps_and_reads_a_tensor_rate(gpu, weight_copy):
    rate = torch.tensor(0.125, device=gpu)
    got, want = (
        train(AdamW(parameters(gpu, MATRICES), lr, weight_copy=weight_copy), [0]) for lr in (rate, 0.125)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got.step()
    for lr in (0.5, 0.25):
        rate.fill_(lr)
        want.param_groups[0]["lr"] = lr
        graph.replay()
        want.step()
    assert_same_bits(everything(got), everything(want))
    copies = [optimizer.copy_of(params_of(optimizer)[0]) for optimizer in (got, want)]
    assert_same_bits(*(held if weight_copy == "fp8" else list(held.buffers()) for held in copies))


def op_arguments(device, **changes):
    names = "params", "grads", "exp_avgs", "exp_avg_sqs"
    tensors = {name: [torch.rand(8, 32, device=device)] for name in names}
    empty = {name: [] for name in ("max_exp_avg_sqs", "codes", "scales", "amaxes")}
    options = {"lr_tensor": None, "lr": 0.1, "beta1": 0.9, "beta2": 0.9, "eps": 1e-8, "weight_decay": 0.0}
    return tensors | empty | options | {"steps": [torch.ones((), device=device)], "maximize": False} | changes


def test_the_op_refuses_wrong_arguments(device):
    ones, codes = (
        torch.ones(8, 32, device=device),
        torch.ones(1, 8, 32, device=device).to(torch.float8_e4m3fn),
    )
    for change, kind, message in [
        ({"grads": []}, ValueError, "grads must have 1 tensors"),
        ({"grads": [ones[1:]]}, ValueError, r"grads must have shape \[8, 32\]"),
        ({"exp_avg_sqs": [ones.bfloat16()]}, TypeError, "exp_avg_sqs must have dtype float32"),
        ({"steps": [ones]}, ValueError, "steps must have one value"),
        ({"codes": [codes]}, ValueError, "scales must have 1 tensors"),
        (
            {"codes": [codes], "scales": [codes.view(torch.uint8)[0]]},
            ValueError,
            r"scales must have shape \[1, 512\]",
        ),
        ({"params": [ones], "exp_avgs": [ones]}, ValueError, "share no memory"),
        ({"beta2": 1.0}, ValueError, "betas must be at least 0 and under 1"),
    ]:
        with pytest.raises(kind, match=message):
            ops.adamw_step(**op_arguments(device, **change))


def test_wrong_options_are_refused(device):
    params = parameters(device, [(8, 32), (8, 40)])
    for options, message in [
        ({"lr": -1.0}, "lr must be finite and not negative"),
        ({"betas": (0.9, 1.0)}, "betas must be two numbers"),
        ({"moment_dtype": torch.half}, "moment_dtype must be one of"),
        ({"weight_copy": "nvfp4"}, "weight_copy must be one of"),
        ({"weight_copy": "mxfp8"}, r"MXFP8 copy must be \[N, K\] with K a positive multiple of 32"),
        ({"lr": torch.tensor(-1.0, device=device)}, "lr must be finite and not negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            AdamW(params, **options)
    with pytest.raises(ValueError, match="in a group with a weight_copy"):
        AdamW(params).copy_of(params[0])
