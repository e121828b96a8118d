"""Turns the tensors of a BF16 or FP8 checkpoint into those of a quantized one."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import ModelRecipe
from ..checkpoint import Export
from ..formats import FORMATS
from ._activation import layout_of
from ._experts import check_can_run, weight_names
from ._frozen import as_frozen, quantized
from ._host import optional_keys
from ._merge import Adapter
from ._names import Names
from ._options import checked_experts_modules
from ._source import Source


class Conversion:
    """Quantizes a checkpoint's experts one weight at a time, and passes the other tensors through.

    `model` is on the meta device, and only supplies names and shapes. `Names` defines "key" and "name". While
    `tensors` runs, it fills three attributes:

    Attributes:
        plain: the names of the tensors that stay unquantized.
        likes: for each quantized experts module, the `like` that `Export.layer` was given.
        sums: the experts' bytes "before" and "after", their squared "error", and their squared "norm".
    """

    def __init__(
        self, model: Any, recipes: ModelRecipe, export: Export, adapter: Adapter | None, device: torch.device
    ) -> None:
        modules = checked_experts_modules(model)
        recipes.check_layers(modules)
        self.modules = {
            path: module for path, module in modules.items() if recipes.of_layer(path).weight_format != "bf16"
        }
        if not self.modules:
            raise ValueError(
                "recipe must quantize some experts, but leaves all in BF16: name one, such as 'nvfp4_a16'"
            )
        for module in self.modules.values():
            check_can_run(module)
        export.check_formats(FORMATS[recipes.of_layer(path).weight_format] for path in self.modules)
        self.names, self.recipes, self.export, self.adapter, self.device = (
            Names(model),
            recipes,
            export,
            adapter,
            device,
        )
        self.experts = {
            f"{path}.{name}" for path, module in self.modules.items() for name in weight_names(module)
        }
        self.plain: list[str] = []
        self.likes: dict[str, str] = {}
        self.sums: dict[str, float] = dict.fromkeys(("before", "after", "error", "norm"), 0.0)

    def checked_groups(self, source: Source) -> dict[tuple[str, ...], list[str]]:
        """Returns the source's tensors as `Names.groups` groups them, after checking that none is missing.

        This runs before anything is written.
        """
        groups, model = self.names.groups(source.names), self.names.model
        found = {key for keys in groups for key in keys}
        for pair in model.all_tied_weights_keys.items():
            found.update(pair if found.intersection(pair) else ())
        optional = optional_keys(model)
        missing = [
            key
            for key, _ in model.named_parameters()
            if key not in found and not any(re.search(pattern, key) for pattern in optional)
        ]
        for keys, group in groups.items():
            if self.experts.intersection(keys):
                expected = self.names.revert({key: self.names.state[key] for key in keys}).keys()
                missing += expected - set(group) if expected >= set(group) else ()
        if missing:
            raise ValueError(f"{min(missing)} is missing from {source.stored.path}")
        for keys, group in groups.items():
            for key in self.experts.intersection(keys, self.adapter.keys if self.adapter else ()):
                self._check_merge(source, key, group)
        return groups

    def _check_merge(self, source: Source, key: str, group: list[str]) -> None:
        """Refuses to merge into an FP8 weight whose values the export's format holds exactly.

        Quantizing the sum would give back the old values, and so lose a small adapter.
        """
        recipe = self.recipes.of_layer(key.rpartition(".")[0])
        if self._kept_prefix(source, key) or (
            recipe.weight_format == "mxfp8" and all(map(source.has_power_of_two_scales, group))
        ):
            raise ValueError(
                f"recipe must not be {recipe.name!r} to merge an adapter into {key}, whose FP8 values that "
                "format holds exactly, so that it would round a small adapter away. If you named no recipe, "
                "it is the one that the adapter was trained under. Name a 4-bit one such as 'nvfp4_a16', "
                "keep the adapter separate, or merge it into the dequantized model with PEFT first"
            )

    def tensors(
        self, source: Source, groups: dict[tuple[str, ...], list[str]]
    ) -> Iterator[dict[str, Tensor]]:
        """Yields the new checkpoint, a layer of experts or a single tensor at a time."""
        changed = self.experts | (self.adapter.keys if self.adapter else set())
        # `Export.layer` takes both of a layer's weights, so the first one waits here for the second.
        waiting: dict[str, Any] = {}
        sources = {key: group[0] for keys, group in groups.items() for key in keys}
        for keys, group in tqdm(groups.items(), unit="weight", disable=None):
            tensors = {name: source.read(name) for name in group}
            if changed.intersection(keys):
                weights = self._weights(keys, tensors)
                if self.experts.intersection(keys):
                    self.sums["before"] += source.stored_bytes(group)
                for key in self.experts.intersection(keys):
                    waiting[key] = self._quantized(source, key, weights.pop(key))
                    path = key.rpartition(".")[0]
                    pair = [f"{path}.{name}" for name in weight_names(self.modules[path])]
                    if all(key in waiting for key in pair):
                        convention = self.export.convention_for(waiting[key].format)
                        like = self.names.export_name(path, sources[pair[1]], convention)
                        self.likes[path] = like = self.names.published(like)
                        layer = self.export.layer(
                            like, *map(waiting.pop, pair), model_type=self.names.model_type
                        )
                        self.sums["after"] += sum(tensor.nbytes for tensor in layer.values())
                        yield layer
                tensors = self.names.revert(weights) if weights and set(group) != set(weights) else weights
                tensors = {
                    name: tensor.clone(memory_format=torch.contiguous_format)
                    for name, tensor in tensors.items()
                }
            tensors = {self.names.published(name): tensor for name, tensor in tensors.items()}
            self.plain += tensors
            yield from ({name: tensor} for name, tensor in tensors.items())

    def _weights(self, keys: tuple[str, ...], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turns one group of tensors into the model's weights `keys`, with any adapter merged in."""
        try:
            weights = self.names.convert(tensors)
        except RuntimeError as error:
            raise ValueError(f"the tensors of {keys[0]} must fit together, but gave: {error}") from None
        for key, weight in weights.items():
            if weight.shape != (shape := self.names.state[key].shape) or weight.itemsize == 1:
                raise ValueError(
                    f"{key} must be floats of shape {list(shape)}, by the model's config, but is "
                    f"{weight.dtype} {list(weight.shape)}"
                )
        return (
            {key: self.adapter.merged(key, weight) for key, weight in weights.items()}
            if self.adapter
            else weights
        )

    def _kept_prefix(self, source: Source, key: str) -> str | None:
        """Returns the checkpoint's prefix for the weight's layer if that layer is in FP8 and stays in FP8.

        Such a layer's codes and scales are copied, and not quantized again.
        """
        path = key.rpartition(".")[0]
        prefixes = source.stored.experts if self.recipes.of_layer(path).weight_format == "fp8_block" else ()
        return next((prefix for prefix in prefixes if self.names.path_of(prefix) == path), None)

    def _quantized(self, source: Source, key: str, weight: Tensor) -> Any:
        """Returns the packed form of an expert weight, and adds its quantization error to `sums`."""
        (path, _, name), weight = key.rpartition("."), weight.to(self.device)
        module, layout = self.modules[path], layout_of(self.modules[path])
        if prefix := self._kept_prefix(source, key):
            packed = source.stored.read_experts(prefix, name, interleaved=layout.interleaved)
            frozen = as_frozen(module, name, packed.to(self.device), weight.dtype)
        else:
            frozen = quantized(module, name, weight, self.recipes.of_layer(path))
        originals = layout.to_ours(weight, name != "down_proj")
        for got, want in zip(frozen.dequantize(), originals, strict=True):
            self.sums["error"] += (got.float() - want.float()).square().sum().item()
            self.sums["norm"] += want.float().square().sum().item()
        return frozen.packed
