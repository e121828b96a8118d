"""Records the recipe that an adapter was trained under, in a file beside PEFT's adapter files.

PEFT records only the name of the base model. That checkpoint may be in BF16 although the training ran on
4-bit experts, so without this file the adapter would load onto different weights.
"""

import json
import os
import warnings
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .. import model_recipe
from ._frozen import is_frozen, our_modules
from ._host import HUB_ARGUMENTS, adapter_in, find_file, implementation_of
from ._options import PREFIX, recipes_of
from ._quantizer import PrimeConfig

FILE = "adapter_recipe.json"
# If the caller passes one of these arguments to `from_pretrained`, the recorded recipe is not applied.
_CHOICES = "experts_implementation", "prime_options"
# An argument of our own for `from_pretrained`, which asks for trainable experts from a quantized checkpoint.
DEQUANTIZES = "_prime_dequantizes"
# The name or path of the adapter whose base model `AutoPeftModel` is loading at the moment.
LOADING: ContextVar[Any] = ContextVar("adapter", default=None)


def record_recipe(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes the model's recipe into an adapter's folder.

    If the model does not run on our kernels, any record that an earlier adapter left there is removed.
    """
    file = Path(folder, FILE)
    if not (modules := our_modules(model)):
        file.unlink(missing_ok=True)
        return
    record = {"frozen": any(map(is_frozen, modules)), "prime_options": recipes_of(modules[0]).to_dict()}
    file.write_text(json.dumps(record, indent=2) + "\n")


def recorded_recipe(adapter: str | os.PathLike[str], **hub: Any) -> dict[str, Any] | None:
    file = find_file(os.fspath(adapter), FILE, **hub)
    return None if file is None else json.loads(Path(file).read_bytes())


def with_recorded_recipe(name: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `from_pretrained`, with the recorded recipe added if an adapter is loading."""
    config, given = arguments.get("config"), arguments.get("quantization_config")
    # The caller's `quantization_config` wins, unless it only dequantizes, as the training may have done.
    if given is not None and not getattr(given, "dequantize", False):
        return arguments
    if any(arguments.get(choice) is not None for choice in _CHOICES) or (
        isinstance(config, PreTrainedConfig) and implementation_of(config) is not None
    ):
        return arguments
    adapter = LOADING.get() or adapter_in(arguments) or (name if name and os.path.isdir(name) else None)
    hub = {key: arguments[key] for key in ("cache_dir", "local_files_only", "token") if key in arguments}
    if adapter is None or (record := recorded_recipe(adapter, **hub)) is None:
        return arguments
    options = record["prime_options"]
    if record["frozen"]:
        return arguments | {"quantization_config": given or PrimeConfig(**{"layers": {}} | options)}
    return arguments | {
        "experts_implementation": PREFIX + options["recipe"],
        "prime_options": options,
        DEQUANTIZES: True,
    }


def follow_recorded_recipe(model: Any, adapter: Any, adapter_count: int, arguments: dict[str, Any]) -> None:
    """Switches a loaded model to the recipe of the adapter that it just got, or warns that the two differ.

    The model is switched only if nobody named its recipe, it has no other adapter, and its weights are in the
    recipe's format. A model that does not run on our kernels is left alone.
    """
    hub = {key: arguments[key] for key in HUB_ARGUMENTS if arguments.get(key) is not None}
    if not (modules := our_modules(model)) or (record := recorded_recipe(adapter, **hub)) is None:
        return
    trained = model_recipe(record["prime_options"]).to_dict()
    if adapter_count == 1 and vars(model).get("_prime_recipe_is_default"):
        with suppress(ValueError):
            model.set_experts_implementation(PREFIX + trained["recipe"])
    running = recipes_of(modules[0]).to_dict()
    # On trainable experts the adapter is added before the weights are quantized, and on frozen ones after.
    # Only PEFT's wrapper for `target_parameters` has a `parameter_name`.
    adapts_experts = any("parameter_name" in vars(part) for part in model.modules())
    if adapts_experts and trained["recipe"] != "bf16":
        trained["frozen"], running["frozen"] = record["frozen"], any(map(is_frozen, modules))
    if running != trained:
        keys = [key for key in trained | running if key == "recipe" or trained.get(key) != running.get(key)]
        then, now = (", ".join(f"{key}={side.get(key)!r}" for key in keys) for side in (trained, running))
        warnings.warn(
            f"The adapter {adapter} was trained under {then}, but the model runs under {now}, so its results "
            "will differ. AutoPeftModelForCausalLM.from_pretrained(adapter) rebuilds the trained model.",
            stacklevel=4,
        )
