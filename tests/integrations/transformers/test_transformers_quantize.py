"""Tests `python -m prime_kernels quantize`, which changes the experts and the config and copies the rest."""

import json
import re
import resource
import shutil
import sys

import pytest
import torch
from checkpoints import write
from safetensors.torch import load_file
from support import assert_same_bits, run_python

transformers = pytest.importorskip("transformers")

from models import contents, edit_config, frozen, logits, pretrained, stored_tensors, tiny, with_vision  # noqa: E402

from prime_kernels.__main__ import main  # noqa: E402
from prime_kernels.transformers import PrimeConfig, _shards, freeze_experts, quantize_model  # noqa: E402


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["prime_kernels", "quantize", *map(str, arguments)])
        return main()

    return run


def test_the_command(tmp_path):
    source, out = tmp_path / "my model", tmp_path / "out"
    (model := tiny("mixtral", num_hidden_layers=2)).save_pretrained(source)
    options = "--four-over-six", "--layers", '{"0": "bf16"}', "--device", "cpu", "--revision", "main"
    line = run_python("-m", "prime_kernels", "quantize", source, out, *options).stdout
    before, after, error = map(float, re.findall(r"\d\.\d+", line.partition(": the")[2]))
    assert after / before == pytest.approx(0.29, abs=0.02) and 0.07 < error < 0.1
    freeze_experts(model, "nvfp4_a16", four_over_six=True, layers={"0": "bf16"})
    assert_same_bits(logits(pretrained(out)), logits(model))


def test_every_other_tensor_and_file_is_copied_as_it_is(device, tmp_path):
    """The second layer stands for a multi-token-prediction layer, which transformers does not build."""
    source, out = tmp_path / "source", tmp_path / "out"
    tiny("glm4_moe", num_hidden_layers=2).save_pretrained(source)
    tensors = stored_tensors(source) | {"extra": torch.arange(5), "model.norm.weight": torch.rand(64)}
    write(source, tensors)
    edit_config(source, num_hidden_layers=1, num_nextn_predict_layers=1, unknown_key=[1])
    files = {
        "generation_config.json": b'{"temperature": 0.6}',
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "LICENSE": b"\xff\r\n",
    }
    for name, content in (files | dict.fromkeys(("pytorch_model.bin", ".git/HEAD"), b"x")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    quantize_model(source, out, max_shard_size="100KB", device=device)

    written, copied = stored_tensors(out), contents(out)
    kept = [name for name in tensors if "layers.0.mlp.experts" not in name]
    assert_same_bits([written[name] for name in kept], [tensors[name] for name in kept])
    assert [written[name].dtype for name in kept] == [tensors[name].dtype for name in kept]
    assert len(written) == len(kept) + 4 * 3 * 3
    shards = list(out.glob("*.safetensors"))
    assert len(shards) > 2 and all(
        sum(part.nbytes for part in load_file(file).values()) <= 10**5 for file in shards
    )
    assert {file.stat().st_mode for file in shards} == {(out / "LICENSE").stat().st_mode}
    assert {
        name: copied[name] for name in copied if copied[name] and not re.match("model|config", name)
    } == files
    config, original = (json.loads((folder / "config.json").read_text()) for folder in (out, source))
    assert (
        original.items() <= config.items() and "model.layers.1.*" in config["quantization_config"]["ignore"]
    )


def test_qwen3_vl_moe_as_it_is_published(tmp_path):
    """The published checkpoints of Qwen3-VL-MoE hold the experts transposed."""
    (model := with_vision()).save_pretrained(tmp_path)
    write(
        tmp_path,
        {
            name: part.mT.contiguous() if ".experts." in name else part
            for name, part in stored_tensors(tmp_path).items()
        },
    )
    quantize_model(tmp_path, tmp_path / "inside", scale_search=False)
    freeze_experts(model, "nvfp4_a16")
    loaded = pretrained(tmp_path / "inside"), pretrained(tmp_path, quantization_config=PrimeConfig())
    assert_same_bits(map(logits, loaded), [logits(model)] * 2)


@pytest.mark.parametrize(
    ("trained", "given", "options"),
    [
        (None, [], {"scale_search": True}),
        (None, ["--no-scale-search"], {}),
        ({"arithmetic": "flashinfer"}, [], {}),
        ({"recipe": "mxfp8", "scale_search": False}, ["--recipe", "nvfp4_a16"], {"scale_search": True}),
        ({"four_over_six": True, "scale_search": True}, ["--no-scale-search"], {"four_over_six": True}),
    ],
)
def test_it_searches_unless_it_is_told_how_to_quantize(tmp_path, command, capsys, trained, given, options):
    (model := tiny("mixtral")).config.prime_options = trained
    model.save_pretrained(tmp_path / "source")
    assert command(tmp_path / "source", tmp_path / "out", *given) == 0
    assert ("scale search" in capsys.readouterr().out) == ("scale_search" in options)
    freeze_experts(want := tiny("mixtral"), "nvfp4_a16", **options)
    assert_same_bits(logits(pretrained(tmp_path / "out")), logits(want))


@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
@pytest.mark.parametrize("layers", [{}, {"1": "nvfp4_a16"}])
def test_the_scale_search_is_recorded_only_if_a_layer_is_in_nvfp4(tmp_path, recipe, layers):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny("mixtral", num_hidden_layers=2, intermediate_size=128).save_pretrained(source)
    line = quantize_model(source, out, recipe=recipe, layers=layers, convention="compressed-tensors")
    options = json.loads((out / "config.json").read_text())["prime_options"]
    assert options["scale_search"] == ("scale search" in line) == bool(layers)


@pytest.mark.parametrize(
    "name", ["model.layers.0.block_sparse_moe.experts.3.w3.weight", "model.layers.0.self_attn.o_proj.weight"]
)
def test_a_missing_tensor_is_named(tmp_path, name):
    tiny("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path)
    write(tmp_path, {key: tensor for key, tensor in stored_tensors(tmp_path).items() if key != name})
    with pytest.raises(ValueError, match=f"^{name} is missing"):
        quantize_model(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_arguments_are_checked_before_anything_is_read_or_written(tmp_path):
    for arguments, message in (
        ({"max_shard_size": "5 parsecs"}, "max_shard_size must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "device must be"),
        ({"convention": "gguf"}, "convention must be"),
        ({"recipe": "int4"}, "recipe must be"),
        ({"layers": {"a": "bf16"}}, "layers must have keys"),
        ({"four_over_six": 1}, "four_over_six must be"),
        ({"out": __file__}, "must be a new or empty folder"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            quantize_model(tmp_path, **{"out": tmp_path / "out"} | arguments)
    tiny("mixtral").save_pretrained(tmp_path / "bf16")
    frozen().save_pretrained(tmp_path / "frozen")
    for name, arguments, message in (
        ("bf16", {"layers": {"5": "bf16"}}, "must name MoE layers"),
        ("bf16", {"recipe": "bf16"}, "must quantize some experts"),
        ("frozen", {}, "is quantized already"),
    ):
        with pytest.raises(ValueError, match=message):
            quantize_model(tmp_path / name, tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_named_in_one_line(tmp_path, command):
    """A limit on the size of files stands in for a full disk, since it makes the same write fail."""
    tiny("mixtral").save_pretrained(tmp_path / "source")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(SystemExit) as stopped:
            command(tmp_path / "source", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.fullmatch(r".*out cannot be written: .*File too large.*", stopped.value.code)
    assert contents(tmp_path / "out") == {}


def test_it_can_be_run_again_after_a_kill(tmp_path, command, monkeypatch):
    def save_and_stop(*arguments):
        save(*arguments)
        shutil.copytree(tmp_path / "stopped", tmp_path / "killed")
        raise KeyboardInterrupt

    tiny("mixtral").save_pretrained(source := tmp_path / "source")
    save = _shards.save_file
    with monkeypatch.context() as patch:
        patch.setattr(_shards, "save_file", save_and_stop)
        assert command(source, tmp_path / "stopped") == 130
    assert contents(tmp_path / "killed") and not contents(tmp_path / "stopped")
    for name in ("killed", "stopped"):
        assert command(source, tmp_path / name) == 0
    assert contents(tmp_path / "killed") == contents(tmp_path / "stopped")
    (source / ".unfinished-save").mkdir()
    for whole in (tmp_path / "killed", source):
        with pytest.raises(SystemExit, match="must be a new or empty folder"):
            command(source, whole)
