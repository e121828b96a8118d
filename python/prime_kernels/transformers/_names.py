"""Translates between a model's weights and its checkpoints' tensors, with transformers' conversion rules."""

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

# Transformers' rules for DeepSeek-V4 do not give back the published names when they are reversed, and vLLM
# cannot load the result. These replacements, in order, finish the job.
_DEEPSEEK_V4 = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def skeleton(kind: Any, config: Any) -> Any:
    """Returns a model on the meta device, which has the names and shapes of its weights and no values."""
    with torch.device("meta"), getattr(initialization, "meta_device_safe_creation_ops", nullcontext)():
        return kind(copy.deepcopy(config))


class Names:
    """The conversion rules of one model.

    A "key" identifies a weight in the model's `state_dict`, and a "name" identifies a tensor in a checkpoint.
    Several tensors may make up one weight, as when each expert is stored separately.
    """

    def __init__(self, model: Any, steps: list[Any] | None = None) -> None:
        steps = get_model_conversion_mapping(model) if steps is None else steps
        self.model, self.state = model, model.state_dict()
        self.model_type: str = model.config.model_type
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._by_pattern = {pattern: step for step in self._converters for pattern in step.source_patterns}

    def keys_of(self, name: str) -> tuple[str, ...]:
        """Returns the keys of the weights that the tensor `name` goes into.

        There is usually one key, and none if the model has no use for the tensor.
        """
        key, pattern = self._renamed(name)
        if key not in self.state:
            return ()
        targets = [""] if pattern is None else self._by_pattern[pattern].target_patterns
        return tuple(key.replace(targets[0], target) for target in targets)

    def groups(self, names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
        """Groups tensor names by the keys of the weights that they go into."""
        groups = defaultdict(list)
        for name in sorted(names, key=dot_natural_key):
            groups[self.keys_of(name)].append(name)
        return dict(groups)

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Assembles the tensors of one group into the model's weights, and returns those by key."""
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

    def published(self, name: str) -> str:
        """Returns what the family's published checkpoints call a tensor that transformers saves as `name`."""
        for pattern, replacement in _DEEPSEEK_V4.items() if self.model_type == "deepseek_v4" else ():
            name = re.sub(pattern, replacement, name)
        return name

    def path_of(self, prefix: str) -> str | None:
        """Returns the path of the experts module that a checkpoint stores under `prefix`, or None."""
        for name in (f"{prefix}down_proj", f"{prefix}down_proj.weight"):
            if (key := self._renamed(name)[0]) in self.state:
                return key.removesuffix(".down_proj")
        return None

    def export_name(self, path: str, name: str, convention: str) -> str:
        """Returns the `like` argument of `Export.layer` for the experts module at `path`.

        `name` is what a BF16 checkpoint calls the module's down projection. Inference engines expect the
        names of the family's published checkpoints, so the result follows `name`. If we could not load such
        names again, it follows the module's path instead.
        """
        if found := re.fullmatch(r"(.*\.experts\.)(0\.w2\.weight)?.*", name):
            prefix, ending = found[1], found[2] or "0.down_proj.weight"
        else:
            prefix, ending = name.removesuffix("down_proj.weight"), "down_proj.weight"
        # A name without ".experts." means one stack for each projection, which only ModelOpt writes.
        is_readable = self.path_of(prefix) == path and (found or convention == "modelopt")
        return prefix + ending if is_readable else f"{path}.0.down_proj.weight"

    def export_names(self, convention: str) -> dict[str, str]:
        """Returns `export_name` for each experts module, from the names that a BF16 save would give it."""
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
