import torch
from torch import Tensor

VERSION: str

class KernelSpec:
    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def ops(self) -> tuple[str, ...]: ...
    @property
    def archs(self) -> tuple[str, ...]: ...
    def supports(self, capability: tuple[int, int]) -> bool: ...

def specs() -> list[KernelSpec]: ...
def built_archs(kernel: str) -> list[str] | None: ...
def backend(kernel: str, ordinal: int | None) -> str: ...
def driver_cuda_version() -> str | None: ...
def quantize_nvfp4_activations(
    matrix: Tensor,
    offsets: Tensor,
    four_over_six: bool = False,
    arithmetic: str = "flashinfer",
    inf_is_nan: bool = False,
) -> tuple[Tensor, Tensor, Tensor]: ...
def quantize_nvfp4_weights(
    weight_rows: Tensor, four_over_six: bool = False, arithmetic: str = "flashinfer"
) -> tuple[Tensor, Tensor, Tensor]: ...
def dequantize_nvfp4_activations(
    packed: Tensor, block_scales: Tensor, global_scales: Tensor, offsets: Tensor
) -> Tensor: ...
def dequantize_nvfp4_weights(packed: Tensor, block_scales: Tensor, global_scales: Tensor) -> Tensor: ...
def grouped_nvfp4_gemm(
    activations: Tensor,
    weight: Tensor,
    activation_block_scales: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    activation_token_scales: Tensor,
    weight_expert_scales: Tensor,
) -> Tensor: ...
def grouped_nvfp4_weight_only_gemm(
    matrix: Tensor, weight: Tensor, weight_block_scales: Tensor, offsets: Tensor, weight_expert_scales: Tensor
) -> Tensor: ...
def grouped_nvfp4_input_gradient(
    gradient: Tensor,
    weight: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    weight_expert_scales: Tensor,
) -> Tensor: ...
def grouped_bf16_gemm(matrix: Tensor, weight: Tensor, offsets: Tensor) -> Tensor: ...
def grouped_bf16_weight_gradient(gradient: Tensor, matrix: Tensor, offsets: Tensor) -> Tensor: ...
def quantize_mxfp8_rows(x: Tensor) -> tuple[Tensor, Tensor]: ...
def dequantize_mxfp8_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor: ...
def quantize_mxfp8_activations(
    matrix: Tensor, offsets: Tensor, along: str = "rows", rebase: str = "never", inf_is_nan: bool = False
) -> list[Tensor]: ...
def quantize_mxfp8_weights(
    weight_rows: Tensor, along: str = "rows", rebase: str = "never", inf_is_nan: bool = False
) -> list[Tensor]: ...
def dequantize_mxfp8_weights(data: Tensor, block_scales: Tensor) -> Tensor: ...
def grouped_mxfp8_gemm(
    activations: Tensor,
    weight: Tensor,
    activation_block_scales: Tensor,
    weight_block_scales: Tensor,
    offsets: Tensor,
    exact: bool = False,
) -> Tensor: ...
def grouped_mxfp8_weight_gradient(
    gradient: Tensor,
    matrix: Tensor,
    gradient_block_scales: Tensor,
    matrix_block_scales: Tensor,
    offsets: Tensor,
    exact: bool = False,
) -> Tensor: ...
def moe_align(
    topk_ids: Tensor, num_experts: int, block_m: int = 128, bpc: int = 1
) -> tuple[Tensor, Tensor, Tensor]: ...
def rounds_rows(x: Tensor, rows: int, experts: int) -> bool: ...
def round_rows(
    matrix: Tensor, nvfp4: tuple[bool, str] | None, exact: bool, ids: tuple[Tensor, int] | None
) -> tuple[list[Tensor], tuple[Tensor, Tensor, Tensor, Tensor] | None]: ...
def _linear(
    matrix: list[Tensor],
    weight: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    bounds: Tensor | None,
    exact: bool,
    batch_invariant: bool,
    keep_hidden: bool,
) -> list[Tensor]: ...
