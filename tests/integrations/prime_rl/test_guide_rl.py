"""The guide's commands for Prime-RL, around the launcher's stand-in for it. `uv` itself is not run."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from guide import blocks, commands, run_our_command
from support import HELPERS, relative_error
from test_launcher import FILES
from trainer import Older

from prime_kernels import _launch, model_recipe, quantize_experts

HEADING = "RL with Prime-RL"
# Stands in for Prime-RL's `rl`. It makes the sampler's arguments, and fits the trainer's layers to a target.
RL = """
import sys, torch, trainer, prime_rl.inference
from prime_rl.trainer.model import setup_model
assert sys.argv[1:] == ["@", "rl.toml"]
model, losses = setup_model(), []
x, target = torch.randn(2, 32, trainer.DIM).bfloat16()
for _ in range(10):
    (loss := (model(x) - target).float().square().sum(1).mean()).backward()
    losses.append(loss.item())
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data -= 0.003 * weight.grad.sign()
    model.zero_grad()
torch.save((losses, model.state_dict(), x, [layer(x).detach() for layer in model]), "trained.pt")
"""
RUNS = [
    words[2:]
    for language, text in blocks(HEADING)
    for words in commands(text if language == "sh" else "")
    if words[:2] == ["uv", "run"]
]


@pytest.fixture
def prime_rl(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (file := tmp_path / "prime_rl" / name).parent.mkdir(parents=True, exist_ok=True)
        # A published model has no `prime_options`.
        file.write_text(text.replace("prime_options=", "unread="))
    (program := tmp_path / "rl").write_text(f"#!{sys.executable}{RL}")
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{HELPERS}", prepend=os.pathsep)


def test_the_check_of_the_install_passes(capsys):
    status, *launches = RUNS
    assert len(launches) == 2 and commands(blocks("Install")[0][1])[-1] == status
    run_our_command(status)
    assert capsys.readouterr().out.endswith("self-test: passed\n")


def test_the_trainer_learns_under_the_recipe_that_the_sampler_gets(prime_rl, capfd):
    run_our_command(RUNS[1])
    logged = capfd.readouterr().out.splitlines()
    assert sorted(logged) == sorted(dict(blocks(HEADING))["text"].splitlines())
    assert json.loads(Path("arguments.json").read_text())["quantization"] == "prime_nvfp4_a16"
    losses, state, x, outputs = torch.load("trained.pt")
    assert losses[-1] < losses[0] / 2

    # The stand-in's own forward is plain torch. It agrees with the trainer only once it has the weights
    # that the sampler would hold.
    (model := torch.nn.Sequential(Older.MoE(), Older.MoE()).bfloat16()).load_state_dict(state)
    for layer, output in zip(model, outputs, strict=True):
        experts, unquantized = layer.experts, layer(x)
        gate_up, experts.w2.data = (
            quantize_experts(weight.detach(), "nvfp4_a16").dequantize()
            for weight in (torch.cat([experts.w1, experts.w3], 1), experts.w2)
        )
        experts.w1.data, experts.w3.data = gate_up.chunk(2, 1)
        assert relative_error(output, layer(x)) < 0.01 < 0.05 < relative_error(output, unquantized)


def test_the_json_recipe_keeps_one_layer_in_bf16():
    """A launch takes ten seconds, and test_launcher.py follows JSON into both processes. This stops short."""
    with patch.object(_launch, "run", side_effect=SystemExit(0)) as launch:
        run_our_command(RUNS[2])
    command, options = launch.call_args.args
    recipes = model_recipe(json.loads(options))
    assert command == ["rl", "@", "rl.toml"]
    assert [recipes.of_layer(f"layers.{n}").name for n in range(3)] == ["nvfp4_a16", "bf16", "nvfp4_a16"]
