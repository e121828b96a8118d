"""The quantizer that transformers calls for each expert weight as it loads a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import QuantizedExperts
from ._experts import in_our_layout, weight_names
from ._freeze import put_frozen, quantized
from ._host import mark_initialized
from ._options import checked_experts_modules

_METHOD = "prime_kernels"
_BYTES_A_VALUE = {"bf16": 2, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16, "nvfp4_a16": 1 / 2 + 1 / 16}
Reader = Callable[[int, Any], tuple[QuantizedExperts, QuantizedExperts]]
Observer = Callable[[Any, str, Tensor], None]


def placeholder(layer: int) -> Tensor:
    """Stands among the weights for a quantized layer, so that transformers finds its module and device."""
    return torch.empty(layer + 1, 0, 0)


@register_quantization_config(_METHOD)
class LoadingConfig(QuantizationConfigMixin):
    """Lasts as long as the load. `read` gives a placeholder's weights, if the checkpoint is in 4 bits.

    `observe` sees a module, and the name and the original of a weight that has just been quantized.
    """

    def __init__(self, recipe: str, read: Reader | None, observe: Observer | None) -> None:
        self.quant_method, self.recipe, self.read, self.observe = _METHOD, recipe, read, observe  # type: ignore[assignment]
        self.error: Exception | None = None

    def __deepcopy__(self, memo: object) -> "LoadingConfig":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "recipe": self.recipe}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: LoadingConfig
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.weights = {
            f"{path}.{name}": module
            for path, module in checked_experts_modules(model).items()
            for name in weight_names(module)
        }
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.weights

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_expert = param_name in self.weights
        return _BYTES_A_VALUE[self.quantization_config.recipe] if is_expert else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Freeze(self.quantization_config, self.weights)


class _Freeze(ConversionOps):
    def __init__(self, config: LoadingConfig, weights: dict[str, Any]) -> None:
        self.config, self.weights = config, weights

    def convert(self, input_dict: dict[str, Any], *_: Any, missing_keys: Any = None, **kwargs: Any) -> Any:
        """Transformers would report an error as one of its own, after all else has loaded. So it is kept."""
        try:
            return {} if self.config.error else self._freeze(input_dict, missing_keys)
        except Exception as error:
            self.config.error = error
            raise

    def _freeze(self, input_dict: dict[str, Any], missing_keys: set[str]) -> dict[str, Any]:
        """Returns what transformers is still to put in the model."""
        ((key, value),) = input_dict.items()
        value, config = value[0] if isinstance(value, list) else value, self.config
        (path, _, name), module = key.rpartition("."), self.weights[key]
        if config.read and value.numel() == 0:
            for name, weight in zip(weight_names(module), config.read(len(value) - 1, module), strict=True):
                _check_shape(
                    f"{path}.{name}", weight.shape, in_our_layout(module, name, getattr(module, name)).shape
                )
                put_frozen(config.recipe, module, name, weight.to(value.device))
                missing_keys.discard(f"{path}.{name}")
        else:
            _check_shape(key, value.shape, getattr(module, name).shape)
            if config.read:
                # The maker of a 4-bit checkpoint chose to leave this layer out.
                module._prime_recipe = "bf16"
                return input_dict
            put_frozen(config.recipe, module, name, quantized(config.recipe, module, name, value.bfloat16()))
            missing_keys.discard(key)
            if config.observe:
                config.observe(module, name, value)
        mark_initialized(module)
        return {}


def _check_shape(key: str, got: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if tuple(got) != tuple(wanted):
        raise ValueError(f"{key} must have shape {list(wanted)}, by the model's config, but has {list(got)}")
