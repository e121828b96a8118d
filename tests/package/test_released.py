"""A program written against a release still binds, and what it saved still loads."""

import importlib.util
import json

import pytest
import torch
from interface import parameters, public_names, public_ops
from support import STORED, assert_same_bits, relative_error

from prime_kernels import Recipe, load_experts, quantize_experts
from prime_kernels.optim import AdamW

# Each file in tests/stored was written by the release that it is named after. Never write one again.
# Two releases had the version 0.1.0. The later one goes by its commit.
each_release = pytest.mark.parametrize("release", ["0.1.0", "5e82110"])


def interface(release):
    return json.loads((STORED / f"{release}-interface.json").read_text())


def is_importable(name):
    """`make integrations` runs this file where vLLM is installed."""
    return ".vllm." not in name or importlib.util.find_spec("vllm")


def states(release, device):
    return torch.load(STORED / f"{release}-states.pt", map_location=device, weights_only=True)


# Defaults whose released value lost data: it overwrote what a file or a model said, or dropped small updates.
CORRECTED_DEFAULTS = {
    "prime_kernels.save_experts": {"convention": "None"},
    "prime_kernels.transformers.freeze_experts": {"four_over_six": "None", "arithmetic": "None"},
    "prime_kernels.optim.AdamW": {"stochastic_rounding": "True"},
    "prime_kernels.transformers.load_model": {"recipe": "None"},
    # The docs do not show this constructor, which guessed a format from the number of parts.
    "prime_kernels.QuantizedRows": {"recipe": "'nvfp4'"},
    "prime_kernels.dense.QuantizedRows": {"recipe": "'nvfp4'"},
}


def corrected(name, old):
    return [[key, kind, CORRECTED_DEFAULTS.get(name, {}).get(key, default)] for key, kind, default in old]


def with_options(name, new):
    """Spells out `**options`, which takes each option of a `Recipe`. `freeze_experts` defers to the model."""
    given = {parameter[0] for parameter in new}
    options = [[key, kind, default] for key, kind, default in parameters(Recipe)[1:] if key not in given]
    if name.endswith("freeze_experts"):
        options = [[key, kind, "None"] for key, kind, _ in options]
    return new + options if ["options", "VAR_KEYWORD", None] in new else new


def still_binds(old, new):
    """Every old call means the same: positions, names and defaults stay, and what is new has a default."""
    required = [name for name, _, default in old if default is None]
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    positional = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    new_parameters = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and all(parameter in new for parameter in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in new_parameters)
    )


def test_a_change_that_breaks_a_call_is_seen():
    x, y, flag = (
        ["x", "POSITIONAL_OR_KEYWORD", None],
        ["y", "POSITIONAL_OR_KEYWORD", "1"],
        ["f", "KEYWORD_ONLY", "0"],
    )
    assert still_binds([x, flag], [x, y, flag])
    assert not any(
        still_binds([x, y], new) for new in ([y, x], [x], [x, [*y[:2], "2"]], [x, y, [*flag[:2], None]])
    )


@each_release
def test_the_public_names_still_bind(release):
    pytest.importorskip("transformers")
    released, today = (
        {name: old for name, old in interface(release).items() if "::" not in name and is_importable(name)},
        public_names(),
    )
    assert len(released) > 60 and released.keys() - today.keys() == set()
    assert [
        name
        for name, old in released.items()
        if old and not still_binds(corrected(name, old), with_options(name, today[name]))
    ] == []


@each_release
def test_the_public_ops_still_bind(release):
    released, today = {name: old for name, old in interface(release).items() if "::" in name}, public_ops()
    assert len(released) > 20 and released.keys() - today.keys() == set()
    for name, old in released.items():
        assert torch._C.parse_schema(today[name]).is_backward_compatible_with(torch._C.parse_schema(old)), (
            name
        )


@each_release
def test_the_states_of_experts_still_load(device, release):
    for saved in states(release, device)["experts"]:
        experts = quantize_experts(
            torch.ones_like(saved["values"]), saved["recipe"], forward_only=saved["forward_only"]
        )
        experts.load_state_dict(saved["state"])
        assert_same_bits(experts.dequantize(), saved["values"])
        assert list(experts.state_dict()) == list(saved["state"])
        assert_same_bits(experts.state_dict().values(), saved["state"].values())


@each_release
def test_mxfp8_experts_keep_their_values_when_quantized_again(device, release):
    """That is how they get slabs."""
    old = [saved["values"] for saved in states(release, device)["experts"] if saved["recipe"] == "mxfp8"]
    assert old
    assert_same_bits([quantize_experts(values, "mxfp8").dequantize() for values in old], old)


@each_release
def test_adamw_still_resumes(device, release):
    for saved in states(release, device)["adamw"]:
        weight = saved["weight"].clone().requires_grad_()
        # Those releases rounded to nearest unless the state says otherwise.
        optimizer = AdamW([weight], stochastic_rounding=False)
        optimizer.load_state_dict(saved["state"])
        options = (
            saved["state"]["param_groups"][0]
            | saved["state"].get("prime_options", [{}])[0]
            | {"params": [weight]}
        )
        assert {name: optimizer.param_groups[0][name] for name in options} == options
        weight.grad = saved["gradient"]
        optimizer.step()
        # The release stepped on the CPU, and a GPU may round a value the other way.
        moved = saved["next"].double() - saved["weight"]
        assert relative_error(weight.double() - saved["weight"], moved) < (
            1e-9 if device.type == "cpu" else 0.05
        )


@each_release
@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_checkpoints_still_load(release, convention):
    loaded = load_experts(STORED / f"{release}-{convention}.safetensors", "experts")
    assert_same_bits([weight.dequantize() for weight in loaded], states(release, "cpu")[convention])
