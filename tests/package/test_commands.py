"""Tests of the command line, the examples, and the code and figures in the docs."""

import json
import re
import runpy
from statistics import geometric_mean

import pytest
import torch
from guide import section
from support import ROOT, run_python

import prime_kernels
from prime_kernels import _diagnosis, nvfp4_moe

# The guide and the page on fine-tuning download a model. The tests under tests/integrations run those two
# pages, with a tiny model in its place. test_docstrings.py runs the examples of the reference.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() and page.stem not in ("finetuning", "guide", "reference")
]


def test_the_status_command():
    lines = dict(line.split(": ", 1) for line in run_python("-m", "prime_kernels").stdout.splitlines())
    assert lines["back end"] == prime_kernels.backend() and {"device", "driver"} <= set(lines)
    assert (lines["nvfp4_moe"], lines["self-test"]) == ("available", "passed")


def test_the_self_test_sees_a_wrong_result(device, monkeypatch):
    assert _diagnosis.self_test(device) == []
    gemm = nvfp4_moe.grouped_gemm
    monkeypatch.setattr(nvfp4_moe, "grouped_gemm", lambda *arguments: gemm(*arguments) * 1.02)
    assert [fault[:9] for fault in _diagnosis.self_test(device)] == ["nvfp4_moe"] * 3


def test_the_benchmark_prints_and_saves_the_same_figures(tmp_path):
    file = tmp_path / "figures.json"
    printed = run_python("-m", "prime_kernels", "bench", "--row", "nvfp4_gemm_cpu", "--json", file).stdout
    cells = json.loads(file.read_text())["cells"]
    assert [(cell["row"], cell["projection"]) for cell in cells] == [
        ("nvfp4_gemm_cpu", p) for p in ("up", "down")
    ]
    for cell in cells:
        assert cell["speedup"] == pytest.approx(cell["against_us"] / cell["ours_us"])
        assert f"{cell['ours_us']:.1f}" in printed


def test_the_benchmark_refuses_a_missing_folder_before_it_runs(tmp_path):
    result = run_python(
        "-m", "prime_kernels", "bench", "--json", tmp_path / "missing" / "figures.json", status=2
    )
    assert "there is no folder" in result.stderr


def test_the_demo():
    printed = run_python(ROOT / "examples" / "demo.py").stdout
    assert f"back end: {prime_kernels.backend()}" in printed and "torch BF16" in printed
    assert float(re.search(r"output +(\S+)", printed)[1]) == pytest.approx(0.134, rel=0.05)


@pytest.fixture
def model_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GraniteMoeConfig(
        vocab_size=384,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_local_experts=5,
        num_experts_per_tok=2,
    )
    transformers.GraniteMoeForCausalLM(config).save_pretrained(tmp_path)
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    return tmp_path


def test_the_real_model_example_reads_a_folder_and_a_text(model_folder):
    example, text = ROOT / "examples" / "real_model.py", model_folder / "text.txt"
    text.write_text("Some text of our own.\n" * 4, "utf-8-sig")
    header, _, *lines = run_python(example, model_folder, "--text", text).stdout.splitlines()
    rows = {line[:18].strip(): [float(field) for field in line[18:].split()[:6]] for line in lines}
    assert header.endswith(" 88 tokens") and len(rows) == 13
    assert all(row[0] == pytest.approx(rows["eager"][0], rel=0.02) for row in rows.values())
    assert rows["nvfp4"][3] / rows["eager"][3] == pytest.approx(4.5 / 16, rel=0.02)
    assert all(0 <= row[5] <= row[4] + 1e-4 for row in rows.values())
    text.write_text("Some text.", "utf-16")
    assert "must be UTF-8" in run_python(example, model_folder, "--text", text, status=1).stderr


def test_the_lora_example_lowers_the_loss(model_folder, tmp_path):
    pytest.importorskip("peft")
    (text := tmp_path / "text.txt").write_text("Some text of our own.\n" * 9)
    command = (
        ROOT / "examples" / "finetune_lora.py",
        model_folder,
        "--text",
        text,
        "--steps",
        "30",
        "--lr",
        "0.02",
    )
    printed = run_python(*command, "--tokens", "22", "--out", tmp_path / "adapter").stdout
    before, after = map(float, re.findall(r"\d+\.\d+", printed))
    assert after < 0.9 * before and (tmp_path / "adapter" / "adapter_model.safetensors").exists()
    assert "must have twice --tokens" in run_python(*command, status=1).stderr


def test_the_real_layer_example_reads_a_folder(model_folder):
    example = ROOT / "examples" / "real_layer.py"
    printed = run_python(example, model_folder, "--layer", "1", "--tokens", "100").stdout
    assert "5 experts, 200 routed rows" in printed
    errors = [float(error) for error in re.search(r"nvfp4, flashinfer +(.*)", printed)[1].split()]
    assert errors == pytest.approx([0.134, 0.134, 0.23, 0.134], rel=0.12)
    assert "--layer must be below 2" in run_python(example, model_folder, status=1).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    if page.stem == "transformers":
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(sample, names)
    tensors = [value for value in names.values() if isinstance(value, torch.Tensor)]
    assert tensors and all(tensor.float().isfinite().all() for tensor in tensors)


def test_the_loss_plot(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    for name, slope in (("first", 1), ("second", 2)):
        (tmp_path / f"{name}.json").write_text(json.dumps([5 - slope * step / 30 for step in range(50)]))
    run_python(ROOT / "examples" / "plot_losses.py", tmp_path / "losses.png", *tmp_path.glob("*.json"))
    assert pyplot.imread(tmp_path / "losses.png").std() > 0.05


def test_the_speed_tables_are_those_of_the_committed_figures():
    script = runpy.run_path(ROOT / "benchmarks" / "write_pages.py")
    for path in script["PAGES"]:
        page = path.read_text("utf-8")
        assert "<!-- table: " in page and script["with_tables"](page) == page


def test_the_guide_has_each_recipe_with_the_committed_speeds():
    results = ROOT / "benchmarks" / "results"
    cells = json.loads((results / "main.json").read_text())["cells"]
    in_vllm = {
        run["engine"]: run["decode_128"] for run in json.loads((results / "vllm_layer.json").read_text())
    }

    def speedups_of(row):
        return [cell["speedup"] for cell in cells if cell["row"] == row]

    table = re.findall(r"^\| `(\w+)` \| (.*) \|$", section("Choose a recipe"), re.MULTILINE)
    assert sorted(recipe for recipe, _ in table) == sorted(prime_kernels.RECIPES)
    for recipe, row in table:
        suffix = {"nvfp4": "", "nvfp4_a16": "_a16", "nvfp4_a8": "_a8"}.get(recipe, f"_{recipe}")
        speedups = (
            speedups_of(f"layer_{recipe}"),
            speedups_of(f"decode_layer{suffix}"),
            [in_vllm["bf16"] / time for engine, time in in_vllm.items() if engine == f"prime_{recipe}"],
        )
        want = [
            f"{geometric_mean(values):.2f}\N{MULTIPLICATION SIGN}" if values else "not measured"
            for values in speedups
        ]
        assert row.split(" | ")[2:5] == want, recipe


def test_the_speed_plot(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    cells = [
        {"row": row, "against": "a peer", "speedup": 2.0} for row in ("decode_gemm", "decode_gemm_humming")
    ]
    (file := tmp_path / "figures.json").write_text(
        json.dumps({"machine": {"device": "H100"}, "cells": cells})
    )
    run_python(ROOT / "examples" / "plot_speed.py", tmp_path / "speed.png", file)
    assert pyplot.imread(tmp_path / "speed.png").std() > 0.05
