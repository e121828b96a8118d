"""What our autograd Functions share: saving a named state, and refusing a second derivative.

Our backward passes run kernels that autograd cannot see, often on quantized copies of the inputs. So each
Function saves one more output, an empty tether. Under `create_graph`, the tether ties the gradients to all of
the inputs through a node that raises. Torch's `once_differentiable` has no such tie.

A compiled graph has no tether, so its backward pass refuses `create_graph` outright.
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
    """A forward-mode tangent counts too, so that autograd refuses it where the bare ops would drop it."""
    is_recording, has_tangents = torch.is_grad_enabled(), is_in_forward_mode()
    for tensor in tensors:
        if tensor is not None and (
            (is_recording and tensor.requires_grad)
            or (has_tangents and forward_ad.unpack_dual(tensor).tangent is not None)
        ):
            return True
    return False


def save(ctx: Any, like: Tensor, tensors: dict[str, Tensor | None], *projections: State) -> Tensor | None:
    """Takes the place of `save_for_backward`, and returns the tether, which the forward must return last.

    `projections` are states from `Projection.forward`, whose values are not all plain tensors. The
    backward pass gets None for an output that has no gradient, so no zeros are made for the tether.
    """
    # Autograd has to see every tensor, for its hooks and its checks of versions.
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
    """Wraps a `backward` that takes `ctx`, each dict that was saved, and all gradients but the tether's."""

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
    """Returns the offsets for a backward pass's GEMMs, which keeps the check in a compiled graph."""
    return _refuse_create_graph(offsets, gradient) if is_traced(gradient) else offsets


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
