"""Keeps a quantized copy of one rank's shard of a weight, and has FSDP2 all-gather that copy.

FSDP2 calls `fsdp_pre_all_gather` and `fsdp_post_all_gather` if a parameter's local tensor has them. We set
these hooks as attributes of the tensor, and use no tensor subclass, so the master weights stay plain tensors
for optimizers and checkpoints.

A form is the weight quantized along one axis: along K for the forward, and along N for the input gradient. A
form consists of parts, which are its codes and its scales.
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
# In the buffer that holds all the parts, each part starts at a multiple of this many bytes.
_ALIGNMENT = 256


class Plan(NamedTuple):
    """Says how to quantize one weight: under which recipe, and how its parameters are laid out."""

    recipe: Recipe
    layout: ExpertLayout

    def as_ours(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the `[E, N, K]` views that `moe` takes: the whole weight, or its gate and up halves."""
        tensors = [tensor.mT for tensor in tensors] if self.layout.transposed else tensors
        return [tensors[0][:, ::2], tensors[0][:, 1::2]] if self.layout.interleaved else tensors


class _Hook(partial[Any]):
    """An all-gather hook that is left behind when its tensor is pickled or deep-copied."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the hook as an empty `OrderedDict`, which `torch.load(weights_only=True)` accepts.

        The hook itself refers to the model, and would take the whole model into a copy or a file.
        """
        return OrderedDict, ()


class QuantizedShard:
    """The quantized copy of this rank's shard of one weight, with the hooks that gather it.

    `records` holds FSDP2's `FSDPParam` for the weight, or two of them if the gate and up halves are separate
    parameters. The halves share a global scale, so they are quantized together, and the gate's all-gather
    carries both.
    """

    def __init__(self, records: list[Any], plan: Plan) -> None:
        self.records, self.plan = records, plan
        self.wholes = [torch.empty(gathered_shape(record), device="meta") for record in records]
        self.views = plan.as_ours(self.wholes)
        self.experts, n, k = self.views[0].shape
        # FSDP2 pads every rank's shard to the number of experts that the first rank has.
        self.padded_experts, n = records[0].padded_sharded_param_size[0], n * len(self.views)
        forms = [(FORMATS[plan.recipe.weight_format], n, k)]
        # Under some recipes, the input gradient starts from the forward's quantized weight. Under the others,
        # it reads the master weights quantized to MXFP8 along N, so that form has to be gathered too.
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
        """Returns whether the hooks are still in place.

        Moving, casting or assigning a parameter gives it a new local tensor, which has no hooks.
        """
        return all(isinstance(vars(tensor).get(_HOOKS[0]), _Hook) for tensor in self._locals())

    def detach(self) -> None:
        for tensor in self._locals():
            for name in _HOOKS:
                vars(tensor).pop(name, None)

    def _locals(self) -> list[Tensor]:
        return [local_shard(record.sharded_param) for record in self.records]

    def _split(self, buffer: Tensor) -> list[Tensor]:
        """Returns a view of each part in the buffer, as bytes with one row for each expert."""
        pieces = zip(buffer[: sum(self.sizes)].split(self.sizes), self.metas, strict=True)
        return [piece[: meta.nbytes].view(self.padded_experts, -1) for piece, meta in pieces]

    def _typed(self, parts: list[Tensor], experts: int) -> list[Tensor]:
        """Gives the parts their shapes and dtypes, and drops the padding after the first `experts` experts.

        FP8 parts stay uint8, which both the compiler and our ops accept.
        """
        return [
            part[:experts]
            .view(torch.uint8 if meta.itemsize == 1 else meta.dtype)
            .view(-1, *meta.shape[1:])
            .detach()
            for part, meta in zip(parts, self.metas, strict=True)
        ]

    def _refreshed(self) -> Tensor:
        """Returns the buffer, after quantizing the shard into it if the shard has changed.

        `formats/refresh.py` detects a change on the device, with no optimizer hook and no wait for the GPU.
        """
        tensors = self._locals()
        original = self.plan.as_ours([tensor.detach() for tensor in tensors])
        if self.buffer is None:
            # A buffer that was allocated in inference mode could not be written by a later training step.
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

    def _before_gather(self, index: int, mesh: Any) -> tuple[list[Tensor], bool]:
        """The `fsdp_pre_all_gather` of the parameter `records[index]`.

        Returns the tensors to gather, and whether this rank is the only one that the weight is sharded over.
        """
        is_alone = mesh.size() == 1
        if index == 0:
            buffer = self._refreshed()
            if not is_alone:
                # Each part is gathered separately, so that the ranks' experts end up contiguous in it.
                return self._split(buffer), False
        # There is nothing to send: the gate's all-gather carries the up half too, and a rank that is alone
        # reads its buffer in place. But FSDP2 needs a tensor for every parameter, so it gets a few bytes.
        return [self._locals()[index].new_zeros(16, dtype=torch.uint8)], is_alone

    def _after_gather(
        self,
        index: int,
        gathered: tuple[Tensor, ...],
        is_alone: bool,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> Any:
        """The `fsdp_post_all_gather` of `records[index]`. Wraps the gathered parts in a `GatheredWeight`.

        On later all-gathers, FSDP2 passes the earlier result as `out`. Its parts are views of buffers
        that have just been refilled, so nothing is left to do.
        """
        if out is not None:
            return None
        parts = [part.detach() for part in gathered]
        if index == 0:
            parts = self.parts if is_alone else self._typed(parts, self.experts)
        views = tuple(
            geometry_of(view) if len(self.records) == 1 or number == index else None
            for number, view in enumerate(self.views)
        )
        return gathered_weight(
            parts, for_rust(self.plan.recipe), views, geometry_of(self.wholes[index]), dtype
        ), ()
