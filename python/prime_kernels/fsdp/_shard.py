"""One rank's shard of one weight: its quantized copy, and FSDP2's two hooks around the all-gather.

FSDP2 looks for the hooks on a parameter's local tensor. They are set there as attributes, so the master
weights stay plain tensors for optimizers and checkpoints.
"""

from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime.torch_private import gathered_shape, local_shard
from ..formats import FORMATS, MXFP8
from ..formats.gathered import gathered_weight, geometry_of
from ..formats.refresh import finding_changes, new_fingerprints, salt_of
from ..layout import ExpertLayout
from ..recipe import Recipe, for_rust

_HOOKS = "fsdp_pre_all_gather", "fsdp_post_all_gather"
# Each part starts at a multiple of this many bytes.
_ALIGNMENT = 256


class Plan(NamedTuple):
    recipe: Recipe
    layout: ExpertLayout

    def as_ours(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the one or two views of the parameters that a layer takes."""
        tensors = [tensor.mT for tensor in tensors] if self.layout.transposed else tensors
        return [tensors[0][:, ::2], tensors[0][:, 1::2]] if self.layout.interleaved else tensors


class _Hook(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a file of the local tensor must not take the model along, and must load safely."""
        return OrderedDict, ()


class QuantizedShard:
    """`records` are FSDP2's, for a whole weight or for its gate and up halves.

    The halves share a global scale, so they are quantized together, and the gate's all-gather carries both.
    """

    def __init__(self, records: list[Any], plan: Plan) -> None:
        self.records, self.plan = records, plan
        self.wholes = [torch.empty(gathered_shape(record), device="meta") for record in records]
        self.views = plan.as_ours(self.wholes)
        self.experts, n, k = self.views[0].shape
        # FSDP2 pads each rank's shard to that of the first.
        self.padded_experts, n = records[0].padded_sharded_param_size[0], n * len(self.views)
        forms = [(FORMATS[plan.recipe.weight_format], n, k)]
        # Only the master weights can give this form, unless it starts from the quantized ones.
        if not plan.recipe.saves_quantized_weights:
            forms.append((MXFP8, k, n))
        self.row_parts = len(forms[0][0].part_names)
        self.metas = [
            part
            for format, *sides in forms
            for part in format.empty(self.wholes[0], format.weight_shapes(self.padded_experts, *sides))
        ]
        self.sizes = [part.nbytes + -part.nbytes % _ALIGNMENT for part in self.metas]
        self.buffer: Tensor | None = None

    def attach(self) -> None:
        for index, tensor in enumerate(self._locals()):
            hooks = _Hook(self._before_gather, index), _Hook(self._after_gather, index)
            vars(tensor).update(zip(_HOOKS, hooks, strict=True))

    def is_attached(self) -> bool:
        """Moving, casting and assigning give a parameter a new local tensor."""
        return all(isinstance(vars(tensor).get(_HOOKS[0]), _Hook) for tensor in self._locals())

    def detach(self) -> None:
        for tensor in self._locals():
            for name in _HOOKS:
                vars(tensor).pop(name, None)

    def _locals(self) -> list[Tensor]:
        return [local_shard(record.sharded_param) for record in self.records]

    def _split(self, buffer: Tensor) -> list[Tensor]:
        pieces = zip(buffer[: sum(self.sizes)].split(self.sizes), self.metas, strict=True)
        return [piece[: meta.nbytes].view(self.padded_experts, -1) for piece, meta in pieces]

    def _typed(self, parts: list[Tensor], experts: int) -> list[Tensor]:
        """FP8 stays bytes, which the compiler and the ops both take."""
        return [
            part[:experts]
            .view(torch.uint8 if meta.itemsize == 1 else meta.dtype)
            .view(-1, *meta.shape[1:])
            .detach()
            for part, meta in zip(parts, self.metas, strict=True)
        ]

    def _refreshed(self) -> Tensor:
        """Quantizes the shard if it has changed, which `formats/refresh.py` sees with no hook or sync."""
        tensors = self._locals()
        original = self.plan.as_ours([tensor.detach() for tensor in tensors])
        if self.buffer is None:
            # Training could not write what was made under inference mode.
            with torch.inference_mode(False):
                self.buffer = tensors[0].new_zeros(sum(self.sizes), dtype=torch.uint8)
                self.fingerprints = new_fingerprints(original)
                self.parts = self._typed(self._split(self.buffer), len(tensors[0])) if len(tensors[0]) else []
        if self.parts:
            salt = salt_of(*(record.sharded_param for record in self.records), *tensors)
            rows, columns = self.parts[: self.row_parts], self.parts[self.row_parts :]
            with finding_changes(original, [salt] * len(original), [self.fingerprints]) as (_, changed):
                _native.refill(
                    changed, original, rows, True, columns, False, for_rust(self.plan.recipe), False
                )
        return self.buffer

    def _before_gather(self, index: int, mesh: Any) -> tuple[list[Tensor], None]:
        if index > 0:
            # FSDP2 needs something to gather for each parameter.
            return [self._locals()[index].new_zeros(16, dtype=torch.uint8)], None
        buffer = self._refreshed()
        # On a single rank, FSDP2 hands back only the first tensor.
        return [buffer] if self.padded_experts == self.experts else self._split(buffer), None

    def _after_gather(
        self,
        index: int,
        gathered: tuple[Tensor, ...],
        _: None,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> Any:
        """The parts are views of FSDP2's buffers, so `out` already holds the new ones."""
        if out is not None:
            return None
        parts = [part.detach() for part in gathered]
        if index == 0:
            parts = self._typed(self._split(parts[0]) if len(parts) == 1 else parts, self.experts)
        views = tuple(
            geometry_of(view) if len(self.records) == 1 or number == index else None
            for number, view in enumerate(self.views)
        )
        return gathered_weight(
            parts, for_rust(self.plan.recipe), views, geometry_of(self.wholes[index]), dtype
        ), ()
