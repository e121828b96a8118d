"""`prime-kernels run`, around a stand-in that has the modules of Prime-RL which the launcher changes."""

import importlib
import json
import os
import pty
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import HELPERS, ROOT, assert_same_bits, run_python
from trainer import DIM, Older

from prime_kernels import Recipe, _launch, model_recipe
from prime_kernels.__main__ import main
from prime_kernels._launch import hosts
from prime_kernels.prime_rl import apply

FILES = {
    "utils/logger.py": """
import types
get_logger = lambda: types.SimpleNamespace(info=print)
""",
    "trainer/model.py": """
import types, torch, trainer
def setup_fsdp(model, config, parallel_dims): pass
def setup_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(trainer.Older.MoE(), trainer.Older.MoE()).bfloat16()
    model.config = types.SimpleNamespace(prime_options={"scale_search": True, "layers": {"1": "mxfp8"}})
    setup_fsdp(model, None, None)
    return model
""",
    "trainer/train.py": """
import torch, trainer
from prime_rl.trainer.model import setup_model
torch.save(setup_model()(torch.randn(9, trainer.DIM).bfloat16()).detach(), "out.pt")
""",
    "configs/inference.py": """
import argparse
class InferenceConfig:
    def to_namespace(self): return argparse.Namespace(hf_overrides={"head_dtype": "float32"})
""",
    "inference.py": """
import json
from prime_rl.configs.inference import InferenceConfig
with open("arguments.json", "w") as file: json.dump(vars(InferenceConfig().to_namespace()), file)
""",
    "rl.py": """
import subprocess, sys
for name in sys.argv[1:]: subprocess.run([sys.executable, "-m", "prime_rl." + name], check=True)
""",
}
LAUNCH = "-m", "prime_kernels", "run"
FOLDER = Path(_launch.__file__).parent


@pytest.fixture
def prime_rl(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (file := tmp_path / "prime_rl" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{HELPERS}")
    monkeypatch.setenv("PYTHONPATH", str(FOLDER.parents[1]), prepend=os.pathsep)
    return tmp_path


def supervised(code, recipe=""):
    """Returns a command that starts the launcher at its supervisor, which saves the import of torch."""
    return [sys.executable, FOLDER / "supervisor.py", FOLDER / "startup", recipe, sys.executable, "-c", code]


def trained_under(*recipes):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Older.MoE(), Older.MoE()).bfloat16()
    for layer, recipe in zip(model, recipes, strict=True):
        apply(layer, recipe)
    return model(torch.randn(9, DIM).bfloat16()).detach()


def test_json_is_the_whole_recipe_of_the_trainer_and_of_the_sampler(prime_rl):
    options = {"recipe": "nvfp4", "four_over_six": True, "layers": {"0": "bf16"}}
    command = sys.executable, "-m", "prime_rl.rl", "trainer.train", "inference"
    lines = run_python(*LAUNCH, "--recipe", json.dumps(options), "--", *command).stdout.splitlines()
    assert [line.partition("'s experts")[0] for line in lines] == [
        f"prime-kernels: the {name}" for name in ("trainer", "sampler")
    ]
    assert_same_bits(torch.load("out.pt"), trained_under("bf16", Recipe("nvfp4", four_over_six=True)))
    arguments = json.loads(Path("arguments.json").read_text())
    overrides = arguments["hf_overrides"]
    assert (arguments["quantization"], overrides["head_dtype"]) == ("prime_nvfp4", "float32")
    assert model_recipe(overrides["prime_options"]) == model_recipe(options)


def test_a_recipe_name_keeps_the_models_options_in_the_trainer_and_the_sampler(prime_rl):
    subprocess.run(supervised("import prime_rl.trainer.train, prime_rl.inference", "nvfp4_a16"), check=True)
    assert_same_bits(torch.load("out.pt"), trained_under(Recipe("nvfp4_a16", scale_search=True), "mxfp8"))
    arguments = json.loads(Path("arguments.json").read_text())
    assert arguments == {"quantization": "prime_nvfp4_a16", "hf_overrides": {"head_dtype": "float32"}}


def test_with_no_recipe_nothing_is_imported_and_another_sitecustomize_still_runs(prime_rl):
    (prime_rl / "sitecustomize.py").write_text("mark = 7")
    code = "import sys, sitecustomize, prime_rl.inference; print(sitecustomize.mark, 'torch' in sys.modules)"
    assert subprocess.check_output(supervised(code), text=True) == "7 False\n"
    assert "quantization" not in json.loads(Path("arguments.json").read_text())


def test_transformers_learns_our_names_also_from_inside_pefts_import():
    pytest.importorskip("peft")
    code = """
import sys, peft, transformers
config = transformers.Qwen3MoeConfig(vocab_size=8, hidden_size=32, num_hidden_layers=1, num_experts=8)
transformers.AutoModelForCausalLM.from_config(config, experts_implementation="prime_nvfp4")
print("prime_kernels.transformers._peft" in sys.modules)
"""
    assert subprocess.check_output(supervised(code), text=True) == "True\n"


def test_the_sampler_refuses_a_second_recipe_and_an_unknown_version():
    for given, message in (
        ({"quantization": "fp8"}, "vllm.quantization must be unset under --recipe, but is 'fp8'"),
        ({"hf_overrides": {"prime_options": {}}}, "vllm.hf_overrides must have no prime_options"),
    ):
        config = type("InferenceConfig", (), {"to_namespace": lambda _, given=given: Namespace(**given)})
        hosts.on_sampler(SimpleNamespace(InferenceConfig=config))
        with pytest.raises(ValueError, match=message):
            config().to_namespace()
    with pytest.raises(RuntimeError, match="whose json has no setup_fsdp"):
        hosts.on_trainer(json)


@pytest.mark.parametrize(
    ("code", "recipe", "status"),
    [
        ("", "", 0),
        ("exit(7)", "", 7),
        ("import os; os.kill(os.getpid(), 9)", "", -9),
        ("", "nvfp4", 1),
        ("exit(7)", "nvfp4", 7),
    ],
)
def test_the_launcher_exits_as_the_command_did_unless_nothing_took_the_recipe(code, recipe, status):
    result = subprocess.run(supervised(code, recipe), capture_output=True, text=True)
    assert (result.returncode, "nothing took the recipe" in result.stderr) == (status, bool(recipe))
    assert ("leave --recipe out" in result.stderr) == (bool(recipe) and not code)


def test_a_missing_command_exits_with_127():
    result = subprocess.run([*supervised("")[:4], "no-such-program"], capture_output=True, text=True)
    assert result.returncode == 127 and "cannot run no-such-program" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("handler", ["lambda *_: exit(5)", "signal.SIG_DFL"])
def test_a_signal_reaches_the_command(number, handler):
    code = f"import signal, time; signal.signal({number:d}, {handler}); print(flush=True); time.sleep(60)"
    with subprocess.Popen(supervised(code), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == (5 if "exit" in handler else -number)


def test_ctrl_c_in_a_terminal_arrives_once():
    code = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, {2})
print(flush=True)
first = signal.sigtimedwait({2}, 30)
exit(3 if first.si_pid == 0 and signal.sigtimedwait({2}, 0.3) is None else 4)
"""
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--wait", "--ctty", *supervised(code)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        os.write(keyboard, b"\x03")
        assert process.wait(30) == 3
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "fp4", "--", "rl"], "recipe must be one of 'bf16'"),
        (["--recipe", "{nvfp4}", "--", "rl"], "{nvfp4} is not JSON"),
        (["--recipe", '{"exact": true}', "--", "rl"], 'must have the key "recipe"'),
        (["--recipe", '{"recipe": "nvfp4", "fast": true}', "--", "rl"], "also takes layers, but got fast"),
        (["--recipe", "nvfp4", "--"], "run needs a command"),
    ],
)
def test_wrong_arguments_start_nothing(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["prime-kernels", "run", *arguments])
    monkeypatch.delattr(_launch, "run")
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def test_the_console_script_is_the_command_line():
    scripts = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"][
        "scripts"
    ]
    module, name = scripts["prime-kernels"].split(":")
    assert getattr(importlib.import_module(module), name) is main
