"""Wraps methods of PEFT, so that a LoRA on frozen experts runs inside `moe`.

PEFT adapts `target_parameters` by adding B @ A to the weight. For frozen experts, each pair of LoRA A and B
is passed to `moe` instead.
"""

import inspect
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.auto import _BaseAutoPeftModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from ._adapter_recipe import LOADING, follow_recorded_recipe, record_recipe
from ._frozen import is_frozen
from ._host import READ_WEIGHTS, has_own_adapter, implementation_of, is_expert_parallel, wraps
from ._options import NAMES
from ._quantizer import DEQUANTIZING


def _takes_pairs(wrapper: Any) -> bool:
    """Returns whether this wrapper's LoRA goes to `moe` as A and B, and is not added to its parameter."""
    module = wrapper.get_base_layer()
    is_weight = not wrapper.parameter_name.endswith("_bias")
    return is_weight and is_frozen(module) and implementation_of(module.config) in NAMES


@wraps(ParamWrapper, "_activate_lora")
def add_to_the_weight(original: Any, wrapper: Any, *args: Any) -> Any:
    """Stops PEFT from adding the adapter to a frozen weight, since quantizing the sum would round it away."""
    return nullcontext() if _takes_pairs(wrapper) else original(wrapper, *args)


@wraps(ParamWrapper)
def forward(original: Any, wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Passes the active adapters to `experts_forward` as `prime_lora`, concatenated along their rank."""
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if active and not (wrapper.disable_adapters or wrapper.merged) and _takes_pairs(wrapper):
        # Earlier versions of PEFT, which lack this attribute, take a weight's input and output features the
        # other way round.
        if not hasattr(wrapper, "_did_swap_in_out_features"):
            raise RuntimeError("LoRA on frozen experts needs a later PEFT: 0.22 is known to work")
        if is_expert_parallel(wrapper.get_base_layer()):
            raise ValueError("PEFT cannot adapt experts under expert parallelism: shard the model with FSDP2")
        a, b = zip(*(_pair(wrapper, name) for name in active), strict=True)
        pair = torch.cat(a, 1).bfloat16(), torch.cat(b, 2).bfloat16()
        kwargs["prime_lora"] = kwargs.get("prime_lora", {}) | {wrapper.parameter_name: pair}
    return original(wrapper, x, *args, **kwargs)


def _pair(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Returns LoRA A as `[E, r, K]` and LoRA B as `[E, N, r]`, with the adapter's scaling folded into B."""
    a, b, experts = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts
    b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return a.unflatten(0, (experts, -1)), b * wrapper.scaling[adapter]


@wraps(BaseTuner, "_check_merge_allowed")
def check_merge_allowed(original: Any, tuner: BaseTuner) -> None:
    """Refuses to merge into frozen experts. PEFT calls this before it merges any layer."""
    for path, part in tuner.model.named_modules():
        if isinstance(part, ParamWrapper) and is_frozen(part.get_base_layer()):
            raise ValueError(
                f"The adapter cannot be merged into {path}, whose weights are frozen: quantizing them again "
                "would round most of it away. Nothing has changed. Save the adapter, and merge it into the "
                "BF16 or FP8 checkpoint with `python -m prime_kernels quantize MODEL OUT --adapter DIR`. "
                f"{DEQUANTIZING}. Only a large adapter survives a merge into dequantized weights"
            )
    original(tuner)


@wraps(PeftModel)
def save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if given.get("is_main_process", True):
        for name in given.get("selected_adapters") or model.peft_config:
            record_recipe(model, Path(given["save_directory"], "" if name == "default" else name))


@wraps(PeftModel)
def load_adapter(original: Any, model: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies the adapter's recorded recipe. `PeftModel.from_pretrained` calls this method too."""
    result = original(model, model_id, *args, **kwargs)
    follow_recorded_recipe(model.get_base_model(), model_id, len(model.peft_config), kwargs)
    return result


@wraps(_BaseAutoPeftModel)
def from_pretrained(
    original: Any, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Tells `with_recorded_recipe` which adapter's base model is being loaded."""
    loading = LOADING.set(pretrained_model_name_or_path)
    try:
        return original(kind, pretrained_model_name_or_path, *args, **kwargs)
    finally:
        LOADING.reset(loading)


@wraps(ParamWrapper, "_load_from_state_dict")
def load_pairs(original: Any, wrapper: Any, state: dict[str, Any], prefix: str, *details: Any) -> None:
    _reorder(wrapper, state, prefix)
    original(wrapper, state, prefix, *details)


@wraps(PreTrainedModel, READ_WEIGHTS)
def read_adapter(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
) -> Any:
    """Applies `_reorder` in transformers' `load_adapter` too, which does not call `load_state_dict`."""
    if has_own_adapter(model) and checkpoint_files and checkpoint_files[0].endswith(".safetensors"):
        state_dict = load_file(checkpoint_files[0])
        for path, part in model.named_modules():
            if isinstance(part, ParamWrapper):
                _reorder(part, state_dict, f"base_model.model.{path}.")
    return original(model, state_dict, checkpoint_files, *args, **kwargs)


def _reorder(outer: Any, state: dict[str, Any], prefix: str) -> None:
    """Swaps a module's two LoRA pairs in `state` if they were saved in the opposite order.

    Version 0.1.0 of this package saved some adapters with `down_proj` first. PEFT tells a module's pairs
    apart only by how their wrappers nest, but the pairs' shapes show which weight each belongs to.
    """
    if not isinstance(inner := outer.base_layer, ParamWrapper):
        return
    widths = [(wrapper.in_features, wrapper.out_features) for wrapper in (outer, inner)]
    for ending in [key.removeprefix(f"{prefix}lora_A") for key in state if key.startswith(f"{prefix}lora_A")]:
        keys = [f"{prefix}{level}lora_{side}{ending}" for level in ("", "base_layer.") for side in "AB"]
        if all(key in state for key in keys):
            tensors = [state[key] for key in keys]
            found = [(a.shape[1], b.shape[0]) for a, b in (tensors[:2], tensors[2:])]
            if found == widths[::-1] != widths:
                state.update(zip(keys, tensors[2:] + tensors[:2], strict=True))
