"""The benchmark's rows for decoding few tokens, where reading the weights takes most of the GPU's time."""

from collections.abc import Callable
from functools import partial

from .. import nvfp4_moe
from ..formats.frozen import quantize_experts
from ..layers.experts import moe
from ..recipe import Recipe
from . import peers
from .row import Row, Timing
from .rows import HUMMING_FP8, raw_four_bit_gemm
from .shapes import Layer, Projection
from .timing import Call, copy_bytes_per_us, graph_us

TOKENS = (1, 16, 128, 512)
# The bits that a format stores for each weight, block scales included.
_WEIGHT_BITS = {"nvfp4": 4.5, "mxfp4": 4.25, "mxfp8": 8.25, "fp8_block": 8.25, "bf16": 16}


def _timing(case: Projection | Layer, recipe: str, ours: Call, against: list[Call]) -> Timing:
    """Times our call against the fastest of `against`.

    The rate is the share of a device copy's bandwidth at which we read the weights. It counts only the
    experts that have at least one row.
    """
    ours_us, read = graph_us(ours), case.active_weights * _WEIGHT_BITS[Recipe(recipe).weight_format] / 8
    share = read / ours_us / copy_bytes_per_us(case.device)
    return Timing(ours_us, min(map(graph_us, against)), 100 * share, "% of copy bandwidth")


def gemm(peer: Callable[[Projection], list[Call]], case: Projection, forward_only: bool = True) -> Timing:
    weight = quantize_experts(case.weight.mT, "nvfp4", forward_only=forward_only).packed
    ours = partial(nvfp4_moe.grouped_gemm, case.matrix, weight, case.offsets, weight_only=True)
    return _timing(case, "nvfp4", ours, peer(case))


def _four_bit_beside_humming(recipe: str, case: Projection) -> Timing:
    return _timing(case, recipe, raw_four_bit_gemm(recipe, case), peers.humming_gemms(case, in_fp8=True))


def layer(recipe: str, case: Layer) -> Timing:
    x, gate_up, down, topk_weights = (leaf.detach() for leaf in case.leaves)
    frozen = [quantize_experts(weight, recipe, forward_only=True) for weight in (gate_up, down)]
    ours = partial(moe, x, frozen[0], frozen[1], case.topk_ids, topk_weights, recipe=recipe)
    return _timing(
        case, recipe, ours, [partial(peers.plain_layer, x, gate_up, down, case.topk_ids, topk_weights)]
    )


def _torch_gemm(case: Projection) -> list[Call]:
    return [peers.grouped_mm(case.matrix, case.weight, case.offsets)]


def _layer_row(name: str, recipe: str) -> Row:
    return Row(
        name, "flash_moe", "eager torch in BF16", partial(layer, recipe), parts=("layer",), tokens=TOKENS
    )


ROLLOUT_ROWS = (
    Row("decode_gemm", "nvfp4_moe", "torch BF16 grouped GEMM", partial(gemm, _torch_gemm), tokens=TOKENS),
    Row(
        "decode_gemm_standard",
        "nvfp4_moe",
        "torch BF16 grouped GEMM",
        partial(gemm, _torch_gemm, forward_only=False),
        tokens=TOKENS,
    ),
    Row(
        "decode_gemm_humming",
        "nvfp4_moe",
        "Humming",
        partial(gemm, peers.humming_gemms),
        package="humming",
        tokens=TOKENS,
    ),
    *(
        Row(
            f"decode_gemm_{recipe}_humming",
            "flash_moe",
            HUMMING_FP8,
            partial(_four_bit_beside_humming, recipe),
            ("sm90",),
            "humming",
            tokens=TOKENS,
        )
        for recipe in ("nvfp4_a8", "mxfp4_a8")
    ),
    _layer_row("decode_layer", "nvfp4"),
    _layer_row("decode_layer_a8", "nvfp4_a8"),
    _layer_row("decode_layer_a16", "nvfp4_a16"),
    _layer_row("decode_layer_mxfp4_a16", "mxfp4_a16"),
    _layer_row("decode_layer_mxfp4_a8", "mxfp4_a8"),
    _layer_row("decode_layer_mxfp8", "mxfp8"),
    _layer_row("decode_layer_fp8_block", "fp8_block"),
    _layer_row("decode_layer_bf16", "bf16"),
)
