"""`flash_moe`, as Prime-RL calls it."""

import inspect

import pytest
import torch
from layers import Layer
from reference import decode_mxfp8, quantize_mxfp8, round_up, swizzle_weights
from support import assert_refused, assert_same_bits, bits, ops, relative_error
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from prime_kernels import flash_moe
from prime_kernels._runtime import tracing

each_format = pytest.mark.parametrize("name", ["fused_moe_bf16", "fused_moe_mxfp8"])


def fused_arguments(name, layer, block_m=128, bpc=1):
    operands = {"x": layer.x, "w": layer.gate_up, "w2": layer.down}
    for operand in list(operands) if name.endswith("mxfp8") else ():
        codes, scales = (part.to(layer.x.device) for part in quantize_mxfp8(operands[operand].cpu()))
        scales = scales.view(torch.float8_e8m0fnu)
        operands[operand] = codes.view(torch.float8_e4m3fn)
        operands[f"{operand}_scales"] = scales if operand == "x" else flash_moe.pack_scales_blocked(scales)
    buffers = flash_moe.moe_align(layer.topk_ids.int(), len(layer.down), block_m, bpc)
    return (
        operands
        | dict(zip(("sorted_token_ids", "expert_ids", "num_tokens_post_padded"), buffers, strict=True))
        | {"topk_weights": layer.topk_weights, "out": torch.full_like(layer.x, torch.nan)}
        | {"top_k": layer.topk_ids.shape[1], "block_m": block_m, "bpc": bpc}
    )


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "block_m", "bpc"),
    [
        (0, 2, 3, 128, 1),
        (1, 1, 1, 1, 1),
        (77, 3, 5, 16, 3),
        (256, 8, 128, 128, 1),
        (600, 3, 31, 8, 1),
        (1024, 8, 1024, 4, 1),
        (1025, 8, 32, 1, 1),
        (5000, 8, 1024, 128, 2),
        (40000, 7, 33, 64, 1),
    ],
)
def test_moe_align(device, tokens, top_k, experts, block_m, bpc):
    ids = torch.randint(-1, experts + 1, (tokens, top_k), dtype=torch.int32)
    slots, blocks = [], []
    for expert in range(experts):
        expert_slots = (ids.flatten() == expert).nonzero().flatten().tolist()
        slots += expert_slots + [-1] * (-len(expert_slots) % (block_m * bpc))
        blocks += [expert] * (len(slots) // block_m - len(blocks))
    size = round_up(ids.numel() + experts * (block_m * bpc - 1), block_m * bpc)
    want = [
        slots + [-1] * (size - len(slots)),
        blocks + [experts - 1] * (size // block_m - len(blocks)),
        [len(slots)],
    ]
    for align in (flash_moe.moe_align, ops.moe_align, torch.ops.prime_moe.moe_align):
        got = align(ids.to(device), experts, block_m, bpc)
        assert [part.tolist() for part in got] == want and {part.dtype for part in got} == {torch.int32}


@pytest.mark.parametrize("shape", [(3, 200, 5), (1, 128, 4), (2, 8, 1)])
def test_pack_scales_blocked(device, shape):
    scales = torch.randint(256, shape, dtype=torch.uint8)
    got = flash_moe.pack_scales_blocked(scales.to(device).view(torch.float8_e8m0fnu))
    assert got.dtype == torch.float8_e8m0fnu
    assert_same_bits(got, swizzle_weights(scales))
    assert_same_bits(flash_moe.pack_scales_blocked(scales[0].to(device)), got[0])


@pytest.mark.parametrize(("block_m", "bpc"), [(128, 1), (16, 2)])
def test_bf16_is_moe_with_its_gradients(device, block_m, bpc):
    def fused(**arguments):
        return flash_moe.fused_moe_bf16(**fused_arguments("bf16", layer.but(**arguments), block_m, bpc))

    layer = Layer.random(device)
    layer.topk_ids[::5, 0] = -1
    assert_same_bits(layer.step(fused), layer.step())


@pytest.mark.parametrize(("dim", "inner"), [(512, 256), (160, 96), (32, 32)])
def test_mxfp8_costs_little_more_than_quantizing_its_inputs(device, dim, inner):
    layer = Layer.random(device, dim=dim, inner=inner)
    got = flash_moe.fused_moe_mxfp8(**fused_arguments("mxfp8", layer))
    inputs = {
        name: decode_mxfp8(*quantize_mxfp8(getattr(layer, name).cpu())) for name in ("x", "gate_up", "down")
    }
    want, floor = (
        case.exact_step(rounding=lambda values: values)[0] for case in (layer, layer.but(**inputs))
    )
    assert relative_error(got, want) < 1.25 * relative_error(floor, want)
    assert_same_bits(got, layer.forward(recipe="mxfp8", exact=True))


@each_format
def test_each_way_in_overwrites_or_adds_to_out(device, name):
    torch.compiler.reset()
    arguments, function = fused_arguments(name, Layer.random(device)), getattr(flash_moe, name)
    want, op = function(**arguments).clone(), getattr(ops, name)
    assert [argument.name for argument in op.default._schema.arguments] == list(
        inspect.signature(function).parameters
    )
    compiled = torch.compile(lambda **arguments: op(**arguments), fullgraph=True)
    for call in (
        function,
        op,
        getattr(torch.ops.prime_moe, name),
        compiled,
        torch.compile(function, fullgraph=True),
    ):
        # Dynamo gives an op no `out` that is a view.
        out = torch.full_like(want if call is compiled else want.T.contiguous().T, torch.nan)
        assert call(**arguments | {"out": out}, block_n=32, stages=3) is out
        assert_same_bits(out, want)
        call(**arguments | {"out": out}, split=False)
        assert_same_bits(out, 2 * want)


def test_a_graph_that_another_wheel_compiled_is_not_reused(monkeypatch):
    arguments = fused_arguments("fused_moe_bf16", Layer.random("cpu", 10))

    def hits_the_cache(digest):
        torch.compiler.reset()
        counters.clear()
        monkeypatch.setattr(tracing, "_sources_digest", lambda: digest)
        with torch.compiler.config.patch(cache_key_tag="the user's"):
            torch.compile(lambda **arguments: ops.fused_moe_bf16(**arguments), fullgraph=True)(**arguments)
            assert torch.compiler.config.cache_key_tag == "the user's" + digest
        return counters["aot_autograd"]["autograd_cache_hit"] > 0

    with fresh_cache():
        assert [hits_the_cache(digest) for digest in ("old", "old", "new")] == [False, True, False]


# Each with the buffer, the entry, its new value, and whether one can tell which tokens it spoils.
FAULTS = {
    "a slot past the end": ("sorted_token_ids", 3, 10**6, False),
    "a negative slot": ("sorted_token_ids", 3, -(2**31), False),
    "a slot twice": ("sorted_token_ids", 1, None, True),
    "an expert past the end": ("expert_ids", 0, 2**31 - 1, True),
    "a negative expert": ("expert_ids", 0, -7, True),
    "a total past the end": ("num_tokens_post_padded", 0, 2**31 - 1, False),
    "a negative total": ("num_tokens_post_padded", 0, -1, False),
}


@each_format
@pytest.mark.parametrize("fault", FAULTS)
def test_routing_buffers_are_not_trusted(device, fault, name, zeroed_memory):
    arguments, (buffer, index, value, is_local) = fused_arguments(name, Layer.random(device)), FAULTS[fault]
    first = int(arguments["sorted_token_ids"][0])
    arguments[buffer][index] = first if value is None else value
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"^{buffer} must"):
            getattr(flash_moe, name)(**arguments)
        return
    spoiled = getattr(flash_moe, name)(**arguments).isnan().all(-1)
    assert spoiled[first // 3] and spoiled.all() != is_local


def test_random_routing_buffers_lead_nowhere_outside(gpu):
    arguments = fused_arguments("bf16", Layer.random(gpu))
    arguments["sorted_token_ids"].random_(-1, 451)
    arguments["expert_ids"].random_(-2, 8)
    first, second = (flash_moe.fused_moe_bf16(**arguments).clone() for _ in range(2))
    assert first.isnan().any() and torch.equal(bits(first), bits(second))


def test_a_wrong_id_given_to_moe_align_spoils_the_output(gpu, zeroed_memory):
    layer = Layer.random(gpu)
    layer.topk_ids[9, 0] = 6
    assert flash_moe.fused_moe_bf16(**fused_arguments("bf16", layer)).isnan().all()


@each_format
def test_wrong_arguments_are_refused_by_name(device, name):
    arguments = fused_arguments(name, Layer.random(device))
    cases = [
        ({"x": arguments["x"].double()}, TypeError, "x must have dtype"),
        ({"w2": arguments["w2"][:, :128]}, ValueError, "w2 must have shape [5, 160, 192]"),
        ({"top_k": 4}, ValueError, "topk_weights must have shape [150, 4]"),
        ({"out": arguments["out"].float()}, TypeError, "out must have dtype torch.bfloat16"),
        ({"expert_ids": arguments["expert_ids"].to("meta")}, ValueError, "expert_ids must be on"),
    ]
    for scales in (key for key in arguments if key.endswith("scales")):
        cases.append(({scales: arguments[scales][:, :-1]}, ValueError, f"{scales} must have shape"))
    assert_refused(getattr(flash_moe, name), arguments, cases)
    with pytest.raises(ValueError, match=r"expert_ids must have shape \[18\]"):
        getattr(flash_moe, name)(**arguments | {"block_m": 64})


def test_moe_align_refuses_wrong_sizes(device):
    ids = torch.zeros(4, 2, dtype=torch.int32, device=device)
    for arguments, message in [
        ((ids, 1025), "num_experts must be from 1 to 1024"),
        ((ids, 4, 0), "block_m must be from 1"),
        ((ids, 4, 128, -1), "bpc must be from 1"),
        ((ids[:, :0], 4), "topk_ids must have a positive top_k"),
    ]:
        with pytest.raises(ValueError, match=message):
            flash_moe.moe_align(*arguments)


def test_constants_and_shapes():
    assert (flash_moe.BLOCK_M, flash_moe.MXFP8_SCALE_BLOCK) == (128, 32)
    assert flash_moe.unsupported_shape_reason(2880, 32, mxfp8=True, split=False) is None
    assert "hidden_dim" in flash_moe.unsupported_shape_reason(2048, 48)
