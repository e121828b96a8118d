"""Workarounds for two limits of `torch.compile`: slices of dynamic size, and stale compile caches."""

import functools
import hashlib
from pathlib import Path

import torch
from torch import Tensor

from .torch_private import base_of, is_traced


def is_dynamic_slice(x: Tensor) -> bool:
    """Whether `x` is being traced as a slice of a larger tensor, with a symbolic number of rows."""
    if not is_traced(x) or (base := base_of(x)) is x:
        return False
    shapes = torch.fx.experimental.symbolic_shapes
    return not (
        shapes.has_static_value(x.shape[0]) or shapes.statically_known_true(x.numel() == base.numel())
    )


def key_compile_caches() -> None:
    """Adds a hash of this package's Python sources to the key of torch's compile caches.

    Composite ops call this while they are traced. Torch keys a cached graph by the composite op's name alone,
    but stores the internal ops that it expanded to. Without the hash, torch would replay an older wheel's
    internal calls after an upgrade.
    """
    if _sources_digest() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _sources_digest()


@functools.cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
