"""Activations with parameters, and those with no gate. test_layer.py has whole layers against FP64."""

import math
import pickle

import pytest
import torch
from layers import EVERY_ACTIVATION, UNGATED, WITH_PARAMETERS, Layer
from support import assert_same_bits, relative_error
from torch.nn.functional import silu

from prime_kernels import ClampedSwiGLU, SoftCappedSwiGLU, grouped_experts, identify_activation, moe

FORCED_TILES = ("wide",)


def test_a_name_keeps_its_meaning(device):
    layer = Layer.random(device, activation="swiglu_clamped", biased=True)
    assert_same_bits(layer.but(activation=ClampedSwiGLU(7, 1.702, 1)).step(), layer.step())


@pytest.mark.parametrize(
    "activation",
    [
        ClampedSwiGLU(math.inf),
        ClampedSwiGLU(1e39, after_silu=True),
        SoftCappedSwiGLU(math.inf),
        SoftCappedSwiGLU(1e6, 1e6),
    ],
    ids=str,
)
def test_with_no_limit_each_is_swiglu(device, activation):
    layer = Layer.random(device)
    assert max(map(relative_error, layer.but(activation=activation).step(), layer.step())) < 3e-3


@pytest.mark.parametrize("activation", WITH_PARAMETERS, ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [3, 192 + 3], ids=["gate", "up"])
def test_no_limit_hides_a_value_that_is_not_finite(device, activation, value, column, zeroed_memory):
    layer = Layer.random(device, 20, activation=activation, biased=True)
    layer.gate_up_bias[1, column] = value
    assert torch.equal(layer.forward().isfinite().any(1), (layer.topk_ids != 1).all(1))


def test_layers_with_different_limits_compile(device):
    torch.compiler.reset()
    compiled, layer = torch.compile(moe, fullgraph=True), Layer.random(device, 20)
    for activation in (
        ClampedSwiGLU(1.0),
        pickle.loads(pickle.dumps(ClampedSwiGLU(0.5))),
        SoftCappedSwiGLU(1),
    ):
        with torch.no_grad():
            assert_same_bits(
                *(layer.but(activation=activation).forward(function) for function in (compiled, moe))
            )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("activation", WITH_PARAMETERS, ids=str)
def test_a_models_parameters_are_read_off_its_function(activation, dtype):
    found = identify_activation(
        lambda gate, up: EVERY_ACTIVATION[activation](gate.to(dtype), up.to(dtype)), True
    )
    assert found == activation


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", UNGATED)
def test_each_function_with_no_gate_is_told_from_the_others(name, dtype):
    assert identify_activation(lambda _, up: EVERY_ACTIVATION[name](up.to(dtype)), gated=False) == name


def test_an_approximation_of_gelu_that_is_not_ours_is_refused():
    with pytest.raises(ValueError, match="for such experts: relu2, gelu, gelu_tanh"):
        identify_activation(lambda _, up: up * (1.702 * up).sigmoid(), gated=False)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_each_gelu_and_its_slope_at_every_finite_value(device, each_tile, name):
    """The two differ by little except in their tails, which a norm of the error would not see."""
    values = torch.arange(1 << 16).short().view(torch.bfloat16).nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
    bias, exact = values.view(512, 128).to(device).requires_grad_(), values.double().requires_grad_()
    down, x = torch.eye(128).to(bias).expand(512, -1, -1), bias.new_zeros(512, 128)
    offs = torch.arange(1, 513, device=device).int()
    want = EVERY_ACTIVATION[name](exact)
    wanted = want.detach(), *torch.autograd.grad(want.sum(), exact)
    for _ in each_tile():
        out = grouped_experts(x, down, down, offs, activation=name, gate_up_bias=bias)
        results = out, *torch.autograd.grad(out.sum(), bias)
        for got, value, floor in zip(results, wanted, (1e-6, 1e-5), strict=True):
            torch.testing.assert_close(got.cpu().double().flatten(), value, rtol=2**-8 + 1e-4, atol=floor)


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up: silu(gate.clamp(max=7)) * up,
        lambda gate, up: silu(gate.clamp(max=7)) * up.clamp(-8, 8),
        lambda gate, up: silu(gate.clamp(-7, 7)) * up.clamp(-7, 7),
        lambda gate, up: silu(gate.tanh()) * up.tanh(),
        lambda gate, up: gate * 0,
    ],
)
def test_a_function_that_is_nearly_ours_is_not_taken_for_it(function):
    with pytest.raises(ValueError, match="function is none of the activations"):
        identify_activation(function)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ClampedSwiGLU(0), ValueError, "limit must be positive, or inf for none, but got 0"),
        (lambda: ClampedSwiGLU(math.nan), ValueError, "limit must be positive"),
        (lambda: ClampedSwiGLU(None), TypeError, "limit must be a number"),
        (lambda: ClampedSwiGLU(7, slope=1e39), ValueError, "slope must be finite"),
        (lambda: ClampedSwiGLU(7, offset=math.nan), ValueError, "offset must be finite"),
        (lambda: ClampedSwiGLU(7, after_silu=1), TypeError, "after_silu must be a bool"),
        (lambda: SoftCappedSwiGLU(4, -1), ValueError, "up_cap must be positive"),
        (lambda: Layer.random("cpu").but(activation=[]).forward(), ValueError, "a ClampedSwiGLU or a"),
    ],
)
def test_wrong_parameters_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
