"""The `HfQuantizer` through which `from_pretrained` reads a quantized checkpoint, and dequantizes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import Transpose
from transformers.quantizers.base import HfQuantizer

from ..checkpoint import StoredModel
from ..formats import Format, FrozenWeight
from ._activation import layout_of
from ._experts import weight_names
from ._frozen import as_frozen
from ._host import forget_quantizer
from ._names import Names
from ._options import checked_experts_modules, experts_modules


class Reader(HfQuantizer):
    """Gives transformers' loader each quantized weight's values, and then detaches itself from the model.

    The model ends as if it had been loaded from an unquantized checkpoint.

    Attributes:
        tensors: any `state_dict` that the caller passed in place of files. `get_hf_quantizer` sets it.
        prefixes: for the path of each experts module that is stored quantized, its prefix in the files.
        weights: for the key of each expert weight, its module.
    """

    is_trainable = True
    tensors: dict[str, Tensor] | None = None

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **details: Any) -> None:
        modules, files = checked_experts_modules(model), details["checkpoint_files"] or []
        self.stored = StoredModel(
            [file for file in files if file.endswith(".safetensors")] or self.tensors or {}
        )
        names = Names(model)
        self.prefixes = {path: prefix for prefix in self.stored.experts if (path := names.path_of(prefix))}
        self.weights = {
            f"{path}.{name}": module for path, module in modules.items() for name in weight_names(module)
        }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        forget_quantizer(model)

    def read_weights(self, load: Any, model: Any, state: Any, files: Any, settings: Any) -> Any:
        """Calls transformers' loader `load`, which sees a weight's codes and scales as one lazy tensor."""
        _compare_shares(settings.weight_mapping or [])
        with self.stored as stored:
            if stored.experts or stored.dense:
                state, files = self._lazy_state(model, settings.weight_mapping), None
            return load(model, state, files, settings)

    def expected(self, model: Any) -> dict[str, Tensor]:
        """Returns the model's expert weights that will be read, by key.

        A pipeline stage has only some of the layers, and a tied weight is not stored.
        """
        modules = experts_modules(model)
        keys = [key for key in self.weights if key.rpartition(".")[0] in modules]
        return {key: model.get_parameter(key) for key in keys if key not in model.all_tied_weights_keys}

    def read_experts(self, key: str, empty: Tensor, index: Any) -> Tensor:
        """Returns the part `index` of the stored weight for the parameter `empty`, whose key is `key`."""
        values = self.read_packed(key, empty, index).read()
        return values if index is ... else values[(slice(None), *index[1:])].contiguous()

    def read_packed(self, key: str, empty: Tensor, index: Any, format: Format | None = None) -> FrozenWeight:
        """Returns the whole experts that `index` reaches, in `format` or else as they are stored."""
        (path, _, name), module = key.rpartition("."), self.weights[key]
        share = None if index is ... else range(len(empty))[index[0]]
        # A rank that holds no experts reads the first one anyway, to get an empty weight of the right shape.
        experts = [0] if share is not None and not share else share
        interleaved = layout_of(module).interleaved
        packed = self.stored.read_experts(self.prefixes[path], name, experts, interleaved, format)
        weight: Any = as_frozen(module, name, packed, empty.dtype)
        return weight if experts is share else weight[:0]

    def _lazy_state(self, model: Any, steps: list[Any]) -> dict[str, Any]:
        """Returns a `state_dict` for the loader, in which each quantized weight is a `_Lazy`."""
        stored, names = self.stored, Names(model, steps)
        state: dict[str, Any] = {name: stored.read(name) for name in stored.plain}
        for name, tensor in state.items():
            is_packed = tensor.itemsize == 1 and tensor.ndim > 1 and not names.keys_of(f"{name}_scale")
            if is_packed and any(names.state[key].itemsize > 1 for key in names.keys_of(name)):
                raise ValueError(
                    f"{name} is quantized in a layout that prime_kernels does not read: load the model's "
                    "BF16 checkpoint, or pass transformers' own quantization_config for this format"
                )
        for name in stored.dense:
            state[name] = _Lazy(stored.dense_shape(name), partial(_read_dense, stored, name))
        for key, empty in self.expected(model).items():
            if key.rpartition(".")[0] in self.prefixes:
                state[key] = _Lazy(empty.shape, partial(self.read_experts, key, empty))
        return state


@dataclass
class _Lazy:
    """Imitates a safetensors slice, which transformers indexes to read a whole tensor or a rank's share."""

    shape: tuple[int, ...]
    read: Callable[[Any], Tensor]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(index)


def _read_dense(stored: StoredModel, name: str, index: Any) -> Tensor:
    return stored.read_dense(name)[index].contiguous()


class _TransposeIfNeeded(Transpose):
    """Transposes an expert weight if its last two axes do not match the parameter's.

    Transformers' `Transpose` compares the experts axis too. A rank's share never matches on that axis, so
    every share would be transposed.
    """

    def convert(  # type: ignore[override]
        self, input_dict: Any, source_patterns: Any, target_patterns: Any, **details: Any
    ) -> Any:
        (value,) = input_dict.values()
        weight = value[0] if isinstance(value, list) else value
        if weight.shape[1:] != details["model"].get_parameter(details["full_layer_name"]).shape[1:]:
            weight = weight.mT.contiguous()
        return {self.get_target_pattern(input_dict, source_patterns, target_patterns): weight}


def _compare_shares(steps: list[Any]) -> None:
    """Replaces each `Transpose` that decides by shape with `_TransposeIfNeeded`.

    Qwen3-VL-MoE has such a step, because its checkpoints hold the experts either way round.
    """
    for operations in (getattr(step, "operations", []) for step in steps):
        for index, op in enumerate(operations):
            if type(op) is Transpose and op.check_dims and {op.dim0, op.dim1} == {1, 2}:
                operations[index] = _TransposeIfNeeded(1, 2, check_dims=True)
