"""What the NVFP4 functions accept."""

import torch
from torch import Tensor

from .._checks import check_beside, check_choice, check_flag, check_tensor, wrong_shape
from ._ops import weight_block_scales_shape
from ._tensor import NVFP4Tensor

TOKEN_GROUP_ALIGNMENT = 32
"""What callers pad each group's rows to. Any group size works."""

ARITHMETICS = ("flashinfer", "flashinfer-exact", "prime")
_K_STEP = 32
_N_STEP = 8
_MAX_EXPERTS = 1024
_MAX_WIDTH = 1 << 20
_MAX_EXPERT_VALUES = 1 << 34


def unsupported_shape_reason(dim: int, hidden_dim: int) -> str | None:
    """Why a layer of these widths cannot run, or None. Each is a GEMM's K, in one projection or the other."""
    for name, width in (("dim", dim), ("hidden_dim", hidden_dim)):
        if not _is_supported(width, _K_STEP):
            return f"NVFP4 needs {name} to be {_supported(_K_STEP)}, but got {width}"
    return None


def check_recipe(four_over_six: bool, arithmetic: str) -> None:
    check_flag("four_over_six", four_over_six)
    check_choice("arithmetic", arithmetic, ARITHMETICS)


def check_activations(matrix: Tensor, offsets: Tensor, offsets_name: str) -> None:
    """The rest is checked by the quantizer, which is the first op to run."""
    check_tensor("matrix", matrix, torch.bfloat16, ("M", "K"))
    check_tensor(offsets_name, offsets, torch.int32, ("E",))
    check_beside(offsets_name, offsets, "matrix", matrix)


def check_weight(weight: Tensor) -> None:
    check_tensor("weight", weight, torch.bfloat16, ("E", "K", "N"))
    _check_weight_shape("weight", weight.shape)


def check_quantized_weight(name: str, weight: object) -> tuple[int, int, int]:
    """Returns the shape `[E, K, N]` that it stands for."""
    if not isinstance(weight, NVFP4Tensor) or weight.offsets is not None:
        got = "quantized activations" if isinstance(weight, NVFP4Tensor) else type(weight).__name__
        raise TypeError(f"{name} must be a result of quantize_weights, but got {got}")
    data, block_scales, global_scales = weight.codes, weight.block_scales, weight.global_scales
    check_tensor(f"{name}.data", data, torch.uint8, ("E", "N", "K/2"))
    experts, columns, depth = data.shape[0], data.shape[1], 2 * data.shape[2]
    _check_weight_shape(name, (experts, depth, columns))
    for field, scales, dtype, shapes in (
        (
            "block_scales",
            block_scales,
            torch.float8_e4m3fn,
            [weight_block_scales_shape(experts, columns, depth)],
        ),
        ("global_scales", global_scales, torch.float32, [(experts,), (experts, columns)]),
    ):
        if scales.dtype != dtype:
            raise TypeError(f"{name}.{field} must have dtype {dtype}, but has {scales.dtype}")
        if not any(scales.shape == shape for shape in shapes):
            raise wrong_shape(f"{name}.{field}", scales.shape, f"have shape {list(shapes[0])}")
        check_beside(f"{name}.{field}", scales, f"{name}.data", data)
    return experts, depth, columns


def check_weight_fits(name: str, shape: tuple[int, ...], matrix: Tensor, offs: Tensor) -> None:
    if shape[0] != offs.shape[0]:
        raise wrong_shape(name, shape, f"have E = {offs.shape[0]}, the length of offs")
    if shape[1] != matrix.shape[1]:
        raise wrong_shape(name, shape, f"be [E, K, N] with K = {matrix.shape[1]}, the width of matrix")


def _check_weight_shape(name: str, shape: tuple[int, ...]) -> None:
    experts, depth, columns = shape
    if not 1 <= experts <= _MAX_EXPERTS:
        raise wrong_shape(name, shape, f"have from 1 to {_MAX_EXPERTS} experts")
    if not _is_supported(depth, _K_STEP):
        raise wrong_shape(name, shape, f"be [E, K, N] with K {_supported(_K_STEP)}")
    if not _is_supported(columns, _N_STEP):
        raise wrong_shape(name, shape, f"be [E, K, N] with N {_supported(_N_STEP)}")
    if depth * columns > _MAX_EXPERT_VALUES:
        raise wrong_shape(name, shape, f"have at most {_MAX_EXPERT_VALUES} values in an expert")


def _is_supported(width: int, step: int) -> bool:
    return 0 < width <= _MAX_WIDTH and width % step == 0


def _supported(step: int) -> str:
    return f"a positive multiple of {step}, up to {_MAX_WIDTH}"
