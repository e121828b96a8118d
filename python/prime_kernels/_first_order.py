"""Keeps a second derivative from vanishing.

Our backward passes run kernels that autograd cannot see, often on quantized copies of the inputs. So each
Function saves one more output, an empty tether. Under `create_graph` that ties the gradients to all of the
inputs, through a node that raises. Torch's `once_differentiable` has no such tie.

A compiled graph has none either, unless it happens to save an input that requires a gradient. Its backward
pass refuses `create_graph` outright.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._library import opaque_op

Gradients = tuple[Tensor | None, ...]


def save_with_tether(ctx: Any, like: Tensor, *tensors: Tensor | None) -> Tensor | None:
    """In place of `save_for_backward`. The forward returns the result, last."""
    # The compiler would drop it, since no kernel of the backward reads it.
    tether = None if torch.compiler.is_compiling() else like.new_empty(0, dtype=torch.bfloat16)
    ctx.save_for_backward(*tensors, tether)
    return tether


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """`backward` takes `ctx`, a list of the saved tensors, and the gradients but for the tether's."""

    @functools.wraps(backward, assigned=("__name__", "__doc__"))
    def guarded(ctx: Any, *gradients: Tensor | None) -> Gradients:
        saved = list(ctx.saved_tensors)
        tether = saved.pop()
        if tether is None or not torch.is_grad_enabled():
            return backward(ctx, saved, *gradients[:-1])
        with torch.no_grad():
            results = backward(ctx, saved, *gradients[:-1])
        return _Refusal.apply(results, tether, *gradients)

    return guarded


def guard_compiled(offsets: Tensor, gradient: Tensor) -> Tensor:
    """The offsets for a backward pass's GEMMs, which is the cheapest way to keep a check in its graph."""
    return _refuse_create_graph(offsets, gradient) if torch.compiler.is_compiling() else offsets


@opaque_op(fake=lambda offsets, _: torch.empty_like(offsets))
def _refuse_create_graph(offsets: Tensor, gradient: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "prime_kernels has first derivatives only, but a compiled backward pass was asked for "
            "create_graph=True, and would drop the second derivative"
        )
    return offsets.clone()


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Gradients, *sources: Tensor | None) -> Gradients:
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "prime_kernels has first derivatives only, but was asked to differentiate twice, "
            "as a gradient penalty does"
        )
