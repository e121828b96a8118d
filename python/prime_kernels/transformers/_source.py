"""Presents the checkpoint that `quantize` reads as if none of its weights were quantized."""

import torch
from torch import Tensor

from ..checkpoint import StoredModel


class Source:
    """A BF16 or FP8 checkpoint. `names` leaves out the scales of FP8 weights, and `read` applies them."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored, self._dense = stored, set(stored.dense)
        self._experts = {
            prefix + name
            for prefix, names in stored.experts.items()
            for name in names
            if name.endswith((".weight", "_proj"))
        }
        self.names = [*stored.plain, *self._dense, *self._experts]
        for name in stored.plain:
            # An FP8 tensor that we do not recognize cannot be copied, since the new config would not describe
            # it.
            if (tensor := stored.read(name)).is_floating_point() and tensor.itemsize == 1:
                raise ValueError(
                    f"{name} is quantized in a layout that prime_kernels does not read: start from the "
                    "model's BF16 checkpoint"
                )

    def stored_bytes(self, name: str) -> int:
        """Returns the size of a weight in the checkpoint's files, including its scales if it has any."""
        names = name, f"{name}_scale", f"{name}_scale_inv", f"{name.removesuffix('weight')}scale"
        return sum(self.stored.read(part).nbytes for part in names if part in self.stored.files)

    def has_power_of_two_scales(self, name: str) -> bool:
        """Returns whether an expert's weight is FP8 whose values have just E4M3's three mantissa bits."""
        return name in self._experts and not (self.read(name).bfloat16().view(torch.int16) & 0xF).any()

    def read(self, name: str) -> Tensor:
        if name in self._experts:
            return self.stored.read_fp8(name)
        return self.stored.read_dense(name) if name in self._dense else self.stored.read(name)
