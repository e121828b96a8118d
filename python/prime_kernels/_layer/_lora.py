"""A low-rank pair beside a projection. Its products are grouped GEMMs in BF16, under every recipe."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._checks import autocast_input, check_like, check_tensor, wrong_shape
from .._formats import Bf16, Operand, product

Pair = tuple[Tensor, Tensor]
# A GEMM's K is a multiple of this.
_RANK_MULTIPLE = 32


class Lora(NamedTuple):
    """`a` is `[E, r, K]` and `b` is `[E, N, r]`. It adds `b @ a` to a weight `[E, N, K]`.

    Each method takes a matrix and the `tokens` that gather its rows, or None.
    """

    a: Tensor
    b: Tensor

    def forward(self, x: Tensor, tokens: Tensor | None, offsets: Tensor) -> Tensor:
        return _times(_times(x, tokens, self.a.mT, offsets), None, self.b.mT, offsets)

    def input_gradient(self, gradient: Tensor, tokens: Tensor | None, offsets: Tensor) -> Tensor:
        return _times(_times(gradient, tokens, self.b, offsets), None, self.a, offsets)

    def gradients(
        self,
        gradient: Tensor,
        gradient_tokens: Tensor | None,
        x: Tensor,
        x_tokens: Tensor | None,
        offsets: Tensor,
    ) -> Pair:
        """The two thin products are cheaper to make again than to keep."""
        inner = Operand(Bf16.name, _times(x, x_tokens, self.a.mT, offsets))
        grad_inner = Operand(Bf16.name, _times(gradient, gradient_tokens, self.b, offsets))
        return (
            Bf16().weight_gradient(grad_inner, Operand(Bf16.name, x, tokens=x_tokens), offsets),
            Bf16().weight_gradient(Operand(Bf16.name, gradient, tokens=gradient_tokens), inner, offsets),
        )


def _times(matrix: Tensor, tokens: Tensor | None, weight: Tensor, offsets: Tensor) -> Tensor:
    return product(Operand(Bf16.name, matrix, tokens=tokens), Operand(Bf16.name, weight), False, offsets)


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
    return Lora(pad(a, (0, 0, 0, -rank % _RANK_MULTIPLE)), pad(b, (0, -rank % _RANK_MULTIPLE)))
