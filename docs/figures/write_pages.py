"""Writes the speed tables and the chart from the benchmark's JSON files in this folder.

A table goes between the lines `<!-- table: NAME -->` and `<!-- end -->` of a page.
"""

import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
ROOT = FOLDER.parent.parent
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
# The three models that every mean is over.
MAIN = FOLDER / "main.json"

Cells = list[dict[str, Any]]
# A heading, and the text for one row's cells.
Column = tuple[str, Callable[[Cells], str]]


def mean(cells: Cells) -> str:
    return f"{statistics.geometric_mean(cell['speedup'] for cell in cells):.2f}"


def extremes(cells: Cells, key: str, style: str) -> str:
    values = [cell[key] for cell in cells]
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


def where(key: str, value: object, heading: str, text: Callable[[Cells], str] = mean) -> Column:
    return heading, lambda cells: text([cell for cell in cells if cell[key] == value])


def with_time(cells: Cells) -> str:
    return f"{mean(cells)} ({cells[0]['ours_us'] / 1e3:.1f} ms)"


AGAINST: Column = "against", lambda cells: cells[0]["against"]
MEAN: Column = "mean", lambda cells: f"**{mean(cells)}**"
RANGE: Column = "by cell", lambda cells: extremes(cells, "speedup", ".2f")
RATE: Column = "our rate", lambda cells: f"{extremes(cells, 'rate', '.0f')} {cells[0]['unit']}"
TIME: Column = "ours, µs", lambda cells: extremes(cells, "ours_us", ".0f")
MODELS = {"qwen3": "Qwen3", "dsv3_ep8": "DeepSeek", "glm45_air": "GLM"}
OTHER_MODELS = "gpt_oss", "mixtral", "granite", "many_small"

STEPS = {
    "layer_bf16": 'training step, `"bf16"`',
    "layer_mxfp8": 'training step, `"mxfp8"`',
    "layer_nvfp4": 'training step, `"nvfp4"`',
}
ROLLOUTS = {"decode_layer": 'rollout layer, `"nvfp4"`', "decode_gemm": "rollout GEMM, NVFP4 weights"}
PEERS = {
    "decode_gemm_humming": "rollout GEMM, NVFP4 weights",
    "mxfp8_gemm_deepgemm": "training GEMM, MXFP8",
}
KERNELS = {
    "nvfp4_gemm": "the NVFP4 GEMM op",
    "nvfp4_forward": "`nvfp4_moe.grouped_gemm`, with both quantizers",
    "mxfp8_gemm": "the MXFP8 GEMM op",
    "mxfp8_gemm_exact": "the same with `exact=True`",
    "mxfp8_forward": "`mxfp8_moe.grouped_gemm`, with both quantizers",
    "mxfp8_cached": "the same on weights that were quantized before",
    "nvfp4_portable": "the NVFP4 GEMM op on the `sm80` back end",
    "mxfp8_portable": "the MXFP8 GEMM op on the `sm80` back end",
    "nvfp4_quantize": "quantizing activations to NVFP4",
    "nvfp4_quantize_46": "the same with 4over6",
    "nvfp4_quantize_weights": "quantizing weights to NVFP4",
    "mxfp8_quantize": "`mxfp8_moe.quantize_rows`",
}
DENSE = {
    **{f"linear_{name}": f'`linear`, `"{name}"`, 8192 rows' for name in ("nvfp4", "nvfp4_a16", "mxfp8")},
    "linear_decode_nvfp4_a16": '`linear`, `"nvfp4_a16"`, 1 and 8 rows',
    "linear_nvfp4_gelu_quantize": "`linear` with a bias, GELU and a quantized output",
    "linear_split": "`batch_invariant=False`, K = 32768, 1 to 512 rows",
    "rmsnorm_nvfp4": "`rmsnorm_quantize`",
    "fp8_matmul_bf16": "`fp8.matmul`, 8192 rows",
}
OPTIMIZER = {
    "adamw_fp32_torch": "`AdamW` in FP32",
    "adamw_bf16_torch": "`AdamW` in BF16",
    "adamw_bf16_mxfp8": "the same, writing an MXFP8 copy",
    "adamw_stochastic_bf16": "`stochastic_rounding=True`, with BF16 moments",
    "adamw_stochastic_fp32": "the same with FP32 moments",
}
CPU = {"nvfp4_forward_cpu": "`nvfp4_moe.grouped_gemm`", "mxfp8_forward_cpu": "`mxfp8_moe.grouped_gemm`"}


def markdown(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(line)} |\n" for line in (headings, *lines))
    return first + "|---" * len(headings) + "|\n" + "".join(others)


def table(cells: Cells, rows: dict[str, str], *columns: Column, names_rows: bool = True) -> str:
    lines = []
    for row, label in rows.items():
        if not (own := [cell for cell in cells if cell["row"] == row]):
            sys.exit(f"The files in {FOLDER} have no figures for the row {row}.")
        lines.append([label, *(text(own) for _, text in columns), *[f"`{row}`"] * names_rows])
    return markdown(["ours", *(heading for heading, _ in columns), *["`--row`"] * names_rows], lines)


def tables() -> dict[str, str]:
    files = MAIN, FOLDER / "other_models.json", FOLDER / "optimizer.json"
    main, other, optimizer = (json.loads(file.read_bytes()) for file in files)
    cells = main["cells"]
    peak = where("model", "qwen3", "Qwen3's peak", lambda cells: f"{cells[0]['peak_bytes'] / 2**30:.1f} GiB")
    training = STEPS | {"layer_bf16_forward": 'forward alone, `"bf16"`'}
    rollouts = {f"decode_layer_{name}": f'rollout layer, `"{name}"`' for name in ("bf16", "mxfp8")} | ROLLOUTS
    by_tokens = [where("tokens", count, f"T = {count}") for count in (1, 16, 128, 512)]
    by_model = [where("model", model, f"`{model}`") for model in OTHER_MODELS]
    return {
        "machine": markdown(list(main["machine"]), [list(main["machine"].values())]),
        "headline": table(cells, STEPS | ROLLOUTS, AGAINST, MEAN, names_rows=False),
        "training": table(
            cells, training, MEAN, *(where("model", *model, with_time) for model in MODELS.items()), peak
        ),
        "rollouts": table(cells, rollouts, MEAN, *by_tokens),
        "peers": table(cells, PEERS, AGAINST, MEAN, RANGE),
        "other_models": table(other["cells"], STEPS | ROLLOUTS, *by_model),
        "kernels": table(cells, KERNELS, AGAINST, MEAN, RATE),
        "dense": table(cells, DENSE, AGAINST, MEAN, TIME),
        "optimizer": f"On an {optimizer['machine']['device']}:\n\n"
        + table(optimizer["cells"], OPTIMIZER, AGAINST, MEAN, TIME),
        "host": markdown(["call", "µs"], [[name, f"{us:.0f}"] for name, us in main["host_us"].items()]),
        "cpu": table(cells, CPU, AGAINST, MEAN),
    }


def with_tables(page: str) -> str:
    made = tables()
    pattern = r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n{made[found[2]]}\n{found[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
    plot = ROOT / "examples" / "plot_speed.py", ROOT / "docs" / "images" / "speed.png", MAIN
    subprocess.run([sys.executable, *plot], check=True)
