"""Tests NVFP4 experts in safetensors, against the compressed-tensors package and plain arithmetic."""

import re
import time
from unittest import mock

import pytest
import torch
from checkpoints import (
    CONVENTIONS,
    DIM,
    EXPERTS,
    INNER,
    PREFIX,
    SHAPES,
    assert_holds,
    checkpoint,
    fused,
    parts,
    write,
)
from layers import Layer
from safetensors.torch import load_file, save_file
from support import assert_same_bits, relative_error

from prime_kernels import load_experts, moe, quantize_experts, save_experts
from prime_kernels.checkpoint import _files


@pytest.mark.parametrize("shards", [0, 5])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_gate_and_up_keep_their_own_scales(device, tmp_path, convention, shards):
    tensors, values = checkpoint(convention)
    write(tmp_path, tensors, shards)
    gate_up, down = (weight.to(device) for weight in load_experts(tmp_path, PREFIX))
    assert_holds((gate_up, down), values)
    layer = Layer.random(device, 60, EXPERTS, 3, DIM, INNER)
    want = layer.but(gate_up=values[0], down=values[1]).exact_step()[0]
    assert relative_error(layer.but(gate_up=gate_up, down=down).forward(recipe="nvfp4_a16"), want) < 4e-3


def test_the_fused_form_and_a_share_of_the_experts(tmp_path):
    tensors, _ = checkpoint()
    for expert in range(EXPERTS):
        tensors[f"{PREFIX}.{expert}.up_proj.weight_scale_2"].copy_(
            tensors[f"{PREFIX}.{expert}.gate_proj.weight_scale_2"]
        )
    apart, together = tmp_path / "apart.safetensors", tmp_path / "fused.safetensors"
    save_file(tensors, apart)
    save_file(fused(tensors), together)
    want = parts(load_experts(apart, PREFIX))
    assert_same_bits(parts(load_experts(together, PREFIX)), want)
    for file in (apart, together):
        assert_same_bits(parts(load_experts(file, PREFIX, experts=range(9, 12))), [part[9:] for part in want])
        with pytest.raises(
            ValueError, match=r"experts\.12\.gate_proj\.weight is missing|must hold expert 12"
        ):
            load_experts(file, PREFIX, experts=[12])


def test_a_checkpoint_as_users_keep_it(tmp_path):
    """Covers the hub's symlinks, macOS's hidden files, an edited or missing index, and a dotted prefix."""
    store, folder = tmp_path / "blobs", tmp_path / "my model [v2]"
    store.mkdir()
    folder.mkdir()
    tensors, values = checkpoint()
    write(store, tensors, 3)
    index = folder / "model.safetensors.index.json"
    index.write_text((store / index.name).read_text().replace(",", ",\r\n"), "utf-8-sig")
    for file in store.glob("*.safetensors"):
        (folder / file.name).symlink_to(file)
        (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
    for path in (folder, str(index)):
        assert_holds(load_experts(path, PREFIX + "."), values)
    index.unlink()
    assert_holds(load_experts(folder, PREFIX), values)
    write(folder, tensors)
    with pytest.raises(ValueError, match="is in both"):
        load_experts(folder, PREFIX)


FAULTS = {
    "11.down_proj.weight": (None, "is missing"),
    "0.gate_proj.weight": (torch.Tensor.bfloat16, "must have dtype torch.uint8"),
    "10.up_proj.weight": (lambda codes: codes[:-8], r"must have shape \[160, 48\]"),
    "0.down_proj.weight": (lambda codes: codes.T, r"must have shape \[96, 80\]"),
    "3.gate_proj.weight_scale": (lambda scales: scales.flatten(), r"must have shape \[160, 6\]"),
    "3.up_proj.weight_scale": (
        lambda scales: scales.view(torch.uint8),
        "must have dtype torch.float8_e4m3fn",
    ),
    "4.down_proj.weight_scale_2": (lambda scale: scale.repeat(2), r"must have shape \[\]"),
    "5.down_proj.weight_scale_2": (lambda scale: scale / 0, "must give finite weights"),
    "2.up_proj.pre_quant_scale": (lambda _: torch.ones(DIM), "scales the activations"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_tensor_is_named(tmp_path, name):
    (tensors, _), (change, message), name = checkpoint(), FAULTS[name], f"{PREFIX}.{name}"
    old = tensors.pop(name, None)
    write(tmp_path, tensors | ({name: change(old).contiguous()} if change else {}))
    with pytest.raises(ValueError, match=f"^{re.escape(name)} {message}"):
        load_experts(tmp_path, PREFIX)


@pytest.mark.parametrize("shards", [0, 2])
def test_a_broken_file_is_named(tmp_path, shards):
    write(tmp_path, checkpoint()[0], shards)
    file = max(tmp_path.glob("*.safetensors"))
    for content, message in (
        (file.read_bytes()[:-1], rf"is truncated in {PREFIX}\.\d+\.\w+\.weight"),
        (file.read_bytes()[:100], "is not a whole safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not a whole safetensors file"),
        (b"", "is not a whole safetensors file"),
    ):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"{file.name} {message}"):
            load_experts(tmp_path, PREFIX)
    if shards:
        file.unlink()
        with pytest.raises(ValueError, match=rf"^{PREFIX}\S+ cannot be read from .*{file.name}"):
            load_experts(tmp_path, PREFIX)
        (tmp_path / "model.safetensors.index.json").write_text("{}")
        with pytest.raises(ValueError, match="must be JSON with a weight_map"):
            load_experts(tmp_path, PREFIX)


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("300000000.x", "belongs to an expert that has no weights, since the weights end at expert 11"),
        ("9" * 5000 + ".x", "belongs to an expert that has no weights"),
        ("20.x", "belongs to an expert that has no weights"),
        ("300000000.up_proj.weight", "is past the 1024 experts"),
    ],
    ids=["far", "endless", "near", "weight"],
)
def test_a_stray_key_is_named_at_once(tmp_path, stray, message):
    tensors, values = checkpoint()
    write(tmp_path, tensors | {f"{PREFIX}.{stray}": torch.ones(1)})
    start = time.process_time()
    with pytest.raises(ValueError, match=f"^{PREFIX}.{stray} {message}"):
        load_experts(tmp_path, PREFIX)
    with pytest.raises(ValueError, match="experts must hold from 1 to 1024 numbers"):
        load_experts(tmp_path, PREFIX, experts=range(10**30))
    assert time.process_time() - start < 2
    assert_holds(load_experts(tmp_path, PREFIX, experts=range(EXPERTS)), values)


def test_each_message_has_the_true_cause(tmp_path):
    with pytest.raises(ValueError, match="must hold tensors in safetensors files"):
        load_experts(tmp_path, PREFIX)
    tensors, _ = checkpoint()
    write(tmp_path, {name: tensor for name, tensor in tensors.items() if "gate" not in name})
    with pytest.raises(ValueError, match="gated must be False"):
        load_experts(tmp_path, PREFIX)
    with pytest.raises(ValueError, match=f"prefix must begin .* one valid prefix is '{PREFIX}'"):
        load_experts(tmp_path, "model.layers.1.mlp")
    with pytest.raises(TypeError, match="experts must be a sequence of ints"):
        load_experts(tmp_path, PREFIX, experts=[1.0])
    write(tmp_path, {f"{PREFIX}.0.fc1.weight": torch.ones(1)})
    with pytest.raises(ValueError, match=r"0\.fc1\.weight has a name that is neither"):
        load_experts(tmp_path, PREFIX)


def test_a_wrong_place_is_named(tmp_path):
    tensors, _ = checkpoint()
    write(tmp_path, {name: tensor for name, tensor in tensors.items() if ".experts.7." not in name})
    with pytest.raises(ValueError, match=r"experts\.7\.gate_proj\.weight is missing"):
        load_experts(tmp_path, PREFIX)
    with pytest.raises(ValueError, match=f"prefix must begin .* one valid prefix is '{PREFIX}'"):
        load_experts(tmp_path, "layers.1.mlp.experts")
    with pytest.raises(ValueError, match="gated must be True"):
        load_experts(tmp_path, PREFIX, gated=False)
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        load_experts(tmp_path / "elsewhere", PREFIX)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_saving_what_was_loaded_gives_the_same_tensors(tmp_path, convention):
    tensors, _ = checkpoint(convention)
    write(tmp_path, tensors)
    save_experts(tmp_path, PREFIX, *load_experts(tmp_path, PREFIX), convention=convention)
    saved = load_file(tmp_path / "model.safetensors")
    assert set(saved) == set(tensors)
    for name, tensor in saved.items():
        assert tensor.dtype == tensors[name].dtype
        assert_same_bits(tensor, tensors[name])


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_loading_what_was_saved_gives_the_same_layer(device, tmp_path, convention, activation):
    layer = Layer.random(device, activation=activation)
    weights = [quantize_experts(weight, "nvfp4") for weight in (layer.gate_up, layer.down)]
    save_experts(tmp_path / "new", PREFIX, *weights, convention=convention)
    loaded = [
        weight.to(device) for weight in load_experts(tmp_path / "new", PREFIX, gated=activation != "relu2")
    ]
    assert_same_bits(parts(loaded), parts(weights))
    got = moe(layer.x, *loaded, layer.topk_ids, layer.topk_weights, recipe="nvfp4", activation=activation)
    assert_same_bits(got, layer.forward(recipe="nvfp4"))


def test_a_save_that_fails_changes_nothing(tmp_path):
    write(tmp_path, checkpoint()[0])
    before, (gate_up, down) = (tmp_path / "model.safetensors").read_bytes(), load_experts(tmp_path, PREFIX)

    def fill_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError("No space left on device")

    with mock.patch.object(_files, "save_file", fill_disk), pytest.raises(OSError, match="No space"):
        save_experts(tmp_path, PREFIX, gate_up, down)
    with pytest.raises(ValueError, match=r"down must be \[E, K, I\]"):
        save_experts(tmp_path, PREFIX, gate_up, gate_up)
    with pytest.raises(TypeError, match="down must be a result of quantize_experts for NVFP4"):
        save_experts(tmp_path, PREFIX, gate_up, quantize_experts(down.dequantize(), "mxfp8"))
    gate_up.global_scales[2, 1] *= 2
    with pytest.raises(ValueError, match=r"2\.gate_proj\.weight_scale_2 must be one finite number"):
        save_experts(tmp_path, PREFIX, gate_up, down)
    files = [(file.name, file.read_bytes()) for file in tmp_path.iterdir() if file.suffix != ".lock"]
    assert files == [("model.safetensors", before)]


def test_a_sharded_checkpoint_is_not_written_into(tmp_path):
    write(tmp_path, checkpoint()[0], 2)
    with pytest.raises(ValueError, match="must not be in a sharded checkpoint"):
        save_experts(tmp_path, PREFIX, *load_experts(tmp_path, PREFIX))


def test_against_the_compressed_tensors_package(tmp_path):
    compressor = pytest.importorskip("compressed_tensors.compressors.nvfp4.base").NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, tensors, originals = preset_name_to_scheme("NVFP4A16", ["Linear"]), {}, []
    stems = [f"{PREFIX}.{expert}.{part}_proj." for expert in range(EXPERTS) for part in SHAPES]
    for stem, shape in zip(stems, [*SHAPES.values()] * EXPERTS, strict=True):
        originals.append(weight := (torch.randn(shape) * torch.randn(()).exp()).bfloat16())
        divisor = generate_gparam(*weight.aminmax())
        scales, _ = calculate_qparams(*weight.unflatten(1, (-1, 16)).aminmax(dim=-1), scheme.weights, divisor)
        state = compressor.compress(
            {"weight": weight, "weight_scale": scales, "weight_global_scale": divisor}, scheme
        )
        tensors |= {stem + name: tensor for name, tensor in state.items()}

    def assert_they_agree(file, weights):
        saved, (gate_up, down) = load_file(file), (weight.dequantize() for weight in weights)
        ours = [
            matrix
            for first, second in zip(gate_up, down, strict=True)
            for matrix in (*first.chunk(2), second)
        ]
        for stem, got in zip(stems, ours, strict=True):
            state = {
                name.removeprefix(stem): tensor for name, tensor in saved.items() if name.startswith(stem)
            }
            torch.testing.assert_close(
                got, compressor.decompress(state, scheme)["weight"].bfloat16(), rtol=2**-7, atol=0
            )
        return ours

    write(tmp_path, tensors)
    ours = assert_they_agree(tmp_path / "model.safetensors", loaded := load_experts(tmp_path, PREFIX))
    assert max(map(relative_error, ours, originals)) < 0.11
    weights = [quantize_experts(torch.randn_like(weight.dequantize()), "nvfp4") for weight in loaded]
    save_experts(tmp_path / "ours.safetensors", PREFIX, *weights, convention="compressed-tensors")
    assert_they_agree(tmp_path / "ours.safetensors", weights)
