"""Plots the loss curves that `train_moe.py --losses` wrote, and their differences from the first curve.

Each curve is labelled with its file's name. The script needs matplotlib: `pip install matplotlib`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib import pyplot

# The curves are smoothed by a moving average over this many steps.
WINDOW = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="the image file to write")
    parser.add_argument("losses", type=Path, nargs="+", help="JSON files of losses, with the baseline first")
    arguments = parser.parse_args()
    curves = {
        file.stem: np.convolve(json.loads(file.read_bytes()), np.ones(WINDOW) / WINDOW, "valid")
        for file in arguments.losses
    }
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    first = arguments.losses[0].stem
    for name, curve in curves.items():
        steps = np.arange(len(curve)) + WINDOW
        left.plot(steps, curve, label=name, linewidth=1)
        right.plot(steps, curve - curves[first], linewidth=1)
    left.set(xlabel="step", ylabel=f"nats a byte, mean of {WINDOW} steps")
    right.set(xlabel="step", ylabel=f"above {first}")
    left.legend()
    figure.savefig(arguments.image, dpi=90)


if __name__ == "__main__":
    main()
