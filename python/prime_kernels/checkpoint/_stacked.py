"""A projection whose experts lie in one tensor: ModelOpt's, which may be transposed, and gpt-oss's MXFP4."""

import torch

from .._runtime.checks import check_weight_shape, wrong_shape
from . import _mxfp4
from ._config import config_in
from ._files import Checkpoint
from ._matrices import BLOCK_BYTES, SCALES, Stack, read_factors
from ._names import CONVENTIONS

# By the start of `model_type`: whether the gate's rows alternate with the others.
_INTERLEAVED = {"gpt_oss": True, "llama4": False}


def read_stacked(
    checkpoint: Checkpoint, name: str, halves: int, chosen: list[int] | None, interleaved: bool | None
) -> Stack:
    """With the gate's rows first."""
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
    if chosen is not None and max(chosen) >= count:
        raise wrong_shape(name, stored.shape, f"hold expert {max(chosen)}")

    order = torch.arange(rows)
    if halves == 2 and _is_interleaved(checkpoint, name, interleaved, is_mxfp4, is_transposed):
        order = order.view(-1, 2).T.flatten()
    # Indexing copies, so nothing stays mapped from the file.
    experts = torch.tensor(range(count) if chosen is None else chosen)
    codes, scales = (part[experts[:, None], order].contiguous() for part in (codes, scales))
    if is_mxfp4:
        return Stack(codes, *_mxfp4.as_nvfp4(scales_name, codes, scales))
    shapes = (count,), (count, halves), ()
    factors = read_factors(checkpoint, f"{name}_weight_scale_2", CONVENTIONS["modelopt"], *shapes)
    factors = (factors.expand(count, 1) if factors.ndim == 0 else factors.view(count, -1))[experts]
    return Stack(codes, scales, factors.repeat_interleave(rows // factors.shape[1], 1))


def _is_interleaved(
    checkpoint: Checkpoint, name: str, given: bool | None, is_mxfp4: bool, is_transposed: bool
) -> bool:
    if given is not None:
        return given
    # Only gpt-oss has these names.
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
