"""What a user of plain torch would run instead."""

from collections.abc import Callable

import torch
from torch import Tensor

from .shapes import Projection
from .timing import Call


def fake_nvfp4(values: Tensor) -> Tensor:
    """Rounds to E2M1 under an E4M3 scale for each 16 values and an FP32 scale for each row. Gives BF16."""
    blocks = values.float().unflatten(-1, (-1, 16))
    largest = blocks.abs().amax(-1, keepdim=True)
    row_scale = largest.amax(-2, keepdim=True).clamp(min=1e-30) / (6 * 448)
    scale = (largest / (6 * row_scale)).clamp(2**-9, 448).to(torch.float8_e4m3fn).float() * row_scale
    v = (blocks / scale).clamp(-6, 6)
    v = torch.where(
        v.abs() < 2, (2 * v).round() / 2, torch.where(v.abs() < 4, v.round(), (v / 2).round() * 2)
    )
    return (v * scale).flatten(-2).bfloat16()


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Call:
    return lambda: torch.nn.functional.grouped_mm(left, right, offs=offsets)


def fake_quantized_forward(case: Projection, fake: Callable[[Tensor], Tensor]) -> Call:
    # Each case is a new shape, and dynamo stops compiling after eight.
    torch.compiler.reset()
    quantize = torch.compile(fake, dynamic=False)
    return lambda: grouped_mm(quantize(case.matrix), quantize(case.weight.mT).mT, case.offsets)()


def fp32_matmuls(case: Projection) -> Call:
    groups = case.matrix.float().tensor_split(case.offsets[:-1].tolist())
    experts = case.weight.float()
    return lambda: [rows @ expert for rows, expert in zip(groups, experts, strict=True)]
