"""Runs the experts of Hugging Face transformers models on our kernels.

Importing this package registers the experts implementations `prime_<recipe>`, and lets `from_pretrained` and
`save_pretrained` handle checkpoints with quantized experts. Experts are either trainable, with BF16 weights
that are quantized on the fly, or frozen, which means that only their packed weights are kept.
"""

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

# If PEFT is missing, or too old to have `target_parameters`, no adapter can reach the experts, and there is
# nothing to wrap.
with suppress(ImportError):
    from . import _peft  # noqa: F401

__all__ = ["PrimeConfig", "add_lora", "cache_weights", "freeze_experts", "load_model", "quantize_model"]

for _name, _recipe in _NAMES.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, partial(experts_forward, _recipe))
