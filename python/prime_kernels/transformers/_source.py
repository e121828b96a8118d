"""Presents the checkpoint that `quantize` reads as if none of its weights were quantized."""

import re

import torch
from torch import Tensor

from ..checkpoint import StoredModel
from ._activation import layout_of
from ._experts import weight_names
from ._frozen import as_frozen
from ._names import Names


class Source:
    """A BF16 or FP8 checkpoint. `names` leaves out the scales of FP8 weights, and `read` applies them.

    Our exports name each expert's tensors, also in a family such as Granite, for which transformers' `rules`
    know only stacks. Such a layer is restacked: it is presented under the names of a BF16 checkpoint.
    """

    def __init__(self, stored: StoredModel, rules: Names) -> None:
        self.stored, self._rules, self._dense = stored, rules, set(stored.dense)
        # This maps each FP8 weight of the experts to the tensors of codes that it is read from.
        self._experts: dict[str, list[str]] = {}
        # This maps each restacked weight to its layer's prefix in the files, and to its key in the model.
        self._restacked: dict[str, tuple[str, str]] = {}
        for prefix, endings in stored.experts.items():
            names = [prefix + ending for ending in endings if ending.endswith((".weight", "_proj"))]
            if (path := rules.path_of(prefix)) is None or all(map(rules.keys_of, names)):
                self._experts |= {name: [name] for name in names}
            else:
                self._restack(prefix, path, names)
        self.names = [*stored.plain, *self._dense, *self._experts]
        for name in stored.plain:
            # An FP8 tensor that we do not recognize cannot be copied, since the new config would not describe
            # it.
            if (tensor := stored.read(name)).is_floating_point() and tensor.itemsize == 1:
                raise ValueError(
                    f"{name} is quantized in a layout that prime_kernels does not read: start from the "
                    "model's BF16 checkpoint"
                )

    def _restack(self, prefix: str, path: str, names: list[str]) -> None:
        downs = {name for name in names if re.search(r"\.(down_proj|w2)(\.weight)?$", name)}
        for weight in weight_names(self._rules.model.get_submodule(path)):
            key = f"{path}.{weight}"
            for name in self._rules.revert({key: self._rules.state[key]}):
                self._restacked[name] = prefix, key
                self._experts[name] = [part for part in names if (part in downs) == (weight == "down_proj")]

    def stored_bytes(self, names: list[str]) -> int:
        """Returns the size of some weights in the checkpoint's files, including any scales."""
        parts = {
            part
            for name in names
            for codes in self._experts.get(name, [name])
            for part in (
                codes,
                f"{codes}_scale",
                f"{codes}_scale_inv",
                f"{codes.removesuffix('weight')}scale",
            )
        }
        return sum(self.stored.read(part).nbytes for part in parts if part in self.stored.files)

    def has_power_of_two_scales(self, name: str) -> bool:
        """Returns whether an expert's weight is FP8 whose values have just E4M3's three mantissa bits."""
        return name in self._experts and not (self.read(name).bfloat16().view(torch.int16) & 0xF).any()

    def read(self, name: str) -> Tensor:
        if name in self._restacked:
            return self._read_stack(*self._restacked[name])[name].contiguous()
        if name in self._experts:
            return self.stored.read_fp8(name)
        return self.stored.read_dense(name) if name in self._dense else self.stored.read(name)

    def _read_stack(self, prefix: str, key: str) -> dict[str, Tensor]:
        """Returns the tensors, by name, that a BF16 checkpoint would hold for the model's weight `key`."""
        path, _, weight = key.rpartition(".")
        module = self._rules.model.get_submodule(path)
        packed = self.stored.read_experts(prefix, weight, interleaved=layout_of(module).interleaved)
        return self._rules.revert({key: as_frozen(module, weight, packed, torch.bfloat16).read()})
