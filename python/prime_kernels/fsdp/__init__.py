"""Makes each FSDP2 rank quantize its own shard of the experts, so that all-gathers send quantized bytes."""

from ._model import quantize_shards

__all__ = ["quantize_shards"]
