"""An eager `moe` on frozen weights leaves its checks to Rust, which reads the buffers as they are stored."""

import re

import pytest
import torch
from layers import Layer, each_recipe
from support import assert_same_bits, each_view
from torch.utils._python_dispatch import TorchDispatchMode

from prime_kernels import QuantizedExperts, dense, quantize_experts


def frozen_layer(device, recipe):
    """With the result of training's path on the original weights."""
    layer = Layer.random(device, 12, dim=64, inner=96, biased=True)
    return layer.frozen(recipe), layer.step(recipe=recipe)[0]


def restride(experts, view):
    for name, buffer in experts.named_buffers():
        setattr(experts, name, view(buffer))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


@each_recipe
def test_it_is_one_op_and_no_view(device, recipe):
    layer, want = frozen_layer(device, recipe)
    with Recorder() as recorder:
        got = layer.forward(recipe=recipe)
    assert recorder.names == ["prime_rl::_infer"]
    assert_same_bits(got, want)


@each_view
@each_recipe
def test_buffers_may_be_any_view(device, view, recipe):
    layer, want = frozen_layer(device, recipe)
    restride(layer.gate_up, view)
    restride(layer.down, view)
    assert_same_bits(layer.forward(recipe=recipe), want)

    weight = torch.randn(40, 64, device=device).bfloat16()
    frozen = dense.quantize_weight(weight, recipe)
    restride(frozen, view)
    assert_same_bits(*(dense.linear(layer.x, form, recipe=recipe) for form in (frozen, weight)))


@each_recipe
def test_codes_may_be_stored_transposed(device, recipe):
    layer, want = frozen_layer(device, recipe)
    for experts in (layer.gate_up, layer.down):
        name, codes = next(experts.named_buffers())
        setattr(experts, name, codes.transpose(1, 2).contiguous().transpose(1, 2))
    assert_same_bits(layer.forward(recipe=recipe), want)


def wrong_values(value):
    """Each is wrong in the place of any of the layer's tensors."""
    freed = value.clone()
    freed.untyped_storage().resize_(0)
    return [value[1:], value[None], value[..., 0], value.double(), value.short(), value.to("meta"), freed, 1]


def wrong_layers(layer, recipe):
    """Yields each with the name that its error must have."""
    for name in ("x", "topk_ids", "topk_weights", "gate_up_bias", "down_bias"):
        # The other tensors are checked against the number of rows that `x` has.
        named = "x|topk_ids" if name == "x" else name
        yield from ((named, layer.but(**{name: wrong})) for wrong in wrong_values(getattr(layer, name)))
    yield from ((name, layer.but(**{name: None})) for name in ("x", "topk_ids", "topk_weights"))
    yield "gate_up", layer.but(x=layer.x[:, :32])
    yield "down", layer.but(activation="relu2")
    yield "gate_up", layer.but(gate_up=layer.down, down=layer.gate_up)
    other_recipe = "bf16" if recipe != "bf16" else "mxfp8"
    yield "down", layer.but(down=quantize_experts(layer.down.dequantize(), other_recipe))
    for name in ("gate_up", "down"):
        for part, buffer in getattr(layer, name).named_buffers():
            if not part.startswith("transposed"):
                for wrong in wrong_values(buffer)[:2] + wrong_values(buffer)[3:6]:
                    experts = QuantizedExperts(getattr(layer, name).packed)
                    setattr(experts, part, wrong)
                    # A weight that lacks an expert is right by itself, and the other one then does not match.
                    yield "gate_up|down", layer.but(**{name: experts})


def refusal(layer, **options):
    with pytest.raises((TypeError, ValueError)) as caught:
        layer.forward(**options)
    assert caught.value.__context__ is None
    return caught.type, str(caught.value)


@each_recipe
def test_a_wrong_call_is_refused_by_name_as_a_checked_one_is(device, recipe):
    for name, layer in wrong_layers(frozen_layer(device, recipe)[0], recipe):
        # A call with a cache is checked in Python.
        (kind, message), checked = (
            refusal(layer, recipe=recipe),
            refusal(layer, recipe=recipe, weight_cache={}),
        )
        assert re.search(rf"\b({name})\b", message) and " must " in message and kind is checked[0], message


def test_an_error_shows_the_shapes_as_they_were_passed(device):
    layer = frozen_layer(device, "nvfp4")[0]
    assert refusal(layer.but(x=layer.x[:, :32]), recipe="nvfp4")[1] == (
        "gate_up must have shape [5, 192, 16] to match the other arguments, but got shape [5, 192, 32]"
    )


@pytest.mark.parametrize("widths", [{"dim": 72, "inner": 64}, {"dim": 64, "inner": 72}])
def test_bf16_widths_are_multiples_of_32_too(device, widths):
    layer = Layer.random(device, 12, **widths)
    layer = layer.but(gate_up=QuantizedExperts(layer.gate_up.mT), down=QuantizedExperts(layer.down.mT))
    assert "a positive multiple of 32" in refusal(layer)[1]


def test_autocast_reaches_the_biases(device):
    layer, want = frozen_layer(device, "nvfp4_a16")
    wide = {name: getattr(layer, name).float() for name in ("x", "gate_up_bias", "down_bias")}
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(layer.but(**wide).forward(recipe="nvfp4_a16"), want)
