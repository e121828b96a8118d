"""What we must do differently under `torch.compile`, to avoid its faults."""

import functools
import hashlib
from pathlib import Path

import torch
from torch import Tensor

from .torch_private import base_of, is_traced


def is_dynamic_slice(x: Tensor) -> bool:
    """Whether it is being compiled as a part of a tensor, with a row count that is not known yet."""
    if not is_traced(x) or (base := base_of(x)) is x:
        return False
    shapes = torch.fx.experimental.symbolic_shapes
    return not (
        shapes.has_static_value(x.shape[0]) or shapes.statically_known_true(x.numel() == base.numel())
    )


def key_compile_caches() -> None:
    """For a composite op. Torch's caches know only its name, and keep the internal ops that it called.

    Without a key of our own, they would serve an older wheel's calls after an upgrade.
    """
    if _sources_digest() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _sources_digest()


@functools.cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
