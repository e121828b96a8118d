"""Reads and writes a quantized matrix that has its own tensors in a checkpoint: an expert or a dense layer.

A matrix's stem is the part of the name that its tensors share, such as "experts.0.down_proj.".
"""

from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .._runtime.checks import check_weight_shape, wrong_shape
from ..formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format, QuantizedTensor, scale_layout
from ..formats.parameter import is_even
from . import _fp8, _mxfp4
from ._files import Checkpoint
from ._names import Convention

SCALES = NVFP4.scale_dtype
BLOCK_BYTES = NVFP4.block[1] // 2
SCALE_NAMES = "weight_scale", "weight_scale_inv", "scale"


class Stack(NamedTuple):
    """One projection of several experts, in the layout of a checkpoint, whose scales are not swizzled.

    Args:
        codes: uint8 `[E, N, K/2]` for NVFP4 and MXFP4, or E4M3 `[E, N, K]` for MXFP8 and block FP8.
        block_scales: E4M3 bytes `[E, N, K/16]` for NVFP4, E8M0 bytes `[E, N, K/32]` for MXFP4 and MXFP8, or
            FP32 `[E, N, ceil(K/128)]` for block FP8. Bytes are passed as uint8.
        factors: for NVFP4, each row's global scale as a multiplier, FP32 `[E, N]`. None for the other
            formats.

    Example:
        >>> codes, scales = (torch.zeros(2, 8, width, dtype=torch.uint8) for width in (16, 2))
        >>> checkpoint.Stack(codes, scales, torch.ones(2, 8)).packed().shape
        (2, 8, 32)
    """

    codes: Tensor
    block_scales: Tensor
    factors: Any = None

    @property
    def format(self) -> Format:
        """The format of the weights, which follows from `factors` and from the scales' dtype and shape."""
        if self.factors is not None:
            return NVFP4
        if self.block_scales.dtype == FP8_BLOCK.scale_dtype:
            return FP8_BLOCK
        return MXFP4 if self.codes.shape[-1] == _mxfp4.BLOCK_BYTES * self.block_scales.shape[-1] else MXFP8

    def packed(self) -> Any:
        """Returns the weights as a `QuantizedTensor` with swizzled scales, which is what the kernels take.

        NVFP4's global scales become `[E]` if all rows of each expert have the same one.
        """
        (codes, scales, factors), format = self, self.format
        parts = [codes, scale_layout.swizzle(scales, codes.shape[1]).flatten(1).view(format.scale_dtype)]
        if factors is not None:
            parts.append((factors[:, 0] if is_even(factors) else factors).contiguous())
        return format.view(QuantizedTensor(format, *parts))


def mxfp4_stack(name: str, codes: Tensor, scales: Tensor, format: Format = MXFP4) -> Stack:
    """Returns a checkpoint's MXFP4 weights as a `Stack`, with exactly their stored values.

    In MXFP4, every block of zeros gets the least scale. A file may give such a block any scale, and on Hopper
    "mxfp4_a8" would lose the precision of the blocks beside a large one.

    Args:
        name: the name of the scales, for error messages.
        codes: uint8 `[E, N, K/2]`, with two E2M1 values in each byte.
        scales: E8M0 bytes as uint8, `[E, N, K/32]`.
        format: `formats.MXFP4`, or `formats.NVFP4` to convert the scales with `as_nvfp4`.

    Raises:
        ValueError: a scale is NaN or, in MXFP4, above 2^120, or NVFP4 cannot hold the scales of a row.

    Example:
        >>> codes, scales = torch.zeros(1, 8, 16).byte(), torch.full((1, 8, 1), 127).byte()
        >>> checkpoint.mxfp4_stack("scales", codes, scales).block_scales.max().item()
        0
    """
    if format is NVFP4:
        return Stack(codes, *_mxfp4.as_nvfp4(name, codes, scales))
    scales = scales.where(_mxfp4.live_blocks(name, codes, scales), 0)
    _mxfp4.check_scale_range(name, scales)
    return Stack(codes, scales)


def split_stacks(weight: QuantizedTensor, count: int) -> list[Stack]:
    """Undoes `Stack.packed`, and splits the rows into `count` projections. The results are on the CPU."""
    weight, format = weight.format.to_standard(weight).to("cpu"), weight.format.standard
    experts, rows, width = weight.shape
    scales = scale_layout.unswizzle(weight.block_scales, rows, -(-width // format.block[1]))
    parts = [weight.codes.contiguous(), scales.view(format.scale_dtype) if format is FP8_BLOCK else scales]
    if weight.global_scales is not None:
        parts.append(weight.global_scales.view(experts, -1).expand(experts, rows))
    return [Stack(*pieces) for pieces in zip(*(part.chunk(count, 1) for part in parts), strict=True)]


def scales_name(checkpoint: Checkpoint, stem: str) -> str:
    """Returns the name of a matrix's block scales, which libraries call by any of `SCALE_NAMES`.

    If the scales are missing, this is the name that the nearest other matrix's scales suggest, so that the
    error names the tensor that the checkpoint should have.
    """
    if found := [stem + name for name in SCALE_NAMES if stem + name in checkpoint.files]:
        return found[0]
    usual = (
        "weight_scale_inv" if checkpoint.dtype(stem + "weight") == FP8_BLOCK.codes_dtype else "weight_scale"
    )
    others = [name for name in checkpoint.files if name.rpartition(".")[2] in SCALE_NAMES]
    nearest = max(others, key=lambda name: len(commonprefix([name, stem])), default=usual)  # noqa: RUF071
    return stem + nearest.rpartition(".")[2]


def is_mxfp8(checkpoint: Checkpoint, stem: str) -> bool:
    return (
        checkpoint.dtype(stem + "weight") == MXFP8.codes_dtype
        and checkpoint.dtype(name := scales_name(checkpoint, stem)) in _mxfp4.SCALES
        # MXFP8 has scales for every row. DeepSeek-V4's dense layers have E8M0 scales too, but many rows share
        # each one.
        and checkpoint.read(name).shape[:-1] == checkpoint.read(stem + "weight").shape[:-1]
    )


def is_mxfp4(checkpoint: Checkpoint, stem: str, convention: Convention) -> bool:
    """Returns whether a matrix of 4-bit codes is in MXFP4, and not in NVFP4."""
    has_global_scale = stem + convention.global_scale in checkpoint.files
    return not has_global_scale and checkpoint.dtype(scales_name(checkpoint, stem)) in _mxfp4.SCALES


def read_matrix(
    checkpoint: Checkpoint, stem: str, convention: Convention, format: Format, shape: Sequence[int] = ()
) -> Stack:
    """Reads one matrix as a stack of one expert. `shape`, if given, is the shape that its codes must have.

    If `format` is NVFP4 and the matrix is in MXFP4, the matrix is converted.
    """
    name = stem + codes_name(format, convention)
    dtypes = (format.codes_dtype, torch.int8) if format.packing > 1 else (format.codes_dtype,)
    codes = checkpoint.read_bytes(name, dtypes, *[tuple(shape)] if shape else []).view(format.codes_dtype)
    if codes.ndim != 2:
        raise wrong_shape(
            name, codes.shape, "have shape [N, K/2]" if format.packing > 1 else "have shape [N, K]"
        )
    rows, width = codes.shape[0], codes.shape[1] * format.packing
    check_weight_shape(name, (1, rows, width), ("E", "N", "K"))
    name, global_name = scales_name(checkpoint, stem), stem + convention.global_scale
    if format is FP8_BLOCK:
        return Stack(codes[None], _fp8.row_scales(name, checkpoint.read(name), codes.shape)[None])
    if format is not NVFP4 or is_mxfp4(checkpoint, stem, convention):
        scales = checkpoint.read_bytes(name, _mxfp4.SCALES, (rows, width // MXFP8.block[1]))
        if format is MXFP8:
            return Stack(codes[None], scales[None])
        if format is MXFP4:
            return mxfp4_stack(name, codes[None], scales[None])
        scales, factors = _mxfp4.as_nvfp4(name, codes, scales)
    else:
        scales = checkpoint.read_bytes(name, (SCALES,), (rows, width // NVFP4.block[1]))
        factors = read_factors(checkpoint, global_name, convention, (), (1,), (rows,))
    return Stack(codes[None], scales[None], factors.expand(1, rows))


def read_factors(
    checkpoint: Checkpoint, name: str, convention: Convention, *shapes: tuple[int, ...]
) -> Tensor:
    """Reads NVFP4's global scales as multipliers, inverting them if the convention stores divisors."""
    stored = checkpoint.read_bytes(name, (torch.float32,), *shapes)
    factors = 1 / stored if convention.divides else stored
    if not factors.isfinite().all():
        raise ValueError(f"{name} must give finite weights, but holds {stored.tolist()}")
    return factors


def codes_name(format: Format, convention: Convention) -> str:
    return convention.codes if format.packing > 1 else "weight"


def in_grain(prefix: str, stacks: Sequence[Stack], grains: Sequence[str]) -> tuple[str, list[Stack]]:
    """Reduces a block FP8 layer's scales to the first of `grains` that changes no value.

    Returns the grain, and the stacks with their scales in the shape to write. `_fp8.py` defines the grains.
    """
    if not all(stack.block_scales.isfinite().all() for stack in stacks):
        raise ValueError(f"{prefix} must have finite scales, but its weights are not finite")
    for grain in grains:
        scales: list[Any] = [_fp8.shared(stack.block_scales, grain) for stack in stacks]
        if all(part is not None for part in scales):
            return grain, [Stack(stack.codes, part) for stack, part in zip(stacks, scales, strict=True)]
    advice = "use the default convention" if "channel" in grains[1:] else "write it to a file of its own"
    raise ValueError(
        f"{prefix} must have one scale for each {' or '.join(grains)}, as the file requires, but its rows "
        f"have different scales: {advice}"
    )


def matrix_tensors(
    stems: Sequence[str], stack: Stack, convention: Convention, old: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and value of each tensor to write, given a stem for each expert of `stack`.

    `old` holds the tensors that are being replaced, whose global scales keep their shapes. A block FP8 stack
    must have been through `in_grain`.
    """
    factors = stack.factors
    if factors is not None and is_even(factors):
        factors = factors[:, 0]
    for expert, stem in enumerate(stems):
        codes, scales = own_storage(stack.codes[expert]), copied(stack.block_scales[expert])
        if stack.format is MXFP8:
            check_finite(stem + "weight", Stack(codes, scales))
        yield stem + codes_name(stack.format, convention), codes
        if factors is None:
            yield stem + ("weight_scale" if stack.format is MXFP8 else _fp8.scales_name(convention)), scales
            continue
        name, factor = stem + convention.global_scale, factors[expert]
        if not factor.isfinite().all():
            raise ValueError(f"{name} must be finite, but the expert's weights are not")
        if convention.divides:
            if not factor.any():
                # No finite divisor can stand for a global scale of zero, so zero the block scales instead.
                factor, scales = torch.ones_like(factor), torch.zeros_like(scales)
            factor = _divisor(name, factor, old.get(name))
        shape = old[name].shape if name in old and old[name].numel() == 1 else convention.global_shape
        yield stem + "weight_scale", scales.view(SCALES)
        yield name, copied(factor).view(shape if factor.numel() == 1 else factor.shape)


def check_finite(name: str, stack: Stack) -> None:
    """Refuses to write MXFP4 or MXFP8 weights that hold NaN, as which the quantizers also store infinity.

    It also refuses the MXFP4 scales that loading would refuse.
    """
    has_nan_code = stack.format is MXFP8 and (stack.codes.view(torch.uint8) & 0x7F).max() == 0x7F
    if has_nan_code or stack.block_scales.max() == _mxfp4.NAN:
        raise ValueError(f"{name} must be finite, but the weights hold NaN or infinity")
    if stack.format is MXFP4:
        _mxfp4.check_scale_range(name, stack.block_scales)


def _divisor(name: str, factor: Tensor, stored: Tensor | None) -> Tensor:
    # 1 / (1 / x) may differ from x in the last bit, so reuse the stored divisor if it still gives `factor`.
    if stored is not None and stored.dtype == factor.dtype and stored.numel() == 1 and 1 / stored == factor:
        return stored
    if not (1 / factor).isfinite().all():
        raise ValueError(
            f"{name} must be finite, but would be 1 / {factor.min().item()}: use convention='modelopt'"
        )
    return 1 / factor


def own_storage(codes: Tensor) -> Tensor:
    """Returns one expert's codes in a storage of their own, since safetensors refuses shared storages.

    DLPack wraps the codes without copying them, which matters because the codes are most of a model.
    """
    return from_dlpack(codes.view(torch.uint8)).view(codes.dtype)


def copied(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy, since safetensors refuses to write two views of one tensor."""
    return tensor.clone(memory_format=torch.contiguous_format)
