"""Tensors that compute their values when an op reads them, and refuse to have them changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import schema_arguments, tree_leaves, tree_map_only, wrapper_tensor


class ReadOnlyTensor(Tensor):
    """A subclass has no storage, and defines `read`."""

    def read(self) -> Tensor:
        raise NotImplementedError

    def refusal(self, action: str) -> RuntimeError:
        return RuntimeError(
            f"Frozen weights cannot be changed by {action}. To give a frozen model new weights, "
            "call its load_state_dict, which quantizes them"
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not all(issubclass(kind, ReadOnlyTensor) for kind in types):
            return NotImplemented
        # In inference mode, torch hands over composite ops such as `to` and `chunk` as they are.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return _views(args[0], lambda values: op(values, *args[1:], **kwargs))
        plain_args, plain_kwargs = tree_map_only(ReadOnlyTensor, lambda tensor: tensor.read(), (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        # A write of the same values is allowed, since DDP starts by broadcasting every parameter.
        written = zip(_written(op, args, kwargs), _written(op, plain_args, plain_kwargs), strict=True)
        for tensor, values in written:
            if isinstance(tensor, ReadOnlyTensor):
                if op.namespace == "c10d":
                    tree_leaves(result)[-1].wait()
                if not torch.equal(values.nan_to_num(), tensor.read().nan_to_num()):
                    raise tensor.refusal(op.name())
        return result


class _View(ReadOnlyTensor):
    """A plain copy in place of a view would take a write, and lose it with no error."""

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
    metas = take(torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta"))
    if isinstance(metas, Tensor):
        return _View(base, take, metas)
    return [
        _View(base, partial(lambda index, values: take(values)[index], index), meta)
        for index, meta in enumerate(metas)
    ]


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The schemas of the collectives do not say that they write their first argument."""
    if op.namespace == "c10d":
        return tree_leaves(args[0])
    arguments = schema_arguments(op)
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(argument.name) for argument in arguments if argument.is_write])
