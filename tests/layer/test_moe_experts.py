"""The interface that later versions of Prime-RL call."""

import json

import pytest
import torch
from layers import Layer, clamped_swiglu, each_recipe
from support import RAGGED, assert_refused, assert_same_bits, offsets_of, relative_error

import prime_kernels
from prime_kernels import ClampedSwiGLU, backend, grouped_experts

kernel = prime_kernels.load("moe_experts", "cpu")
FORCED_TILES = ("wide",)


def step(function, *leaves, gradient):
    leaves = [leaf.detach().clone().requires_grad_() for leaf in leaves]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, gradient.to(out.dtype))


@pytest.fixture
def rows(device):
    layer = Layer.random(device, sum(RAGGED), len(RAGGED))
    return (
        (layer.x, *layer.gate_up.chunk(2, 1), layer.down),
        layer.gradient,
        torch.tensor(RAGGED, device=device),
    )


@pytest.mark.parametrize(("fp8", "limit"), [(False, 0.04), (True, 0.2)])
def test_against_fp64(rows, fp8, limit):
    def exact(x, gates, ups, downs):
        groups = zip(x.split(RAGGED), gates, ups, downs, strict=True)
        return torch.cat(
            [clamped_swiglu(x @ gate.T, x @ up.T, 2.5, 1, 0) @ down.T for x, gate, up, down in groups]
        )

    leaves, gradient, counts = rows
    got = step(lambda *tensors: kernel.moe_experts(*tensors, counts, 2.5, fp8), *leaves, gradient=gradient)
    want = step(exact, *(leaf.double() for leaf in leaves), gradient=gradient)
    assert limit / 20 < max(map(relative_error, got, want)) < limit


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("fp8", [False, True])
def test_it_is_grouped_experts_with_gate_and_up_joined_or_not(rows, fp8, dtype):
    (x, gate, up, down), _, counts = rows
    joined, offs = torch.cat([gate, up], 1), offsets_of(RAGGED).to(x.device)
    want = grouped_experts(
        x, joined, down, offs, recipe="fp8_block" if fp8 else "bf16", activation=ClampedSwiGLU(1)
    )
    for weights in ((gate, up), (joined, None)):
        assert_same_bits(kernel.moe_experts(x, *weights, down, counts.to(dtype), 1.0, fp8=fp8), want)


def test_one_compiled_function_takes_each_layers_limit(rows):
    torch.compiler.reset()
    leaves, _, counts = rows
    compiled = torch.compile(kernel.moe_experts, fullgraph=True)
    for limit in (1.0, 2.0, 0.5):
        assert_same_bits(compiled(*leaves, counts, limit), kernel.moe_experts(*leaves, counts, limit))


@pytest.mark.parametrize("wrong", [-1, 2**32, -(2**32)])
def test_a_wrong_count_raises_on_the_cpu_and_gives_nan_on_a_gpu(rows, wrong, zeroed_memory):
    leaves, _, counts = rows
    counts[2] = wrong
    if counts.is_cuda:
        assert kernel.moe_experts(*leaves, counts, 7).isnan().all()
    else:
        with pytest.raises(ValueError, match=f"^num_tokens_per_expert must .* 475 rows of x, .* {wrong}\\b"):
            kernel.moe_experts(*leaves, counts, 7)


def test_wrong_arguments_are_refused_by_their_own_names(rows):
    (x, gate, up, down), _, counts = rows
    arguments = {"x": x, "gate_proj": gate, "up_proj": up, "down_proj": down, "num_tokens_per_expert": counts}
    cases = [
        ({"up_proj": up[:, 8:]}, ValueError, "up_proj must have shape"),
        ({"up_proj": None}, ValueError, "down_proj must have shape"),
        ({"x": x[:, 32:]}, ValueError, "gate_proj must be [E, N, K] with K = 128"),
        ({"num_tokens_per_expert": counts.float()}, TypeError, "num_tokens_per_expert must have dtype"),
        ({"num_tokens_per_expert": counts[1:]}, ValueError, "num_tokens_per_expert must have shape [7]"),
        ({"swiglu_limit": -1.0}, ValueError, "swiglu_limit must be positive"),
        ({"fp8": "yes"}, TypeError, "fp8 must be a bool"),
    ]
    assert_refused(kernel.moe_experts, arguments | {"swiglu_limit": 7.0}, cases)


def test_the_small_names():
    assert kernel.TOKEN_GROUP_ALIGNMENT == 8
    assert kernel.unsupported_shape_reason(4096, 2048, fp8=True) is None
    assert "multiple of 32" in kernel.unsupported_shape_reason(4096, 100)
    for count, error in ((1, ValueError), (-4, ValueError), (2.0, TypeError)):
        with pytest.raises(error, match="count must be"):
            kernel.set_num_sms(count)


@pytest.fixture
def set_num_sms():
    yield kernel.set_num_sms
    kernel.set_num_sms(None)


@each_recipe
def test_a_cap_changes_no_bit(device, recipe, set_num_sms):
    """Under a cap, Hopper's clusters claim these few tiles, where otherwise each has its own."""
    layer = Layer.random(device, 900 if device.type == "cuda" else 40, 9, 4, 544, 320, biased=True)
    want = layer.step(recipe=recipe)
    for count in (2, 7, 10**30):
        set_num_sms(count)
        assert_same_bits(layer.step(recipe=recipe), want)


def test_claimed_tiles_share_no_state_between_streams_or_replays(gpu, set_num_sms):
    layers = [Layer.random(gpu, 3000, 9, 4, 544, 320) for _ in range(2)]
    want, graph = [layer.step() for layer in layers], torch.cuda.CUDAGraph()
    set_num_sms(6)
    with torch.cuda.graph(graph):
        replayed = layers[0].step()
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
        got = layers[1].step()
        torch.cuda.synchronize()
        assert_same_bits([*replayed, *got], [*want[0], *want[1]])


def test_a_cap_bounds_the_grid(gpu, set_num_sms, tmp_path, undirtied_memory):
    if backend(gpu) != "sm90":
        pytest.skip("only Hopper's own wide kernel is persistent here")
    layer = Layer.random(gpu, 3000, 9, 4, 544, 320)
    set_num_sms(7)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer.step()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["grid"][0] for event in events if "sm90::grouped_gemm" in event["name"]} == {6}
