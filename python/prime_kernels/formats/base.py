"""`QuantizedTensor`, and the abstract classes that say what a format must provide for each GEMM.

The package's docstring, in __init__.py, defines the words "part", "form" and "frozen".
"""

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
FORMATS: dict[str, "Format"] = {}
"""Every format, by its name. A format adds itself to this dict when it is constructed."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# The results of `check_weight`, by the format's name and by each part's dtype, shape and device.
_CHECKED_SHAPES: dict[tuple[object, ...], tuple[int, int, int]] = {}


class QuantizedTensor:
    """Activations `[M, K]` or weights `[E, N, K]` in some format, with blocks along the last axis.

    Each argument is kept as an attribute. The tensor survives `torch.save` and
    `torch.load(weights_only=True)`, in later releases too, provided that `prime_kernels` is imported before
    the load. Plain `pickle` does not work, because torch cannot unpickle an FP8 tensor.

    Args:
        format: the format of the values, such as `formats.NVFP4`.
        codes, block_scales, global_scales: the parts that `format.part_names` lists. A part that the format
            lacks is None.
        offsets: for activations, `[E]` in int32, the end of each expert's group of rows. Weights have None.
        transposed: the same weights quantized along N, which the input gradient reads, or None.
        up: only for BF16 weights whose gate and up halves are separate tensors. `codes` then holds the first
            half of each expert's rows, and `up` the second half.

    Example:
        >>> weight = quantize_experts(torch.ones(2, 8, 32, dtype=torch.bfloat16), "nvfp4").packed
        >>> weight.format.block, weight.shape
        ((1, 16), (2, 8, 32))
    """

    # Saved files record the class's module. Naming the public one keeps them loadable if this file moves.
    __module__ = "prime_kernels.formats"
    # `NVFP4Tensor` and `MXFP8Tensor` set, and save, only the attributes that their format has. The other
    # attributes take these defaults.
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
        """The codes, in the standard layout and with the dtype `format.element`."""
        codes = self.format.to_standard(self).codes
        return codes.view(self.format.element) if self.format.packing > 1 else codes

    @property
    def parts(self) -> list[Tensor]:
        """The codes and whichever scales the format has, in the order of `format.part_names`.

        BF16 weights in two halves give `[codes, up]`.
        """
        if self.block_scales is None:
            return [self.codes] if self.up is None else [self.codes, self.up]
        if self.global_scales is None:
            return [self.codes, self.block_scales]
        return [self.codes, self.block_scales, self.global_scales]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that the codes stand for: `(M, K)` or `(E, N, K)`."""
        *outer, rows, width = self.codes.shape
        return *outer, rows if self.up is None else 2 * rows, width * self.format.packing

    def dequantize(self) -> Tensor:
        """Returns the values in BF16, in the shape that a grouped GEMM takes: `[M, K]` or `[E, K, N]`.

        Raises:
            ValueError: these are activations in MXFP8 or block FP8 whose `offsets` make several groups.
        """
        if isinstance(self.format, ActivationFormat) and self.codes.ndim == 2:
            groups = 1 if self.offsets is None else self.offsets.numel()
            # Each group's block scales are padded, and only NVFP4's dequantizer follows that padding.
            if groups > 1 and self.block_scales is not None and self.global_scales is None:
                raise ValueError(
                    f"activations in {self.format.name} must be one group to be dequantized, but offsets "
                    f"makes {groups}"
                )
            return self.format.dequantize_rows(self, self.offsets)
        return self.format.dequantize_weight(self).mT

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Any:
        """Returns a new object of the same class, with every part on `device`."""
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | QuantizedTensor):
                setattr(moved, name, value.to(device=device, non_blocking=non_blocking))
        return moved

    # A saved file holds the format's name in place of the format, because `torch.load(weights_only=True)`
    # builds only classes that are registered as safe.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value.name if name == "format" else value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {name: FORMATS[value] if name == "format" else value for name, value in state.items()}
        )


torch.serialization.add_safe_globals([QuantizedTensor])


class Format(ABC):
    """Describes how a format stores values, and quantizes weights to it.

    Each format has one instance, such as `formats.NVFP4`. docs/numerics.md defines the formats. Unless a
    method says otherwise, its `weight` is a `QuantizedTensor` of shape `[E, N, K]`.

    Attributes:
        name: what recipes, ops and saved files call the format.
        element: the dtype of the codes, as `QuantizedTensor.data` gives them.
        codes_dtype: the dtype of the tensor that stores the codes.
        packing: the number of codes in one element of that tensor.
        block: the numbers of rows and of columns that share a block scale, or None if there are no scales.
        scale_dtype: the dtype of a block scale, or None.
        scale_layout: "swizzled", or None if there are no scales. Swizzled scales lie in tiles that hold four
            bytes for each of 128 rows: see docs/numerics.md#the-scale-layout.
        part_names: the names of a quantized weight's tensors, which are also their keys in a `state_dict`.
        standard: the format that holds the same values in the layout of saved files. This is the format
            itself, except for `SHUFFLED_NVFP4`.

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
        """Quantizes BF16 weights along K, for a GEMM that is about to run.

        With `both`, a format that has a form along N makes that form in the same pass over the weights, and
        returns it as the result's `transposed`.
        """

    @abstractmethod
    def freeze(self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None) -> Any:
        """Quantizes a BF16 tensor `[E, N, K]` for users to keep, and wraps the result as `view` does.

        The result has the same bytes on every back end. `forward_only` and `amax` are the arguments of
        `quantize_experts`.
        """

    @abstractmethod
    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        """Returns the values of `weight` in BF16, as `[E, N, K]`."""

    def requantize_weight(self, weight: QuantizedTensor, recipe: Recipe) -> QuantizedTensor:
        """Returns the weights as the input gradient's GEMM reads them in this format.

        `weight` is in BF16, or is a form along K.

        Raises:
            TypeError: the input gradient cannot run in this format.
        """
        raise TypeError(f"an input gradient cannot multiply weights in {self.name}")

    def view(self, weight: QuantizedTensor) -> Any:
        """Wraps `weight` in this format's public class, such as `NVFP4Tensor`, without a copy.

        For BF16, the result is a plain tensor `[E, K, N]`.
        """
        return weight

    def to_standard(self, weight: QuantizedTensor) -> QuantizedTensor:
        """Returns `weight`, which is in this format, in the layout of `standard`. No value changes."""
        return weight

    def convert(self, weight: QuantizedTensor) -> QuantizedTensor:
        """Returns `weight`, which is in any layout of this format, in this layout. No value changes."""
        return weight.format.to_standard(weight)

    def multiply(
        self, rows: QuantizedTensor, weight: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor | None:
        """Runs the grouped GEMM of `rows` by `weight` through this format's public op.

        Returns None if no public op takes this pair of formats, and the caller then uses an internal op. A
        public op is preferred, because a policy of selective checkpointing can name it.
        """
        return None

    def check_weight(self, name: str, weight: QuantizedTensor) -> tuple[int, ...]:
        """Checks the parts of weights that a user gave, and returns the weights' shape `(E, N, K)`.

        Raises:
            ValueError, TypeError: a part has the wrong shape, dtype or device. The message calls the weights
                `name`.
        """
        parts = weight.parts if weight.transposed is None else weight.parts + weight.transposed.parts
        if torch.compiler.is_compiling() or {*map(type, parts)} != {Tensor}:
            return self._check_parts(name, weight)
        # Decoding passes the same frozen weights for every token, and the full check would take a third of a
        # call's time. The result is therefore remembered, and only the check for freed storage is repeated.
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
        """Returns the shapes of the codes and of the block scales of weights `[experts, rows, width]`."""
        codes, scales = self.rows_shapes(rows, width, None)
        return (experts, *codes), (experts, scales[0] * scales[1])

    def rows_shapes(self, rows: int, width: int, groups: int | None) -> Shapes:
        """Returns the shapes of the codes and of the block scales of a matrix `[rows, width]`.

        If `groups` is a number, the scales have room for each group of rows to start on a new tile. A row of
        codes is padded with zeros to a multiple of 32 values.
        """
        width = scale_layout.round_up(width, K_MULTIPLE)
        scale_rows = rows if groups is None else scale_layout.grouped_rows(rows, groups)
        blocks = (width + self.block[1] - 1) // self.block[1]
        return (rows, width // self.packing), scale_layout.matrix_shape(
            scale_rows, blocks, self.scale_dtype.itemsize
        )

    def empty(self, like: Tensor, shapes: Shapes) -> list[Tensor]:
        """Allocates uninitialized parts on the device of `like`.

        `shapes` is a result of `weight_shapes` or `rows_shapes`. If the format has global scales, there is
        one for each expert of a weight, or for each row of a matrix.
        """
        dtypes = self.codes_dtype, self.scale_dtype, torch.float32
        described = zip(self.part_names, (*shapes, shapes[0][:1]), dtypes, strict=False)
        return [like.new_empty(shape, dtype=dtype) for _, shape, dtype in described]


class ActivationFormat(Format):
    """A format that the forward GEMM's activations can have, as well as its weights.

    In the methods, `offsets` holds the end of each group of rows. None means that all rows are one group.
    """

    @abstractmethod
    def quantize_rows(self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None = None) -> QuantizedTensor:
        """Quantizes a BF16 matrix `[M, K]` along its rows."""

    @abstractmethod
    def dequantize_rows(self, rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
        """Returns the values of a result of `quantize_rows` in BF16."""


class GradientFormat(ActivationFormat):
    """A format that the two gradient GEMMs can run in.

    The input gradient sums over the weight's rows, and the weight gradient sums over the rows of both of its
    operands. A format with block scales therefore needs those operands quantized along their columns.
    """

    # Whether such an operand is quantized a second time, along its columns, and stored transposed. If not,
    # the GEMM reads the row-major operand in place, and gathers the rows itself where a gather is needed.
    stores_transposed: ClassVar[bool]

    def quantize_both(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor | None
    ) -> tuple[QuantizedTensor, QuantizedTensor]:
        """Returns the forms along rows and along columns. They are one tensor unless `stores_transposed`."""
        return (rows := self.quantize_rows(matrix, recipe, offsets)), rows

    @abstractmethod
    def quantize_columns(
        self, matrix: Tensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None = None
    ) -> QuantizedTensor:
        """Returns a BF16 matrix as an operand of the weight gradient.

        If `tokens` is given, row `r` of the operand is row `tokens[r]` of `matrix`. A format that does not
        store the operand transposed leaves that gather to the GEMM.
        """

    def requantize_rows(
        self, rows: QuantizedTensor, recipe: Recipe, offsets: Tensor, tokens: Tensor | None
    ) -> QuantizedTensor:
        """Works as `quantize_columns`, but starts from a form along rows, which may be in any format.

        If `tokens` is given, `rows` is not sorted by expert yet, and was quantized as one group.
        """
        return self.quantize_columns(
            dequantize_rows(rows, offsets if tokens is None else None), recipe, offsets, tokens
        )

    def transposes(self, rows: QuantizedTensor, recipe: Recipe) -> bool:
        """Returns whether `requantize_rows` can transpose the codes of `rows` directly.

        If so, the caller passes `rows` to `requantize_rows`, and does not need the BF16 original.
        """
        return False

    @abstractmethod
    def weight_gradient(
        self, gradient: QuantizedTensor, x: QuantizedTensor, offsets: Tensor, exact: bool
    ) -> Tensor:
        """Runs this format's public op for the weight gradient, and returns `[E, N, K]`.

        `gradient` and `x` are results of `quantize_columns`.
        """


def dequantize_rows(rows: QuantizedTensor, offsets: Tensor | None) -> Tensor:
    return rows.format.dequantize_rows(rows, offsets)  # type: ignore[attr-defined]


def as_integers(part: Tensor) -> Tensor:
    """Returns a view of `part` as integers, which a module's cast to another float dtype leaves alone."""
    return part.view(_INTEGERS[part.itemsize])


def one_group(matrix: Tensor) -> Tensor:
    """Returns offsets with a single entry, which make one group of all the rows of `matrix`."""
    # Under the compiler, an opaque op hides the row count. The count may depend on the data, and the compiler
    # cannot split a graph into forward and backward if the backward reads such a size.
    is_compiled = torch.compiler.is_compiling() or is_traced(matrix)
    return _one_group(matrix) if is_compiled else _offsets_of_all(matrix)


@opaque_op(fake=lambda matrix: matrix.new_empty(1, dtype=torch.int32))
def _one_group(matrix: Tensor) -> Tensor:
    return _offsets_of_all(matrix)


def _offsets_of_all(matrix: Tensor) -> Tensor:
    return torch.full((1,), matrix.shape[0], dtype=torch.int32, device=matrix.device)


def _check_dtype_or_bytes(name: str, tensor: Any, dtype: torch.dtype) -> None:
    """Checks that `tensor` has `dtype`. A dtype of one byte, such as FP8, may also be given as uint8."""
    if not (dtype.itemsize == 1 and getattr(tensor, "dtype", None) == torch.uint8):
        check_dtype(name, tensor, dtype)
