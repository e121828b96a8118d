"""`weight_cache`, and the other way to quantize a weight once for both passes."""

from functools import partial

import pytest
import torch
from layers import Layer
from support import Problem, assert_refused, assert_same_bits, count_weight_quantizations
from torch.utils.checkpoint import checkpoint

from prime_kernels import grouped_experts, linear, moe, mxfp8_moe, nvfp4_moe, quantize_experts
from prime_kernels.nvfp4_moe.grouped_gemm import QuantizedExpertWeight, quantize_expert_weight

BACKWARDS = ("dequant_bf16", "bf16", "dequant_mxfp8", "mxfp8")
each_backward = pytest.mark.parametrize("backward", BACKWARDS)
OPTIONS = [
    {"recipe": "mxfp8"},
    {"recipe": "fp8_block"},
    {"recipe": "mxfp8", "exact": True},
    {"recipe": "nvfp4_a16", "four_over_six": True},
    *({"recipe": "nvfp4", "backward": backward} for backward in BACKWARDS),
    {"recipe": "nvfp4_a8", "scale_search": True},
    {"recipe": "mxfp4_a8"},
    *({"recipe": "mxfp4_a16", "backward": backward} for backward in ("dequant_bf16", "mxfp8")),
]


def halves(gate_up, **arguments):
    return moe(gate_up=gate_up.chunk(2, 1), **arguments)


def rows(x, topk_ids, topk_weights, **arguments):
    offs = torch.tensor([9, 9, 70, 100, 150], dtype=torch.int32, device=x.device)
    return grouped_experts(x, offs=offs, **arguments) * topk_weights[:, :1].bfloat16()


def dense(x, gate_up, down, topk_weights, topk_ids, activation, gate_up_bias, down_bias, **options):
    return linear(x, gate_up[0, :160], down[0, :, 0], **options) * topk_weights[:, :1].bfloat16()


def kept_codes(cache):
    return [
        form[0].view(torch.uint8) for *_, rows, columns in cache.values() for form in (rows, columns) if form
    ]


def assert_is_kept(step, cache, want):
    """The next call only reads the cache: wrong codes there show in its results, and stay."""
    codes = kept_codes(cache)
    originals = [part.clone() for part in codes]
    for part in codes:
        part.data.zero_()
    assert not all(map(torch.equal, step(weight_cache=cache), want)) and not any(part.any() for part in codes)
    for part, original in zip(codes, originals, strict=True):
        part.data.copy_(original)


def assert_quantizes_once(step):
    """`step` takes `weight_cache`."""
    want, cache = step(), {}
    for _ in range(2):
        got, count = count_weight_quantizations(partial(step, weight_cache=cache))
        assert_same_bits(got, want)
        assert count == 0
    assert_is_kept(step, cache, want)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("function", [moe, halves, rows, dense])
def test_later_calls_quantize_no_weight(device, function, options):
    assert_quantizes_once(partial(Layer.random(device).step, function, **options))


@pytest.mark.parametrize(
    "gemm",
    [
        *(partial(nvfp4_moe.grouped_gemm, backward=backward) for backward in BACKWARDS),
        mxfp8_moe.grouped_gemm,
        partial(mxfp8_moe.grouped_gemm, high_precision_wgrad=True),
    ],
)
def test_nor_do_the_grouped_gemms(device, gemm):
    assert_quantizes_once(partial(Problem.random(device).step, gemm))


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "mxfp8"},
        {"recipe": "fp8_block"},
        {"recipe": "nvfp4", "backward": "mxfp8"},
        {"recipe": "nvfp4_a8"},
        {"recipe": "mxfp4_a8"},
    ],
    ids=str,
)
def test_frozen_weights_get_the_form_that_they_lack(device, options):
    layer = Layer.random(device)
    # NVFP4 lacks that form anyway, and a cache does not keep it for forward-only weights on Hopper.
    gate_up, down = (
        quantize_experts(weight, options["recipe"], forward_only=options["recipe"] == "mxfp8")
        for weight in (layer.gate_up, layer.down)
    )
    assert_quantizes_once(partial(layer.but(gate_up=gate_up, down=down).step, **options))


def checkpointed(**arguments):
    return checkpoint(moe, use_reentrant=False, **arguments)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "mxfp4_a8"])
@pytest.mark.parametrize("function", [checkpointed, moe])
@pytest.mark.parametrize("compiles", [False, True])
def test_under_checkpointing_and_the_compiler(device, recipe, function, compiles):
    torch.compiler.reset()
    step = partial(Layer.step, function=torch.compile(function, fullgraph=True) if compiles else function)
    cache = {}
    for turn in range(3):
        layer = Layer.random(device)
        want = layer.step(recipe=recipe)
        if turn == 1:
            cache.clear()
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            for _ in range(2):
                assert_same_bits(step(layer, recipe=recipe, weight_cache=cache), want)
            assert_is_kept(partial(step, layer, recipe=recipe), cache, want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_rollout_fills_it_for_training(device, mode, compiles):
    torch.compiler.reset()
    layer, cache = Layer.random(device), {}
    with mode():
        layer.forward(
            torch.compile(moe, backend="aot_eager") if compiles else moe, recipe="mxfp8", weight_cache=cache
        )
    want = layer.step(recipe="mxfp8")
    assert_same_bits(layer.step(recipe="mxfp8", weight_cache=cache), want)
    assert_is_kept(partial(layer.step, recipe="mxfp8"), cache, want)


def test_one_that_was_filled_for_something_else_is_filled_anew(device):
    layer, cache = Layer.random(device), {}
    for options in (
        *OPTIONS,
        {"recipe": "bf16"},
        {"recipe": "nvfp4", "arithmetic": "prime"},
        {"recipe": "nvfp4", "scale_search": True},
        {"recipe": "nvfp4_a8", "scale_search": True},
    ):
        for other in (layer, layer.but(gate_up=layer.gate_up[:, :128], down=layer.down[..., :64])):
            assert_same_bits(other.step(weight_cache=cache, **options), other.step(**options))
    assert_refused(moe, layer.arguments(), [({"weight_cache": []}, TypeError, "weight_cache must be a dict")])


class NoData(torch.Tensor):
    """What FSDP gives a layer in place of a weight that it gathered quantized."""

    @staticmethod
    def __new__(cls, like):
        return cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=like.device
        )

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op.is_view, f"{op} would read the weight"
        source = args[0]
        view = op(
            torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device=source.device),
            *args[1:],
        )
        return cls(view)


@each_backward
def test_gathered_shards_stand_in_for_a_weight_with_no_data(device, backward):
    problem, options = Problem.random(device), {"backward": backward, "four_over_six": True}
    shards = [quantize_expert_weight(shard, **options).tensors() for shard in problem.weight.mT.split([3, 4])]
    gathered = [
        torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)
        for parts in zip(*shards, strict=True)
    ]
    quantized = QuantizedExpertWeight.from_tensors(tuple(gathered))
    got, count = count_weight_quantizations(
        lambda: problem.but(weight=NoData(problem.weight)).step(weight_quantized=quantized, **options)
    )
    assert count == 0
    assert_same_bits(got, problem.step(**options))


def test_an_expert_weight_suits_one_backward(device):
    problem = Problem.random(device)
    made = {backward: quantize_expert_weight(problem.weight.mT, backward=backward) for backward in BACKWARDS}
    cases = [
        (
            {"weight_quantized": made[made_for], "backward": other},
            ValueError,
            f"backward must be {made_for!r}",
        )
        for made_for in BACKWARDS
        for other in BACKWARDS
        if made_for != other
    ]
    assert_refused(partial(problem.forward, nvfp4_moe.grouped_gemm), {}, cases)
    tensors = made["mxfp8"].tensors()
    cases = [
        ({"tensors": tensors[:2]}, ValueError, "tensors must be the 3 to 5"),
        ({"tensors": tensors[:4]}, TypeError, "tensors[3] must have dtype torch.bfloat16"),
        ({"tensors": (*tensors[:4], tensors[4][1:])}, ValueError, "tensors[4] must have shape"),
    ]
    assert_refused(QuantizedExpertWeight.from_tensors, {}, cases)
