"""Times one layer's experts in vLLM's engine, in µs, from the router's top-k to the next norm.

    python vllm_layer.py bf16 fp8 prime_nvfp4_a16 prime_nvfp4_a8 prime_mxfp4_a8 prime_mxfp8 prime_bf16

The engines' names are those of vllm_speed.py, and so is the model, which here has four layers. Each engine
profiles a few steps at each batch size, and prints the median times as one JSON object. `--kernels` also
lists the kernels of one layer, each with its start and its duration in µs.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from vllm_speed import generate, side_by_side, start_engine

Event = dict[str, Any]
BATCHES, LAYERS = (1, 16, 128, 512), 4
# Each case is the number of sequences, the tokens in each prompt, and the tokens to generate. Prefill is left
# out: it runs outside CUDA graphs, so under the profiler its kernels may wait for the host.
CASES = {f"decode_{batch}": (batch, 8, 6) for batch in BATCHES}


def last_layers(events: list[Event]) -> list[list[Event]]:
    """Returns the kernels from a top-k to the next norm, for each layer of the last two steps."""
    kernels = sorted(
        (event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"]
    )
    layers, names = [], [kernel["name"].lower() for kernel in kernels]
    attention = [
        index for index, name in enumerate(names) if "flashattnfwd" in name and "combine" not in name
    ]
    for start in attention:
        first = next(index for index in range(start, len(names)) if "topk" in names[index])
        norm = next(index for index in range(first, len(names)) if re.search("rms_norm|rsqrt", names[index]))
        layers.append(kernels[first : norm + 1])
    return layers[-2 * LAYERS :]


def duration(layer: list[Event]) -> float:
    """Returns the µs from the start of the top-k to the start of the norm."""
    return float(layer[-1]["ts"] - layer[0]["ts"])


def measure(name: str, lists_kernels: bool, all_started: Any, turn: Any) -> None:
    try:
        import torch

        engine = start_engine(name, LAYERS, BATCHES)
        for case in CASES.values():
            generate(engine, *case)
    finally:
        all_started.wait()
    with turn:
        row: dict[str, Any] = {"engine": name, "device": torch.cuda.get_device_name()}
        for label, case in CASES.items():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                generate(engine, *case)
            profile.export_chrome_trace(str(trace := Path(tempfile.mkdtemp(), "trace.json")))
            layers = sorted(last_layers(json.loads(trace.read_text())["traceEvents"]), key=duration)
            row[label] = round(statistics.median(map(duration, layers)), 1)
            if lists_kernels:
                middle = layers[len(layers) // 2]
                row[f"{label}_kernels"] = [
                    [kernel["name"][:100], round(kernel["ts"] - middle[0]["ts"], 1), round(kernel["dur"], 1)]
                    for kernel in middle
                ]
        print(json.dumps(row), flush=True)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--kernels", action="store_true")
    cli = parser.parse_args()
    side_by_side(measure, cli.names, cli.kernels)
