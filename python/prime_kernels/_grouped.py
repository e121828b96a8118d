"""The grouped GEMM that `nvfp4_moe` and `mxfp8_moe` both present."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _gemm
from ._cache import WeightCache, cached
from ._checks import autocast_input, check_beside, check_tensor, checked_weight, wrong_shape
from ._first_order import first_order, guard_compiled
from ._formats import Format, Operand
from ._gemm import Weight, needs_gradient
from ._recipe import Recipe

TOKEN_GROUP_ALIGNMENT = 32
"""What callers pad each group's rows to. Any group size works."""


class Names(NamedTuple):
    """What a `grouped_gemm` calls its arguments."""

    matrix: str
    weight: str
    offsets: str


def checked_activations(name: str, matrix: Tensor, offsets_name: str, offsets: Tensor) -> Tensor:
    """Returns the matrix after autocast. The quantizer, which is the first op to run, checks the rest."""
    matrix = autocast_input(matrix)
    check_tensor(name, matrix, torch.bfloat16, ("M", "K"))
    check_tensor(offsets_name, offsets, torch.int32, ("E",))
    check_beside(offsets_name, offsets, name, matrix)
    return matrix


def grouped_gemm(
    names: Names,
    recipe: Recipe,
    matrix: Tensor,
    weight: object,
    quantized: object,
    offsets: Tensor,
    cache: WeightCache | None,
    for_gradient: Operand | None = None,
) -> Tensor:
    """`weight` is `[E, K, N]`, in BF16 or packed in the recipe's format. `quantized` is packed, or None.

    `for_gradient` is what the input gradient starts from, if the caller has that too.
    """
    matrix = checked_activations(names.matrix, matrix, names.offsets, offsets)
    forms = _checked_forms(names, recipe.forward.b, weight, quantized, matrix)
    experts, n, k = forms.shape
    if experts != offsets.shape[0]:
        raise wrong_shape(
            names.weight, (experts, k, n), f"have E = {offsets.shape[0]}, the length of {names.offsets}"
        )
    if k != matrix.shape[1]:
        raise wrong_shape(
            names.weight,
            (experts, k, n),
            f"be [E, K, N] with K = {matrix.shape[1]}, the width of {names.matrix}",
        )
    if for_gradient is not None:
        forms = forms._replace(columns=for_gradient)
    (forms,) = cached(cache, recipe, matrix.device, forms)
    if needs_gradient(matrix, forms.original):
        return _GroupedGemm.apply(matrix, forms.original, offsets, recipe, forms)[0]
    return _gemm.forward(
        recipe, recipe.forward.a.quantize_rows(matrix, offsets), forms.along_k(recipe), offsets
    )


def _checked_forms(names: Names, format: Format, weight: object, quantized: object, matrix: Tensor) -> Weight:
    if not isinstance(weight, Tensor):
        if quantized is not None:
            raise ValueError(
                f"weight_quantized must be None when {names.weight} is already quantized, but got both"
            )
        return _checked_packed(names.weight, format, weight, names.matrix, matrix)
    weight = checked_weight(names.weight, weight)
    check_beside(names.weight, weight, names.matrix, matrix)
    original = weight.mT
    if quantized is None:
        return Weight(tuple(original.shape), original)
    forms = _checked_packed("weight_quantized", format, quantized, names.matrix, matrix)
    experts, n, k = forms.shape
    if weight.shape != (experts, k, n):
        raise wrong_shape(
            "weight_quantized", (experts, k, n), f"have the shape of {names.weight}, {list(weight.shape)}"
        )
    return forms._replace(original=original)


def _checked_packed(name: str, format: Format, packed: object, matrix_name: str, matrix: Tensor) -> Weight:
    if not format.holds(packed):
        got = "quantized activations" if isinstance(packed, format.packed_class) else type(packed).__name__
        raise TypeError(f"{name} must be a result of {format.name}_moe.quantize_weights, but got {got}")
    return Weight.checked(name, format, *format.unpack(packed), matrix_name, matrix)


class _GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, original: Tensor | None, offsets: Tensor, recipe: Recipe, weight: Weight
    ) -> tuple[Tensor, Tensor | None]:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        rows, saved_rows = _gemm.quantize_input(recipe, matrix, offsets, needs_weight)
        quantized, saved_weight = weight.for_training(recipe, needs_x)
        ctx.recipe = recipe
        tether = _gemm.save(ctx, [saved_rows, saved_weight], [offsets], matrix)
        return _gemm.forward(recipe, rows, quantized, offsets), tether

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (offsets,) = _gemm.restore(ctx, saved)
        offsets = guard_compiled(offsets, gradient)
        return *_gemm.backward(ctx.recipe, [gradient.contiguous(), x, weight], offsets), None, None, None
