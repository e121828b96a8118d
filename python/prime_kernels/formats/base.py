"""A format's description, the tensor type that carries one, and what a GEMM asks of a format."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime.checks import (
    K_MULTIPLE,
    check_beside,
    check_dtype,
    check_is_tensor,
    check_rank,
    check_weight_shape,
    wrong_shape,
)
from .._runtime.library import opaque_op
from .._runtime.torch_private import is_traced
from ..recipe import Recipe
from . import scale_layout

# The shapes of the codes and of the block scales.
Shapes = tuple[tuple[int, ...], tuple[int, ...]]
# Each format by its name. A format adds itself when it is made.
FORMATS: dict[str, "Format"] = {}

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CHECKED_SHAPES: dict[tuple[object, ...], tuple[int, int, int]] = {}


class QuantizedTensor:
    """Activations `[M, K]` or weights `[E, N, K]` in some format. Blocks lie along the last axis.

    Args:
        format: the description of the values, such as `formats.NVFP4`.
        codes, block_scales, global_scales: the tensors that `format.part_names` lists.
        offsets: the end of each group of rows. Weights have none.
        transposed: the same weights quantized along N, for the input gradient.
        up: for BF16 weights in two tensors, the second half of each expert's rows. `codes` has the first
            half.

    Example:
        >>> weight = quantize_experts(torch.ones(2, 8, 32, dtype=torch.bfloat16), "nvfp4").packed
        >>> weight.format.block, weight.shape
        ((1, 16), (2, 8, 32))
    """

    # Saved files name the class by its module, so the module stays the public one wherever this file moves.
    __module__ = "prime_kernels.formats"
    # A saved view holds only the attributes that its format has.
    block_scales: Any = None
    global_scales: Any = None
    offsets: Tensor | None = None
    transposed: "QuantizedTensor | None" = None
    up: Tensor | None = None

    def __init__(
        self,
        format: "Format",
        codes: Tensor,
        block_scales: Tensor | None = None,
        global_scales: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        transposed: "QuantizedTensor | None" = None,
        up: Tensor | None = None,
    ) -> None:
        self.format = format
        self.codes = codes
        self.block_scales = block_scales
        self.global_scales = global_scales
        self.offsets = offsets
        self.transposed = transposed
        self.up = up

    @property
    def data(self) -> Tensor:
        """The codes, in the standard layout and the format's element type."""
        codes = self.format.to_standard(self).codes
        return codes.view(self.format.element) if self.format.packing > 1 else codes

    @property
    def parts(self) -> list[Tensor]:
        """The tensors that the format has, in the order of `format.part_names`."""
        if self.block_scales is None:
            return [self.codes] if self.up is None else [self.codes, self.up]
        if self.global_scales is None:
            return [self.codes, self.block_scales]
        return [self.codes, self.block_scales, self.global_scales]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values as they are stored: `(M, K)` or `(E, N, K)`."""
        *outer, rows, width = self.codes.shape
        return *outer, rows if self.up is None else 2 * rows, width * self.format.packing

    def dequantize(self) -> Tensor:
        """Returns BF16 as a grouped GEMM takes it: activations `[M, K]`, or weights `[E, K, N]`."""
        if isinstance(self.format, ActivationFormat) and self.codes.ndim == 2:
            return self.format.dequantize_rows(self, self.offsets)
        return self.format.dequantize_weight(self).mT

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Any:
        """Returns a tensor of the same class on `device`."""
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | QuantizedTensor):
                setattr(moved, name, value.to(device=device, non_blocking=non_blocking))
        return moved

    # A saved file holds the format's name, since `torch.load` builds only the classes that it was told of.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value.name if name == "format" else value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {name: FORMATS[value] if name == "format" else value for name, value in state.items()}
        )


torch.serialization.add_safe_globals([QuantizedTensor])


class Format(ABC):
    """Describes how values are stored, and quantizes weights. docs/numerics.md defines each format.

    Attributes:
        name: what recipes, ops and saved files call the format.
        element: the type of one code.
        packing: the number of codes in one element of the stored tensor, whose dtype is `codes_dtype`.
        block: the rows and the columns that share a scale, or None if there are no scales.
        scale_dtype: the type of a block's scale.
        scale_layout: "swizzled" where there are scales: a tile has four bytes for each of 128 rows.
        part_names: the tensors of a quantized weight, by their keys in a `state_dict`.
        standard: the format with the same values in the layout that files have. Most formats are their own.

    Example:
        >>> formats.MXFP8.block, formats.MXFP8.scale_dtype
        ((1, 32), torch.float8_e8m0fnu)
    """

    name: ClassVar[str]
    element: ClassVar[torch.dtype]
    packing: ClassVar[int] = 1
    codes_dtype: ClassVar[torch.dtype]
    block: ClassVar[Any] = None
    scale_dtype: ClassVar[Any] = None
    scale_layout: ClassVar[str | None] = None
    part_names: ClassVar[tuple[str, ...]] = ("codes", "block_scales")

    def __init__(self) -> None:
        self.standard: Format = self
        FORMATS.setdefault(self.name, self)

    @abstractmethod
    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        """Quantizes BF16 weights along K. With `both`, the same read also makes any form along N."""

    @abstractmethod
    def freeze(self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None) -> Any:
        """Quantizes `[E, N, K]` for users to keep. The result has the same bytes on every back end."""

    @abstractmethod
    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        """Returns `[E, N, K]` in BF16."""

    def requantize_weight(self, weight: QuantizedTensor, recipe: Recipe) -> QuantizedTensor:
        """Returns the input gradient's operand, from weights that lie along K."""
        raise TypeError(f"an input gradient cannot multiply weights in {self.name}")

    def view(self, weight: QuantizedTensor) -> Any:
        """Returns the weights in the class that the docs give for this format."""
        return weight

    def to_standard(self, weight: QuantizedTensor) -> QuantizedTensor:
        """Returns weights of this format in its standard layout."""
        return weight

    def convert(self, weight: QuantizedTensor) -> QuantizedTensor:
        """Returns weights in this layout, from any layout of the same format. No value changes."""
        return weight.format.to_standard(weight)

    def multiply(
        self, rows: QuantizedTensor, weight: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor | None:
        """Multiplies by a public op, which checkpointing policies can name, or returns None if none fits."""
        return None

    def check_weight(self, name: str, weight: QuantizedTensor) -> tuple[int, ...]:
        """Checks weights that a user gave, and returns their shape `[E, N, K]`."""
        parts = weight.parts if weight.transposed is None else weight.parts + weight.transposed.parts
        if torch.compiler.is_compiling() or {*map(type, parts)} != {Tensor}:
            return self._check_parts(name, weight)
        # Frozen weights come again with every token, and checking them would take a third of a call's time.
        signature = self.name, *[(part.dtype, part.shape, part.device) for part in parts]
        if (shape := _CHECKED_SHAPES.get(signature)) is None:
            shape = _CHECKED_SHAPES[signature] = self._check_parts(name, weight)
        check_is_tensor(name, weight.codes)
        return shape

    def _check_parts(self, name: str, weight: QuantizedTensor) -> tuple[int, int, int]:
        _check_dtype_or_bytes(f"{name}.data", weight.codes, self.codes_dtype)
        check_rank(f"{name}.data", weight.codes, ("E", "N", f"K/{self.packing}" if self.packing > 1 else "K"))
        experts, n, k = weight.shape
        check_weight_shape(name, (experts, k, n))
        fields = [
            ("block_scales", weight.block_scales, self.scale_dtype, [self.weight_shapes(experts, n, k)[1]])
        ]
        if "global_scales" in self.part_names:
            fields.append(("global_scales", weight.global_scales, torch.float32, [(experts,), (experts, n)]))
        if (transposed := weight.transposed) is not None:
            codes_shape, scales_shape = self.weight_shapes(experts, k, n)
            fields.append(("transposed.data", transposed.codes, self.codes_dtype, [codes_shape]))
            fields.append(
                ("transposed.block_scales", transposed.block_scales, self.scale_dtype, [scales_shape])
            )
        for field, tensor, dtype, shapes in fields:
            _check_dtype_or_bytes(f"{name}.{field}", tensor, dtype)
            if not any(tensor.shape == shape for shape in shapes):
                raise wrong_shape(f"{name}.{field}", tensor.shape, f"have shape {list(shapes[0])}")
            check_beside(f"{name}.{field}", tensor, "the codes", weight.codes)
        return experts, n, k

    def weight_shapes(self, experts: int, rows: int, width: int) -> Shapes:
        codes, scales = self.rows_shapes(rows, width, None)
        return (experts, *codes), (experts, scales[0] * scales[1])

    def rows_shapes(self, rows: int, width: int, groups: int | None) -> Shapes:
        """Each of any `groups` starts on a fresh tile of scales. A row of codes is padded with zeros."""
        width = scale_layout.round_up(width, K_MULTIPLE)
        scale_rows = rows if groups is None else scale_layout.grouped_rows(rows, groups)
        blocks = (width + self.block[1] - 1) // self.block[1]
        return (rows, width // self.packing), scale_layout.matrix_shape(
            scale_rows, blocks, self.scale_dtype.itemsize
        )

    def empty(self, like: Tensor, shapes: Shapes) -> list[Tensor]:
        """Allocates the parts of a tensor, on the device of `like`."""
        dtypes = self.codes_dtype, self.scale_dtype, torch.float32
        described = zip(self.part_names, (*shapes, shapes[0][:1]), dtypes, strict=False)
        return [like.new_empty(shape, dtype=dtype) for _, shape, dtype in described]


class ActivationFormat(Format):
    """A format that the forward product's rows can have too. With no `offsets`, the rows are one group."""

    @abstractmethod
    def quantize_rows(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None = None
    ) -> QuantizedTensor: ...

    @abstractmethod
    def dequantize_rows(self, rows: QuantizedTensor, offsets: Tensor | None) -> Tensor: ...


class GradientFormat(ActivationFormat):
    """A format that the two gradient GEMMs can run in. Each of them sums along its operands' columns."""

    # Whether an operand is quantized again along its columns, and stored transposed. If not, the GEMM reads
    # the operand as it lies, and does any gather itself.
    stores_transposed: ClassVar[bool]

    def quantize_both(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None
    ) -> tuple[QuantizedTensor, QuantizedTensor]:
        """Returns the forms along rows and along columns. A format that `stores_transposed` makes two."""
        return (rows := self.quantize_rows(matrix, recipe, offsets)), rows

    @abstractmethod
    def quantize_columns(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None = None
    ) -> QuantizedTensor:
        """Returns an operand of the weight gradient, with its rows gathered by any `tokens`."""

    def requantize_rows(
        self, rows: QuantizedTensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None
    ) -> QuantizedTensor:
        """Does `quantize_columns` for rows in any format. Rows that `tokens` gather are one group."""
        return self.quantize_columns(
            dequantize_rows(rows, offsets if tokens is None else None), recipe, offsets, tokens
        )

    def transposes(self, rows: QuantizedTensor, recipe: Recipe) -> bool:
        """Whether `requantize_rows` of these rows stands in for `quantize_columns` of their original."""
        return False

    @abstractmethod
    def weight_gradient(
        self, gradient: QuantizedTensor, x: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor:
        """Multiplies two results of `quantize_columns` by the format's public op."""


def dequantize_rows(rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
    return rows.format.dequantize_rows(rows, offsets)  # type: ignore[attr-defined]


def as_integers(part: Tensor) -> Tensor:
    """Returns a view that a wrapper's cast of floats leaves alone."""
    return part.view(_INTEGERS[part.itemsize])


def one_group(matrix: Tensor) -> Tensor:
    """Returns the offsets of one group that has all the rows."""
    # The compiler cannot split forward from backward if the backward reads a size that the data gave.
    is_compiled = torch.compiler.is_compiling() or is_traced(matrix)
    return _one_group(matrix) if is_compiled else _offsets_of_all(matrix)


@opaque_op(fake=lambda matrix: matrix.new_empty(1, dtype=torch.int32))
def _one_group(matrix: Tensor) -> Tensor:
    return _offsets_of_all(matrix)


def _offsets_of_all(matrix: Tensor) -> Tensor:
    return torch.full((1,), matrix.shape[0], dtype=torch.int32, device=matrix.device)


def _check_dtype_or_bytes(name: str, tensor: Any, dtype: torch.dtype) -> None:
    if not (dtype.itemsize == 1 and getattr(tensor, "dtype", None) == torch.uint8):
        check_dtype(name, tensor, dtype)
