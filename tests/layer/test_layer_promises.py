"""What holds for every call, for `moe`."""

import io
from functools import partial

import pytest
import torch
from layers import ACTIVATIONS, Layer, each_main_recipe, each_recipe
from support import assert_refused, assert_same_bits, bits, each_view, saved_bytes
from torch.utils.checkpoint import checkpoint

from prime_kernels import backend, moe, quantize_experts
from prime_kernels._bench import layers, peers, shapes


@each_recipe
def test_the_same_input_gives_the_same_bits(device, recipe):
    layer = Layer.random(device, 1500, 7, 4, 256, 256, biased=True)
    first = layer.step(recipe=recipe)
    for _ in range(2):
        assert_same_bits(layer.step(recipe=recipe), first)


@each_recipe
def test_a_token_does_not_depend_on_its_batch(device, recipe):
    layer = Layer.random(device, 1200, dim=288, inner=448)
    layer.x[701] *= 1000
    want = layer.step(recipe=recipe)[0]
    for tokens in (1, 16, 200):
        kept = slice(700 - tokens, 700)
        assert_same_bits(layer.of_tokens(kept).forward(recipe=recipe), want[kept])


@each_recipe
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_routed_rows(device, tokens, recipe):
    layer = Layer.random(device, tokens, biased=True)
    got = layer.but(topk_ids=torch.full_like(layer.topk_ids, -1)).step(recipe=recipe)
    assert [part.shape for part in got] == [part.shape for part in (layer.x, *layer.leaves().values())]
    assert not any(bits(part).any() for part in got)


@each_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_non_finite_value_spoils_its_own_token_alone(device, activation, recipe):
    layer = Layer.random(device, activation=activation)
    clean, spoiled = layer.forward(recipe=recipe), torch.zeros(len(layer.x), dtype=torch.bool, device=device)
    for token, value in ((2, torch.nan), (77, torch.inf), (-1, -torch.inf)):
        layer.x[token, token], spoiled[token] = value, True
    got = layer.forward(recipe=recipe)
    assert not got[spoiled].isfinite().any()
    assert_same_bits(got[~spoiled], clean[~spoiled])


@each_recipe
@pytest.mark.parametrize("wrong", [-2, 6, 2**32])
def test_a_wrong_id_raises_on_the_cpu_and_spoils_its_token_on_a_gpu(device, wrong, recipe, zeroed_memory):
    layer = Layer.random(device)
    want = layer.step(recipe=recipe)
    layer.topk_ids[0, 1] = wrong
    if device.type == "cpu":
        with pytest.raises(
            ValueError, match=f"topk_ids must hold ids below the 5 experts.* {wrong} at index 1"
        ):
            layer.forward(recipe=recipe)
        return
    out, grad_x, _, _, grad_weights = layer.step(recipe=recipe)
    assert out[0].isnan().all() and grad_x[0].isnan().all() and grad_weights[0, 1].isnan()
    assert_same_bits((out[1:], grad_x[1:]), (want[0][1:], want[1][1:]))


@each_view
@each_recipe
def test_any_view_gives_the_result_of_a_dense_tensor(device, view, recipe):
    layer = Layer.random(device, 40, dim=64, inner=64, biased=True)
    views = {name: view(value) for name, value in vars(layer).items() if torch.is_tensor(value)}
    want = layer.step(recipe=recipe)
    assert_same_bits(layer.but(**views).step(recipe=recipe), want)
    stored_transposed = {name: view(getattr(layer, name).mT).mT for name in ("gate_up", "down")}
    assert_same_bits(layer.but(**stored_transposed).step(recipe=recipe), want)


def test_autocast_rounds_fp32_inputs_to_bf16(device):
    layer = Layer.random(device, biased=True)
    wide = {name: leaf.float() * 1.001 for name, leaf in layer.leaves().items() if leaf.itemsize == 2}
    out, *gradients = layer.step()
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(layer.but(**wide).step(), [out, *(gradient.float() for gradient in gradients)])


@each_main_recipe
def test_a_compiled_step_has_eagers_bits_for_any_number_of_tokens(device, recipe):
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True)
    for index, tokens in enumerate((70, 130, 300, 6)):
        layer = Layer.random(device, tokens, biased=recipe in ("bf16", "nvfp4"))
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_same_bits(layer.step(compiled, recipe=recipe), layer.step(recipe=recipe))


def test_one_compiled_graph_serves_rollouts_and_long_prompts(device):
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True)
    for index, tokens in enumerate((7, 16, 2000, 2)):
        layer = Layer.random(device, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_same_bits(layer.forward(compiled, recipe="nvfp4"), layer.step(recipe="nvfp4")[0])


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "nvfp4_a8"])
def test_frozen_weights_cross_a_compiled_graph(device, recipe):
    torch.compiler.reset()
    layer = Layer.random(device)
    layer = layer.but(
        gate_up=quantize_experts(layer.gate_up, recipe), down=quantize_experts(layer.down, recipe)
    )
    assert_same_bits(layer.step(torch.compile(moe, fullgraph=True), recipe=recipe), layer.step(recipe=recipe))


@each_recipe
def test_activation_checkpointing(device, recipe):
    layer = Layer.random(device)
    assert_same_bits(
        layer.step(partial(checkpoint, moe, use_reentrant=False), recipe=recipe), layer.step(recipe=recipe)
    )


@each_recipe
def test_a_graph_replays_with_new_routing(gpu, recipe):
    """Capture also fails on any sync with the host."""
    layer, graph = Layer.random(gpu, 900, biased=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layer.step(recipe=recipe)
    for most in (5, 1):
        layer.topk_ids.random_(-1, most)
        layer.x.normal_()
        layer.down.mul_(0.7)
        graph.replay()
        assert_same_bits(got, layer.step(recipe=recipe))


@each_recipe
def test_no_gathered_copy_of_the_input_is_saved(device, recipe):
    layer = Layer.random(device, 512, 2, 16, 512, 32)
    gathered = layer.x.nbytes * 16
    assert 0 < saved_bytes(lambda: layer.step(recipe=recipe)) < 0.25 * gathered


def test_the_peak_memory_beside_torchs(gpu):
    if backend(gpu) != "sm90":
        pytest.skip("the other back ends gather into a copy")
    case = shapes.Layer(shapes.MODELS[0], gpu)
    torch.use_deterministic_algorithms(False)

    # Autograd's own thread could free them late, during the next measurement.
    gradients = []

    def peak(function):
        weights = sum(weight.nbytes for weight in case.leaves[1:3])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients.append(layers.step(function, case, backward=True))
        return torch.cuda.max_memory_allocated() - before - weights

    ours, torchs = peak(moe), peak(peers.plain_layer)
    assert 0 < ours <= 0.6 * torchs


@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4"])
@pytest.mark.parametrize(("dim", "inner"), [(4096, 64), (64, 4096)])
def test_more_than_2_to_the_31_routed_values(gpu, dim, inner, recipe):
    if backend(gpu) not in ("sm80", "sm90") and torch.cuda.get_device_capability() == (9, 0):
        pytest.skip("too slow for an emulator")
    small = Layer.random(gpu, 64, 3, 8, dim, inner)
    small.topk_ids.fill_(2)
    large = small.of_tokens(torch.arange(2**31 // 4096 // 8 + 128, device=gpu) % 64)
    large.topk_ids[:-64] = 0
    (out, grad_x, grad_gate_up, grad_down, grad_weights), want = (
        large.step(recipe=recipe),
        small.step(recipe=recipe),
    )
    assert_same_bits(
        (out[-64:], grad_x[-64:], grad_gate_up[2], grad_down[2], grad_weights[-64:]),
        (*want[:2], want[2][2], want[3][2], want[4]),
    )
    torch.cuda.empty_cache()


@each_recipe
def test_quantized_experts_survive_saving_and_moving(device, recipe):
    experts, file = quantize_experts(Layer.random(device).down, recipe), io.BytesIO()
    torch.save(experts.to("cpu"), file)
    file.seek(0)
    assert_same_bits(torch.load(file, weights_only=True).to(device).dequantize(), experts.dequantize())


def test_wrong_arguments_are_refused_before_any_work(device):
    layer = Layer.random(device, biased=True)
    x, gate_up, down, ids = layer.x, layer.gate_up, layer.down, layer.topk_ids
    frozen = quantize_experts(down, "nvfp4")
    cases = [
        ({"recipe": "fp4"}, ValueError, "recipe must be one of 'bf16', 'mxfp8'"),
        ({"activation": "swish"}, ValueError, "activation must be one of 'swiglu'"),
        (
            {"activation": "relu2"},
            ValueError,
            "down must have shape [5, 160, 384], to match gate_up under relu2",
        ),
        ({"backward": "fp8"}, ValueError, "backward must be one of"),
        ({"exact": 1}, TypeError, "exact must be a bool"),
        ({"x": x.float()}, TypeError, "x must have dtype torch.bfloat16"),
        ({"x": x[None]}, ValueError, "x must have shape [T, K]"),
        ({"x": x[:, :128]}, ValueError, "gate_up must be [E, N, K] with K = 128"),
        (
            {"gate_up": gate_up[..., :48]},
            ValueError,
            "gate_up must be [E, N, K] with K a positive multiple of 32",
        ),
        ({"gate_up": gate_up.to("meta")}, ValueError, "gate_up must be on"),
        ({"down": down[1:]}, ValueError, "down must have shape [5, 160, 192]"),
        ({"down": frozen}, TypeError, "down must be a result of quantize_experts for recipe='bf16'"),
        ({"down": frozen}, TypeError, "but got weights in nvfp4: pass the recipe"),
        ({"down": frozen.packed}, TypeError, "down must be a tensor, but got NVFP4Tensor"),
        ({"down": frozen, "down_quantized": frozen}, ValueError, "down_quantized must be None"),
        (
            {"gate_up_quantized": frozen, "recipe": "nvfp4"},
            ValueError,
            "gate_up_quantized must have the shape of",
        ),
        ({"down_bias": layer.gate_up_bias}, ValueError, "down_bias must have shape [5, 160]"),
        ({"gate_up_bias": layer.gate_up_bias.float()}, TypeError, "gate_up_bias must have dtype"),
        ({"topk_ids": ids.short()}, TypeError, "topk_ids must have dtype torch.int32 or torch.int64"),
        ({"topk_ids": ids[1:]}, ValueError, "topk_ids must have shape [150, 3]"),
        ({"topk_weights": layer.topk_weights[:, 1:]}, ValueError, "topk_weights must have shape [150, 3]"),
        ({"topk_weights": ids}, TypeError, "topk_weights must have dtype"),
    ]
    assert_refused(moe, layer.arguments(), cases)
