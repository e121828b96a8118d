"""`python -m prime_kernels bench`, which measures our speed beside a baseline such as torch's.

A *row* is one comparison, such as our NVFP4 GEMM against torch's BF16 GEMM. A *case* holds the input tensors
for one model, part of the layer and number of tokens. A *cell* is one row measured on one case.
docs/performance.md gives the method.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from tqdm import tqdm

from .._diagnosis import describe_machine
from .._runtime.registry import backend, default_device
from ..layers.grouped_gemm import TOKEN_GROUP_ALIGNMENT
from .dense import DENSE_ROWS, Dense
from .layers import LAYER_ROWS
from .rollouts import ROLLOUT_ROWS
from .row import Row
from .rows import GEMM_ROWS, host_times
from .shapes import CPU_MODEL, DENSE_MODEL, MODELS, OTHER_MODELS, Layer, Model, Projection
from .sharing import SHARING_ROWS

ROWS = GEMM_ROWS + SHARING_ROWS + LAYER_ROWS + ROLLOUT_ROWS + DENSE_ROWS
Report = dict[str, Any]

_HEADER = "  model            part   tokens  ours, us  theirs, us  ratio  our rate"
_CELL = (
    "  {model:<17}{projection:<6}{tokens:>7}{ours_us:>10.1f}{against_us:>12.1f}"
    "{speedup:>7.2f}{rate:>10.4g} {unit}"
)


def _plan(
    rows: list[Row], models: list[Model], tokens: Collection[int] | None, device: torch.device
) -> Iterator[tuple[Model, str, torch.device, list[Row]]]:
    """Yields each case as its model, part and device, with the rows that are measured on its tensors."""
    cases = [(model, part, device) for model in models for part in ("up", "down", "layer")]
    cases = [*cases, (DENSE_MODEL, "dense", device)] if device.type == "cuda" else []
    for model, part, place in cases + [(CPU_MODEL, part, torch.device("cpu")) for part in ("up", "down")]:
        # Rows that have their own `tokens` do not pad the experts' groups, so they need separate cases.
        sizes = defaultdict(list)
        for row in rows:
            if part in row.parts and row.runs_on(place):
                for size in tokens or row.tokens or (model.tokens,):
                    sizes[size, bool(row.tokens)].append(row)
        yield from ((replace(model, tokens=size), part, place, shared) for (size, _), shared in sizes.items())


def run(
    row_names: Collection[str] | None,
    model_names: Collection[str] | None,
    tokens: Collection[int] | None = None,
    routing: str = "lognormal",
) -> Iterator[Report]:
    """Measures the named rows on the named models, and yields the report so far after each cell.

    With no names, it measures every row that can run here and is not optional, on the three main models.
    """
    device = default_device()
    models = (
        [model for model in MODELS + OTHER_MODELS if model.name in model_names] if model_names else MODELS
    )
    chosen = [row for row in ROWS if (row.name in row_names if row_names else not row.is_optional)]
    plan = list(_plan(chosen, [replace(model, routing=routing) for model in models], tokens, device))
    if not plan:
        raise ValueError(
            f"None of the chosen rows can run on the {backend(device)} back end with the packages that are "
            "installed: choose others with --row, or leave --row out."
        )
    host = host_times(device) if device.type == "cuda" and not row_names else {}
    cells: list[dict[str, Any]] = []
    report = {"machine": describe_machine(device), "cells": cells, "host_us": host}
    with tqdm(total=sum(len(rows) for *_, rows in plan), unit="cell", leave=False) as progress:
        for model, projection, place, rows in plan:
            alignment = 1 if rows[0].tokens else TOKEN_GROUP_ALIGNMENT
            case = (
                {"layer": Layer, "dense": Dense}[projection](model, place)
                if projection in ("layer", "dense")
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
                    "routing": model.routing,
                }
                cells.append(labels | asdict(timing) | {"speedup": timing.against_us / timing.ours_us})
                progress.update()
                yield report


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
