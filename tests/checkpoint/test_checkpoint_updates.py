"""Tests that `save_experts` changes nothing else in a file that also holds other tensors."""

import multiprocessing
import os

import pytest
import torch
from checkpoints import CONVENTIONS, DIM, EXPERTS, INNER, PREFIX, SHAPES, checkpoint, fused, parts, write
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same_bits

from prime_kernels import load_experts, quantize_experts, save_experts


def layer(experts=EXPERTS, inner=INNER, **options):
    shapes = (experts, 2 * inner, DIM), (experts, DIM, inner)
    return [quantize_experts(torch.randn(shape).bfloat16(), "nvfp4", **options) for shape in shapes]


def biases():
    return {
        f"{PREFIX}.{expert}.{part}_proj.bias": torch.randn(rows)
        for expert in range(EXPERTS)
        for part, (rows, _) in SHAPES.items()
    }


def assert_file_holds(file, tensors):
    saved = load_file(file)
    assert {name: tensor.dtype for name, tensor in saved.items()} == {
        name: tensor.dtype for name, tensor in tensors.items()
    }
    assert_same_bits([saved[name] for name in tensors], tensors.values())


def save_layers(folder, rank, weights, barrier):
    for turn in range(5):
        barrier.wait(60)
        save_experts(folder, f"layers.{rank}.{turn}.experts", *weights)


def test_ranks_save_into_one_file_at_once(tmp_path):
    context, layers = multiprocessing.get_context("spawn"), [layer(2), layer(2)]
    barrier = context.Barrier(len(layers))
    ranks = [
        context.Process(target=save_layers, args=(tmp_path / "new", *numbered_layer, barrier))
        for numbered_layer in enumerate(layers)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    for rank, weights in enumerate(layers):
        for turn in range(5):
            assert_same_bits(
                parts(load_experts(tmp_path / "new", f"layers.{rank}.{turn}.experts")), parts(weights)
            )


@pytest.mark.parametrize("form", [*CONVENTIONS, "fused"])
def test_a_round_trip_keeps_all_about_the_file(tmp_path, form):
    tensors, _ = checkpoint("modelopt" if form == "fused" else form)
    if form == "fused":
        tensors = fused(tensors) | {f"{PREFIX}.gate_up_proj_bias": torch.randn(EXPERTS, 2 * INNER)}
    else:
        # Include a divisor x for which 1 / (1 / x) != x, which must still be written back exactly.
        name, divisors = f"{PREFIX}.3.up_proj.weight_global_scale", torch.rand(99) + 1
        tensors |= biases() | (
            {name: divisors[1 / (1 / divisors) != divisors][:1]} if name in tensors else {}
        )
    file, link = tmp_path / "blob", tmp_path / "model" / "layer-1.safetensors"
    save_file(tensors, file, {"made by": "another"})
    file.chmod(0o640)
    link.parent.mkdir()
    link.symlink_to(file)
    save_experts(link.parent, PREFIX, *load_experts(link.parent, PREFIX))
    assert_file_holds(file, tensors)
    assert (
        list(link.parent.iterdir()) == [link] and link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    )
    with safe_open(file, "pt") as saved:
        assert saved.metadata() == {"made by": "another"}
    save_experts(link, PREFIX, *(weights := layer()))
    assert_same_bits(parts(load_experts(link, PREFIX)), parts(weights))
    assert load_file(file).keys() == tensors.keys()


def test_a_new_file_gets_the_usual_permissions(tmp_path):
    old = os.umask(0o022)
    try:
        save_experts(tmp_path, PREFIX, *layer(1))
    finally:
        os.umask(old)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o644


def test_another_convention_leaves_none_of_the_old_weights(tmp_path):
    write(tmp_path, checkpoint()[0] | biases())
    save_experts(tmp_path, PREFIX, *layer(), convention="compressed-tensors")
    endings = {
        name.split(".")[-1] for name in load_file(tmp_path / "model.safetensors") if name.startswith(PREFIX)
    }
    assert endings == {"weight_packed", "weight_scale", "weight_global_scale", "bias", "input_scale"}


def test_a_share_of_the_experts_keeps_the_others(tmp_path):
    tensors = checkpoint()[0] | biases()
    write(tmp_path, tensors)
    want, share = parts(load_experts(tmp_path, PREFIX)), layer(4)
    for weights, options, message in (
        (share, {}, r"10\.down_proj\.bias would be left beside weights of another shape"),
        (layer(inner=64), {}, r"0\.gate_proj\.bias would be left"),
        (share, {"experts": [1, 1, 2, 3]}, "experts must hold 4 different numbers"),
        (share, {"experts": range(4), "convention": "compressed-tensors"}, "of another convention"),
    ):
        with pytest.raises(ValueError, match=message):
            save_experts(tmp_path, PREFIX, *weights, **options)
    assert_file_holds(tmp_path / "model.safetensors", tensors)
    save_experts(tmp_path, PREFIX, *share, experts=range(8, 12))
    assert_same_bits(parts(load_experts(tmp_path, PREFIX, experts=range(8, 12))), parts(share))
    assert_same_bits(parts(load_experts(tmp_path, PREFIX, experts=range(8))), [part[:8] for part in want])


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("arithmetic", ["flashinfer", "prime"])
def test_an_expert_of_zeros_has_finite_scales(tmp_path, arithmetic, convention):
    originals = torch.randn(2, 64, 32).bfloat16(), torch.randn(2, 32, 32).bfloat16()
    weights = [
        quantize_experts(original.index_fill(0, torch.tensor(1), 0), "nvfp4", arithmetic=arithmetic)
        for original in originals
    ]
    save_experts(tmp_path, PREFIX, *weights, convention=convention)
    assert all(
        tensor.float().isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values()
    )
    for loaded, weight in zip(load_experts(tmp_path, PREFIX), weights, strict=True):
        torch.testing.assert_close(loaded.dequantize(), weight.dequantize(), rtol=2**-7, atol=0)


def test_a_scale_with_no_finite_divisor_is_refused(tmp_path):
    gate_up, down = layer(1)
    down.global_scales.fill_(1e-42)
    with pytest.raises(ValueError, match=r"0\.down_proj\.weight_global_scale must be finite"):
        save_experts(tmp_path, PREFIX, gate_up, down, convention="compressed-tensors")
