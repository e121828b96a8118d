"""Turns the tensors of a BF16 checkpoint into those of a quantized one."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import ModelRecipe
from ..checkpoint import Export, StoredModel
from ._activation import layout_of
from ._experts import check_can_run, weight_names
from ._frozen import quantized
from ._host import optional_keys
from ._merge import Adapter
from ._names import Names
from ._options import checked_experts_modules


class Conversion:
    """`model` has no values. `plain` gathers the names of the tensors that stay unquantized."""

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
        self.sums: dict[str, float] = dict.fromkeys(("before", "after", "error", "norm"), 0.0)

    def checked_groups(self, stored: StoredModel) -> dict[tuple[str, ...], list[str]]:
        """Finds a missing tensor before anything is written."""
        groups, model = self.names.groups(stored.files), self.names.model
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
            raise ValueError(f"{min(missing)} is missing from {stored.path}")
        return groups

    def tensors(
        self, stored: StoredModel, groups: dict[tuple[str, ...], list[str]]
    ) -> Iterator[dict[str, Tensor]]:
        """Yields the new checkpoint, a layer of experts or a single tensor at a time."""
        changed = self.experts | (self.adapter.keys if self.adapter else set())
        waiting: dict[str, Any] = {}
        sources = {key: group[0] for keys, group in groups.items() for key in keys}
        for keys, group in tqdm(groups.items(), unit="weight", disable=None):
            tensors = {name: stored.read(name) for name in group}
            if changed.intersection(keys):
                weights = self._weights(keys, tensors)
                for key in self.experts.intersection(keys):
                    waiting[key] = self._quantized(key, weights.pop(key))
                    path = key.rpartition(".")[0]
                    pair = [f"{path}.{name}" for name in weight_names(self.modules[path])]
                    if all(key in waiting for key in pair):
                        like = self.names.export_name(path, sources[pair[1]], self.export.convention)
                        yield self.export.layer(like, *map(waiting.pop, pair))
                tensors = self.names.revert(weights) if weights and set(group) != set(weights) else weights
                tensors = {
                    name: tensor.clone(memory_format=torch.contiguous_format)
                    for name, tensor in tensors.items()
                }
            self.plain += tensors
            yield from ({name: tensor} for name, tensor in tensors.items())

    def _weights(self, keys: tuple[str, ...], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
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

    def _quantized(self, key: str, weight: Tensor) -> Any:
        (path, _, name), weight = key.rpartition("."), weight.to(self.device)
        frozen = quantized(self.modules[path], name, weight, self.recipes.of_layer(path))
        originals = layout_of(self.modules[path]).to_ours(weight, name != "down_proj")
        for got, want in zip(frozen.dequantize(), originals, strict=True):
            self.sums["error"] += (got.float() - want.float()).square().sum().item()
            self.sums["norm"] += want.float().square().sum().item()
        self.sums["before"] += weight.nbytes
        self.sums["after"] += sum(part.nbytes for part in frozen.packed.parts)
        return frozen.packed
