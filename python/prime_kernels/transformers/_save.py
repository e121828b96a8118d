"""Extends `save_pretrained` to record the recipe, and to write frozen experts in their packed form."""

import copy
import inspect
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..checkpoint import Export
from ..formats import FrozenWeight
from ._folder import CONFIG, replacing
from ._frozen import local
from ._host import unsaved_keys
from ._names import Names
from ._options import experts_modules, recipes_of, store_options

# Without our import, transformers skips tensors and scales that it does not know, and the model gets random
# or unscaled weights. To prevent that, the config's `transformers_weights`, which should name the weights'
# file, holds this message. Transformers refuses it with an error that quotes it. vLLM does not read that key.
GUARD = (
    "transformers would misread these quantized experts, so import prime_kernels.transformers first, "
    "and ask for no other library's experts or quantization_config"
)


@contextmanager
def recording_recipes(model: Any, module: Any) -> Iterator[None]:
    """Gives the model a temporary copy of its config, which records the recipes that `module` runs under."""
    config = model.config
    saved = copy.deepcopy(config)
    store_options(saved, recipes_of(module).to_dict())
    model.config = saved
    try:
        yield
    finally:
        model.config, config.architectures = config, saved.architectures


def save_frozen(original: Any, model: Any, *args: Any, convention: str | None = None, **kwargs: Any) -> None:
    """Calls the `original` `save_pretrained` with packed experts, and then swaps in the finished files."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    export = _default_export(model) if convention is None else Export(convention)
    arguments, config = call.arguments, model.config
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(
            "the model must have no quantization_config of its own to be saved with frozen experts"
        )
    for path, _ in model.named_modules():
        # PEFT's layers keep what they wrap under these names, which no loader would look for in the files.
        if path.endswith((".base_layer", ".original_module")):
            raise ValueError(
                f"the model must hold none of PEFT's layers to be saved with frozen experts, but has {path}. "
                "Nothing was written. Save the adapter with the PeftModel's save_pretrained, and then the "
                "base model with its unload().save_pretrained"
            )
    if arguments.get("distributed_checkpoint"):
        raise ValueError(
            "distributed_checkpoint must be False, since its files cannot hold frozen experts: "
            "torch.distributed.checkpoint can save each rank's share of the state_dict"
        )
    state = model.state_dict() if arguments.get("state_dict") is None else arguments["state_dict"]
    distributed, is_saving = (
        vars(config).pop("distributed_config", None),
        arguments.get("is_main_process", True),
    )
    is_saving = getattr(model, "should_save_on_this_rank", bool)(is_saving)
    # Every rank takes part in each gather, and only one keeps the result.
    state = {key: weight for key in state if (weight := _whole(state[key], is_saving)) is not None}
    if is_saving:
        tensors, entries = _as_stored(model, state, export)
        if entries.pop("transformers_weights", None):
            config.save_pretrained = partial(_save_with_guard, config)
        config.update(entries)
        with replacing(Path(arguments["save_directory"]), arguments.get("variant")) as draft:
            arguments.update(save_directory=draft, state_dict=tensors, save_original_format=False)
            original(*call.args, **call.kwargs)
    if distributed is not None:
        model.barrier_after_gathered_checkpoint_save(distributed)


def _default_export(model: Any) -> Export:
    """Picks ModelOpt's convention, unless only compressed-tensors' can describe the model's mix of formats.

    `Trainer` has no way to name a convention, and would otherwise fail at its first checkpoint.
    """
    weights = (local(module.down_proj) for module in experts_modules(model).values())
    formats = [
        weight.format for weight in weights if isinstance(weight, FrozenWeight) and weight.format.block
    ]
    try:
        (export := Export("modelopt")).check_formats(formats)
    except ValueError:
        return Export("compressed-tensors")
    return export


def _whole(weight: Tensor, is_saving: bool) -> Tensor | None:
    """Gathers a weight if it is sharded. Returns it on the rank that saves, and None on the other ranks."""
    if isinstance(weight, DTensor):
        share, weight = local(weight), weight.full_tensor().cpu()
        if isinstance(share, FrozenWeight) and not isinstance(weight, FrozenWeight):
            raise RuntimeError(
                f"torch {torch.__version__} dequantizes frozen experts as it gathers them: save each rank's "
                "share of the state_dict with torch.distributed.checkpoint"
            )
    return weight if is_saving else None


def _as_stored(model: Any, state: dict[str, Any], export: Export) -> tuple[dict[str, Tensor], Any]:
    """Returns the tensors under the names of the family's checkpoints, and the config's new entries.

    The experts' tensors are named separately from the rest. Transformers must not rename them, because in
    some families the renaming rules for other layers would match them.
    """
    frozen = {key: state.pop(key) for key in list(state) if isinstance(state[key], FrozenWeight)}
    state = remove_tied_weights_from_state_dict(state, model) | frozen
    for key in [*unsaved_keys(model), *(frozen.keys() & model.all_tied_weights_keys)]:
        state.pop(key, None)
    layers: dict[str, dict[str, Any]] = {}
    for key, weight in list(state.items()):
        state[key] = weight = load_offloaded_parameter(model, key) if weight.is_meta else weight
        if isinstance(weight, FrozenWeight) and weight.format.block is None:
            state[key] = weight.read()
        elif isinstance(weight, FrozenWeight):
            path, _, name = key.rpartition(".")
            layers.setdefault(path, {})[name] = state.pop(key).packed
    names = Names(model)
    plain = names.revert(state)
    if layers:
        plain = {names.published(name): tensor for name, tensor in plain.items()}
    tensors: dict[str, Tensor] = {}
    conventions = {
        path: export.convention_for(weights["down_proj"].format) for path, weights in layers.items()
    }
    likes = {convention: names.export_names(convention) for convention in set(conventions.values())}
    written = {path: names.published(likes[convention][path]) for path, convention in conventions.items()}
    for path, weights in layers.items():
        down, (gate_up,) = weights.pop("down_proj"), weights.values()
        tensors |= export.layer(written[path], gate_up, down, model_type=names.model_type)
    return plain | tensors, config_entries(export, names, plain, written) if tensors else {}


def config_entries(
    export: Export, names: Names, plain: Iterable[str], likes: dict[str, str]
) -> dict[str, Any]:
    """Returns the entries of `config.json` that describe an export, including `GUARD` if needed.

    `plain` lists the unquantized tensors. `likes` maps the path of each quantized experts module to the
    `like` that `Export.layer` was given.
    """
    # List the BF16 experts by their module paths too, since in Granite's checkpoints a tensor's name does not
    # show that it belongs to experts.
    unquantized = [f"{path}.down_proj" for path in experts_modules(names.model) if path not in likes]
    unquantized = [key for key in unquantized if key not in names.model.all_tied_weights_keys]
    config = export.quantization_config([*plain, *unquantized])
    if config["quant_method"] == "fp8":
        # Inference engines look up a checkpoint's names in this list, but transformers looks up its module
        # paths, so the list needs both.
        linears = [
            path for path, module in names.model.named_modules() if isinstance(module, torch.nn.Linear)
        ]
        config["modules_to_not_convert"] = sorted({*config["modules_to_not_convert"], *linears})
    # Transformers can load a block FP8 export without us, with two exceptions. If a size is not a multiple of
    # 128, it divides the weight evenly among the scales, which misplaces them. And in some families it skips
    # tensors that are named for a single expert.
    is_read_right = export.is_whole_squares and all(
        ".experts.0." in like and names.keys_of(like) for like in likes.values()
    )
    entries: dict[str, Any] = {"quantization_config": config}
    if "expert_dtype" in config:
        # vLLM reads DeepSeek-V4's `expert_dtype` from the model's config.
        entries["expert_dtype"] = config["expert_dtype"]
    # Transformers also has loaders of its own for the MXFP4 of gpt-oss and of DeepSeek-V4.
    is_read_right |= config["quant_method"] == "mxfp4" or "expert_dtype" in config
    return entries | ({} if is_read_right else {"transformers_weights": GUARD})


def _save_with_guard(config: Any, folder: Any, **arguments: Any) -> None:
    """Stands in for `config.save_pretrained`, which drops `transformers_weights`, and adds that key back.

    The key cannot be added after the model's `save_pretrained` returns, since that call may upload the files.
    """
    del config.save_pretrained
    config.save_pretrained(folder, **arguments)
    write_config(
        Path(folder), json.loads(Path(folder, CONFIG).read_bytes()) | {"transformers_weights": GUARD}
    )


def write_config(folder: Path, config: dict[str, Any]) -> None:
    text = json.dumps(config, indent=2, sort_keys=True)
    (folder / CONFIG).write_text(text + "\n")
