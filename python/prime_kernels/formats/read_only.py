"""A base class for tensors that compute their values when an op reads them, and that refuse writes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import schema_arguments, tree_leaves, tree_map_only, wrapper_tensor


class ReadOnlyTensor(Tensor):
    """A tensor with no storage. Each op runs on the plain tensor that a subclass's `read` gives."""

    def read(self) -> Tensor:
        raise NotImplementedError

    def refusal(self, action: str) -> RuntimeError:
        """Returns the error to raise when `action` tries to change the values."""
        return RuntimeError(
            f"Frozen weights cannot be changed by {action}. To give a frozen model new weights, "
            "call its load_state_dict, which quantizes them"
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not all(issubclass(kind, ReadOnlyTensor) for kind in types):
            return NotImplemented
        # In inference mode, torch passes composite ops such as `to` and `chunk` without decomposing them.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return _views(args[0], lambda values: op(values, *args[1:], **kwargs))
        plain_args, plain_kwargs = tree_map_only(ReadOnlyTensor, lambda tensor: tensor.read(), (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        # The op ran on temporary copies, so any write is lost. Raise if it changed a value. Writing the same
        # values back is allowed, because DDP starts by broadcasting every parameter.
        written = zip(_written(op, args, kwargs), _written(op, plain_args, plain_kwargs), strict=True)
        for tensor, values in written:
            if isinstance(tensor, ReadOnlyTensor):
                if op.namespace == "c10d":
                    tree_leaves(result)[-1].wait()
                if not torch.equal(values.nan_to_num(), tensor.read().nan_to_num()):
                    raise tensor.refusal(op.name())
        return result


class _View(ReadOnlyTensor):
    """A view of a `ReadOnlyTensor`, which is read-only too.

    If a view op returned a plain copy instead, a write to that copy would be lost with no error.
    """

    def __new__(cls, base: ReadOnlyTensor, take: Callable[[Tensor], Tensor], meta: Tensor) -> "_View":
        with torch.inference_mode(base.is_inference()):
            return wrapper_tensor(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=base.device)

    def __init__(self, base: ReadOnlyTensor, take: Callable[[Tensor], Tensor], meta: Tensor) -> None:
        self.source, self.select_from = base, take

    def read(self) -> Tensor:
        return self.select_from(self.source.read())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().clone().__reduce_ex__(protocol)


def _views(base: ReadOnlyTensor, take: Callable[[Tensor], Any]) -> Any:
    """Returns the `_View`, or the list of them, that the view op `take` makes of `base`."""
    metas = take(torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta"))
    if isinstance(metas, Tensor):
        return _View(base, take, metas)
    return [
        _View(base, partial(lambda index, values: take(values)[index], index), meta)
        for index, meta in enumerate(metas)
    ]


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that `op` writes."""
    # The collectives write their first argument, although their schemas do not say so.
    if op.namespace == "c10d":
        return tree_leaves(args[0])
    arguments = schema_arguments(op)
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(argument.name) for argument in arguments if argument.is_write])
