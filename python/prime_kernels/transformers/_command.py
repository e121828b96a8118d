"""Implements `python -m prime_kernels quantize`, which copies a checkpoint with its experts quantized."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from .. import ModelRecipe, Recipe, is_available, model_recipe, unavailable_reason
from ..checkpoint import Export, StoredModel, can_read
from ._adapter_recipe import recorded_recipe
from ._convert import Conversion
from ._folder import CONFIG, leftovers, replacing
from ._load import class_of, quantization_of, refuse_adapter
from ._merge import Adapter
from ._names import skeleton
from ._options import store_options, with_sub_configs
from ._quantizer import DEFAULT_RECIPE, DEQUANTIZING
from ._save import config_entries, write_config
from ._shards import folder_of, other_files, size_in_bytes, weights_in, write_shards
from ._source import Source
from ._tokenizer import TrainedTokenizer

# The keys of a config that describe the source's quantization, and so are removed from the copy.
_DESCRIPTIONS = "prime_options", "quantization_config", "compression_config", "transformers_weights"


def quantize_model(
    name_or_path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    recipe: Recipe | str | None = None,
    layers: dict[str, Any] | None = None,
    convention: str = "modelopt",
    adapter: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    revision: str | None = None,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> str:
    """Copies a BF16 or FP8 checkpoint to `out`, with its experts quantized.

    Every other tensor is copied unchanged, except that an adapter is merged in, and that FP8 weights which do
    not stay quantized are dequantized to BF16. Under "fp8_block", FP8 experts keep their stored values. The
    model is never loaded whole: one shard is held in memory at a time.

    Args:
        name_or_path: a model's name on the Hugging Face hub, or a folder of safetensors files.
        out: a new or empty folder. A folder that an interrupted run left behind is accepted too.
        recipe: a `Recipe` or its name, which sets the format to store. The default is the recipe in the
            model's `prime_options`, or else "nvfp4_a16".
        layers: other recipes for some decoder layers, such as `{"0": "bf16", "40-47": "mxfp8"}`. The default
            is the `layers` in the model's `prime_options`.
        convention: whose tensor names and config to write: "modelopt" or "compressed-tensors". Under
            "modelopt", block FP8 is written as `quant_method: fp8`, and MXFP4 in the layout that the model's
            family is published in: gpt-oss's, DeepSeek-V4's, or else compressed-tensors'.
        adapter: a LoRA that PEFT saved, which is merged into the weights before they are quantized. If a
            recipe or a tokenizer was saved with the adapter, it replaces the model's.
        device: where to quantize. The default is the GPU, if there is one. Every device gives the same bytes.
        revision: a branch, tag or commit of the model on the hub.
        max_shard_size: the largest size of a file, in bytes or as a string such as "5GB". A single tensor, or
            a layer's quantized experts, is never split between files, and so may exceed it.
        options: options of `Recipe`, each of which replaces its value in the model's `prime_options`. For
            NVFP4 weights, `scale_search` is turned on unless the call gives an option or a `Recipe`, or the
            recorded `prime_options` (the adapter's, or else the model's) are already for NVFP4.

    Returns:
        A line that gives the size of the quantized layers' experts in the old and the new files, scales
        included, and their relative RMS error.

    Raises:
        ValueError, TypeError: an argument is wrong, the recipe leaves every layer in BF16, the model cannot
            run on our kernels, the checkpoint lacks a tensor or is quantized in a format other than FP8, an
            expert's weights are not finite, or the adapter cannot be merged.
        OSError: a file cannot be read or written. `out` then holds nothing new.

    Example:
        >>> quantize_model("Qwen/Qwen3-30B-A3B", "qwen3-nvfp4", layers={"0": "bf16"})  # doctest: +SKIP
    """
    name, out, export = os.fspath(name_or_path), Path(out), Export(convention)
    limit, device, given = size_in_bytes(max_shard_size), _checked_device(device), dict(options)
    given |= {} if layers is None else {"layers": layers}
    model_recipe(recipe=recipe, **given)
    # `replacing` moves the config in last. So a folder that has a config holds a whole model, and must not be
    # mistaken for the remains of a killed run.
    is_unfinished = bool(leftovers(out)) and not (out / CONFIG).exists()
    if out.exists() and not (out.is_dir() and (is_unfinished or not any(out.iterdir()))):
        found = f"holds {min(out.iterdir()).name}" if out.is_dir() else "is a file"
        raise ValueError(f"out must be a new or empty folder, but {out} {found}")
    refuse_adapter(name, "name its base model, and give this folder as the adapter (--adapter)")
    adapter = None if adapter is None else os.fspath(adapter)

    config = AutoConfig.from_pretrained(name, revision=revision, experts_implementation="eager")
    if (described := quantization_of(config)) is not None:
        described = {"expert_dtype": getattr(config, "expert_dtype", None)} | described
        # Of quantized checkpoints, only those that are entirely in FP8 can be converted.
        if not can_read(described) or can_read(described, fp8_alone=False):
            raise _quantized_already(name)
    if adapter is not None and (record := recorded_recipe(adapter)):
        store_options(config, record["prime_options"])
    recipes = model_recipe(config, recipe=recipe, default=DEFAULT_RECIPE, **given)
    # The scale search is the default for NVFP4 weights, unless the caller or the model says how to quantize.
    # The options of a model that has no NVFP4 layer, such as one of our FP8 exports, say nothing about that.
    has_options = any(getattr(part, "prime_options", None) for part in with_sub_configs(config))
    model_decides = has_options and _nvfp4_recipes(model_recipe(config, default=DEFAULT_RECIPE))
    if _nvfp4_recipes(recipes) and not (options or isinstance(recipe, Recipe) or model_decides):
        recipes = model_recipe(config, recipe=recipe, default=DEFAULT_RECIPE, scale_search=True, **given)
    # Only transformers' model classes know each family's names and layout for its experts, so build the model
    # on the meta device.
    model = skeleton(class_of(config), config)
    merged = None if adapter is None else Adapter(skeleton(class_of(config), config), adapter)
    tokenizer = TrainedTokenizer(adapter)
    conversion = Conversion(model, recipes, export, merged, device)

    source = folder_of(name, revision)
    with StoredModel(weights_in(source)) as stored:
        if any(stored.format_of_experts(prefix).name != "fp8_block" for prefix in stored.experts):
            raise _quantized_already(name)
        weights = Source(stored, conversion.names)
        groups = conversion.checked_groups(weights)
        # These files are not copied. They include a merged adapter's files in the source folder, because
        # transformers would apply such an adapter a second time when it loads the copy.
        skipped = [
            out,
            source / CONFIG,
            source / "hf_quant_config.json",
            *stored.files.values(),
            *(source.glob("adapter_*") if merged else ()),
        ]
        files = tokenizer.kept(other_files(source, set(skipped)))
        with replacing(out) as draft:
            for file in files:
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / file, draft / file)
            write_shards(draft, conversion.tensors(weights, groups), limit)
            settings = json.loads((source / CONFIG).read_bytes())
            for part in (settings, settings.get("text_config") or {}):
                for key in _DESCRIPTIONS:
                    part.pop(key, None)
            (settings.get("text_config") or settings)["prime_options"] = recipes.to_dict()
            entries = config_entries(export, conversion.names, conversion.plain, conversion.likes)
            write_config(draft, settings | entries)
            tokenizer.write(draft)
    sums, is_searched = conversion.sums, any(recipe.scale_search for recipe in _nvfp4_recipes(recipes))
    return (
        f"{out}: the experts went from {sums['before'] / 2**20:.4g} to {sums['after'] / 2**20:.4g} MiB, "
        f"with a relative RMS error of {(sums['error'] / (sums['norm'] or 1)) ** 0.5:.3f}"
        f"{' after a scale search' if is_searched else ''}"
    )


def _nvfp4_recipes(recipes: ModelRecipe) -> list[Recipe]:
    every = recipes.default, *(recipe for *_, recipe in recipes.layers)
    return [recipe for recipe in every if recipe.weight_format == "nvfp4"]


def _checked_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() and is_available("nvfp4_moe") else "cpu")
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:<index>', but got {device!r}") from None
    if reason := unavailable_reason("nvfp4_moe", device):
        raise ValueError(f"device must be one that the kernels run on, but got {device}: {reason}")
    return device


def _quantized_already(name: str) -> ValueError:
    return ValueError(
        f"the model must be in BF16 or FP8, but {name} is quantized already: load_model reads it as it is. "
        "Keep a small adapter separate, since a merge would round it away. To merge a large one, or to "
        f"change the format, start from BF16. {DEQUANTIZING}"
    )
