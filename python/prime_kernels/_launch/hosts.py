"""Patches each host library for `prime-kernels run`. `sitecustomize.py` calls these functions."""

import functools
import importlib
import json
import os
from argparse import Namespace
from contextlib import suppress
from typing import Any

from ..recipe import model_recipe

_RECIPE = os.environ.get("PRIME_KERNELS_RUN_RECIPE", "")
# A recipe in JSON replaces the model's whole `prime_options`. A name leaves the model's options as they are.
_OPTIONS = json.loads(_RECIPE) if _RECIPE.startswith("{") else None


def on_transformers(_: object) -> None:
    importlib.import_module("prime_kernels.transformers")


def on_trainer(module: Any) -> None:
    """Makes Prime-RL's trainer call `apply` right after `setup_fsdp`.

    `setup_fsdp` is the last step of the model's setup before the weights load, so no later step can undo
    `apply`.
    """
    from ..prime_rl import apply

    setup_fsdp = _function(module, "setup_fsdp")

    @functools.wraps(setup_fsdp)
    def setup_fsdp_and_apply(model: Any, *arguments: Any, **keywords: Any) -> Any:
        result = setup_fsdp(model, *arguments, **keywords)
        if _OPTIONS is None:
            apply(model, _RECIPE)
        else:
            apply(model, model_recipe(_OPTIONS).default, layers=_OPTIONS["layers"])
        _report("trainer")
        return result

    module.setup_fsdp = setup_fsdp_and_apply


def on_sampler(module: Any) -> None:
    """Makes Prime-RL's sampler start vLLM with our quantization method and the recipe's options.

    The patch is on `InferenceConfig.to_namespace`, which builds the arguments of vLLM's server. Other
    processes import the same config class, but only the sampler calls that method.
    """
    to_namespace = _function(module.InferenceConfig, "to_namespace")
    method = f"prime_{_RECIPE if _OPTIONS is None else _OPTIONS['recipe']}"

    @functools.wraps(to_namespace)
    def to_namespace_with_recipe(config: Any) -> Namespace:
        arguments = to_namespace(config)
        overrides = getattr(arguments, "hf_overrides", None) or {}
        if (chosen := getattr(arguments, "quantization", None)) not in (None, method):
            raise ValueError(f"vllm.quantization must be unset under --recipe, but is {chosen!r}")
        if "prime_options" in overrides:
            raise ValueError(
                "vllm.hf_overrides must have no prime_options, since the trainer would not get them: "
                "pass them to --recipe as JSON"
            )
        arguments.quantization = method
        if _OPTIONS is not None:
            arguments.hf_overrides = overrides | {"prime_options": _OPTIONS}
        _report("sampler")
        return arguments

    module.InferenceConfig.to_namespace = to_namespace_with_recipe


def _function(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RuntimeError(
            f"prime-kernels cannot give its recipe to this version of Prime-RL, whose {owner.__name__} has "
            f"no {name}: use a version that has it, such as commit 559b44772"
        )
    return getattr(owner, name)


def _report(taker: str) -> None:
    """Logs that `taker` took the recipe, and tells the supervisor so by writing to its receipt file."""
    logger = importlib.import_module("prime_rl.utils.logger").get_logger()
    logger.info(f"prime-kernels: the {taker}'s experts run under the recipe {_RECIPE}")
    # The receipt file does not exist for a process on another machine.
    with suppress(FileNotFoundError), open(os.environ["PRIME_KERNELS_RUN_RECEIPT"], "r+") as receipt:
        receipt.write(taker)
