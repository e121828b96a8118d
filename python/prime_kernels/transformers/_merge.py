"""Merges a LoRA adapter into a checkpoint's weights, one weight at a time, by PEFT's own arithmetic."""

import re
from typing import Any

import torch
from torch import Tensor

# The values of `init_lora_weights` that leave the base weights alone. The others, such as PiSSA, change them.
_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"
_ADVICE = "merge it into the BF16 model with PEFT's merge_and_unload, save that, and quantize the result"


class Adapter:
    """A saved LoRA, loaded so that it can be merged into one weight at a time.

    `model` must be on the meta device, and is modified. `keys` holds the weights that the adapter changes.
    """

    def __init__(self, model: Any, path: str) -> None:
        import peft
        from peft.tuners.lora import LoraLayer

        config: Any = peft.PeftConfig.from_pretrained(path)
        if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in _INITIALIZATIONS:
            raise ValueError(
                f"adapter must be a LoRA that leaves the model's weights as they were: {_ADVICE}"
            )
        # PEFT moves an adapter to its base weight's device, and the meta device would discard the adapter's
        # values. So each weight becomes a broadcast zero on the CPU, which takes no memory either.
        self._zero, known = torch.zeros(()), model.state_dict()
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        model.load_state_dict({key: self._zero.expand(known[key].shape) for key in known}, assign=True)
        tuned = peft.PeftModel(model, config, low_cpu_mem_usage=True)
        try:
            result = tuned.load_adapter(path, "default", torch_device="cpu", low_cpu_mem_usage=True)
        except RuntimeError as error:
            raise ValueError(
                "adapter must fit the model. If it has more tokens, resize the embeddings, "
                f"{_ADVICE}. {error}"
            ) from None
        if strays := [*result.missing_keys, *result.unexpected_keys]:
            raise ValueError(f"adapter must fit the model, but only one of them has {min(strays)}")
        self._layers = {
            f"{_plain(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer
            for name, layer in model.named_modules()
            if isinstance(layer, LoraLayer)
        }
        # An adapter may also hold whole weights, such as its `modules_to_save`.
        self._replaced = {
            _plain(key): weight
            for key, weight in model.state_dict().items()
            if ".lora_" not in key and weight.data_ptr() != self._zero.data_ptr()
        }
        self.keys = self._layers.keys() | self._replaced.keys()
        if (
            others := (self.keys - known.keys())
            | (self.keys & tied)
            | ({"a bias"} if config.lora_bias else set())
        ):
            raise ValueError(
                f"adapter changes {min(others)}, which is tied or is not a whole weight: {_ADVICE}"
            )

    def merged(self, key: str, weight: Tensor) -> Tensor:
        """Returns `weight` with the adapter merged in, or unchanged if the adapter does not touch `key`."""
        weight = self._replaced.get(key, weight).to(weight.dtype)
        if (layer := self._layers.get(key)) is None:
            return weight
        parameter = getattr(layer.get_base_layer(), key.rpartition(".")[2])
        parameter.data = weight.clone()
        layer.merge()
        weight, parameter.data = parameter.data, self._zero.expand(weight.shape)
        if not weight.isfinite().all():
            raise ValueError(f"{key} must stay finite, but would not with the adapter merged")
        return weight


def _plain(name: str) -> str:
    """Returns a name as it was before PEFT wrapped the model's modules."""
    return re.sub(r"\.base_layer|\.modules_to_save\.default", "", name)
