"""A low-rank pair beside a projection, in BF16 under every recipe.

The product that narrows is a grouped GEMM. The one that widens again is left to the projection's own GEMM.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._checks import autocast_input, check_like, check_tensor, wrong_shape
from .._formats import Bf16, Operand, product

Pair = tuple[Tensor, Tensor]
# One step of the tensor cores.
_RANK_MULTIPLE = 16


class Lora(NamedTuple):
    """`a` is `[E, r, K]` and `b` is `[E, N, r]`. It adds `b @ a` to a weight `[E, N, K]`."""

    a: Tensor
    b: Tensor

    def forward(self, x: Operand, offsets: Tensor) -> Pair:
        return product(x, Operand(Bf16.name, self.a), True, offsets), self.b

    def backward(self, gradient: Operand, offsets: Tensor) -> Pair:
        """What it adds to the input's gradient."""
        # The thin and narrow tiles read only weights that are contiguous along K.
        return Lora(self.b.mT.contiguous(), self.a.mT).forward(gradient, offsets)


def pair_gradients(gradient: Operand, grad_inner: Tensor, x: Operand, inner: Tensor, offsets: Tensor) -> Pair:
    """Of `a` and `b`. The two thin matrices are what `Lora.backward` and `Lora.forward` gave first."""
    # A tile narrows to fit its first operand, so the thin one goes there.
    return (
        Bf16().weight_gradient(Operand(Bf16.name, grad_inner), x, offsets),
        Bf16().weight_gradient(Operand(Bf16.name, inner), gradient, offsets).mT,
    )


def checked_lora(name: str, pair: Sequence[Tensor] | None, shape: tuple[int, ...], x: Tensor) -> Lora | None:
    """For a weight of `shape`. The rank is padded with zeros."""
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (a, b) or None, but got {type(pair).__name__}")
    (experts, n, k), a, b = shape, autocast_input(pair[0]), autocast_input(pair[1])
    check_tensor(f"{name}[0]", a, torch.bfloat16, ("E", "r", "K"))
    if (rank := a.shape[1]) == 0:
        raise wrong_shape(f"{name}[0]", a.shape, "have a rank of at least 1")
    check_like(f"{name}[0]", a, torch.bfloat16, (experts, rank, k), x)
    check_like(f"{name}[1]", b, torch.bfloat16, (experts, n, rank), x)
    padding = -rank % _RANK_MULTIPLE
    return Lora(pad(a, (0, 0, 0, padding)), pad(b, (0, padding))) if padding else Lora(a, b)
