"""Collects the tensors of a layer's experts as vLLM loads them, and converts them once all have arrived.

Weights arrive in three ways: the first load, a layerwise reload, and a plain `model.load_weights`, which a
trainer may call once for each bucket of tensors. All three call the `weight_loader` of a parameter. So the
layer shows vLLM's models only inlets: empty parameters, under the names that the models expect, which pass
each tensor to the layer's `Loader`.

The loader stages the tensors in temporary buffers, which vLLM's own `weight_loader` fills. When every expert
is complete, the loader converts the buffers into the `ServedProjection`s that the kernels read. `_stored.py`
defines the forms in which the tensors can arrive.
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

# The endings that vLLM's quantized methods give the parameters of a weight.
_WEIGHT_PARTS = "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"
# The loader of every layer in this process, since an update that fails or restarts concerns them all.
_LOADERS: "weakref.WeakSet[Loader]" = weakref.WeakSet()


class Inlet(torch.nn.Parameter):
    """An empty parameter that passes whatever is loaded into it to the layer's `Loader`.

    Because it has no elements, vLLM's layerwise reload does not wait for it to be filled, and code that
    writes into it directly fails.
    """

    key: str
    # A weak reference to the `Loader`. vLLM keeps a copy of each parameter for as long as the layer lives, so
    # a strong reference would keep the layer alive for ever.
    loader: Any

    def receive(self, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.loader().load(self.key, loaded_weight, args, kwargs)

    # Llama-4's loader looks for this flag on a `weight_loader`.
    receive.supports_moe_loading = True  # type: ignore[attr-defined]

    # Assignments are ignored. The layerwise reload and verl both assign a `weight_loader` of their own, which
    # would bypass ours.
    weight_loader = property(lambda self: self.receive, lambda self, loader: None)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Treats a copy as a load of the whole parameter.

        gpt-oss's loader, and a reload in vLLM's kernel format, call `copy_` and not the `weight_loader`.
        """
        if other.numel():
            self.receive(self, other)
        return self


class _Staged:
    """The temporary buffer for one parameter of vLLM's method, and a record of which pieces are filled.

    A piece is one expert's gate, up or down projection. Pieces are numbered in the order of memory.
    """

    def __init__(self, tensor: Tensor, pieces: int) -> None:
        self.tensor, self.count, self.size = tensor, pieces, tensor.numel() // pieces
        self.filled: set[int] = set()

    def pieces(self, view: Tensor) -> set[int]:
        """Returns the numbers of the pieces that a view of the buffer covers completely."""
        if view.is_contiguous():
            start = int(view.storage_offset())
            return set(range(math.ceil(start / self.size), (start + view.numel()) // self.size))
        return set().union(*map(self.pieces, view if view.ndim == 3 else ()))


class _Writes(CopyCounter):  # type: ignore[misc]
    """A dispatch mode that lists the views of a buffer that vLLM's `weight_loader` writes.

    vLLM's `CopyCounter` only counts elements, so a piece that arrived twice would hide one that is missing.
    """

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
    """Registers a layer's inlets, stages what arrives through them, and owns the weights that are served.

    Tensors may arrive in either of two forms: `stored`, the form of the checkpoint that the engine started
    from, or `plain`, which is BF16. For a BF16 checkpoint the two are the same object.
    """

    def __init__(self, layer: Any, prefix: str, recipe: Recipe, layout: ExpertLayout, stored: Form) -> None:
        self.layer, self.prefix, self.layout, self.stored = layer, prefix, layout, stored
        self.plain: Form = stored if stored.convention is None else stored_form(layer, None)
        self.device, config = torch.get_default_device(), layer.moe_config
        self.is_dummy, self.is_loaded = get_current_vllm_config().load_config.load_format == "dummy", False
        # The key is a parameter's name, and whether the parameter is arriving in the plain form.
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
        # The parameter names of other formats get inlets too, so that `load` can refuse them cleanly. vLLM's
        # loader would otherwise fail on the unknown name, and leave the reload half done.
        self.refused = {f"{name}_{end}" for name in PROJECTIONS for end in _WEIGHT_PARTS} - templates.keys()
        inlets = dict.fromkeys(self.refused, "w2_weight") | {name: name for name in templates}
        for name, key in (inlets | _stacked.more_inlets(self)).items():
            inlet = Inlet(torch.empty(0, dtype=templates[key].dtype), requires_grad=False)
            # `RoutedExperts.load_weights` reads a scale's `quant_method` to decide whether to transpose it.
            kind = getattr(templates[key], "quant_method", None)
            vars(inlet).update(key=name, loader=weakref.ref(self), quant_method=kind)
            layer.register_parameter(name, inlet)

    @torch.no_grad()
    def load(self, name: str, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stages one tensor for the parameter `name`, and converts the layer if the layer is then complete.

        `args` and `kwargs` are passed on to vLLM's `weight_loader`, and say which expert and projection the
        tensor is. If both are empty, `tensor` holds the whole parameter.
        """
        with self._refusing():
            if name.endswith(_stacked.OF_ALL):
                (name, tensor), args, kwargs = _stacked.this_ranks_scales(self, name, tensor), (), {}
            is_plain = name in self.plain.parameters and tensor.itemsize > 1
            form = self.plain if is_plain else self.stored
            if name not in self.refused and name not in self._needed(form, name.partition("_")[0]):
                # We do not use this tensor, which is an input scale, for example. True tells vLLM that it
                # loaded.
                return True
            template = form.parameters.get(name)
            if form.format is FP8_BLOCK and "scale" in name and tensor.itemsize == 1:
                # DeepSeek-V4 stores the scale of each 128 x 128 block in E8M0, and the buffer holds FP32.
                tensor = tensor.view(torch.float8_e8m0fnu).float()
            if template is None or (tensor.itemsize == 1) != (template.itemsize == 1):
                raise ValueError(
                    f"{self.prefix}.{name} must come in BF16, or in the format and the convention of the "
                    f"checkpoint that the engine started from, but came as {tensor.dtype}"
                )
            if tensor.itemsize == 1:
                if kwargs.get("expert_id") is not None:
                    _stacked.refuse_single_expert(self)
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
            # vLLM's `weight_loader` writes nothing if the expert belongs to another rank.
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
        """Returns an unfilled buffer for the parameter `name`."""
        is_down = name.startswith(PROJECTIONS[1])
        with self.device:
            tensor = materialize_meta_tensor(template)
        served = self.served[is_down]
        codes = next(iter(served.parts.values())).data.view(served.format.codes_dtype)
        if not self.is_loaded and (codes.shape, codes.dtype) == (tensor.shape, tensor.dtype):
            # On the first load, stage the codes in the memory that will serve them. A checkpoint may put all
            # scales at its end, so that every layer is staged at once, and two copies of all the codes would
            # not fit.
            tensor.data = codes
        return _Staged(
            tensor, len(tensor) * (1 if is_down or not self.layer.moe_config.is_act_and_mul else 2)
        )

    def _add(self, key: tuple[str, bool], staged: _Staged, pieces: set[int]) -> None:
        """Records that `pieces` of a buffer are filled, and converts the layer if nothing is missing."""
        # Nothing marks the start of an update that arrives in buckets, but a piece that arrives a second time
        # shows that a new update has begun. Whatever is still staged then belongs to an update that was cut
        # short, and must not be mixed with the new one.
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
        """Raises if the layer is incomplete. vLLM calls this method at the end of a load.

        The first load must bring all of the layer's experts. An update may bring all of them or none. Under
        `load_format="dummy"`, this method fills the layer with random weights.
        """
        with self._refusing():
            if self.is_dummy and not self.is_loaded:
                for name, template in self.plain.parameters.items():
                    self.load(name, torch.randn_like(template, device=self.device) / 1000, (), {})
            if self.staged or not self.is_loaded:
                raise ValueError(self.refusal())
        self.is_updated = False

    def refusal(self) -> str:
        """Returns the error message for a layer whose experts have only partly arrived."""
        return (
            f"{self.prefix} must get all of its experts in one checkpoint or update, since they are "
            f"converted together, but lacks {', '.join(self._lacking())} (w13 is the gate and up "
            "projections, and w2 is the down projection)"
        )

    def _needed(self, form: Form, projection: str) -> list[str]:
        """Returns the names of the parameters that make a projection complete in a form."""
        return form.names(projection) + [f"{projection}_bias"] * self.layer.moe_config.has_bias

    def _parts(self, projection: str) -> tuple[Form, dict[str, _Staged | None]]:
        """Returns the form in which a projection is arriving, and each parameter's buffer, or None."""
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
        """Converts the staged buffers to the recipe's format, and copies the result into the served weights.

        Both projections are converted before either is copied, so an error leaves the old weights intact.
        """
        converted = []
        for projection, served in zip(PROJECTIONS, self.served, strict=True):
            form, parts = self._parts(projection)
            loaded = {name: staged.tensor for name, staged in parts.items() if staged}
            values = served.convert(form.read(self.prefix, projection, loaded, self.layout, served.format))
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
        """Puts vLLM's method for `form` on the layer, in place of ours, for the duration of a load.

        vLLM's `weight_loader` decides how to place a tensor by the class of the layer's `quant_method`.
        """
        # Write to the layer's dict directly. vLLM's method for BF16 is an `nn.Module`, so a normal assignment
        # would register it as a child of the layer.
        attributes = vars(self.layer)
        ours, attributes["quant_method"] = attributes["quant_method"], form.method
        try:
            yield
        finally:
            attributes["quant_method"] = ours

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Abandons the update in all layers if the body raises.

        Every layer then has complete weights, either its old or its new ones, and can take the next update.
        """
        try:
            yield
        except BaseException:
            _forget_update()
            abort_reload()
            raise


def _forget_update() -> None:
    """Drops what every layer has staged, so that the next tensor begins a new update."""
    for loader in _LOADERS:
        loader.staged.clear()
        loader.is_updated = False
