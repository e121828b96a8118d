"""What the grouped GEMMs and their quantizers accept, in either format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._checks import check_beside, check_dtype, check_tensor, wrong_shape
from ._library import autocast_input

TOKEN_GROUP_ALIGNMENT = 32
"""What callers pad each group's rows to. Any group size works."""

_K_STEP = 32
_N_STEP = 8
_MAX_EXPERTS = 1024
_MAX_WIDTH = 1 << 20
_MAX_EXPERT_VALUES = 1 << 34


class Quantized(Protocol):
    codes: Tensor


Q = TypeVar("Q", bound=Quantized)


def unsupported_shape_reason(dim: int, hidden_dim: int) -> str | None:
    """Why a layer of these widths cannot run, or None. Each is a GEMM's K, in one projection or the other."""
    for name, width in (("dim", dim), ("hidden_dim", hidden_dim)):
        if not _is_supported(width, _K_STEP):
            return f"{name} must be {_supported(_K_STEP)}, but got {width}"
    return None


def checked_activations(name: str, matrix: Tensor, offsets_name: str, offsets: Tensor) -> Tensor:
    """Returns the matrix after autocast. The quantizer, which is the first op to run, checks the rest."""
    matrix = autocast_input(matrix)
    check_tensor(name, matrix, torch.bfloat16, ("M", "K"))
    check_tensor(offsets_name, offsets, torch.int32, ("E",))
    check_beside(offsets_name, offsets, name, matrix)
    return matrix


def checked_weight(name: str, weight: Tensor) -> Tensor:
    """Returns the weight after autocast."""
    weight = autocast_input(weight)
    check_tensor(name, weight, torch.bfloat16, ("E", "K", "N"))
    check_weight_shape(name, weight.shape)
    return weight


def check_weight_shape(name: str, shape: tuple[int, ...], axes: tuple[str, ...] = ("E", "K", "N")) -> None:
    experts = shape[0] if "E" in axes else 1
    depth, columns = shape[axes.index("K")], shape[axes.index("N")]
    if not 1 <= experts <= _MAX_EXPERTS:
        raise wrong_shape(name, shape, f"have from 1 to {_MAX_EXPERTS} experts")
    if not _is_supported(depth, _K_STEP):
        raise wrong_shape(name, shape, f"be [{', '.join(axes)}] with K {_supported(_K_STEP)}")
    if not _is_supported(columns, _N_STEP):
        raise wrong_shape(name, shape, f"be [{', '.join(axes)}] with N {_supported(_N_STEP)}")
    if depth * columns > _MAX_EXPERT_VALUES:
        raise wrong_shape(name, shape, f"have at most {_MAX_EXPERT_VALUES} values in an expert")


def check_field(
    name: str, field: Tensor, dtype: torch.dtype, shapes: list[tuple[int, ...]], codes: Tensor
) -> None:
    """Checks a part of a quantized weight against its codes."""
    check_dtype(name, field, dtype)
    if not any(field.shape == shape for shape in shapes):
        raise wrong_shape(name, field.shape, f"have shape {list(shapes[0])}")
    check_beside(name, field, "the codes", codes)


@dataclass(frozen=True)
class GemmSignature(Generic[Q]):
    """What one format's `grouped_gemm` calls its operands, and how it checks a quantized weight."""

    matrix: str
    weight: str
    offsets: str
    # Takes the argument's name, and returns the shape [E, K, N] that the argument stands for.
    check_quantized: Callable[[str, Q], tuple[int, int, int]]

    def checked(
        self, matrix: Tensor, weight: Tensor | Q, quantized: Q | None, offsets: Tensor
    ) -> tuple[Tensor, Tensor | None, Q | None]:
        """The matrix, then the weight's BF16 form and its quantized one, whichever were given."""
        matrix = checked_activations(self.matrix, matrix, self.offsets, offsets)
        if not isinstance(weight, Tensor):
            if quantized is not None:
                raise ValueError(
                    f"weight_quantized must be None when {self.weight} is already quantized, but got both"
                )
            self._check_fits(self.check_quantized(self.weight, weight), weight.codes, matrix, offsets)
            return matrix, None, weight
        weight = checked_weight(self.weight, weight)
        self._check_fits(weight.shape, weight, matrix, offsets)
        if quantized is not None:
            shape = self.check_quantized("weight_quantized", quantized)
            if weight.shape != shape:
                raise wrong_shape(
                    "weight_quantized", shape, f"have the shape of {self.weight}, {list(weight.shape)}"
                )
            check_beside("weight_quantized", quantized.codes, self.matrix, matrix)
        return matrix, weight, quantized

    def _check_fits(self, shape: tuple[int, ...], weight: Tensor, matrix: Tensor, offsets: Tensor) -> None:
        if shape[0] != offsets.shape[0]:
            raise wrong_shape(
                self.weight, shape, f"have E = {offsets.shape[0]}, the length of {self.offsets}"
            )
        if shape[1] != matrix.shape[1]:
            raise wrong_shape(
                self.weight, shape, f"be [E, K, N] with K = {matrix.shape[1]}, the width of {self.matrix}"
            )
        check_beside(self.weight, weight, self.matrix, matrix)


def needs_gradient(tensor: Tensor | None) -> bool:
    """A forward-mode tangent counts: autograd then refuses it, where the bare ops would drop it."""
    if tensor is None:
        return False
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None


def _is_supported(width: int, step: int) -> bool:
    return 0 < width <= _MAX_WIDTH and width % step == 0


def _supported(step: int) -> str:
    return f"a positive multiple of {step}, up to {_MAX_WIDTH}"
