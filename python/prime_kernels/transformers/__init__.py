"""Importing this lets transformers take `experts_implementation="prime_<recipe>"`."""

from functools import partial

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ._cache import cache_weights
from ._command import quantize_model
from ._experts import experts_forward
from ._freeze import add_lora, freeze_experts
from ._load import load_model
from ._model import NAMES as _NAMES

__all__ = ["add_lora", "cache_weights", "freeze_experts", "load_model", "quantize_model"]

for _name, _recipe in _NAMES.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, partial(experts_forward, _recipe))
