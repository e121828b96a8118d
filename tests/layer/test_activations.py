"""Activations with parameters. test_layer.py has their values against FP64."""

import math
import pickle

import pytest
import torch
from layers import EVERY_ACTIVATION, WITH_PARAMETERS, Layer
from support import assert_same_bits, relative_error
from torch.nn.functional import silu

from prime_kernels import ClampedSwiGLU, SoftCappedSwiGLU, identify_activation, moe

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
