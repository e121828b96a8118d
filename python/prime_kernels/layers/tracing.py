"""Presents each layer to `torch.compile` and `torch.export`.

Activation checkpointing tags the ops that are to be recomputed. If Dynamo traces an autograd Function, the
ops inside lose that tag, so everything that the Function saves stays in memory. We therefore show Dynamo a
whole layer as one composite op, `_differentiable`. The compiler's next stage, AOTAutograd, traces into that
op, and there the tag reaches every op inside.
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
    "train the original module, either eagerly or under torch.compile",
)


def traced_whole(layer: Layer) -> Layer:
    """Decorates a layer's function, so that Dynamo sees each call of it as one op.

    The arguments must be ones that `take_tensors` can flatten. A layer's autograd Functions must be applied
    only inside a function that has this decorator.
    """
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
        # An exported program holds only the forward's ops, so a backward pass would silently leave the layer
        # out. We run the layer detached, and make any backward pass that reaches its results raise.
        results = layer(*put_tensors(layout, iter([tensor.detach() for tensor in tensors])))
        sources = [tensor for tensor in tensors if _may_have_gradient(tensor)]
        return [
            _without_gradient(result, sources) if _may_have_gradient(result) else result for result in results
        ]

    return call


@constant_when_compiled
def _is_exporting() -> bool:
    """Whether `torch.export` is running.

    Dynamo must call this instead of tracing it: traced in torch 2.11, `is_exporting` returns True under
    `torch.compile` too.
    """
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
