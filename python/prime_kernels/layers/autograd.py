"""Helpers for our autograd Functions: saving tensors by name, and refusing a second derivative.

Our backward passes run kernels that autograd cannot see, often on quantized copies of the inputs, so a second
derivative would silently be wrong. To catch one, each Function returns and saves an extra, empty output: the
*tether*. Being an output, the tether depends on all of the Function's inputs. Under `create_graph=True`, the
backward pass makes its gradients depend on the tether through a node that raises when it is differentiated.
Torch's `once_differentiable` does not tie the gradients to the inputs, and so would miss some cases.

A compiled graph has no tether, so its backward pass refuses `create_graph=True` outright.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._runtime.library import opaque_op
from .._runtime.torch_private import is_in_forward_mode, is_traced
from .nesting import put_tensors, take_tensors

Gradients = tuple[Tensor | None, ...]
# What a forward pass keeps for its backward pass, by name.
State = dict[str, Any]


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether a call on these tensors must go through an autograd Function.

    A forward-mode tangent counts too. The Function then refuses it, whereas the bare ops would drop it.
    """
    is_recording, has_tangents = torch.is_grad_enabled(), is_in_forward_mode()
    for tensor in tensors:
        if tensor is not None and (
            (is_recording and tensor.requires_grad)
            or (has_tangents and forward_ad.unpack_dual(tensor).tangent is not None)
        ):
            return True
    return False


def save(ctx: Any, like: Tensor, tensors: dict[str, Tensor | None], *projections: State) -> Tensor | None:
    """Replaces `ctx.save_for_backward`. Returns the tether, which `forward` must return as its last output.

    `like` is any tensor of the call, and gives the tether its device. `projections` are the states that
    `Projection.forward` returned, whose values may be nested or quantized.

    This also turns off materialized gradients, to avoid allocating zeros for the tether. `backward` therefore
    gets None for any output that has no gradient.
    """
    # Every tensor must go through `save_for_backward`, so that saved-tensor hooks and version checks apply.
    saved: list[Any] = [*tensors.values()]
    ctx.names, ctx.layouts = tuple(tensors), []
    for state in projections:
        ctx.layouts.append((tuple(state), take_tensors(state.values(), saved)))
    # The compiler would drop the tether, since no kernel of the backward reads it.
    tether = None if is_traced(like) else like.new_empty(0, dtype=torch.bfloat16)
    ctx.save_for_backward(tether, *saved)
    ctx.set_materialize_grads(False)
    return tether


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Decorates the `backward` of a Function that called `save`, and makes a second derivative raise.

    The decorated function takes `ctx`, then each dict that was given to `save`, and then the gradients of all
    outputs but the tether.
    """

    @functools.wraps(backward, assigned=("__name__", "__doc__"))
    def guarded(ctx: Any, *gradients: Tensor | None) -> Gradients:
        tether = next(saved := iter(ctx.saved_tensors))
        states = [dict(zip(ctx.names, saved))]  # noqa: B905
        for names, layout in ctx.layouts:
            states.append(dict(zip(names, put_tensors(layout, saved))))  # noqa: B905
        del saved
        if tether is None or not torch.is_grad_enabled():
            return backward(ctx, *states, *gradients[:-1])
        with torch.no_grad():
            results = backward(ctx, *states, *gradients[:-1])
        return _Refusal.apply(results, tether, *gradients)

    return guarded


def guard_compiled(offsets: Tensor, gradient: Tensor) -> Tensor:
    """Makes a compiled backward pass refuse `create_graph=True`. In eager mode it returns `offsets` as is.

    The backward's GEMMs must use the returned offsets, or the compiler would remove the check as dead code.
    """
    return _refuse_create_graph(offsets, gradient) if is_traced(gradient) else offsets


@opaque_op(fake=lambda offsets, _: torch.empty_like(offsets))
def _refuse_create_graph(offsets: Tensor, gradient: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "prime_kernels has first derivatives only, but a compiled backward pass was asked for "
            "create_graph=True, and would drop the second derivative: pass create_graph=False"
        )
    return offsets.clone()


class _Refusal(torch.autograd.Function):
    """Passes `results` through, makes them depend on `sources`, and raises if they are differentiated."""

    @staticmethod
    def forward(ctx: Any, results: Gradients, *sources: Tensor | None) -> Gradients:
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "prime_kernels has first derivatives only, but was asked to differentiate twice, "
            "as a gradient penalty does"
        )
