"""Reads one layer's experts from a PEFT adapter, as the pairs that the trainer gives to `moe`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Pair = tuple[Tensor, Tensor]
_NAME = re.compile(
    r"(?:base_model\.model\.)?(.*\.experts)((?:\.base_layer)?|\.(\d+)\.(\w+))\.lora_[AB]\.weight"
)


def pairs_of(layer: Any, tensors: Mapping[str, Tensor], peft: Any) -> list[Pair | None]:
    """Returns this rank's share of the pairs for `gate_up` and `down`, in BF16 with the scale in `b`.

    `tensors` holds either PEFT's `target_parameters` on the fused experts, or a pair for each expert's
    projection. `peft` is vLLM's reading of the adapter's config.
    """
    config = layer.moe_config
    experts, hidden, inner = config.num_experts, config.hidden_dim, config.intermediate_size
    halves = 2 if config.is_act_and_mul else 1
    # The rows and the columns of each weight that an adapter may name.
    fused = {
        "gate_up_proj" if halves == 2 else "up_proj": (halves * inner, hidden),
        "down_proj": (hidden, inner),
    }
    first = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name][:halves]
    single = dict.fromkeys(first, (inner, hidden)) | {layer.ckpt_down_proj_name: (hidden, inner)}

    whole: dict[str, Pair] = {}
    by_expert: dict[str, dict[int, Pair]] = {}
    for key, (path, nesting, expert, projection), a, b in _pairs_in(tensors):
        shape = b.shape[0], a.shape[1]
        if expert is not None:
            if single.get(projection) != shape or int(expert) >= experts:
                raise ValueError(
                    f"{key} must be for one of {experts} experts, and fit {single}, but is {shape}"
                )
            by_expert.setdefault(projection, {})[int(expert)] = a, _scaled(b, peft, path + nesting)
            continue
        # PEFT's names do not say which weight a pair is for. It nests the first weight's inside the second's.
        fits = [name for name in fused if fused[name] == shape and len(a) % experts == 0]
        if len(fits) == 2 and len(tensors) == 4:
            fits = [fits[0 if nesting else 1]]
        if len(fits) != 1:
            raise ValueError(f"{key} must fit exactly one of {fused} for {experts} experts, but is {shape}")
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        whole[fits[0]] = a.unflatten(0, (experts, -1)), _scaled(b, peft, f"{path}.{fits[0]}")
    if whole and by_expert:
        raise ValueError(
            f"{layer.layer_name} must have pairs for the fused experts or for each, but has both"
        )

    gate_up, down = map(whole.get, fused)
    if gate_up is not None:
        gate_up = gate_up[0], layer.quant_method.layout.gate_first(gate_up[1])
    if by_expert:
        *parts, down = (_stacked(by_expert.get(name), experts) for name in single)
        gate_up = _joined(parts, inner)
    return [
        pair and _share_of(layer, pair, is_down, halves)
        for is_down, pair in zip((False, True), (gate_up, down), strict=True)
    ]


def _pairs_in(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, tuple[Any, ...], Tensor, Tensor]]:
    for key in tensors:
        a, b = (tensors.get(re.sub(r"lora_[AB]\.weight$", f"lora_{side}.weight", key)) for side in "AB")
        name = _NAME.fullmatch(key)
        if name is None or a is None or b is None or not a.ndim == b.ndim == 2 or len(a) != b.shape[1]:
            raise ValueError(f"{key} must be one of a lora_A [r, K] and a lora_B [N, r] on a layer's experts")
        if key.endswith("lora_A.weight"):
            yield key, name.groups(), a, b


def _scaled(b: Tensor, peft: Any, name: str) -> Tensor:
    """Scales in the file's precision, so that `b` is rounded to BF16 once, as in the trainer."""
    is_by_name = hasattr(peft, "get_rank_and_scaling")
    return b * (peft.get_rank_and_scaling(name)[1] if is_by_name else peft.vllm_lora_scaling_factor)


def _stacked(pairs: dict[int, Pair] | None, experts: int) -> Pair | None:
    """An expert that has no pair, or a lower rank, is padded with zeros."""
    if pairs is None:
        return None
    rank, (first_a, first_b) = max(len(a) for a, _ in pairs.values()), next(iter(pairs.values()))
    all_a, all_b = (
        first_a.new_zeros(experts, rank, first_a.shape[1]),
        first_b.new_zeros(experts, len(first_b), rank),
    )
    for expert, (a, b) in pairs.items():
        all_a[expert, : len(a)], all_b[expert, :, : len(a)] = a, b
    return all_a, all_b


def _joined(halves: list[Pair | None], rows: int) -> Pair | None:
    """Pairs for the gate and the up are one pair, in which each half of the rows reads its own ranks."""
    found = [(index, pair) for index, pair in enumerate(halves) if pair]
    if not found:
        return None
    all_b = [pad(b, (0, 0, index * rows, (len(halves) - 1 - index) * rows)) for index, (_, b) in found]
    return torch.cat([a for _, (a, _) in found], 1), torch.cat(all_b, 2)


def _share_of(layer: Any, pair: Pair, is_down: bool, halves: int) -> Pair:
    (a, b), ranks, rank = pair, layer.moe_config.tp_size, layer.moe_config.tp_rank
    if is_down:
        a = a.chunk(ranks, 2)[rank]
    else:
        b = torch.cat(b.chunk(halves * ranks, 1)[rank::ranks], 1)
    if layer.expert_map is not None:
        is_local = (layer.expert_map >= 0).cpu()
        a, b = a[is_local], b[is_local]
    return a.bfloat16().contiguous(), b.bfloat16().contiguous()
