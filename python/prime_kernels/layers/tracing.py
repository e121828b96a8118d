"""How a layer goes into `torch.compile` and `torch.export`.

Where Dynamo traces an autograd Function, the Function's ops lose the tag by which a checkpoint has them
computed again, and all that it saves is kept. So Dynamo sees a layer as one op. The next stage of the
compiler traces into that op, and there the tag reaches everything.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import NAMESPACE, composite_op, without_gradient
from .._runtime.torch_private import constant_when_compiled
from .nesting import put_tensors, take_tensors

Layer = Callable[..., list[Tensor]]
_LAYERS: dict[str, Layer] = {}
_without_gradient = without_gradient(
    "_exported_result",
    "A layer of prime_kernels has no gradient in an exported program, but a backward pass reached it: "
    "train the original module, or its torch.compile",
)


def traced_whole(layer: Layer) -> Layer:
    """Wraps a function whose arguments `take_tensors` can take apart. Only it may apply a Function."""
    name = layer.__qualname__
    _LAYERS[name] = layer

    @functools.wraps(layer)
    def call(*arguments: Any) -> list[Tensor]:
        if not torch.compiler.is_compiling():
            return layer(*arguments)
        tensors: list[Tensor] = []
        layout = take_tensors(arguments, tensors)
        if not _is_exporting():
            return torch.ops.prime_rl._differentiable(tensors, name, _as_text(layout))
        # An exported program would hold the ops of the forward alone, and leave the layer out of any
        # gradient.
        results = layer(*put_tensors(layout, iter([tensor.detach() for tensor in tensors])))
        sources = [tensor for tensor in tensors if _may_have_gradient(tensor)]
        return [
            _without_gradient(result, sources) if _may_have_gradient(result) else result for result in results
        ]

    return call


@constant_when_compiled
def _is_exporting() -> bool:
    """Where torch 2.11's Dynamo traces the call itself, it answers True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _may_have_gradient(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16, torch.float32)


@constant_when_compiled
def _as_text(layout: Any) -> str:
    return repr(layout)


_from_text = functools.lru_cache(ast.literal_eval)


def _differentiable(tensors: list[Tensor], layer: str, layout: str) -> list[Tensor]:
    return _LAYERS[layer](*put_tensors(_from_text(layout), iter(tensors)))


composite_op(_differentiable, NAMESPACE)
