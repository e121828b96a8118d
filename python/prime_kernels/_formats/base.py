"""An operand, and what a format has to supply for each place that it can take in a GEMM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_beside, check_dtype, check_is_tensor, check_rank, check_weight_shape, wrong_shape
from .._library import native_op, opaque_op
from .options import DEFAULT_OPTIONS, Options

# A row of codes is padded with zeros to a multiple of this.
_WIDTH_MULTIPLE = 32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

_CHECKED_SHAPES: dict[tuple[object, ...], tuple[int, int, int]] = {}

Shapes = tuple[tuple[int, ...], tuple[int, ...]]
# `inner` `[M, r]` and `outer` `[E, N, r]` in BF16, whose product a GEMM adds to its own; or neither.
LowRank = tuple[Tensor, Tensor] | tuple[()]


class Operand(NamedTuple):
    """Rows `[M, K]` or weights `[E, N, K]` as they are stored, with the scales that their format has."""

    format: str
    data: Tensor
    scales: Tensor | None = None
    global_scales: Tensor | None = None
    # Quantized along the other axis, for a gradient GEMM, and stored transposed.
    along_columns: bool = False
    # A gather that is left to the GEMM: row `r` is row `tokens[r]` of the data.
    tokens: Tensor | None = None
    # BF16 weights in two tensors: this has the second half of each expert's rows, and `data` the first.
    up: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        if self.scales is None:
            return [self.data]
        return (
            [self.data, self.scales]
            if self.global_scales is None
            else [self.data, self.scales, self.global_scales]
        )

    def tagged(self, transposed: bool = False) -> tuple[str, list[Tensor]]:
        """The two arguments by which an internal op takes it. A GEMM's weights are `[E, K, N]`."""
        if self.up is not None:
            return self.format, [self.data.mT, self.up.mT] if transposed else [self.data, self.up]
        parts = self.tensors()
        if transposed:
            parts[0] = self.data.mT
        return self.format, parts


@dataclass(frozen=True)
class Format(ABC):
    """A subclass is a format that weights can have. An instance is a quantizer, with a recipe's options."""

    options: Options = DEFAULT_OPTIONS
    exact: bool = False

    # The tag that Rust knows it by.
    name: ClassVar[str]
    # What users hold its weights in, and the names of their tensors in a `state_dict`.
    packed_class: ClassVar[type]
    buffers: ClassVar[tuple[str, ...]] = ("codes", "block_scales")
    codes_dtype: ClassVar[torch.dtype]
    codes_per_element: ClassVar[int] = 1
    block: ClassVar[int]
    scales_dtype: ClassVar[torch.dtype]

    @abstractmethod
    def quantize_weight(self, weight: Tensor, up: Tensor | None = None) -> Operand:
        """`[E, N, K]`, along K. Any `up` is as in `Operand`."""

    def quantize_weight_both(self, weight: Tensor, up: Tensor | None) -> tuple[Operand, Operand | None]:
        """Also along N, from the same read, if the format has such a form."""
        return self.quantize_weight(weight, up), None

    @abstractmethod
    def pack(self, rows: Operand, columns: Operand | None = None) -> Any:
        """A `packed_class` of a weight's quantized forms."""

    @abstractmethod
    def unpack(self, packed: Any) -> tuple[Operand, Operand | None]:
        """The inverse of `pack`."""

    def holds(self, packed: object) -> bool:
        return isinstance(packed, self.packed_class)

    def freeze(self, weight: Tensor, forward_only: bool) -> Any:
        """Quantizes `[E, N, K]` for users to keep."""
        return self.pack(self.quantize_weight(weight))

    def multiply(self, rows: Operand, weight: Operand, offsets: Tensor) -> Tensor:
        """The forward product.

        A format that has public ops for this calls those, since checkpointing policies name them.
        """
        return product(rows, weight, True, offsets, self.exact)

    def check_weight(self, name: str, rows: Operand, columns: Operand | None) -> tuple[int, int, int]:
        """Checks forms that a user gave, and returns the shape `[E, N, K]` that they stand for."""
        parts = rows.tensors() if columns is None else rows.tensors() + columns.tensors()
        if torch.compiler.is_compiling() or {*map(type, parts)} != {Tensor}:
            return self._check_forms(name, rows, columns)
        # Frozen weights come again with every token, and checking them would take a third of a call's time.
        signature = self.name, *[(part.dtype, part.shape, part.device) for part in parts]
        if (shape := _CHECKED_SHAPES.get(signature)) is None:
            shape = _CHECKED_SHAPES[signature] = self._check_forms(name, rows, columns)
        check_is_tensor(name, rows.data)
        return shape

    def _check_forms(self, name: str, rows: Operand, columns: Operand | None) -> tuple[int, int, int]:
        codes, packing = rows.data, self.codes_per_element
        _check_dtype_or_bytes(f"{name}.data", codes, self.codes_dtype)
        check_rank(f"{name}.data", codes, ("E", "N", "K/2" if packing == 2 else "K"))
        experts, n, k = codes.shape[0], codes.shape[1], codes.shape[2] * packing
        check_weight_shape(name, (experts, k, n))
        fields = [("block_scales", rows.scales, self.scales_dtype, [self.weight_shapes(experts, n, k)[1]])]
        if "global_scales" in self.buffers:
            fields.append(("global_scales", rows.global_scales, torch.float32, [(experts,), (experts, n)]))
        if columns is not None:
            codes_shape, scales_shape = self.weight_shapes(experts, k, n)
            fields.append(("transposed.data", columns.data, self.codes_dtype, [codes_shape]))
            fields.append(("transposed.block_scales", columns.scales, self.scales_dtype, [scales_shape]))
        for field, tensor, dtype, shapes in fields:
            _check_field(f"{name}.{field}", tensor, dtype, shapes, codes)
        return experts, n, k

    @classmethod
    def weight_shapes(cls, experts: int, rows: int, width: int) -> Shapes:
        """Of the codes and of the block scales."""
        width = _scale_layout.round_up(width, _WIDTH_MULTIPLE)
        scales = _scale_layout.weight_shape(experts, rows, width // cls.block)
        return (experts, rows, width // cls.codes_per_element), scales

    @classmethod
    def rows_shapes(cls, rows: int, width: int, groups: int | None) -> Shapes:
        """The same of a matrix. Each of any `groups` starts on a fresh tile of scales."""
        width = _scale_layout.round_up(width, _WIDTH_MULTIPLE)
        scale_rows = rows if groups is None else _scale_layout.grouped_rows(rows, groups)
        return (rows, width // cls.codes_per_element), _scale_layout.matrix_shape(
            scale_rows, width // cls.block
        )

    @classmethod
    def empty(cls, like: Tensor, shapes: Shapes) -> list[Tensor]:
        """An operand's tensors, for a fake."""
        parts = [
            like.new_empty(shapes[0], dtype=cls.codes_dtype),
            like.new_empty(shapes[1], dtype=cls.scales_dtype),
        ]
        if "global_scales" in cls.buffers:
            parts.append(like.new_empty(shapes[0][0], dtype=torch.float32))
        return parts


class ActivationFormat(Format):
    """A format that the forward product's rows can have too. With no `offsets`, they are one group."""

    @abstractmethod
    def quantize_rows(self, matrix: Tensor, offsets: Tensor | None = None) -> Operand: ...

    @abstractmethod
    def dequantize_rows(self, rows: Operand, offsets: Tensor | None) -> Tensor: ...


class GradientFormat(ActivationFormat):
    """A format that the two gradient GEMMs can run in."""

    @abstractmethod
    def quantize_columns(self, matrix: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Operand:
        """For a weight gradient, which sums over each group's rows. Any `tokens` gather those."""

    def requantize_rows(self, rows: Operand, offsets: Tensor, tokens: Tensor | None = None) -> Operand:
        """The same from rows in any format. Those that `tokens` gather are one group."""
        return self.quantize_columns(
            dequantize_rows(rows, offsets if tokens is None else None), offsets, tokens
        )

    def transposes(self, rows: Operand) -> bool:
        """Whether `requantize_rows` of these stands in for `quantize_columns` of their original."""
        return False

    @abstractmethod
    def quantize_both(self, matrix: Tensor, offsets: Tensor | None) -> tuple[Operand, Operand]:
        """Along rows and along columns, from one read."""

    @abstractmethod
    def requantize_weight(self, weight: Operand) -> Operand:
        """For an input gradient, which sums over N, from a weight in any format that lies along K."""

    def input_gradient(
        self, gradient: Operand, weight: Operand, offsets: Tensor, added: LowRank = ()
    ) -> Tensor:
        """From a result of `quantize_rows` and one of `requantize_weight`."""
        return product(gradient, weight, weight.along_columns, offsets, self.exact, added)

    def weight_gradient(
        self, gradient: Operand, x: Operand, offsets: Tensor, in_halves: bool = False, is_dense: bool = False
    ) -> Tensor:
        """`[E, N, K]`, or `[2, E, N / 2, K]` if `in_halves`, from two results of `quantize_columns`.

        One that `is_dense` has all the rows in one group, and may split them.
        """
        tokens = gradient.tokens if x.tokens is None else x.tokens
        if tokens is None and not in_halves and not is_dense:
            return self.plain_weight_gradient(gradient, x, offsets)
        options = x.tokens is not None, self.exact, in_halves, is_dense
        return _weight_gradient(self.name, gradient.tensors(), x.tensors(), offsets, tokens, *options)

    @abstractmethod
    def plain_weight_gradient(self, gradient: Operand, x: Operand, offsets: Tensor) -> Tensor:
        """By the format's public op."""


# By name. The package's `__init__` fills it.
FORMATS: dict[str, Format] = {}


def product(
    rows: Operand,
    weight: Operand,
    transposed: bool,
    offsets: Tensor,
    exact: bool = False,
    added: LowRank = (),
) -> Tensor:
    """By `weight` or by its transpose, in any formats that a GEMM pairs. It gathers by any `rows.tokens`."""
    return _multiply(
        *rows.tagged(), *weight.tagged(transposed), transposed, offsets, exact, rows.tokens, *added
    )


def dequantize_rows(rows: Operand, offsets: Tensor | None = None) -> Tensor:
    format = FORMATS[rows.format]
    assert isinstance(format, ActivationFormat)
    return format.dequantize_rows(rows, offsets)


def dequantize_weight(weight: Operand) -> Tensor:
    return weight.data if weight.scales is None else _dequantize_weights(*weight.tagged())


def as_integers(part: Tensor) -> Tensor:
    """A view that a wrapper's cast of floats leaves alone."""
    return part.view(_INTEGERS[part.itemsize])


def one_group(matrix: Tensor) -> Tensor:
    # The compiler cannot split forward from backward if that reads a size which the data gave.
    return _one_group(matrix) if torch.compiler.is_compiling() else _offsets_of_all(matrix)


@opaque_op(fake=lambda matrix: matrix.new_empty(1, dtype=torch.int32))
def _one_group(matrix: Tensor) -> Tensor:
    return _offsets_of_all(matrix)


def _offsets_of_all(matrix: Tensor) -> Tensor:
    return torch.full((1,), matrix.shape[0], dtype=torch.int32, device=matrix.device)


def _check_dtype_or_bytes(name: str, tensor: Any, dtype: torch.dtype) -> None:
    if not (dtype.itemsize == 1 and getattr(tensor, "dtype", None) == torch.uint8):
        check_dtype(name, tensor, dtype)


def _check_field(
    name: str, field: Any, dtype: torch.dtype, shapes: list[tuple[int, ...]], codes: Tensor
) -> None:
    _check_dtype_or_bytes(name, field, dtype)
    if not any(field.shape == shape for shape in shapes):
        raise wrong_shape(name, field.shape, f"have shape {list(shapes[0])}")
    check_beside(name, field, "the codes", codes)


def row_values(format: str, codes: Tensor) -> int:
    return codes.shape[-1] * FORMATS[format].codes_per_element


def weight_columns(format: str, weight: list[Tensor]) -> int:
    """For a fake: the N of tagged weights `[E, K, N]`."""
    return weight[0].shape[2] * (len(weight) if format == "bf16" else 1)


def whole_shape(weight: Tensor, up: Tensor | None) -> tuple[int, int, int]:
    """For a fake: of weights `[E, N, K]` that may come in halves."""
    check_rank("weight_rows", weight, ("E", "N", "K"))
    return weight.shape[0], weight.shape[1] * (1 if up is None else 2), weight.shape[2]


@native_op()
def _dequantize_weights(format: str, weight: list[Tensor]) -> Tensor:
    return weight[0].new_empty(*weight[0].shape[:2], row_values(format, weight[0]), dtype=torch.bfloat16)


@native_op()
def _multiply(
    matrix_format: str,
    matrix: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    blocks_along_k: bool,
    offsets: Tensor,
    exact: bool,
    tokens: Tensor | None,
    inner: Tensor | None = None,
    outer: Tensor | None = None,
) -> Tensor:
    columns = (
        weight_columns(weight_format, weight) if blocks_along_k else row_values(weight_format, weight[0])
    )
    return matrix[0].new_empty(
        (matrix[0] if tokens is None else tokens).shape[0], columns, dtype=torch.bfloat16
    )


@native_op()
def _weight_gradient(
    format: str,
    gradient: list[Tensor],
    matrix: list[Tensor],
    offsets: Tensor,
    tokens: Tensor | None,
    gathers_matrix: bool,
    exact: bool,
    in_halves: bool,
    is_dense: bool,
) -> Tensor:
    # Quantized operands are stored transposed.
    n, k = (own[0].shape[format == "bf16"] for own in (gradient, matrix))
    shape = (2, offsets.numel(), n // 2, k) if in_halves else (offsets.numel(), n, k)
    return gradient[0].new_empty(shape, dtype=torch.bfloat16)
