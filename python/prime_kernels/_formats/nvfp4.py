"""NVFP4: E2M1 codes, an E4M3 scale for each 16, and an FP32 scale for each row or expert."""

import torch
from torch import Tensor

from .._checks import check_rank
from .._library import native_op
from .base import ActivationFormat, Operand, one_group, whole_shape


class NVFP4Tensor:
    """Activations `[M, K]` with their `offsets`, or weights `[E, K, N]` with `offsets=None`.

    `data` holds two codes to a byte: `[M, K/2]` for activations, `[E, N, K/2]` for weights.
    """

    def __init__(
        self, data: Tensor, block_scales: Tensor, global_scales: Tensor, offsets: Tensor | None = None
    ) -> None:
        # Kept as bytes: with deterministic algorithms on, torch can neither load nor compile an FP4 tensor.
        self.codes = data.view(torch.uint8) if data.dtype == torch.float4_e2m1fn_x2 else data
        self.block_scales = block_scales
        self.global_scales = global_scales
        self.offsets = offsets

    @property
    def data(self) -> Tensor:
        return self.codes.view(torch.float4_e2m1fn_x2)

    def dequantize(self) -> Tensor:
        """BF16, in the shape that was quantized."""
        parts = self.codes, self.block_scales, self.global_scales
        if self.offsets is None:
            return dequantize_nvfp4_weights(*parts).mT
        return dequantize_nvfp4_activations(*parts, self.offsets)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "NVFP4Tensor":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device=device, non_blocking=non_blocking)

        offsets = None if self.offsets is None else move(self.offsets)
        return NVFP4Tensor(move(self.codes), move(self.block_scales), move(self.global_scales), offsets)


# Saved files name the class by its module: keep that the public one, wherever this file moves.
NVFP4Tensor.__module__ = "prime_kernels.nvfp4_moe"
torch.serialization.add_safe_globals([NVFP4Tensor])


class Nvfp4(ActivationFormat):
    name = "nvfp4"
    packed_class = NVFP4Tensor
    buffers = ("codes", "block_scales", "global_scales")
    codes_dtype = torch.uint8
    codes_per_element = 2
    block = 16
    scales_dtype = torch.float8_e4m3fn

    def quantize_weight(self, weight: Tensor, up: Tensor | None = None) -> Operand:
        four_over_six, arithmetic, *others = self.options
        return Operand(self.name, *quantize_nvfp4_weights(weight, four_over_six, arithmetic, up, *others))

    def pack(self, rows: Operand, columns: Operand | None = None) -> NVFP4Tensor:
        return NVFP4Tensor(*rows.tensors())

    def unpack(self, packed: NVFP4Tensor) -> tuple[Operand, None]:
        return Operand(self.name, packed.codes, packed.block_scales, packed.global_scales), None

    def holds(self, packed: object) -> bool:
        return isinstance(packed, NVFP4Tensor) and packed.offsets is None

    def multiply(self, rows: Operand, weight: Operand, offsets: Tensor) -> Tensor:
        codes, scales, global_scales = weight.data.mT, weight.scales, weight.global_scales
        if rows.format == "bf16":
            return grouped_nvfp4_weight_only_gemm(rows.data, codes, scales, offsets, global_scales)
        return grouped_nvfp4_gemm(
            rows.data, codes, rows.scales, scales, offsets, rows.global_scales, global_scales
        )

    def quantize_rows(self, matrix: Tensor, offsets: Tensor | None = None) -> Operand:
        offsets = one_group(matrix) if offsets is None else offsets
        four_over_six, arithmetic, bound, error = self.options.of_rows()
        parts = quantize_nvfp4_activations(matrix, offsets, four_over_six, arithmetic, True, bound, error)
        return Operand(self.name, *parts)

    def dequantize_rows(self, rows: Operand, offsets: Tensor | None) -> Tensor:
        return dequantize_nvfp4_activations(
            *rows.tensors(), one_group(rows.data) if offsets is None else offsets
        )


def _dequantized(packed: Tensor) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], packed.shape[-1] * 2, dtype=torch.bfloat16)


@native_op(takes_bf16=True)
def quantize_nvfp4_activations(
    matrix: Tensor,
    offsets: Tensor,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    inf_is_nan: bool = False,
    bound: int = 448,
    error: str = "mae",
) -> tuple[Tensor, Tensor, Tensor]:
    check_rank("matrix", matrix, ("M", "K"))
    codes, scales, global_scales = Nvfp4.empty(
        matrix, Nvfp4.rows_shapes(matrix.shape[0], matrix.shape[1], offsets.numel())
    )
    return codes, scales, global_scales


@native_op(takes_bf16=True)
def quantize_nvfp4_weights(
    weight_rows: Tensor,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    up_rows: Tensor | None = None,
    bound: int = 448,
    error: str = "mae",
    scale_search: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales, global_scales = Nvfp4.empty(
        weight_rows, Nvfp4.weight_shapes(*whole_shape(weight_rows, up_rows))
    )
    return codes, scales, global_scales


@native_op()
def dequantize_nvfp4_activations(
    packed: Tensor, block_scales: Tensor, global_scales: Tensor, offsets: Tensor
) -> Tensor:
    check_rank("packed", packed, ("M", "K/2"))
    return _dequantized(packed)


@native_op()
def dequantize_nvfp4_weights(packed: Tensor, block_scales: Tensor, global_scales: Tensor) -> Tensor:
    check_rank("packed", packed, ("E", "N", "K/2"))
    return _dequantized(packed)


@native_op()
def grouped_nvfp4_gemm(
    activations: Tensor,
    weight: Tensor,
    activation_block_scales: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    activation_token_scales: Tensor,
    weight_expert_scales: Tensor,
) -> Tensor:
    check_rank("activations", activations, ("M", "K/2"))
    check_rank("weight", weight, ("E", "K/2", "N"))
    return activations.new_empty(activations.shape[0], weight.shape[2], dtype=torch.bfloat16)


@native_op(takes_bf16=True, quantized=False)
def grouped_nvfp4_weight_only_gemm(
    matrix: Tensor, weight: Tensor, weight_block_scales: Tensor, offsets: Tensor, weight_expert_scales: Tensor
) -> Tensor:
    check_rank("matrix", matrix, ("M", "K"))
    check_rank("weight", weight, ("E", "K/2", "N"))
    return matrix.new_empty(matrix.shape[0], weight.shape[2])


@native_op(takes_bf16=True, quantized=False)
def grouped_nvfp4_input_gradient(
    gradient: Tensor,
    weight: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    weight_expert_scales: Tensor,
) -> Tensor:
    check_rank("gradient", gradient, ("M", "N"))
    check_rank("weight", weight, ("E", "N", "K/2"))
    return gradient.new_empty(gradient.shape[0], weight.shape[2] * 2)
