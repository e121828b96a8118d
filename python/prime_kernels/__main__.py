"""Prints the device, the back end and each kernel's status, and runs a self-test."""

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
        # An interrupted run keeps what it has measured.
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
        sys.exit(f'{error}: pip install "prime-kernels[transformers]" peft')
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
    command = commands.add_parser("quantize", help="copy a model of transformers with its experts quantized")
    command.add_argument("model", metavar="MODEL", help="a name on the model hub, or a folder")
    command.add_argument("out", metavar="OUT", help="a new or empty folder")
    command.add_argument("--revision", help="a branch, tag or commit of MODEL on the hub")
    command.add_argument("--adapter", metavar="DIR", help="a LoRA to merge into the weights first")
    command.add_argument("--convention", choices=CONVENTIONS, help="default: modelopt")
    command.add_argument("--device", help="default: the GPU, if there is one")
    command.add_argument("--max-shard-size", metavar="SIZE", help="default: 5GB")
    options = command.add_argument_group(
        "recipe",
        "Each replaces one value of the model's prime_options. The default recipe is nvfp4_a16. The scales "
        "are searched unless the model has prime_options or one of the last three options is given.",
    )
    options.add_argument("--recipe", choices=RECIPES)
    options.add_argument("--layers", type=_layers, metavar="JSON", help=f"other recipes, as in '{_LAYERS}'")
    options.add_argument("--scale-search", action=argparse.BooleanOptionalAction)
    options.add_argument("--four-over-six", action=argparse.BooleanOptionalAction)
    options.add_argument("--arithmetic", choices=ARITHMETICS)


def _recipe(text: str) -> str:
    try:
        return _launch.checked_recipe(text)
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"must be a recipe's name or JSON: {error}") from None


def _add_run(commands: Any) -> None:
    command = commands.add_parser(
        "run",
        help="run a command with our integrations on",
        usage="prime-kernels run [-h] [--recipe NAME_OR_JSON] -- COMMAND...",
        description="Makes our names known to transformers, in COMMAND and in each process that it starts.",
    )
    command.add_argument(
        "--recipe",
        type=_recipe,
        metavar="NAME_OR_JSON",
        help=f"for Prime-RL's trainer and its sampler: {', '.join(RECIPES)}, or a whole prime_options",
    )
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")


def main() -> int:
    parser = argparse.ArgumentParser(prog="prime-kernels", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    _add_run(commands)
    _add_quantize(commands)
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
