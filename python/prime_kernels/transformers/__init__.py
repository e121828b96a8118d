"""Importing this teaches transformers our experts implementations, and checkpoints of quantized experts."""

from contextlib import suppress
from functools import partial

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import _model  # noqa: F401
from ._cache import cache_weights
from ._command import quantize_model
from ._experts import experts_forward
from ._freeze import add_lora, freeze_experts
from ._load import load_model
from ._options import NAMES as _NAMES
from ._quantizer import PrimeConfig

# With no PEFT, or one that has no `target_parameters`, no adapter can reach the experts.
with suppress(ImportError):
    from . import _peft  # noqa: F401

__all__ = ["PrimeConfig", "add_lora", "cache_weights", "freeze_experts", "load_model", "quantize_model"]

for _name, _recipe in _NAMES.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, partial(experts_forward, _recipe))
