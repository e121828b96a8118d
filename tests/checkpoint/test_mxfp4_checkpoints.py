"""Tests `load_experts` and `save_experts` on MXFP4, in each of its three layouts."""

import json

import pytest
import torch
from checkpoints import PREFIX, assert_same_mxfp4, decode_mxfp4, mxfp4, write
from safetensors.torch import load_file
from support import assert_same_bits, relative_error

from prime_kernels import load_experts, moe, quantize_experts, save_experts
from prime_kernels.checkpoint import as_format
from prime_kernels.formats import MXFP4, MXFP8, NVFP4

LAYOUTS = "gpt-oss", "deepseek-v4", "compressed-tensors"
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def published(layout, span=40):
    """Returns random tensors by name, and the `gate_up` and `down` that they stand for, in FP64."""
    parts = {"gate": mxfp4(3, 96, 160, span=span), "up": mxfp4(3, 96, 160, span=span)}
    parts["down"], tensors = mxfp4(3, 160, 96, span=span), {}
    # This block of zeros has a scale that would swamp its neighbours.
    parts["down"][1][:, 0, -1] = 230
    gate, up, down = (decode_mxfp4(*part) for part in parts.values())
    if layout == "gpt-oss":
        for index, ending in enumerate(("blocks", "scales")):
            both = parts["gate"][index].repeat_interleave(2, 1)
            both[:, 1::2] = parts["up"][index]
            tensors |= {f"gate_up_proj_{ending}": both, f"down_proj_{ending}": parts["down"][index]}
    else:
        for (part, (codes, scales)), number in zip(parts.items(), (1, 3, 2), strict=True):
            for expert, (codes, scales) in enumerate(zip(codes.flatten(2), scales, strict=True)):  # noqa: B020
                if layout == "deepseek-v4":
                    tensors[f"{expert}.w{number}.weight"] = codes.view(torch.int8)
                    tensors[f"{expert}.w{number}.scale"] = scales.view(torch.float8_e8m0fnu)
                else:
                    tensors[f"{expert}.{part}_proj.weight_packed"] = codes
                    tensors[f"{expert}.{part}_proj.weight_scale"] = scales
    tensors = {f"{PREFIX}.{name}": tensor.clone() for name, tensor in tensors.items()}
    return tensors, (torch.cat([gate, up], 1), down)


def stored(folder):
    return load_file(folder / "model.safetensors")


@each_layout
def test_any_range_of_scales_loads_exactly_and_is_saved_as_it_came(device, tmp_path, layout):
    tensors, values = published(layout)
    write(tmp_path, tensors)
    loaded = [weight.to(device) for weight in load_experts(tmp_path, PREFIX, recipe="mxfp4_a16")]
    for weight, want in zip(loaded, values, strict=True):
        assert weight.format is MXFP4 and torch.equal(weight.dequantize().cpu().double(), want)
    share = load_experts(tmp_path, PREFIX, experts=[2, 0], recipe="mxfp4_a8")
    assert torch.equal(share[0].dequantize().double(), values[0][[2, 0]])
    with pytest.raises(ValueError, match=r"within 18 powers .* use the recipe 'mxfp4_a16'"):
        load_experts(tmp_path, PREFIX)

    (tmp_path / "family").mkdir()
    (tmp_path / "family" / "config.json").write_text(json.dumps({"model_type": layout.replace("-", "_")}))
    for folder, convention in ((".", None), ("named", layout), ("family", None)):
        save_experts(tmp_path / folder, PREFIX, *loaded, convention=convention)
        assert_same_mxfp4(stored(tmp_path / folder), tensors)


def test_a_block_of_zeros_with_a_large_scale_costs_no_precision(device, tmp_path):
    tensors, (gate_up, down) = published("compressed-tensors", 3)
    write(tmp_path, tensors)
    weights = [weight.to(device) for weight in load_experts(tmp_path, PREFIX, recipe="mxfp4_a8")]
    x, ids = torch.randn(40, 160).bfloat16(), torch.ones(40, 1, dtype=torch.int64)
    got = moe(x.to(device), *weights, ids.to(device), torch.ones(40, 1, device=device), recipe="mxfp4_a8")
    gate, up = (x.double() @ gate_up[1].T).chunk(2, 1)
    # The first output is the one whose row has that block.
    assert relative_error(got[:, 0].cpu(), (gate * gate.sigmoid() * up) @ down[1, 0]) < 0.15


@each_layout
def test_shares_of_a_layer_are_written_only_where_each_expert_has_tensors(tmp_path, layout):
    tensors, _ = published(layout)
    write(tmp_path, tensors)
    for experts in ([2], [0, 1]):
        share = load_experts(tmp_path, PREFIX, experts=experts, recipe="mxfp4_a16")
        if layout == "gpt-oss":
            with pytest.raises(ValueError, match="experts must be None"):
                save_experts(tmp_path / "new", PREFIX, *share, convention=layout, experts=experts)
            return
        save_experts(tmp_path / "new", PREFIX, *share, convention=layout, experts=experts)
    assert_same_mxfp4(stored(tmp_path / "new"), tensors)
    other = LAYOUTS[3 - LAYOUTS.index(layout)]
    with pytest.raises(ValueError, match="experts must be None"):
        save_experts(tmp_path / "new", PREFIX, *share, convention=other, experts=experts)


@each_layout
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_neither_written_nor_read(tmp_path, layout, value):
    tensors, values = published(layout)
    write(tmp_path, tensors)
    values[1][2, 5, 40] = value
    with pytest.raises(ValueError, match=r"(down_proj|w2).* must be finite"):
        save_experts(tmp_path, PREFIX, *(quantize_experts(part.bfloat16(), "mxfp4_a16") for part in values))
    assert_same_bits([stored(tmp_path)[name] for name in tensors], list(tensors.values()))
    # The NaN scale goes on a block of zeros, which is how the quantizer stores NaN.
    name = max(name for name in tensors if "scale" in name)
    tensors[name].view(torch.uint8)[..., 0, -1] = 255
    write(tmp_path, tensors)
    with pytest.raises(ValueError, match=f"{name} must give finite weights"):
        load_experts(tmp_path, PREFIX, recipe="mxfp4_a16")


@each_layout
def test_a_scale_that_would_overflow_on_a_gpu_is_neither_written_nor_read(tmp_path, layout):
    tensors, values = published(layout)
    values[1][2, 5, 40] = 6 * 2.0**120
    weights = [quantize_experts(part.bfloat16(), "mxfp4_a16") for part in values]
    save_experts(tmp_path, PREFIX, *weights, convention=layout)
    assert load_experts(tmp_path, PREFIX, recipe="mxfp4_a16")[1].dequantize()[2, 5, 40] == 6 * 2.0**120
    values[1][2, 5, 40] *= 2
    with pytest.raises(ValueError, match=r"(down_proj|w2).* no scale above 2\^120, but has one of 2\^121"):
        save_experts(tmp_path, PREFIX, *(quantize_experts(part.bfloat16(), "mxfp4_a16") for part in values))
    name = max(name for name in tensors if "scale" in name)
    tensors[name].view(torch.uint8)[..., 5, 1] = 127 + 121
    write(tmp_path, tensors)
    with pytest.raises(ValueError, match=rf"{name} must have no scale above 2\^120"):
        load_experts(tmp_path, PREFIX, recipe="mxfp4_a16")


def test_a_recipe_or_a_convention_for_another_format_is_refused(tmp_path):
    weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4") for n in (64, 32)]
    with pytest.raises(ValueError, match=r"convention must be .* in nvfp4, .* holds only MXFP4"):
        save_experts(tmp_path, PREFIX, *weights, convention="gpt-oss")
    save_experts(tmp_path, PREFIX, *weights)
    assert load_experts(tmp_path, PREFIX, recipe="nvfp4_a8")[0].format is NVFP4
    with pytest.raises(ValueError, match=r"recipe must be for weights in nvfp4, .* but is for mxfp4"):
        load_experts(tmp_path, PREFIX, recipe="mxfp4_a16")


def test_the_4_bit_formats_convert_only_exactly(device):
    values = torch.randn(2, 40, 96, device=device).bfloat16()
    first = quantize_experts(values, "mxfp4_a16").packed
    second = as_format("down", first, NVFP4)
    third = as_format("down", second, MXFP4)
    assert (second.format, third.format) == (NVFP4, MXFP4) and first.dequantize().any()
    assert all(torch.equal(weight.dequantize(), first.dequantize()) for weight in (second, third))
    for weight, format in ((quantize_experts(values, "nvfp4").packed, MXFP4), (first, MXFP8)):
        with pytest.raises(ValueError, match=f"down must be in {format.name}, or convert to it exactly"):
            as_format("down", weight, format)
