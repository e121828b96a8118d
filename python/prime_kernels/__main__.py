"""The command line of prime-kernels. With no command, it prints each kernel's status and runs a self-test."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from . import _bench, _launch, _native
from ._bench.shapes import MODELS, OTHER_MODELS, ROUTINGS
from ._diagnosis import describe_machine, self_test
from ._runtime.registry import KERNELS, default_device, is_available, is_built, status, unavailable_reason
from .checkpoint import CONVENTIONS
from .recipe import ARITHMETICS, RECIPES

_LAYERS = '{"0": "bf16", "40-47": "mxfp8"}'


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
        # Write after each measurement, so that an interrupted run keeps what it has measured.
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(_bench.format_report(report))
    return 0


def quantize(arguments: argparse.Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if value is not None}
    del options["command"]
    try:
        from .transformers import quantize_model

        print(quantize_model(options.pop("model"), **options))
    except ModuleNotFoundError as error:
        sys.exit(
            f"{error}. quantize needs transformers, and --adapter needs PEFT: "
            'pip install "transformers>=5.6" peft'
        )
    except KeyboardInterrupt:
        return 130
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(str(error))
    return 0


def _layers(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be JSON such as '{_LAYERS}', but got {text}") from None


def _add_quantize(commands: Any) -> None:
    command = commands.add_parser("quantize", help="copy a BF16 or FP8 model with its experts quantized")
    command.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    command.add_argument("out", metavar="OUT", help="a new or empty folder")
    command.add_argument("--revision", help="a branch, tag or commit of MODEL on the hub")
    command.add_argument("--adapter", metavar="DIR", help="a LoRA to merge into the weights first")
    command.add_argument(
        "--convention",
        choices=CONVENTIONS,
        help="whose tensor names and config to write (default: modelopt, under which MXFP4 gets the layout "
        "that the model's family is published in)",
    )
    command.add_argument("--device", help="where to quantize (default: the GPU, if there is one)")
    command.add_argument("--max-shard-size", metavar="SIZE", help="the largest size of a file (default: 5GB)")
    options = command.add_argument_group(
        "recipe",
        "Each of these options replaces one value of the model's prime_options. The default recipe is "
        "nvfp4_a16. NVFP4 weights get the scale search by default, unless the model has prime_options for "
        "NVFP4 or one of the last three options is given.",
    )
    options.add_argument("--recipe", choices=RECIPES, help="the format to store, and the recipe to record")
    options.add_argument(
        "--layers", type=_layers, metavar="JSON", help=f"other recipes for some layers, as in '{_LAYERS}'"
    )
    options.add_argument(
        "--scale-search",
        action=argparse.BooleanOptionalAction,
        help="give each NVFP4 block the best of seven scales",
    )
    options.add_argument(
        "--four-over-six",
        action=argparse.BooleanOptionalAction,
        help="give each NVFP4 block the better of two scales",
    )
    options.add_argument("--arithmetic", choices=ARITHMETICS, help="whose NVFP4 bytes to reproduce")


def _recipe(text: str) -> str:
    try:
        return _launch.checked_recipe(text)
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"must be a recipe's name or JSON: {error}") from None


def _add_run(commands: Any) -> None:
    command = commands.add_parser(
        "run",
        help="run a command with the prime-kernels integrations turned on",
        usage="prime-kernels run [-h] [--recipe NAME_OR_JSON] -- COMMAND...",
        description="Runs COMMAND with the prime-kernels experts implementations registered in transformers, "
        "both in COMMAND and in every Python process that it starts.",
    )
    command.add_argument(
        "--recipe",
        type=_recipe,
        metavar="NAME_OR_JSON",
        help=f"the recipe for Prime-RL's trainer and its sampler: {', '.join(RECIPES)}, "
        "or a whole prime_options as JSON",
    )
    command.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command to run, with its arguments"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="prime-kernels", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    _add_run(commands)
    _add_quantize(commands)
    bench = commands.add_parser("bench", help="compare the kernels' speed with torch's")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    bench.add_argument(
        "--row",
        nargs="+",
        choices=[row.name for row in _bench.ROWS],
        metavar="ROW",
        help="the benchmarks to run, out of: %(choices)s",
    )
    bench.add_argument(
        "--model",
        nargs="+",
        choices=[model.name for model in MODELS + OTHER_MODELS],
        help="the models whose shapes the GPU benchmarks use",
    )
    bench.add_argument(
        "--tokens",
        nargs="+",
        type=int,
        metavar="T",
        help="token counts to use in place of each benchmark's defaults",
    )
    bench.add_argument(
        "--routing",
        choices=ROUTINGS,
        default="lognormal",
        help="how tokens are spread over the experts (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if arguments.command is None:
        return report_status()
    if arguments.command == "run":
        if not (words := arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words):
            parser.error("run needs a command, as in: prime-kernels run --recipe nvfp4_a16 -- rl @ rl.toml")
        _launch.run(words, arguments.recipe)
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
