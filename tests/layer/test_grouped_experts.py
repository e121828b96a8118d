"""`grouped_experts`, and separate gate and up weights, against `moe`, which FP64 checks."""

from functools import partial

import pytest
import torch
from layers import ACTIVATIONS, RECIPES, UNGATED, Layer, each_main_recipe, each_recipe
from support import RAGGED, assert_refused, assert_same_bits, count_ops, each_view, offsets_of, saved_bytes
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from prime_kernels import GEMM_OPS, backend, grouped_experts, linear, moe, quantize_experts

FORCED_TILES = ("wide",)


def sorted_layer(device, sizes=RAGGED, tail=5, **shape):
    """A layer whose tokens have one expert each, in order, with a weight of 1. The last have none."""
    layer = Layer.random(device, sum(sizes) + tail, len(sizes), 1, **shape)
    ids = torch.arange(len(sizes) + 1).repeat_interleave(torch.tensor([*sizes, tail]))
    return layer.but(topk_ids=ids[:, None].to(device), topk_weights=torch.ones_like(layer.topk_weights))


def on_rows(x, topk_ids, topk_weights, function=grouped_experts, offs=None, **arguments):
    if offs is None:
        down = arguments["down"]
        experts = len(down if torch.is_tensor(down) else next(down.buffers()))
        offs = (topk_ids <= torch.arange(experts, device=x.device)).sum(0).int()
    # The weights have no part in it, but `Layer.step` asks for their gradient.
    return function(x, offs=offs, **arguments).where(topk_weights > 0, topk_weights.bfloat16())


def assert_is_moe(layer, function=on_rows, **options):
    got, want = (
        dict(zip(["out", *layer.leaves()], layer.step(call, **options), strict=True))
        for call in (function, moe)
    )
    del got["topk_weights"], want["topk_weights"]
    assert want["out"].any() == (layer.topk_ids < len(RAGGED)).any()
    assert_same_bits(list(got.values()), list(want.values()))


@each_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("biased", [False, True])
def test_a_row_has_the_bits_of_moe(device, recipe, activation, biased):
    layer = sorted_layer(device, activation=activation, biased=biased)
    assert_is_moe(layer, recipe=recipe)
    assert_same_bits(layer.forward(on_rows, recipe=recipe), layer.forward(recipe=recipe))


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": recipe, "backward": backward} for recipe in ("nvfp4", "nvfp4_a16", "mxfp4_a16")
          for backward in ("bf16", "dequant_mxfp8", "mxfp8")),
        {"recipe": "nvfp4", "four_over_six": True, "arithmetic": "prime"},
        *({"recipe": recipe, "exact": True} for recipe in ("mxfp8", "nvfp4_a8", "mxfp4_a8")),
    ],
    ids=str,
)  # fmt: skip
def test_each_option(device, options):
    assert_is_moe(sorted_layer(device, dim=128, inner=96), **options)


@each_recipe
def test_frozen_weights(device, recipe):
    layer = sorted_layer(device)
    gate_up, down = (quantize_experts(weight, recipe) for weight in (layer.gate_up, layer.down))
    assert_is_moe(layer.but(gate_up=gate_up, down=down), recipe=recipe)
    assert_is_moe(layer, recipe=recipe, gate_up_quantized=gate_up, down_quantized=down)


@each_recipe
@pytest.mark.parametrize("biased", [False, True])
def test_padding_may_hold_nan(device, recipe, biased):
    layer = sorted_layer(device, tail=140, biased=biased)
    want = layer.step(on_rows, recipe=recipe)
    layer.x[-140:], layer.gradient[-140:] = torch.nan, torch.nan
    got = layer.step(on_rows, recipe=recipe)
    assert not got[0][-140:].any() and not got[1][-140:].any()
    assert_same_bits(got[:4] + got[5:], want[:4] + want[5:])


@each_recipe
@pytest.mark.parametrize("tail", [0, 3])
def test_no_live_rows(device, recipe, tail):
    assert_is_moe(sorted_layer(device, [0] * len(RAGGED), tail, biased=True), recipe=recipe)


@each_recipe
@pytest.mark.parametrize("ends", [[9, 4, 12], [4, 9, 99], [4, 9, -1]])
def test_wrong_offsets_raise_on_the_cpu_and_give_nan_on_a_gpu(device, recipe, ends, zeroed_memory):
    layer = sorted_layer(device, [4, 5, 3], biased=True)
    call = partial(layer.forward, on_rows, recipe=recipe, offs=torch.tensor(ends, device=device).int())
    if device.type == "cpu":
        with pytest.raises(ValueError, match="offsets"):
            call()
    else:
        assert call().isnan().all()


@each_view
def test_any_view(device, view):
    layer = sorted_layer(device, dim=64, inner=64, biased=True)
    views = {name: view(value) for name, value in vars(layer).items() if torch.is_tensor(value)}
    assert_is_moe(layer.but(**views), recipe="mxfp8")


@each_main_recipe
def test_a_compiled_step_serves_any_number_of_rows(device, recipe):
    torch.compiler.reset()
    compiled = partial(on_rows, function=torch.compile(grouped_experts, fullgraph=True))
    for index, tail in enumerate((3, 40, 200)):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_is_moe(sorted_layer(device, tail=tail, biased=recipe != "bf16"), compiled, recipe=recipe)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_the_number_of_rows_may_come_from_the_data(device, recipe):
    def live_rows(rows, offs, **arguments):
        count = offs[-1].item()
        torch._check(count >= 0)
        torch._check(count <= len(rows))
        out = grouped_experts(rows[:count], offs=offs, **arguments)
        return torch.cat([out, rows.new_zeros(len(rows) - count, rows.shape[1])])

    torch.compiler.reset()
    compiled = partial(on_rows, function=torch.compile(live_rows, fullgraph=True))
    assert_is_moe(sorted_layer(device, biased=True), compiled, recipe=recipe)


@each_recipe
def test_a_graph_replays_with_new_offsets(gpu, recipe):
    layer, graph = sorted_layer(gpu, biased=True), torch.cuda.CUDAGraph()
    step = partial(layer.step, on_rows, recipe=recipe, offs=(offs := offsets_of(RAGGED).to(gpu)))
    with torch.cuda.graph(graph):
        got = step()
    offs.copy_(offsets_of(RAGGED[::-1]) // 2)
    graph.replay()
    assert_same_bits(got, step())


def in_halves(function):
    """Gate and up are tensors of their own."""

    def call(gate_up, **arguments):
        return function(gate_up=tuple(half.clone() for half in gate_up.chunk(2, 1)), **arguments)

    return call


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": recipe} for recipe in RECIPES),
        *({"recipe": "nvfp4", "backward": backward} for backward in ("bf16", "dequant_mxfp8", "mxfp8")),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [moe, on_rows])
def test_separate_gate_and_up_give_the_bits_of_their_concatenation(device, function, options):
    layer = sorted_layer(device, biased=True)
    layer.gate_up[:, 192:] *= 3
    assert_is_moe(layer, in_halves(function), **options)
    assert_same_bits(layer.forward(in_halves(function), **options), layer.forward(**options))


@each_recipe
@pytest.mark.parametrize("inner", [32, 64, 96, 288, 320])
def test_separate_gate_and_up_of_any_width_under_each_tile(device, recipe, inner, each_tile):
    layer = sorted_layer(device, dim=288, inner=inner)
    for _ in each_tile():
        assert_is_moe(layer, in_halves(moe), recipe=recipe)


@each_recipe
def test_hopper_copies_neither_the_halves_nor_their_gradients(gpu, recipe, launches):
    if backend(gpu) != "sm90":
        pytest.skip("only Hopper reads them apart")
    layer = Layer.random(gpu, 900)
    halves = tuple(half.clone().requires_grad_() for half in layer.gate_up.chunk(2, 1))

    def step(gate_up):
        out = layer.but(x=layer.x.detach().requires_grad_(), gate_up=gate_up).forward(recipe=recipe)
        out.backward(layer.gradient)

    assert launches(partial(step, halves)) == launches(partial(step, layer.gate_up.requires_grad_()))


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])
def test_separate_gate_and_up_under_compile(device, recipe):
    torch.compiler.reset()
    assert_is_moe(sorted_layer(device), in_halves(torch.compile(moe, fullgraph=True)), recipe=recipe)


@pytest.mark.parametrize("trained", [0, 1])
def test_one_half_may_be_trained_alone(device, trained):
    layer = Layer.random(device)
    halves = [half.clone() for half in layer.gate_up.chunk(2, 1)]
    out = layer.but(
        gate_up=(halves[0].requires_grad_(not trained), halves[1].requires_grad_(bool(trained)))
    ).forward()
    out.backward(layer.gradient)
    assert halves[1 - trained].grad is None
    assert_same_bits(halves[trained].grad, layer.step()[2].chunk(2, 1)[trained])


def test_the_backward_keeps_the_halves_and_no_joined_copy(device):
    layer, kept = Layer.random(device), []
    halves = tuple(half.clone().requires_grad_() for half in layer.gate_up.chunk(2, 1))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
    ):
        layer.but(x=layer.x.requires_grad_(), gate_up=halves).forward()
    assert {tensor.data_ptr() for tensor in kept if tensor.ndim == 3} == {
        tensor.data_ptr() for tensor in (*halves, layer.down)
    }


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_quantized_rows_are_saved_quantized(device, recipe):
    layer = sorted_layer(device, [2000, 2000], dim=512, inner=32)
    x, gate_up = layer.x.requires_grad_(), layer.gate_up.requires_grad_()
    offs = offsets_of([2000, 2000]).to(device)
    assert (
        0
        < saved_bytes(lambda: grouped_experts(x, gate_up, layer.down, offs, recipe=recipe))
        < 0.75 * x.nbytes
    )


def dense(x, gate_up, down, topk_weights, recipe, **_):
    return (
        linear(linear(x, gate_up[0, :192], recipe=recipe), down[0], recipe=recipe) * topk_weights.bfloat16()
    )


@each_recipe
@pytest.mark.parametrize("function", [moe, on_rows, dense])
def test_selective_checkpointing_can_save_the_gemms(device, function, recipe):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op.name() in saved else CheckpointPolicy.PREFER_RECOMPUTE

    def gemms(call):
        result, counts = count_ops(lambda: layer.step(call, recipe=recipe))
        # The profiler also counts an op's way through the policy.
        return result, sum(counts[name] for name in GEMM_OPS)

    layer, contexts = sorted_layer(device), partial(create_selective_checkpoint_contexts, policy)
    want, counts = layer.step(function, recipe=recipe), []
    for saved in (GEMM_OPS, ()):  # noqa: B007
        got, count = gemms(partial(checkpoint, function, use_reentrant=False, context_fn=contexts))
        assert_same_bits(got, want)
        counts.append(count)
    assert counts[0] < counts[1]


def test_wrong_arguments_are_refused_before_any_work(device):
    layer, offs = sorted_layer(device), offsets_of(RAGGED).to(device)
    gate, up = layer.gate_up.chunk(2, 1)
    arguments = {"rows": layer.x, "gate_up": layer.gate_up, "down": layer.down, "offs": offs}
    cases = [
        ({"rows": layer.x[None]}, ValueError, "rows must have shape [M, K]"),
        ({"rows": layer.x.float()}, TypeError, "rows must have dtype torch.bfloat16"),
        ({"offs": offs.long()}, TypeError, "offs must have dtype torch.int32"),
        ({"offs": offs[1:]}, ValueError, "offs must have shape [7]"),
        ({"gate_up": (gate, up, up)}, ValueError, "gate_up must be one weight, or (gate, up)"),
        *(
            ({"gate_up": (gate, up), "activation": name}, ValueError, "for a gated activation")
            for name in UNGATED
        ),
        ({"gate_up": (gate, up[:, 8:])}, ValueError, "gate_up[1] must have shape [7, 192, 160]"),
        ({"gate_up": (gate, None)}, TypeError, "gate_up[1] must be a tensor"),
        ({"gate_up": (quantize_experts(gate, "bf16"), up)}, TypeError, "gate_up[0] must be a tensor"),
        ({"weight_cache": True}, TypeError, "weight_cache must be a dict or None"),
    ]
    assert_refused(grouped_experts, arguments, cases)
