"""Converts the expert tensors of a PEFT adapter into the LoRA pairs that `moe` takes, one layer at a time.

A pair is LoRA's A `[E, r, K]` and B `[E, N, r]` for one projection, with the adapter's scale multiplied into
B. The pairs come out as the trainer passes them to `moe`, so that the sampler gets the trainer's bits.
"""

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
    """Returns this rank's share of the pairs for `gate_up` and `down`, in BF16.

    A projection on which the adapter has no pair gets None. `tensors` holds the layer's tensors under their
    names in the adapter's file, in one of two layouts: a pair for each fused weight, as PEFT's
    `target_parameters` writes, or a pair for each projection of each expert. `peft` is vLLM's `PEFTHelper`,
    which holds the adapter's config.
    """
    config = layer.moe_config
    experts, hidden, intermediate = config.num_experts, config.hidden_dim, config.intermediate_size
    halves = 2 if config.is_act_and_mul else 1
    # The shape (N, K) of each weight that an adapter may target: `fused` for the first layout, and `single`
    # for the second.
    fused = {
        "gate_up_proj" if halves == 2 else "up_proj": (halves * intermediate, hidden),
        "down_proj": (hidden, intermediate),
    }
    gate_up_names = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name][:halves]
    single = dict.fromkeys(gate_up_names, (intermediate, hidden)) | {
        layer.ckpt_down_proj_name: (hidden, intermediate)
    }

    by_weight: dict[str, Pair] = {}
    by_expert: dict[str, dict[int, Pair]] = {}
    for key, (path, nesting, expert, projection), a, b in _pairs_in(tensors):
        shape = b.shape[0], a.shape[1]
        if expert is not None:
            if single.get(projection) != shape or int(expert) >= experts:
                raise ValueError(
                    f"{key} must belong to one of {experts} experts and fit one of the weights {single}, but "
                    f"is for expert {expert} and a weight of shape {shape}"
                )
            by_expert.setdefault(projection, {})[int(expert)] = a, _scaled(b, peft, path + nesting)
            continue
        # PEFT's names do not say which fused weight a pair belongs to, so the pair's shape has to tell. If
        # the shape fits both weights, the nesting tells: PEFT wraps the module once for each weight, and the
        # first weight's pair lies in the inner wrapper, under `.base_layer`.
        fits = [name for name in fused if fused[name] == shape and len(a) % experts == 0]
        if len(fits) == 2 and len(tensors) == 4:
            fits = [fits[0 if nesting else 1]]
        if len(fits) != 1:
            raise ValueError(
                f"{key} must fit exactly one of the weights {fused} of {experts} experts, but is for a "
                f"weight of shape {shape}: check that the adapter was trained on this model"
            )
        # PEFT stores A as [E * r, K] and B as [N, r * E].
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        by_weight[fits[0]] = a.unflatten(0, (experts, -1)), _scaled(b, peft, f"{path}.{fits[0]}")
    if by_weight and by_expert:
        raise ValueError(
            f"{layer.layer_name} must get LoRA pairs either on its fused weights or on single experts, but "
            "the adapter has both kinds"
        )

    gate_up, down = map(by_weight.get, fused)
    if gate_up is not None:
        gate_up = gate_up[0], layer.quant_method.layout.gate_first(gate_up[1])
    if by_expert:
        *parts, down = (_stacked(by_expert.get(name), experts) for name in single)
        gate_up = _joined(parts, intermediate)
    return [
        pair and _share_of(layer, pair, is_down, halves)
        for is_down, pair in zip((False, True), (gate_up, down), strict=True)
    ]


def _pairs_in(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, tuple[Any, ...], Tensor, Tensor]]:
    """Yields each pair once: the name of A, the groups that `_NAME` finds in that name, A and B."""
    for key in tensors:
        a, b = (tensors.get(re.sub(r"lora_[AB]\.weight$", f"lora_{side}.weight", key)) for side in "AB")
        name = _NAME.fullmatch(key)
        if name is None or a is None or b is None or not a.ndim == b.ndim == 2 or len(a) != b.shape[1]:
            raise ValueError(
                f"{key} must be half of a LoRA pair on a layer's experts: the adapter needs both a "
                "lora_A.weight [r, K] and a lora_B.weight [N, r] under that name"
            )
        if key.endswith("lora_A.weight"):
            yield key, name.groups(), a, b


def _scaled(b: Tensor, peft: Any, name: str) -> Tensor:
    """Multiplies B by the adapter's scale for the module `name`.

    The product is taken in the file's dtype, so that B is rounded to BF16 only once, as in the trainer.
    """
    is_by_name = hasattr(peft, "get_rank_and_scaling")
    return b * (peft.get_rank_and_scaling(name)[1] if is_by_name else peft.vllm_lora_scaling_factor)


def _stacked(pairs: dict[int, Pair] | None, experts: int) -> Pair | None:
    """Stacks the experts' pairs into one. An expert with no pair, or a lower rank, is padded with zeros."""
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
    """Joins the pairs of the gate and up projections, each of `rows` rows, into one pair for `gate_up`.

    The ranks add up. B is block diagonal, so each projection reads only the rows of A that came from its
    pair.
    """
    found = [(index, pair) for index, pair in enumerate(halves) if pair]
    if not found:
        return None
    all_b = [pad(b, (0, 0, index * rows, (len(halves) - 1 - index) * rows)) for index, (_, b) in found]
    return torch.cat([a for _, (a, _) in found], 1), torch.cat(all_b, 2)


def _share_of(layer: Any, pair: Pair, is_down: bool, halves: int) -> Pair:
    """Cuts a pair as tensor and expert parallelism cut its weight, and rounds it to BF16."""
    (a, b), ranks, rank = pair, layer.moe_config.tp_size, layer.moe_config.tp_rank
    if is_down:
        a = a.chunk(ranks, 2)[rank]
    else:
        b = torch.cat(b.chunk(halves * ranks, 1)[rank::ranks], 1)
    if layer.expert_map is not None:
        is_local = (layer.expert_map >= 0).cpu()
        a, b = a[is_local], b[is_local]
    return a.bfloat16().contiguous(), b.bfloat16().contiguous()
