"""Holds every use of vLLM's private names, and every patch that the plugin makes to vLLM.

tests/package/test_imports.py checks that each of these names exists in the installed vLLM.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

# The modules that define vLLM's methods for experts. `selecting_no_kernel` patches each of them.
_METHODS = [
    importlib.import_module(f"vllm.model_executor.layers.{name}")
    for name in (
        "fused_moe.unquantized_fused_moe_method",
        "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4",
        "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8",
        "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_mxfp8",
        "quantization.fp8",
        "quantization.modelopt",
        "quantization.mxfp4",
    )
]


def config_without_us(model: str, hf_config: Any, revision: str | None) -> Any:
    """Has vLLM pick and build a checkpoint's quantization config, as it does when the user names none."""
    stored = ModelArchConfigConvertorBase(hf_config, hf_config.get_text_config()).get_quantization_config()
    # A stand-in for a `ModelConfig`, with only the fields that `_verify_quantization` and `get_quant_config`
    # read.
    model_config = SimpleNamespace(
        model=model,
        revision=revision,
        hf_config=hf_config,
        hf_overrides={},
        quantization=None,
        quantization_config=None,
        allow_deprecated_quantization=False,
        model_arch_config=SimpleNamespace(
            quantization_config=stored,
            total_num_attention_heads=stored.get("total_num_heads"),
            total_num_kv_heads=stored.get("total_num_kv_heads"),
        ),
    )
    ModelConfig._verify_quantization(model_config)
    if model_config.quantization is None:
        raise ValueError(
            f"{model} must name a quantization method that vLLM knows, but its quantization config has only "
            f"the keys {[*stored]}"
        )
    config = get_quant_config(model_config, LoadConfig())
    config.maybe_update_config(model, hf_config=hf_config, revision=revision)
    return config


@contextmanager
def selecting_no_kernel() -> Iterator[None]:
    """Stops vLLM's methods for experts from selecting a kernel as they are constructed.

    We construct such a method only to load weights with it. Its constructor would otherwise raise for any
    layer that vLLM's own kernels cannot run on this device.
    """
    with ExitStack() as stack:
        for module in _METHODS:
            for name in filter(re.compile(r"select_\w+_moe_backend").fullmatch, dir(module)):
                stack.enter_context(mock.patch.object(module, name, return_value=(None, None)))
        yield


class AfterLoading(QuantizeMethodBase):  # type: ignore[misc]
    """Runs a callback when vLLM has finished loading weights.

    vLLM has no hook for the end of a load. It does call `process_weights_after_loading` on the `quant_method`
    of every module, so this class poses as the quantization method of an empty module.
    """

    requires_device_loading = False

    def __init__(self, call: Callable[[], None]) -> None:
        self.call = call

    def process_weights_after_loading(self, layer: Any) -> None:
        self.call()

    def create_weights(self, *args: object, **kwargs: object) -> None:
        """Does nothing. vLLM's base class requires this method and `apply`, but the module is no layer."""

    apply = create_weights

    def module(self) -> torch.nn.Module:
        """Returns the empty module, which must become part of the model for vLLM to find it."""
        module: Any = torch.nn.Module()
        module.quant_method = self
        return module


def begins_reload(module: torch.nn.Module) -> bool:
    """Returns whether a layerwise reload is under way and has not yet loaded anything into the module."""
    return (info := layerwise.get_layerwise_info(module)).can_load() and not info.load_numel


def mark_partly_reloaded(module: torch.nn.Module) -> None:
    """Makes a layerwise reload that is under way call the module's `quant_method` when the reload ends."""
    if (info := layerwise.get_layerwise_info(module)).can_load():
        info.load_numel = 1


def leave_reload(module: torch.nn.Module) -> None:
    """Takes a module out of any layerwise reload, and restores the tensors that the reload had set aside."""
    if (info := layerwise.get_layerwise_info(module)).kernel_tensors is not None:
        layerwise._place_kernel_tensors(module, info)
        info.reset()


def abort_reload() -> None:
    """Takes every module out of the layerwise reload, after an error.

    vLLM would otherwise leave each layer that it had not finished on the meta device.
    """
    for module in list(layerwise.LAYERWISE_INFO):
        leave_reload(module)


def adapter_ids(punica_wrapper: Any) -> torch.Tensor:
    """Returns the buffer into which vLLM writes each token's adapter slot before a step, or -1 for none."""
    # A CUDA graph runs a padded batch, so it also reads entries that vLLM has not written. Those entries must
    # start as -1.
    return punica_wrapper._token_lora_indices.fill_(-1)


@functools.cache
def patch_lora(layer_class: type, take_experts: Callable[..., dict[str, Any]]) -> None:
    """Patches vLLM's LoRA code to use `layer_class`, and to give the experts' tensors to `take_experts`.

    vLLM has no registry of LoRA layer classes. Its own reading of an adapter does not suit us either: it
    rounds B before it scales B, and it accepts only one layout of the experts' pairs for each model. So
    `take_experts(modules, loras, tensors, peft_helper)` gets the tensors as they are in the adapter's file.
    It must remove our layers' entries from `loras`, and return the entries that replace them.
    """
    from vllm.lora import utils
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    read, merge = LoRAModel.from_lora_tensors.__func__, LoRAModelManager._create_merged_loras_inplace
    read_config = PEFTHelper.from_dict.__func__

    def read_and_keep(cls: type, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(read).bind(cls, *args, **kwargs).arguments
        adapter, skipped = read(cls, *args, **kwargs), given.get("skip_prefixes") or []
        kept = {
            name: tensor
            for name, tensor in given["tensors"].items()
            if ".experts." in name and not cls._should_skip_module(name, skipped)  # type: ignore[attr-defined]
        }
        adapter.prime_source = kept, given["peft_helper"]
        return adapter

    def take_and_merge(manager: Any, adapter: Any) -> None:
        entries = take_experts(manager.modules, adapter.loras, *vars(adapter).pop("prime_source", ({}, None)))
        if adapter.loras:
            merge(manager, adapter)
        adapter.loras.update(entries)

    def check_and_read_config(cls: type, config: dict[str, Any]) -> Any:
        if config.get("rank_pattern") or config.get("alpha_pattern"):
            raise ValueError(
                "this vLLM ignores an adapter's rank_pattern and alpha_pattern, which PEFT also sets when "
                "target_modules reach the experts: use vLLM 0.33 or later, or train with target_parameters"
            )
        return read_config(cls, config)

    utils._all_lora_classes = layer_class, *utils._all_lora_classes
    LoRAModel.from_lora_tensors = classmethod(read_and_keep)
    LoRAModelManager._create_merged_loras_inplace = take_and_merge
    if not hasattr(PEFTHelper, "get_rank_and_scaling"):
        PEFTHelper.from_dict = classmethod(check_and_read_config)
