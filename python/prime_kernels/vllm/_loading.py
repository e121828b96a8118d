"""Collects a layer's experts until they are whole, and then converts them.

The first load, a layerwise reload and a plain `model.load_weights` all reach the `weight_loader` of a
parameter. So the parameters that vLLM's models find are empty inlets, which pass each tensor to a `Loader`.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.reload.meta import CopyCounter, materialize_meta_tensor

from .. import ExpertLayout, Recipe
from ..formats import FP8_BLOCK
from . import _stacked
from ._host import AfterLoading, abort_reload, begins_reload, leave_reload, mark_partly_reloaded
from ._stored import PROJECTIONS, Form, stored_form
from ._weights import ServedProjection

_WEIGHT_PARTS = "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"
_LOADERS: "weakref.WeakSet[Loader]" = weakref.WeakSet()


class Inlet(torch.nn.Parameter):
    """Has no elements, so vLLM's layerwise reload does not wait for it, and a direct write to it fails."""

    key: str
    # vLLM keeps a copy of each parameter for as long as its layer lives, so a copy must not hold the layer.
    loader: Any

    def receive(self, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.loader().load(self.key, loaded_weight, args, kwargs)

    # Llama-4's loader reads this.
    receive.supports_moe_loading = True  # type: ignore[attr-defined]

    # The layerwise reload and verl each put their own loader on a parameter, which would go past ours.
    weight_loader = property(lambda self: self.receive, lambda self, loader: None)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """gpt-oss's loader and a reload in kernel format copy into a parameter, past its `weight_loader`."""
        if other.numel():
            self.receive(self, other)
        return self


class _Staged:
    """A parameter of vLLM's method while it is filled, in pieces: each expert's gate, up or down."""

    def __init__(self, tensor: Tensor, pieces: int) -> None:
        self.tensor, self.count, self.size = tensor, pieces, tensor.numel() // pieces
        self.filled: set[int] = set()

    def pieces(self, view: Tensor) -> set[int]:
        """Returns the pieces that a view of the tensor covers wholly."""
        if view.is_contiguous():
            start = int(view.storage_offset())
            return set(range(math.ceil(start / self.size), (start + view.numel()) // self.size))
        return set().union(*map(self.pieces, view if view.ndim == 3 else ()))


class _Writes(CopyCounter):  # type: ignore[misc]
    """Lists the views of a tensor that are written. A count could not tell a repeat from what is missing."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.address = tensor.data_ptr()
        self.views: list[Tensor] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_write = function.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.fill_)
        if is_write and args[0].untyped_storage().data_ptr() == self.address:
            self.views.append(args[0])
        return function(*args, **kwargs or {})


class Loader:
    """Gives a layer its inlets, and keeps the projections that it serves."""

    def __init__(self, layer: Any, prefix: str, recipe: Recipe, layout: ExpertLayout, stored: Form) -> None:
        self.layer, self.prefix, self.layout, self.stored = layer, prefix, layout, stored
        self.plain: Form = stored if stored.convention is None else stored_form(layer, None)
        self.device, config = torch.get_default_device(), layer.moe_config
        self.is_dummy, self.is_loaded = get_current_vllm_config().load_config.load_format == "dummy", False
        self.staged: dict[tuple[str, bool], _Staged] = {}
        # Whether the update that is under way has already converted this layer.
        self.is_updated = False
        _LOADERS.add(self)

        settings = recipe, config.has_bias, stored is not self.plain, config.tp_size > 1
        self.served = [
            ServedProjection(self.plain.parameters[f"{name}_weight"].data, *settings) for name in PROJECTIONS
        ]
        layer.served = self.module = AfterLoading(self.finish).module()
        for projection, served in zip(("gate_up", "down"), self.served, strict=True):
            for name, part in served.parts.items():
                self.module.register_parameter(f"{projection}_{name}", part)
        templates = self.plain.parameters | stored.parameters
        # Without an inlet, another format's name would fail in vLLM's loader, and leave the reload half done.
        self.refused = {f"{name}_{end}" for name in PROJECTIONS for end in _WEIGHT_PARTS} - templates.keys()
        inlets = dict.fromkeys(self.refused, "w2_weight") | {name: name for name in templates}
        for name, key in (inlets | _stacked.more_inlets(self)).items():
            inlet = Inlet(torch.empty(0, dtype=templates[key].dtype), requires_grad=False)
            # `RoutedExperts.load_weights` orients a scale by its `quant_method`.
            kind = getattr(templates[key], "quant_method", None)
            vars(inlet).update(key=name, loader=weakref.ref(self), quant_method=kind)
            layer.register_parameter(name, inlet)

    @torch.no_grad()
    def load(self, name: str, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` and `kwargs` are those of vLLM's `weight_loader`. With none, `tensor` is the parameter."""
        with self._refusing():
            if name.endswith(_stacked.OF_ALL):
                (name, tensor), args, kwargs = _stacked.this_ranks_scales(self, name, tensor), (), {}
            is_plain = name in self.plain.parameters and tensor.itemsize > 1
            form = self.plain if is_plain else self.stored
            if name not in self.refused and name not in self._needed(form, name.partition("_")[0]):
                return True
            template = form.parameters.get(name)
            if form.format is FP8_BLOCK and "scale" in name and tensor.itemsize == 1:
                # DeepSeek-V4 stores the scale of a square as a power of two.
                tensor = tensor.view(torch.float8_e8m0fnu).float()
            if template is None or (tensor.itemsize == 1) != (template.itemsize == 1):
                raise ValueError(
                    f"{self.prefix}.{name} must come in BF16, or in the format and the convention of the "
                    f"checkpoint that the engine started from, but came as {tensor.dtype}"
                )
            if tensor.itemsize == 1:
                tensor = tensor.view(template.dtype)
            elif name.endswith("weight") and self.layer.quant_config.get_name() == "gpt_oss_mxfp4":
                tensor = _stacked.bf16_after_mxfp4(self, name, tensor)
            staged = self.staged.get((name, is_plain)) or self._stage(name, template)
            with _Writes(staged.tensor) as writes, self._loading_as(form):
                loader = self.layer.weight_loader if args or kwargs else Tensor.copy_
                try:
                    result = loader(staged.tensor, tensor, *args, **kwargs)
                except RuntimeError as error:
                    raise ValueError(f"{self._wrong_shape(name, template, tensor)}: {error}") from error
            # Nothing is written for an expert of another rank.
            if writes.views:
                if not (pieces := set().union(*map(staged.pieces, writes.views))):
                    raise ValueError(self._wrong_shape(name, template, tensor))
                self._add((name, is_plain), staged, pieces)
            return result

    def _wrong_shape(self, name: str, template: Tensor, tensor: Tensor) -> str:
        return (
            f"{self.prefix}.{name} must fill experts of shape {list(template.shape[1:])} on this rank, but "
            f"came in shape {list(tensor.shape)}"
        )

    def _stage(self, name: str, template: Tensor) -> _Staged:
        is_down = name.startswith(PROJECTIONS[1])
        with self.device:
            tensor = materialize_meta_tensor(template)
        served = self.served[is_down]
        codes = next(iter(served.parts.values())).data.view(served.format.codes_dtype)
        if not self.is_loaded and (codes.shape, codes.dtype) == (tensor.shape, tensor.dtype):
            # A checkpoint may keep every layer's scales for the end, and there is no room for two of each.
            tensor.data = codes
        return _Staged(
            tensor, len(tensor) * (1 if is_down or not self.layer.moe_config.is_act_and_mul else 2)
        )

    def _add(self, key: tuple[str, bool], staged: _Staged, pieces: set[int]) -> None:
        # Nothing marks the start of an update in buckets, but a piece that comes again shows it. What is
        # still held then is of an update that was cut short, and must not be joined with this one.
        comes_again = self.is_updated or bool(pieces & staged.filled)
        if comes_again:
            _forget_update()
        if comes_again or begins_reload(self.module):
            self.staged.clear()
            staged.filled.clear()
        self.staged[key] = staged
        staged.filled |= pieces
        mark_partly_reloaded(self.module)
        if len(staged.filled) == staged.count and not self._lacking():
            self._convert()

    def finish(self) -> None:
        """vLLM calls this at the end of a load. An update may leave out a whole layer, but not a part."""
        with self._refusing():
            if self.is_dummy and not self.is_loaded:
                for name, template in self.plain.parameters.items():
                    self.load(name, torch.randn_like(template, device=self.device) / 1000, (), {})
            if self.staged or not self.is_loaded:
                raise ValueError(self.refusal())
        self.is_updated = False

    def refusal(self) -> str:
        return (
            f"{self.prefix} must get all of its experts in one checkpoint or update, since they are "
            f"converted together, but lacks {', '.join(self._lacking())} (w13 is the gate and up "
            "projections, and w2 is the down projection)"
        )

    def _needed(self, form: Form, projection: str) -> list[str]:
        return form.names(projection) + [f"{projection}_bias"] * self.layer.moe_config.has_bias

    def _parts(self, projection: str) -> tuple[Form, dict[str, _Staged | None]]:
        """Returns the form that a projection is coming in, and what has come of each of its parameters."""
        form = self.plain if (f"{projection}_weight", True) in self.staged else self.stored
        return form, {
            name: self.staged.get((name, form is self.plain or name.endswith("bias")))
            for name in self._needed(form, projection)
        }

    def _lacking(self) -> list[str]:
        lacking = []
        for projection in PROJECTIONS:
            for name, staged in self._parts(projection)[1].items():
                if staged is None:
                    lacking.append(name)
                elif missing := set(range(staged.count)) - staged.filled:
                    expert = min(missing) * len(staged.tensor) // staged.count
                    lacking.append(f"{name} of this rank's expert {expert}")
        return lacking

    def _convert(self) -> None:
        """Nothing that is served changes until both projections have been converted."""
        converted = []
        for projection, served in zip(PROJECTIONS, self.served, strict=True):
            form, parts = self._parts(projection)
            loaded = {name: staged.tensor for name, staged in parts.items() if staged}
            values = served.convert(form.read(self.prefix, projection, loaded, self.layout))
            if (bias := loaded.get(f"{projection}_bias")) is not None:
                values.append(self.layout.gate_first(bias) if projection == PROJECTIONS[0] else bias)
            converted.append(values)
        for served, values in zip(self.served, converted, strict=True):
            served.fill(values)
        self.is_loaded = self.is_updated = True
        self.staged.clear()
        leave_reload(self.module)

    @contextmanager
    def _loading_as(self, form: Form) -> Iterator[None]:
        """vLLM's `weight_loader` acts by the class of the layer's method."""
        # The method for BF16 is a module, which an assignment would register as a child.
        attributes = vars(self.layer)
        ours, attributes["quant_method"] = attributes["quant_method"], form.method
        try:
            yield
        finally:
            attributes["quant_method"] = ours

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """After an error, every layer has whole weights, old or new, and is ready for the next update."""
        try:
            yield
        except BaseException:
            _forget_update()
            abort_reload()
            raise


def _forget_update() -> None:
    for loader in _LOADERS:
        loader.staged.clear()
        loader.is_updated = False
