"""What our autograd Functions must do differently under `torch.compile`, to avoid its faults."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def distinct(*tensors: Any) -> Sequence[Any]:
    """For a Function's inputs. Of a tensor that is given twice, the compiler keeps only one gradient."""
    if not torch.compiler.is_compiling():
        return tensors
    return [
        own.view_as(own) if own is not None and any(own is other for other in tensors[:index]) else own
        for index, own in enumerate(tensors)
    ]


def is_dynamic_slice(x: Tensor) -> bool:
    """Whether it is being compiled as a part of a tensor, with a row count that is not known yet."""
    if not torch.compiler.is_compiling() or x._base is None:
        return False
    shapes = torch.fx.experimental.symbolic_shapes
    return not (
        shapes.has_static_value(x.shape[0]) or shapes.statically_known_true(x.numel() == x._base.numel())
    )
