"""Prints the device, the back end and each kernel's status, and runs a self-test."""

import argparse
import json
import sys
from pathlib import Path

import torch

from . import _bench, _native
from ._bench.shapes import MODELS, OTHER_MODELS, ROUTINGS
from ._diagnosis import describe_machine, self_test
from ._runtime.registry import KERNELS, default_device, is_available, is_built, status, unavailable_reason
from .recipe import ARITHMETICS


def report_status() -> int:
    device = default_device()
    for name, value in (describe_machine(device) | status(device)).items():
        print(f"{name}: {value}")
    if device.type == "cpu" and _native.driver_cuda_version():
        print(f"GPU: {unavailable_reason(next(filter(is_built, KERNELS)), 'cuda')}")
    if not all(is_available(kernel, device) for kernel in filter(is_built, KERNELS)):
        return 1
    faults = self_test(device)
    print(f"self-test: FAILED: {'; '.join(faults)}" if faults else "self-test: passed")
    return 1 if faults else 0


def benchmark(arguments: argparse.Namespace) -> int:
    for report in _bench.run(arguments.row, arguments.model, arguments.tokens, arguments.routing):
        # An interrupted run keeps what it has measured.
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(_bench.format_report(report))
    return 0


def quantize(arguments: argparse.Namespace) -> int:
    names = "four_over_six", "arithmetic", "scale_search", "max_shard_size"
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    try:
        from .transformers import quantize_model

        print(quantize_model(arguments.model, arguments.out, **options))
    except ModuleNotFoundError as error:
        sys.exit(f'{error}: pip install "prime-kernels[transformers]"')
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(str(error))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m prime_kernels", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    command = commands.add_parser("quantize", help="write a model of transformers with its experts in NVFP4")
    command.add_argument("model", metavar="MODEL", help="a name on the model hub, or a folder")
    command.add_argument("out", metavar="OUT", help="a new or empty folder")
    options = command.add_argument_group(
        "quantizer", "With none of these, the model's prime_options apply, or else --scale-search."
    )
    options.add_argument("--scale-search", action=argparse.BooleanOptionalAction)
    options.add_argument("--four-over-six", action="store_true", default=None)
    options.add_argument("--arithmetic", choices=ARITHMETICS)
    command.add_argument("--max-shard-size", default="5GB", metavar="SIZE", help="default: %(default)s")
    bench = commands.add_parser("bench", help="measure our speed beside torch's")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    bench.add_argument(
        "--row", nargs="+", choices=[row.name for row in _bench.ROWS], metavar="ROW", help="%(choices)s"
    )
    bench.add_argument(
        "--model", nargs="+", choices=[model.name for model in MODELS + OTHER_MODELS], help="for the GPU rows"
    )
    bench.add_argument("--tokens", nargs="+", type=int, metavar="T", help="in place of each row's own sizes")
    bench.add_argument("--routing", choices=ROUTINGS, default="lognormal", help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.command is None:
        return report_status()
    if arguments.command == "quantize":
        return quantize(arguments)
    if arguments.json and not arguments.json.parent.is_dir():
        bench.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.tokens and min(arguments.tokens) < 1:
        bench.error("--tokens: each must be positive")
    try:
        return benchmark(arguments)
    except torch.OutOfMemoryError:
        sys.exit("The GPU ran out of memory: free it, or choose the smallest shapes with --model qwen3.")
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
