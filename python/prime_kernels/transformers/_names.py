"""Goes between a model's weights and its checkpoints' tensors, by the conversions that transformers has."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


def skeleton(kind: Any, config: Any) -> Any:
    """Returns a model on the meta device, which has the names and shapes of its weights and no values."""
    with torch.device("meta"), getattr(initialization, "meta_device_safe_creation_ops", nullcontext)():
        return kind(copy.deepcopy(config))


class Names:
    """A "key" is a weight's place in the model's `state_dict`. A "name" is a tensor's in a checkpoint."""

    def __init__(self, model: Any, steps: list[Any] | None = None) -> None:
        steps = get_model_conversion_mapping(model) if steps is None else steps
        self.model, self.state = model, model.state_dict()
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._by_pattern = {pattern: step for step in self._converters for pattern in step.source_patterns}

    def keys_of(self, name: str) -> tuple[str, ...]:
        """Returns the weights that a tensor goes into: one, and none if the model has no use for it."""
        key, pattern = self._renamed(name)
        if key not in self.state:
            return ()
        targets = [""] if pattern is None else self._by_pattern[pattern].target_patterns
        return tuple(key.replace(targets[0], target) for target in targets)

    def groups(self, names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
        """Returns the names by the weights that they go into."""
        groups = defaultdict(list)
        for name in sorted(names, key=dot_natural_key):
            groups[self.keys_of(name)].append(name)
        return dict(groups)

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights, by key, that the tensors of one group make."""
        names = sorted(tensors, key=dot_natural_key)
        key, pattern = self._renamed(names[0])
        if pattern is None:
            return {key: tensors[names[0]]}
        converter: Any = copy.deepcopy(self._by_pattern[pattern])
        for name in names:
            converter.add_tensor(key, name, self._renamed(name)[1], tensors[name])
        converted = converter.convert(key, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}

    def revert(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors, by name, that `save_pretrained` would write for these weights."""
        return revert_weight_conversion(self.model, dict(weights))

    def path_of(self, prefix: str) -> str | None:
        """Returns the experts module whose quantized tensors have this prefix, or None."""
        for name in (f"{prefix}down_proj", f"{prefix}down_proj.weight"):
            if (key := self._renamed(name)[0]) in self.state:
                return key.removesuffix(".down_proj")
        return None

    def export_name(self, path: str, name: str, convention: str) -> str:
        """Returns the `like` of `Export.layer` for a module, given a name of its last projection in BF16.

        Engines expect the names of the family's own checkpoints. Where the experts of those have no names
        that we can read back, the module's path is used.
        """
        if found := re.fullmatch(r"(.*\.experts\.)(0\.w2\.weight)?.*", name):
            prefix, ending = found[1], found[2] or "0.down_proj.weight"
        else:
            prefix, ending = name.removesuffix("down_proj.weight"), "down_proj.weight"
        # Only ModelOpt writes a stack for each projection.
        is_readable = self.path_of(prefix) == path and (found or convention == "modelopt")
        return prefix + ending if is_readable else f"{path}.0.down_proj.weight"

    def export_names(self, convention: str) -> dict[str, str]:
        """Does `export_name` for every module, by the names that `save_pretrained` would give it in BF16."""
        keys = [key for key, weight in self.state.items() if key.endswith(".down_proj") and weight.ndim == 3]
        probes = {key: torch.empty(1, 2, 2, device="meta") for key in keys}
        firsts = {keys[0]: names[0] for keys, names in self.groups(self.revert(probes)).items() if keys}
        return {
            (path := key.removesuffix(".down_proj")): self.export_name(path, firsts.get(key, key), convention)
            for key in probes
        }

    def _renamed(self, name: str) -> tuple[str, Any]:
        prefix = self.model.base_model_prefix
        key, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self.state)
        return (name, None) if key not in self.state and name in self.state else (key, pattern)
