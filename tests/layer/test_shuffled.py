"""Forward-only NVFP4 weights: another layout in memory, with the same bits in every result and every file."""

import copy
import io

import pytest
import torch
from layers import Layer
from support import PackedProblem, Problem, assert_same_bits, random_shape, wild_values
from torch.utils.flop_counter import FlopCounterMode

from prime_kernels import (
    FourOverSix,
    QuantizedExperts,
    Recipe,
    backend,
    linear,
    moe,
    nvfp4_moe,
    quantize_experts,
)
from prime_kernels.formats import NVFP4, SHUFFLED_NVFP4, FrozenWeight, QuantizedTensor
from prime_kernels.formats import shuffled as shuffled_module

each_nvfp4_recipe = pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_a16"])


@pytest.fixture
def shuffles_everywhere(monkeypatch):
    """Every back end has to read these weights, since the one that a GPU takes can be forced."""
    monkeypatch.setattr(shuffled_module, "_gains_by_shuffling", lambda device: True)


def shuffled_by_the_docs(codes):
    """Byte `c` of a run's word `i` becomes pair `i` of word `c`."""
    places = torch.tensor([[6, 7, 8, 15], [9, 10, 11, 18], [12, 13, 14, 21], [3, 4, 0, 1]])
    places = torch.cat([places, (places + 16) % 32], 1)
    bits = codes.cpu().view(-1, 4, 4, 1).long() >> torch.arange(8) & 1
    return (bits << places[:, None]).sum((1, 3)).int().view(*codes.shape[:2], -1)


def test_only_hopper_shuffles(device):
    weight = torch.randn(2, 8, 32, device=device).bfloat16()
    assert quantize_experts(weight, "nvfp4").format is NVFP4
    wanted = SHUFFLED_NVFP4 if backend(device) == "sm90" else NVFP4
    assert quantize_experts(weight, "nvfp4", forward_only=True).format is wanted
    assert QuantizedExperts(nvfp4_moe.quantize_weights(weight.mT), forward_only=True).format is wanted


def test_any_codes_are_shuffled_as_the_docs_say_and_come_back(device):
    codes = torch.randint(256, (3, 136, 80), dtype=torch.uint8, device=device)
    shuffled = SHUFFLED_NVFP4.convert(QuantizedTensor(NVFP4, codes))
    assert_same_bits(shuffled.codes.cpu(), shuffled_by_the_docs(codes))
    assert_same_bits(NVFP4.convert(shuffled).codes, codes)


@pytest.mark.parametrize(
    "options",
    [{}, {"arithmetic": "prime"}, {"four_over_six": FourOverSix(256, "mse")}, {"scale_search": True}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(1, 8, 32), (3, 136, 160), (2, 256, 1056)])
def test_the_quantizer_writes_the_layout_itself(device, shuffles_everywhere, shape, options):
    weight = wild_values(shape[0] * shape[1], shape[2]).view(shape).to(device)
    want, got = (quantize_experts(weight, "nvfp4", forward_only=flag, **options) for flag in (False, True))
    assert_same_bits(got.codes.cpu(), shuffled_by_the_docs(want.codes))
    assert_same_bits(got.packed.parts[1:], want.packed.parts[1:])
    assert_same_bits(got.dequantize(), want.dequantize())


def test_a_shard_keeps_the_values_of_the_whole(device, shuffles_everywhere):
    weight = torch.randn(3, 64, 96, device=device).bfloat16()
    shard = quantize_experts(weight[:, :40], "nvfp4", forward_only=True, amax=weight.abs().amax((1, 2)))
    assert shard.format is SHUFFLED_NVFP4
    assert_same_bits(shard.dequantize(), quantize_experts(weight, "nvfp4").dequantize()[:, :40])


@pytest.mark.parametrize("seed", range(4))
def test_every_code_under_every_scale_gives_the_standard_product(device, each_tile, seed):
    sizes, k, columns = random_shape(seed)
    problem = Problem.random(device, sizes, k, columns, tail=3)
    weight = nvfp4_moe.quantize_weights(problem.weight)
    weight.codes.random_(256)
    # These are all the finite scales, negative and subnormal ones too, in the padding as well.
    scales = weight.block_scales.view(torch.uint8).random_(256)
    scales[scales & 0x7F == 0x7F] = 1
    shuffled = SHUFFLED_NVFP4.convert(weight)
    for weight_only in (True, False):
        want = problem.but(weight=weight).forward(weight_only=weight_only)
        assert want.any() or not sum(sizes)
        for _ in each_tile():
            assert_same_bits(problem.but(weight=shuffled).forward(weight_only=weight_only), want)


def test_a_nan_scale_spoils_only_its_own_column(device, each_tile, zeroed_memory):
    problem = Problem.random(device, [5], 96, 16)
    weight = nvfp4_moe.quantize_weights(problem.weight)
    # The first is the scale of column 1's last block, and the second is padding.
    weight.block_scales.view(torch.uint8)[0, [512 + 16 + 1, 512 + 2]] = 0x7F
    for _ in each_tile():
        got = problem.but(weight=SHUFFLED_NVFP4.convert(weight)).forward(weight_only=True)
        assert got.isnan().all(0).tolist() == got.isnan().any(0).tolist() == [i == 1 for i in range(16)]


@each_nvfp4_recipe
@pytest.mark.parametrize(("dim", "inner", "activation"), [(416, 96, "relu2"), (1056, 384, "swiglu")])
def test_a_token_has_the_trainers_bits(
    device, each_tile, shuffles_everywhere, dim, inner, activation, recipe
):
    layer = Layer.random(device, 300, 4, 3, dim, inner, activation, biased=True)
    want, sampler = layer.step(recipe=recipe)[0], layer.frozen(recipe, forward_only=True)
    mixed = sampler.but(down=layer.down)
    for _ in each_tile():
        for kept in (slice(1), slice(7, 23), slice(None)):
            for case in (sampler, mixed):
                assert_same_bits(case.of_tokens(kept).forward(recipe=recipe), want[kept])


@pytest.mark.parametrize("backward", ["dequant_bf16", "dequant_mxfp8"])
@pytest.mark.parametrize("caches", [False, True])
def test_gradients_and_lora_are_those_of_the_standard_layout(device, shuffles_everywhere, backward, caches):
    layer, recipe = Layer.random(device), Recipe("nvfp4_a16", backward=backward)
    pair = [torch.randn(shape, device=device).bfloat16() / 8 for shape in ((5, 16, 160), (5, 384, 16))]
    want, got = (layer.frozen(recipe, forward_only=flag) for flag in (False, True))
    for options in ({}, {"gate_up_lora": pair}):
        cache = {"weight_cache": {}} if caches else {}
        assert_same_bits(got.step(recipe=recipe, **options, **cache), want.step(recipe=recipe, **options))
        assert_same_bits(got.forward(recipe=recipe, **options), want.forward(recipe=recipe, **options))


@each_nvfp4_recipe
@pytest.mark.parametrize("rows", [1, 8, 300])
@pytest.mark.parametrize("options", [{}, {"activation": "gelu"}], ids=str)
def test_linear(device, each_tile, shuffles_everywhere, rows, options, recipe):
    x, weight = (torch.randn(n, 2080, device=device).bfloat16() for n in (rows, 200))
    want = linear(x, weight, recipe=recipe, **options)
    frozen = quantize_experts(weight[None], recipe, forward_only=True)
    for _ in each_tile():
        assert_same_bits(linear(x, frozen, recipe=recipe, **options), want)


def test_compiled_code_and_the_flop_counter_take_them(device, shuffles_everywhere):
    layer = Layer.random(device)
    standard, sampler = (
        layer.frozen("nvfp4", forward_only=flag).but(down=layer.down) for flag in (False, True)
    )
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    assert_same_bits(sampler.step(compiled, recipe="nvfp4"), standard.step(recipe="nvfp4"))
    counts = []
    for case in (standard, sampler):
        with FlopCounterMode(display=False) as counter:
            case.forward(recipe="nvfp4")
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_every_copy_that_leaves_is_standard(device, shuffles_everywhere):
    weight = torch.randn(3, 72, 96, device=device).bfloat16()
    want, frozen = (quantize_experts(weight, "nvfp4", forward_only=flag) for flag in (False, True))
    assert_same_bits(list(frozen.state_dict().values()), list(want.state_dict().values()))
    assert_same_bits(frozen.packed.data.view(torch.uint8), want.codes)
    assert_same_bits(FrozenWeight(frozen.packed).packed.parts, want.packed.parts)
    torch.save([frozen, frozen.packed], file := io.BytesIO())
    assert b"huffled" not in file.getvalue()
    module, packed = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same_bits(packed.parts, want.packed.parts)
    for again in (module, copy.deepcopy(frozen), frozen.to(device)):
        assert again.format is SHUFFLED_NVFP4
        assert_same_bits(again.codes, frozen.codes)


def test_a_moved_module_takes_the_layout_of_its_device(device, monkeypatch):
    monkeypatch.setattr(shuffled_module, "_gains_by_shuffling", lambda device: device.type != "meta")
    weight = torch.randn(3, 72, 96, device=device).bfloat16()
    model = torch.nn.Sequential(quantize_experts(weight, "nvfp4", forward_only=True))
    state = model.state_dict()
    assert model.to("meta")[0].format is NVFP4
    model.to_empty(device=device).load_state_dict(state)
    assert model[0].format is SHUFFLED_NVFP4
    assert_same_bits(model[0].dequantize(), quantize_experts(weight, "nvfp4").dequantize())


@pytest.mark.parametrize("assign", [False, True])
def test_a_standard_state_refills_them(device, shuffles_everywhere, assign):
    old, new = (torch.randn(3, 72, 96, device=device).bfloat16() for _ in range(2))
    frozen, want = quantize_experts(old, "nvfp4", forward_only=True), quantize_experts(new, "nvfp4")
    address, kept = frozen.codes.data_ptr(), frozen.codes.clone()
    with pytest.raises(RuntimeError, match=r"codes must have shape \[3, 72, 48\]"):
        frozen.load_state_dict(quantize_experts(new[..., :64], "nvfp4").state_dict(), assign=assign)
    with pytest.raises(RuntimeError, match=r"codes must .*uint8"):
        frozen.load_state_dict(dict(frozen.named_buffers()), assign=assign)
    assert_same_bits(frozen.codes, kept)
    frozen.load_state_dict((want if assign else want.to("cpu")).state_dict(), assign=assign)
    assert frozen.format is SHUFFLED_NVFP4 and (assign or frozen.codes.data_ptr() == address)
    assert_same_bits(frozen.dequantize(), want.dequantize())


def test_a_graph_sees_a_refill(gpu):
    layer, later, graph = Layer.random(gpu, 16), Layer.random(gpu, 16), torch.cuda.CUDAGraph()
    sampler = layer.frozen("nvfp4_a16", forward_only=True)
    with torch.cuda.graph(graph):
        got = sampler.forward(recipe="nvfp4_a16")
    for name in ("gate_up", "down"):
        getattr(sampler, name).load_state_dict(quantize_experts(getattr(later, name), "nvfp4").state_dict())
    graph.replay()
    assert_same_bits(got, layer.but(gate_up=later.gate_up, down=later.down).step(recipe="nvfp4_a16")[0])


def test_the_public_ops_refuse_shuffled_codes(device):
    problem = PackedProblem.random()
    arguments = problem.arguments(device)
    weight = SHUFFLED_NVFP4.convert(QuantizedTensor(NVFP4, arguments["weight"].mT.view(torch.uint8)))
    with pytest.raises(TypeError, match=r"weight must .*int32"):
        problem.op(**arguments | {"weight": weight.codes.mT})
