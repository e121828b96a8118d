"""Tests `load_experts` and `save_experts` on FP8 with a scale for each 128 x 128 square, row or tensor."""

import pytest
import torch
from checkpoints import parts, write
from support import assert_same_bits

pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from fp8_files import WRITERS, decoded, in_bf16, save_in_fp8
from models import contents, stored_tensors

from prime_kernels import load_experts, quantize_experts, save_experts

PREFIX = "model.layers.0.mlp.experts"
# With these sizes, the gate's rows end inside a square, and the last square on each axis is partial.
RAGGED = {"hidden_size": 160, "moe_intermediate_size": 224}


def values_in(tensors, experts=range(4)):
    weights = in_bf16(tensors)
    gate, up, down = (
        torch.stack([weights[f"{PREFIX}.{expert}.{part}_proj.weight"] for expert in experts])
        for part in ("gate", "up", "down")
    )
    assert down.any()
    return [torch.cat([gate, up], 1), down]


def values_of(weights):
    return [weight.dequantize() for weight in weights]


def quantized(width=256, inner=128, recipe="fp8_block", experts=4):
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    return [quantize_experts(torch.randn(shape).bfloat16(), recipe) for shape in shapes]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_loads_with_every_value_and_is_saved_as_it_was(tmp_path, writer):
    tensors = save_in_fp8(tmp_path, writer, **{} if writer == "fp8" else RAGGED)
    weights = load_experts(tmp_path, PREFIX)
    assert_same_bits(values_of(weights), values_in(tensors))
    share = load_experts(tmp_path, PREFIX, experts=[3, 1])
    assert_same_bits(values_of(share), values_in(tensors, [3, 1]))
    save_experts(tmp_path, PREFIX, *weights)
    save_experts(tmp_path, PREFIX, *share, experts=[3, 1])
    again = stored_tensors(tmp_path)
    assert again.keys() == tensors.keys()
    assert all(torch.equal(again[name].float(), tensors[name].float()) for name in tensors)
    for convention in ("modelopt", "compressed-tensors"):
        save_experts(tmp_path / convention, PREFIX, *weights, convention=convention)
        assert_same_bits(parts(load_experts(tmp_path / convention, PREFIX)), parts(weights))


@pytest.mark.parametrize(("convention", "name"), [(None, "scale_inv"), ("compressed-tensors", "scale")])
def test_quantized_weights_are_written_in_squares(tmp_path, convention, name):
    save_experts(tmp_path, PREFIX, *(weights := quantized(160, 256)), convention=convention)
    tensors = stored_tensors(tmp_path)
    assert tensors[f"{PREFIX}.3.up_proj.weight_{name}"].shape == (2, 2)
    assert_same_bits(values_in(tensors), values_of(weights))


def test_a_square_across_the_gates_end_is_written_exactly_or_refused(tmp_path):
    save_experts(tmp_path, PREFIX, *(weights := quantized(256, 96)))
    assert stored_tensors(tmp_path)[f"{PREFIX}.0.up_proj.weight_scale_inv"].shape == (96, 2)
    assert_same_bits(parts(load_experts(tmp_path, PREFIX)), parts(weights))
    with pytest.raises(ValueError, match=r"one scale for each square or channel.*use the default convention"):
        save_experts(tmp_path, PREFIX, *weights, convention="compressed-tensors")


def test_what_does_not_suit_the_file_is_refused_and_changes_nothing(tmp_path):
    save_in_fp8(tmp_path, "FP8_DYNAMIC")
    save_experts(tmp_path, PREFIX, *load_experts(tmp_path, PREFIX))
    before, (gate_up, down) = contents(tmp_path), quantized(256, 384)
    broken = quantize_experts(torch.full((4, 256, 384), torch.inf).bfloat16(), "fp8_block")
    for weights, arguments, message in (
        ((gate_up, down), {}, "must have one scale for each channel"),
        (quantized(), {}, "has FP8 scales of shapes that do not suit"),
        ((gate_up, broken), {}, "must have finite scales"),
        ((gate_up, quantized(256, 384, "nvfp4")[1]), {}, "down must be in fp8_block"),
        (quantized(256, 384, "nvfp4", 1), {"experts": [2]}, "of another convention or format"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            save_experts(tmp_path, PREFIX, *weights, **arguments)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("ending", ["weight_scale_inv", "weight_scale", "scale"])
def test_missing_scales_are_reported_under_the_name_that_the_file_uses(tmp_path, ending):
    save_experts(tmp_path, PREFIX, *quantized())
    tensors = {
        name.replace("weight_scale_inv", ending): tensor.clone()
        for name, tensor in stored_tensors(tmp_path).items()
    }
    for missing in (f"{PREFIX}.0.gate_proj.{ending}", f"{PREFIX}.2.down_proj.{ending}"):
        write(tmp_path, {name: tensor for name, tensor in tensors.items() if name != missing})
        with pytest.raises(ValueError, match=f"^{missing} is missing"):
            load_experts(tmp_path, PREFIX)
    write(tmp_path, {name: tensor for name, tensor in tensors.items() if name.endswith(".weight")})
    with pytest.raises(ValueError, match="weight_scale_inv is missing"):
        load_experts(tmp_path, PREFIX)


def test_scales_that_are_powers_of_two_or_are_wrong(tmp_path):
    save_experts(tmp_path, PREFIX, *quantized(256, 256))
    tensors, stem = stored_tensors(tmp_path), f"{PREFIX}.2.down_proj."
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if name != f"{stem}weight_scale_inv"}
    powers = torch.tensor([[1, 4], [0.5, 2]])
    # The first case is DeepSeek-V4's E8M0 scales, and the second is ModelOpt's four-axis shape.
    for name, scales in (
        ("scale", powers.to(torch.float8_e8m0fnu)),
        ("weight_scale", powers.view(2, 1, 2, 1)),
    ):
        write(tmp_path, tensors | {stem + name: scales})
        got = load_experts(tmp_path, PREFIX)[1].dequantize()[2]
        assert_same_bits(got, decoded(tensors[stem + "weight"], powers))
    for scales, message in (
        (torch.ones(4, 4), r"2\.down_proj\.weight_scale must hold a float for .* but has .* \[4, 4\]"),
        (torch.ones(2, 2, dtype=torch.int32), "but has torch.int32"),
        (powers / 0, "weight_scale must give finite weights"),
        (None, r"2\.down_proj\.weight_scale_inv is missing"),
    ):
        write(tmp_path, tensors | ({} if scales is None else {stem + "weight_scale": scales}))
        with pytest.raises(ValueError, match=message):
            load_experts(tmp_path, PREFIX)
