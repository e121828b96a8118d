"""The plugin in vLLM's engine, compiled and in CUDA graphs. `pytest -s` prints the figures."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import HELPERS

if importlib.util.find_spec("vllm") is None or not torch.cuda.is_available():
    pytest.skip("needs vLLM and a GPU", allow_module_level=True)

# Each engine's recipe, and its VLLM_BATCH_INVARIANT.
ENGINES = ("stock", "0"), ("nvfp4_a16", "0"), ("nvfp4_a16", "1"), ("mxfp8", "1"), ("nvfp4", "1")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    def run(engine, folder):
        command = sys.executable, HELPERS / "engine.py", folder, engine[0]
        settings = os.environ | {"VLLM_BATCH_INVARIANT": engine[1]}
        result = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
        print(*engine, text := (folder / "found.json").read_text())
        return json.loads(text)

    folders = [tmp_path_factory.mktemp("model") for _ in ENGINES]
    with ThreadPoolExecutor(len(ENGINES)) as pool:
        return dict(zip(ENGINES, pool.map(run, ENGINES, folders), strict=True))


@pytest.mark.parametrize("engine", ENGINES[1:], ids=str)
def test_after_a_reload_the_graphs_give_the_new_weights_results(found, engine):
    own = found[engine]
    assert own["graphs"] != "NONE" and not own["moved"]
    assert own["bits"] and own["bits_after_reload"] and own["restored"]
    assert own["mismatch_after_reload"] < min(2 * own["mismatch"], own["mismatch_to_old_weights"] / 4)


@pytest.mark.parametrize("engine", ENGINES[2:], ids=str)
def test_a_sequence_does_not_depend_on_its_batch(found, engine):
    assert found[engine]["same_in_any_batch"]


def test_nvfp4_a16_on_both_sides_is_as_close_as_bf16(found):
    stock, ours = (found[engine] for engine in ENGINES[:2])
    assert 0 < ours["mismatch"] <= 1.5 * stock["mismatch"] < ours["mismatch_to_bf16"]
