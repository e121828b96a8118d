"""`python -m prime_kernels bench`: our speed beside torch's. docs/performance.md gives the method."""

import statistics
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import torch
from tqdm import tqdm

from .._diagnosis import describe_machine
from .._grouped import TOKEN_GROUP_ALIGNMENT
from .._registry import backend, default_device
from .layers import LAYER_ROWS
from .rollouts import ROLLOUT_ROWS, TOKENS
from .rows import GEMM_ROWS, host_times
from .shapes import CPU_MODEL, MODELS, Layer, Projection

ROWS = GEMM_ROWS + LAYER_ROWS + ROLLOUT_ROWS
Report = dict[str, Any]

_HEADER = "  model            part   tokens  ours, us  theirs, us  ratio  our rate"
_CELL = (
    "  {model:<17}{projection:<6}{tokens:>7}{ours_us:>10.1f}{against_us:>12.1f}"
    "{speedup:>7.2f}{rate:>10.4g} {unit}"
)


def run(row_names: Collection[str] | None, model_names: Collection[str] | None) -> Report:
    """Measures the named rows on the named models, or all that this machine can run."""
    device = default_device()
    models = [model for model in MODELS if not model_names or model.name in model_names]
    chosen = [row for row in ROWS if not row_names or row.name in row_names]
    plan = [
        (replace(model, tokens=tokens), projection, place, rows)
        for place, place_models in ((device, models), (torch.device("cpu"), [CPU_MODEL]))[
            device.type == "cpu" :
        ]
        for model in place_models
        for projection in ("up", "down", "layer")
        for tokens in dict.fromkeys((model.tokens, *TOKENS))
        if (rows := [row for row in chosen if row.covers(place, projection, tokens, model)])
    ]
    if not plan:
        raise ValueError(
            f"None of the chosen rows runs on the {backend(device)} back end with what is installed."
        )
    host = host_times(device) if device.type == "cuda" else {}
    cells = []
    with tqdm(total=sum(len(rows) for *_, rows in plan), unit="cell", leave=False) as progress:
        for model, projection, place, rows in plan:
            alignment = 1 if rows[0].tokens else TOKEN_GROUP_ALIGNMENT
            case = (
                Layer(model, place)
                if projection == "layer"
                else Projection(model, projection, place, alignment)
            )
            for row in rows:
                progress.set_description(f"{row.name} {model.name} {projection}")
                timing = row.measure(case)
                labels = {
                    "row": row.name,
                    "against": row.against,
                    "model": model.name,
                    "projection": projection,
                    "tokens": model.tokens,
                }
                cells.append(labels | asdict(timing) | {"speedup": timing.against_us / timing.ours_us})
                progress.update()
    return {"machine": describe_machine(device), "cells": cells, "host_us": host}


def format_report(report: Report) -> str:
    lines = [f"{name}: {value}" for name, value in report["machine"].items()]
    for row in ROWS:
        if cells := [cell for cell in report["cells"] if cell["row"] == row.name]:
            mean = statistics.geometric_mean(cell["speedup"] for cell in cells)
            lines.append(f"\n{row.name}: {mean:.2f} times the speed of {row.against}")
            lines.append(_HEADER)
            for cell in cells:
                lines.append(_CELL.format(**cell))
                lines += [f"{us:>42.1f}  {kernel}" for kernel, us in (cell["kernels_us"] or {}).items()]
    if report["host_us"]:
        lines.append("\nhost time for a call, us")
        lines += [f"  {name:<44}{us:>7.1f}" for name, us in report["host_us"].items()]
    return "\n".join(lines)
