"""Turns the tensors of a checkpoint, or of one of its shards, into a `state_dict` that the model takes."""

import copy
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Export, StoredModel
from ..formats import MXFP4, FrozenWeight
from ._activation import layout_of
from ._experts import weight_names
from ._frozen import as_frozen
from ._names import Names


def as_weights(model: Any, state: Any, strict: bool) -> Any:
    """Returns `state` with a checkpoint's tensors converted to the keys and weights that the model has.

    A shard may hold only part of a weight, such as some of its experts. Unless `strict`, the missing part is
    filled in with the model's current values.
    """
    if not _stored_names(state, model.state_dict()):
        return state
    state, names = copy.copy(state), Names(model)
    _read_quantized(names, state, strict)
    for keys, group in names.groups(state.keys() - names.state.keys()).items():
        if not keys or not state.keys().isdisjoint(keys):
            continue
        tensors = {name: state.pop(name) for name in group}
        held = {key: names.state[key] for key in keys}
        if not strict and all(type(weight) is Tensor and not weight.is_meta for weight in held.values()):
            shapes = {key: weight.to("meta") for key, weight in held.items()}
            if tensors.keys() < names.revert(shapes).keys():
                device = tensors[group[0]].device
                tensors = {name: part.to(device) for name, part in names.revert(held).items()} | tensors
        state.update(names.convert(tensors))
    return state


def _stored_names(state: Any, weights: Mapping[str, Tensor]) -> list[str]:
    """Returns the names in `state` that are a checkpoint's tensors, and not yet any of the model's `weights`.

    Most such names are not keys of `weights`. But in ModelOpt's fused form, a weight's codes have the
    weight's own name, and are recognized by their dtype, uint8.
    """
    return [
        name
        for name, tensor in state.items()
        if name not in weights
        or (getattr(tensor, "dtype", None) == torch.uint8 and weights[name].is_floating_point())
    ]


def _read_quantized(names: Names, state: dict[str, Any], strict: bool) -> None:
    """Replaces the codes and scales of each quantized layer in `state` with `FrozenWeight`s, in place."""
    layers = StoredModel({name: state[name] for name in _stored_names(state, names.state)}).experts
    divides = any(name.endswith(("_packed", "_global_scale")) for name in state)
    convention = "compressed-tensors" if divides else "modelopt"
    likes_in = functools.cache(names.export_names)
    for prefix, endings in layers.items():
        if (path := names.path_of(prefix)) is None:
            continue
        module = names.model.get_submodule(path)
        tensors = {prefix + ending: state.pop(prefix + ending) for ending in endings}
        held = [names.state[f"{path}.{name}"] for name in weight_names(module)]
        if not strict and isinstance(held[0], FrozenWeight) and held[0].format.block and not held[0].is_meta:
            # Export the model's current weights, to fill in the tensors that this shard lacks. The export
            # must be in the shard's form: the family's own, or else the convention's general one. gpt-oss's
            # own names have no expert's number, and DeepSeek-V4's end with "weight" and "scale".
            is_own = not min(endings)[0].isdecimal() or (
                names.model_type == "deepseek_v4" and min(endings).endswith((".weight", ".scale"))
            )
            export, model_type = Export(convention), names.model_type if is_own else ""
            like = likes_in(export.convention_for(held[0].format))[path]
            like = like if like.startswith(prefix) else names.published(like)
            rest = export.layer(like, *(weight.packed for weight in held), model_type=model_type)
            if held[0].format is MXFP4:
                rest = _rest_in_mxfp4(module, rest, tensors)
            tensors = tensors if rest.keys().isdisjoint(tensors) else rest | tensors
        stored = StoredModel(tensors)
        for name, weight in zip(weight_names(module), held, strict=True):
            packed = stored.read_experts(prefix, name, interleaved=layout_of(module).interleaved)
            state[f"{path}.{name}"] = as_frozen(module, name, packed, weight.dtype)


def _rest_in_mxfp4(module: Any, held: dict[str, Tensor], shard: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that may fill in a shard, from `held`, an export of the module's MXFP4 weights.

    Loading resets the scale of each block of zeros. If a shard brings scales ahead of their codes, the old
    codes decide which scales are reset. The module therefore keeps such scales until their codes arrive.
    """
    # A shard in NVFP4 must bring whole layers, since its scales do not combine with those of MXFP4.
    if any(tensor.dtype in (torch.float32, torch.float8_e4m3fn) for tensor in shard.values()):
        return {}
    early = vars(module).setdefault("_prime_early_scales", {})
    held = held | {name: scales for name, scales in early.items() if name in held}
    with_codes = {_matrix_of(name) for name in shard if "scale" not in name}
    early.update({name: scales.clone() for name, scales in shard.items() if "scale" in name})
    for name in [name for name in early if _matrix_of(name) in with_codes]:
        del early[name]
    return held


def _matrix_of(name: str) -> str:
    return re.sub(r"\.(weight\w*|scale)$|_(blocks|scales)$", "", name)
