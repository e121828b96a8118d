"""Has each rank of FSDP2 quantize its own experts, so that the all-gather moves the packed bytes."""

from ._model import quantize_shards

__all__ = ["quantize_shards"]
