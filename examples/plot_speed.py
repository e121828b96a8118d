"""Plots the results that `python -m prime_kernels bench --json` wrote, as speed-ups over torch in BF16.

Each of our bars stands beside that of the fastest other library that was timed, or of torch. The script needs
matplotlib: `pip install matplotlib`.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

# The benchmark rows to plot. Each has a label, and a list of the rows that time the same work against another
# library.
ROWS = {
    "decode_layer": ("rollout layer, NVFP4", []),
    "decode_gemm": ("rollout GEMM, NVFP4", ["decode_gemm_humming"]),
    "layer_bf16": ("training layer, BF16", ["layer_bf16_sonic"]),
    "layer_mxfp8": ("training layer, MXFP8", []),
    "layer_nvfp4": ("training layer, NVFP4", []),
    "mxfp8_gemm": ("training GEMM, MXFP8", ["mxfp8_gemm_deepgemm"]),
    "nvfp4_gemm": ("training GEMM, NVFP4", []),
}
BAR = 0.38


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="the image file to write")
    parser.add_argument("figures", type=Path, nargs="+", help="the JSON files that the benchmark wrote")
    arguments = parser.parse_args()
    reports, cells = [json.loads(file.read_bytes()) for file in arguments.figures], defaultdict(list)
    for cell in (cell for report in reports for cell in report["cells"]):
        cells[cell["row"]].append(cell)
    speedups = {
        row: statistics.geometric_mean(cell["speedup"] for cell in group) for row, group in cells.items()
    }
    if not (rows := [row for row in ROWS if row in speedups]):
        parser.error(f"the figures hold none of the rows {', '.join(ROWS)}")

    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.45 * len(rows)), layout="constrained")
    for place, row in enumerate(rows):
        peers = [
            (cells[peer][0]["against"], speedups[row] / speedups[peer])
            for peer in ROWS[row][1]
            if peer in speedups
        ]
        name, speed = max([("torch", 1.0), *peers], key=lambda peer: peer[1])
        for offset, label, value, color in ((-1, "ours", speedups[row], "C0"), (1, name, speed, "silver")):
            bar = axes.barh(place + offset * BAR / 2, value, BAR, color=color)
            axes.bar_label(bar, [f"{value:.2f}  {label}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [ROWS[row][0] for row in rows])
    axes.set_xlabel(
        f"times the speed of torch in BF16, on an {reports[0]['machine']['device'].partition(' (')[0]}"
    )
    axes.invert_yaxis()
    axes.margins(x=0.18)
    figure.savefig(arguments.image, dpi=100)


if __name__ == "__main__":
    main()
