"""The plugin in vLLM's engine, compiled and in CUDA graphs. `pytest -s` prints the figures."""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import time

import pytest
import torch
from support import HELPERS

if importlib.util.find_spec("vllm") is None or not torch.cuda.is_available():
    pytest.skip("needs vLLM and a GPU", allow_module_level=True)

# Each engine's task and recipe, and its VLLM_BATCH_INVARIANT.
STOCK, LORA = ("stock", "stock", "0"), ("lora", "nvfp4_a16", "0")
STOCK_FP8 = "stock_export", "fp8_block", "0"
STOCK_EXPORTS = [
    ("stock_export", "nvfp4_a16", "0"),
    ("stock_compressed_tensors", "nvfp4_a16", "0"),
    ("stock_export", "mxfp8", "0"),
    ("stock_export", "mxfp4_a16", "0"),
    ("stock_gpt_oss", "mxfp4_a16", "0"),
]
OUR_EXPORTS = [("export", "mxfp4_a8", "0"), ("gpt_oss", "mxfp4_a16", "0")]
UPDATED = [
    ("updates", "nvfp4_a16", "0"),
    ("updates", "fp8_block", "0"),
    ("updates_from_4_bits", "nvfp4_a16", "1"),
    ("updates", "mxfp8", "1"),
    ("updates", "nvfp4", "1"),
    ("updates", "nvfp4_a8", "1"),
    ("updates", "mxfp4_a8", "1"),
]
DATA_PARALLEL = [(f"data_parallel_{library}", "nvfp4_a16", "0") for library in ("gloo", "nccl")]
STORES = []
SECONDS = int(os.environ.get("ENGINE_SECONDS", 600))


def each(*engines):
    return pytest.mark.parametrize("engine", engines, ids="-".join)


def started(engine, folder):
    """Returns the process and the folder of each of an engine's ranks."""
    settings, ranks = os.environ | {"VLLM_BATCH_INVARIANT": engine[2], "OMP_NUM_THREADS": "1"}, []
    if engine in DATA_PARALLEL:
        # This process holds the ranks' store, as torchrun does, so that no other can take its port.
        STORES.append(store := torch.distributed.TCPStore("127.0.0.1", 0, is_master=True))
        settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
        settings |= {"LOCAL_RANK": "0", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for rank in range(1 + (engine in DATA_PARALLEL)):
        (path := folder / str(rank)).mkdir()
        command = sys.executable, HELPERS / "engine.py", path, *engine[:2]
        with (path / "log").open("w") as log:
            process = subprocess.Popen(command, env=settings | {"RANK": str(rank)}, stdout=log, stderr=log)
        ranks.append((process, path))
    return ranks


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    """Starts the selected tests' engines side by side, and yields a function that gets their results."""
    items = [item for item in request.session.items if item.module is request.module]
    engines = {STOCK, *(item.callspec.params["engine"] for item in items)}
    running = {engine: started(engine, tmp_path_factory.mktemp(engine[0])) for engine in engines}
    deadline = time.monotonic() + SECONDS

    @functools.cache
    def text_of(process, path):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        if not (path / "found.json").exists():
            return json.dumps({"errors": {"no result": (path / "log").read_text()[-4000:]}})
        print(path, text := (path / "found.json").read_text())
        return text

    def results(engine):
        ranks = [json.loads(text_of(*rank)) for rank in running[engine]]
        errors = [f"{name}: {error}" for rank in ranks for name, error in rank.get("errors", {}).items()]
        assert not errors, "\n".join(errors)
        return ranks if len(ranks) > 1 else ranks[0]

    yield results
    for process, _ in (rank for ranks in running.values() for rank in ranks):
        process.kill()


@each(*UPDATED)
def test_after_each_way_of_updating_the_graphs_give_the_new_weights_results(found, engine):
    ours = found(engine)
    assert ours["graphs"] != "NONE" and ours["bits"] and not ours["moved"]
    assert len(ours["ways"]) == 7 and all(results == [True, True] for results in ours["ways"].values())
    assert ours["mismatch_after_reload"] < ours["mismatch_to_old_weights"] / 4
    assert "must get all of its experts" in ours["refusal"] and ours["old_weights_after_refusal"]
    assert ours["same_after_sleep"]


@each(*UPDATED[2:])
def test_a_sequence_does_not_depend_on_its_batch(found, engine):
    assert found(engine)["same_in_any_batch"]


@each(UPDATED[0])
def test_nvfp4_a16_on_both_sides_is_as_close_as_bf16(found, engine):
    stock, ours = found(STOCK), found(engine)
    assert 0 < ours["mismatch"] <= 1.5 * stock["mismatch"] < ours["mismatch_to_bf16"]
    assert ours["mismatch_after_reload"] < 2 * ours["mismatch"]


@each(STOCK_FP8)
def test_vllms_own_fp8_sampler_is_closer_to_our_fp8_trainer_than_to_bf16(found, engine):
    theirs = found(engine)
    assert theirs["method"] == "Fp8MoEMethod" and 0 < theirs["mismatch"] < theirs["mismatch_to_bf16"]


@each(*STOCK_EXPORTS)
def test_vllms_own_kernels_sample_from_the_values_of_our_export(found, engine):
    """If vLLM misread a scale, its samples would be about equally far from both sets of weights."""
    theirs = found(engine)
    assert "Prime" not in theirs["method"] and "Unquantized" not in theirs["method"]
    assert 0 < theirs["mismatch_to_values"] < theirs["mismatch_to_bf16"] / (1.5 if "mxfp8" in engine else 4)


@each(*OUR_EXPORTS)
def test_our_kernels_sample_from_an_export_in_mxfp4(found, engine):
    ours = found(engine)
    assert ours["bits"] and 0 < ours["mismatch"] < ours["mismatch_to_bf16"] / 3


@each(LORA)
def test_several_adapters_and_none_in_the_same_graphs(found, engine):
    ours = found(engine)
    assert ours["graphs"] != "NONE" and ours["bits"] and ours["same_without_adapter"]
    assert ours["replaced_in_place"] and ours["replaced_by_id"] and ours["same_after_sleep"]
    for adapter, row in enumerate(ours["mismatch"]):
        assert 0 < row.pop(adapter) < min(3 * found(STOCK)["mismatch"], min(row) / 3)


@each(*DATA_PARALLEL)
def test_two_data_parallel_engines_share_their_experts(found, engine):
    for rank in found(engine):
        (first, first_to_second), (second_to_first, second) = rank["mismatch"]
        assert rank["experts"] == 16 and (rank["graphs"] != "NONE") == engine[0].endswith("nccl")
        assert (
            0
            < max(first, second)
            < min(3 * found(STOCK)["mismatch"], first_to_second / 4, second_to_first / 4)
        )
