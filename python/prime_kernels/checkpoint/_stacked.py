"""Reads a projection whose experts are all in one tensor, and writes gpt-oss's NVFP4 in that form."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.checks import check_weight_shape, wrong_shape
from ..formats import FP8_BLOCK, Format
from ..formats.parameter import is_even
from . import _fp8, _mxfp4
from ._config import config_in
from ._files import Checkpoint
from ._matrices import BLOCK_BYTES, SCALES, Stack, copied, mxfp4_stack, read_factors
from ._names import CONVENTIONS

# Whether a family's gate rows and up rows alternate, keyed by the start of its `model_type`.
_INTERLEAVED = {"gpt_oss": True, "llama4": False, "qwen3_vl_moe": False}


def read_stacked(
    checkpoint: Checkpoint,
    name: str,
    halves: int,
    chosen: list[int] | None,
    interleaved: bool | None,
    format: Format,
) -> Stack:
    """Reads the NVFP4 or MXFP4 stack `name` as `[E, N, K]`, with the gate's rows first.

    `halves` is 2 for a `gate_up_proj`, and 1 otherwise. `chosen` lists the experts to read, or is None for
    all. An MXFP4 stack is returned in `format`, which is either of the two.
    """
    is_mxfp4 = f"{name}_blocks" in checkpoint.files
    stored = checkpoint.read_bytes(f"{name}_blocks" if is_mxfp4 else name, (torch.uint8,))
    if stored.ndim != 3 + is_mxfp4 or (is_mxfp4 and stored.shape[3] != _mxfp4.BLOCK_BYTES):
        raise wrong_shape(name, stored.shape, f"have shape [E, N, {'K/32, 16' if is_mxfp4 else 'K/2'}]")
    scales_name = f"{name}_scales" if is_mxfp4 else f"{name}_weight_scale"
    scales = checkpoint.read_bytes(scales_name, _mxfp4.SCALES if is_mxfp4 else (SCALES,))
    is_transposed = not is_mxfp4 and scales.shape == (
        len(stored),
        stored.shape[1] // BLOCK_BYTES,
        stored.shape[2],
    )
    codes, scales = (stored.mT, scales.mT) if is_transposed else (stored.flatten(2), scales)
    count, rows, row_bytes = codes.shape
    check_weight_shape(name, (count, rows, 2 * row_bytes), ("E", "N", "K"))
    if scales.shape != (
        wanted := (count, rows, row_bytes // (_mxfp4.BLOCK_BYTES if is_mxfp4 else BLOCK_BYTES))
    ):
        raise wrong_shape(scales_name, scales.shape, f"have shape {list(wanted)}")
    experts = _checked_share(name, stored, chosen)
    alternates = halves == 2 and _is_interleaved(checkpoint, name, interleaved, is_mxfp4, is_transposed)
    codes, scales = (_gate_first(part, experts, alternates) for part in (codes, scales))
    if is_mxfp4:
        return mxfp4_stack(scales_name, codes, scales, format)
    shapes = (count,), (count, halves), ()
    factors = read_factors(checkpoint, f"{name}_weight_scale_2", CONVENTIONS["modelopt"], *shapes)
    factors = (factors.expand(count, 1) if factors.ndim == 0 else factors.view(count, -1))[experts]
    return Stack(codes, scales, factors.repeat_interleave(rows // factors.shape[1], 1))


def read_stacked_fp8(
    checkpoint: Checkpoint, name: str, halves: int, chosen: list[int] | None, interleaved: bool | None
) -> Stack:
    """Reads an FP8 stack, as transformers and Qwen3-VL store it. See `read_stacked` for the arguments."""
    stored = checkpoint.read_bytes(name, (FP8_BLOCK.codes_dtype,))
    if stored.ndim != 3:
        raise wrong_shape(name, stored.shape, "have shape [E, N, K]")
    scales, is_transposed = checkpoint.read(f"{name}_scale_inv"), _is_transposed(checkpoint, name)
    codes = stored.mT if is_transposed else stored
    check_weight_shape(name, codes.shape, ("E", "N", "K"))
    scales = scales.mT if is_transposed and scales.ndim == 3 else scales
    scales = _fp8.row_scales(f"{name}_scale_inv", scales, codes.shape)
    experts = _checked_share(name, stored, chosen)
    alternates = halves == 2 and _is_interleaved(checkpoint, name, interleaved, False, is_transposed)
    codes, scales = (_gate_first(part, experts, alternates) for part in (codes, scales))
    return Stack(codes.view(FP8_BLOCK.codes_dtype), scales)


def gpt_oss_tensors(name: str, halves: Sequence[Stack]) -> dict[str, Tensor]:
    """Returns the tensors of the NVFP4 stack `name`, in the transposed form that ModelOpt gives gpt-oss.

    `halves` holds the gate and the up projection, or the down projection alone. Each must have one global
    scale for each expert. The codes become `[E, K/2, N]` and the block scales `[E, K/16, N]`, with gate and
    up alternating along N. The global scales become `[E]`, or `[E, 2]` if gate and up have different ones.
    """
    codes, scales, factors = (torch.stack(parts, 2) for parts in zip(*halves, strict=True))
    if not factors.isfinite().all():
        raise ValueError(f"{name}_weight_scale_2 must be finite, but the experts' weights are not")
    factors = factors[:, 0]
    return {
        name: codes.flatten(1, 2).mT.contiguous(),
        f"{name}_weight_scale": scales.flatten(1, 2).mT.contiguous().view(SCALES),
        f"{name}_weight_scale_2": copied(factors[:, 0] if is_even(factors) else factors),
    }


def _is_transposed(checkpoint: Checkpoint, name: str) -> bool:
    """Returns whether a layer's FP8 stacks are stored as `[E, K, N]`.

    The scales of square blocks look the same either way round, so the two weights are compared instead.
    Transposed, `gate_up_proj` is `[E, K, 2I]` and `down_proj` is `[E, I, K]`.
    """
    gate_up, down = (re.sub(r"[a-z_]+$", part, name) for part in ("gate_up_proj", "down_proj"))
    if gate_up not in checkpoint.files:
        return False
    return checkpoint.read(gate_up).shape[1:2] == checkpoint.read(down).shape[2:]


def _checked_share(name: str, stored: Tensor, chosen: list[int] | None) -> Tensor:
    if chosen is not None and max(chosen) >= len(stored):
        raise wrong_shape(name, stored.shape, f"hold expert {max(chosen)}")
    return torch.tensor(range(len(stored)) if chosen is None else chosen)


def _gate_first(part: Tensor, experts: Tensor, alternates: bool) -> Tensor:
    """Selects `experts`, and moves the gate's rows to the front if they alternate with the up rows.

    The indexing makes a copy, so the result does not keep the file mapped.
    """
    order = torch.arange(part.shape[1])
    return part[experts[:, None], order.view(-1, 2).T.flatten() if alternates else order].contiguous()


def _is_interleaved(
    checkpoint: Checkpoint, name: str, given: bool | None, is_mxfp4: bool, is_transposed: bool
) -> bool:
    if given is not None:
        return given
    # Only gpt-oss stores MXFP4 stacks as `_blocks` and `_scales`, and its rows alternate.
    if is_mxfp4:
        return True
    model_type = str(config_in(checkpoint.folder).get("model_type")) if checkpoint.folder else ""
    known = [alternates for start, alternates in _INTERLEAVED.items() if model_type.startswith(start)]
    if is_transposed and not known:
        raise ValueError(
            f"interleaved must say whether the gate's rows of {name} alternate with the others, as in "
            f"gpt-oss: the file does not tell, nor does a model_type in the config.json beside it"
        )
    return any(known)
