"""Stochastic rounding in the optimizer, against torch's AdamW in FP64."""

import copy
from itertools import product

import pytest
import torch
from optimizers import MATRICES, each_moment, everything, flat, parameters, params_of, train
from support import assert_same_bits, relative_error

from prime_kernels import quantize_experts
from prime_kernels.optim import AdamW


def stochastic(params, lr=0.05, **options):
    return AdamW(params, lr, stochastic_rounding=True, **options)


def constant_steps(optimizer, gradient, steps):
    (param,) = params_of(optimizer)
    param.grad = torch.full_like(param, gradient)
    for _ in range(steps):
        optimizer.step()
    return [tensor.double() for tensor in everything(optimizer)[:3]]


@each_moment
def test_small_updates_add_up(device, moment_dtype):
    """RL's rate, where rounding to nearest moves nothing."""
    start = torch.full((1 << 16,), 0.02, device=device).bfloat16()
    weight, *_ = constant_steps(stochastic([start.clone()], 1e-6, moment_dtype=moment_dtype), 1.0, 200)
    assert (start - weight).mean().item() == pytest.approx(200e-6, rel=0.02)
    nearest = AdamW([start.clone()], 1e-6, stochastic_rounding=False)
    assert torch.equal(constant_steps(nearest, 1.0, 200)[0], start)
    # Neighbours, and values a power of two apart, go their own ways.
    for shift in (1, 2, 128, 4096):
        assert torch.corrcoef(torch.stack([weight, weight.roll(shift)]))[0, 1].abs() < 0.02
    # Each step is a fresh draw, so the count of moves is binomial.
    chance, unit = 1e-6 / 2**-13, 2**-13
    assert weight.var().item() == pytest.approx(200 * chance * (1 - chance) * unit**2, rel=0.05)


def test_bf16_moments_decay(device):
    got = stochastic([torch.ones(1 << 14, device=device).bfloat16()], 0.0, moment_dtype=torch.bfloat16)
    want = torch.optim.AdamW([torch.ones(1).double()], 0.0)
    for gradient, steps in ((3.0, 20), (2**-7, 300)):
        moments = [constant_steps(optimizer, gradient, steps)[1:] for optimizer in (got, want)]
        for moment, exact in zip(*moments, strict=True):
            assert moment.mean().item() == pytest.approx(exact.item(), rel=1e-3)


@each_moment
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("step", [1, 6, 1000, 123457])
def test_a_step_gives_a_neighbour_of_the_exact_value(device, dtype, moment_dtype, step):
    ours = train(
        stochastic(parameters(device, dtype=dtype), moment_dtype=moment_dtype, amsgrad=True), range(3)
    )
    for state in ours.state.values():
        state["step"].fill_(step - 1)
    theirs = torch.optim.AdamW([param.detach().cpu().double() for param in params_of(ours)])
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    for got, want in zip(everything(train(ours, [3])), everything(train(theirs, [3])), strict=True):
        torch.testing.assert_close(
            flat([got]), flat([want]), rtol=torch.finfo(got.dtype).eps + 1e-6, atol=5e-7
        )


@pytest.mark.parametrize(
    ("dtypes", "moment_dtype"),
    [
        *product([(torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)], [torch.float32, torch.bfloat16]),
        ((torch.float32,) * 2, torch.bfloat16),
        ((torch.float16,) * 2, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True, "eps": 0.0, "weight_decay": 0.3}]
)
def test_every_back_end_gives_the_cpus_bits(gpu, dtypes, moment_dtype, options):
    def run(device):
        optimizer = stochastic(
            parameters(device, dtype=dtypes[0]), moment_dtype=moment_dtype, seed=2**40 + 5, **options
        )
        generator = torch.Generator().manual_seed(2)
        for _ in range(7):
            for param in params_of(optimizer):
                # From zeros and subnormal squares to Inf and NaN.
                exponents = torch.arange(param.numel()).view(param.shape) % 300 - 160
                gradient = torch.randn(param.shape, generator=generator) * exponents.float().exp2()
                param.grad_dtype = dtypes[1]
                param.grad = gradient.to(dtypes[1]).to(device)
            optimizer.step()
        return everything(optimizer)

    assert_same_bits(run(gpu), run("cpu"))


def test_the_seed_decides_and_a_state_resumes_bit_for_bit(device):
    def make(seed):
        params = parameters(device, MATRICES, torch.bfloat16)
        return stochastic(params, moment_dtype=torch.bfloat16, seed=seed, weight_copy="mxfp8")

    first = train(make(1), range(3))
    resumed = AdamW([param.detach().clone() for param in params_of(first)])
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    want = everything(train(first, range(3, 6)))
    assert_same_bits(
        [everything(train(resumed, range(3, 6))), everything(train(make(1), range(6)))], [want] * 2
    )
    assert 1e-3 < relative_error(params_of(train(make(2), range(6)))[0], want[0]) < 2e-2
    param = params_of(resumed)[2]
    assert_same_bits(
        resumed.copy_of(param).buffers(), quantize_experts(param, "mxfp8", forward_only=True).buffers()
    )


def test_equal_tensors_round_apart(device):
    params = [torch.ones(4096, device=device).bfloat16() for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    stochastic(params, 2**-9, weight_decay=0.0).step()
    assert 0.45 < (params[0] != params[1]).float().mean() < 0.55


def test_each_replay_of_a_graph_draws_anew(gpu):
    got, want = (train(stochastic(parameters(gpu, MATRICES, torch.bfloat16)), [0]) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got.step()
    for _ in range(3):
        graph.replay()
        want.step()
    assert_same_bits(everything(got), everything(want))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("moment_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_by_default_no_bf16_tensor_loses_small_updates(device, dtype, moment_dtype):
    """The gradient falls tenfold, which the second moment follows only by steps of a thousandth."""
    rate = 1e-4 if dtype == torch.float16 else 1e-5
    got, want = torch.full((4096,), 0.02).to(device, dtype), torch.full((1,), 0.02).to(dtype).double()
    start = want.item()
    ours, theirs = (
        AdamW([got], rate, weight_decay=0, moment_dtype=moment_dtype),
        torch.optim.AdamW([want], rate, weight_decay=0),
    )
    for step in range(1000):
        got.grad, want.grad = (torch.full_like(weight, 1 if step < 300 else 0.125) for weight in (got, want))
        ours.step(), theirs.step()
    square = ours.state[got]["exp_avg_sq"].double().mean().item()
    assert square == pytest.approx(theirs.state[want]["exp_avg_sq"].item(), rel=0.02)
    if dtype != torch.float16:
        assert start - got.double().mean().item() == pytest.approx(start - want.item(), rel=0.03)
