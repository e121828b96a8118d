"""`FrozenWeight` as a module's parameter, against `QuantizedExperts` and plain tensors."""

import copy
import io

import pytest
import torch
from support import assert_same_bits, count_ops

from prime_kernels import ExpertLayout, moe, quantize_experts
from prime_kernels.formats import FrozenWeight

each_format = pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4", "mxfp4_a8"])
LAYOUT = ExpertLayout(transposed=True, interleaved=True)


class Layer(torch.nn.Module):
    """Its weights lie as gpt-oss's do."""

    def __init__(self, recipe, device="cpu"):
        super().__init__()
        originals = (torch.randn(4, n, k).bfloat16().to(device) for n, k in ((192, 64), (64, 96)))
        self.recipe = recipe
        self.experts = [quantize_experts(weight, recipe, forward_only=True) for weight in originals]
        self.gate_up, self.down = (
            torch.nn.Parameter(FrozenWeight(weight.packed, transposed=True, interleaved=is_first), False)
            for weight, is_first in zip(self.experts, (True, False), strict=True)
        )

    def forward(self, x, ids, weights):
        arguments = LAYOUT.arguments(self.gate_up, self.down)
        return moe(x, topk_ids=ids, topk_weights=weights, recipe=self.recipe, **arguments)


def inputs(device="cpu"):
    x, ids, weights = torch.randn(9, 64).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    return x.to(device), ids.to(device), weights.to(device)


@each_format
def test_moe_gives_the_bits_of_quantized_experts_eager_and_compiled(device, recipe):
    torch.compiler.reset()
    layer, (x, *routing) = Layer(recipe, device), inputs(device)
    got, counts = count_ops(lambda: layer(x, *routing))
    assert got.any() and counts == {"prime_rl::_infer": 1}
    want = moe(x.requires_grad_(), *layer.experts, *routing, recipe=recipe)
    assert_same_bits(got, want)
    (want_grad,) = torch.autograd.grad(want, x, want)
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        got = run(x, *routing)
        assert_same_bits((got, *torch.autograd.grad(got, x, want)), (want, want_grad))
    assert_same_bits(layer.to(device)(x, *routing), want)


@each_format
def test_copies_moves_and_files_stay_packed(device, recipe):
    layer, arguments = Layer(recipe), inputs(device)
    torch.save(layer.state_dict(), file := io.BytesIO())
    file.seek(0)
    loaded, empty = Layer(recipe, device), Layer(recipe).to("meta").to_empty(device=device)
    loaded.load_state_dict(torch.load(file, map_location=device, weights_only=True))
    with torch.inference_mode():
        empty.load_state_dict(layer.state_dict())
    cast = copy.deepcopy(layer).to(device).float()
    cast.down.data = cast.down.data.half()
    assert (cast.gate_up.dtype, cast.down.dtype) == (torch.float32, torch.float16)
    want = layer.to(device)(*arguments)
    for other in (loaded, empty, cast):
        assert isinstance(other.down, FrozenWeight) and isinstance(other.down, torch.nn.Parameter)
        assert_same_bits(other(*arguments), want)


@each_format
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_ops_read_the_values_in_the_hosts_layout(recipe, mode):
    layer = Layer(recipe)
    weight, values = layer.gate_up, layer.experts[0].dequantize()
    plain = torch.empty(4, 64, 192, dtype=torch.bfloat16)
    plain[..., ::2], plain[..., 1::2] = values[:, :96].mT, values[:, 96:].mT
    assert_same_bits(weight.dequantize(), values)
    for function in (
        lambda tensor: tensor + 1,
        lambda tensor: tensor[2].T.contiguous(),
        lambda tensor: tensor.chunk(2, 1)[1].clone(),
        lambda tensor: torch.cat(tensor.chunk(3)[::-1]).float() * 2,
        lambda tensor: torch.zeros_like(tensor).copy_(tensor.data),
    ):
        with mode():
            assert_same_bits(function(weight), function(plain))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.add_(1),
        lambda weight: weight.copy_(torch.ones(weight.shape)),
        lambda weight: weight[1].zero_(),
        lambda weight: weight.data.mT[0, :4].mul_(2),
        lambda weight: torch._foreach_mul_([weight], 2),
        lambda weight: setattr(weight, "data", weight + 1),
    ],
)
def test_a_write_is_refused_and_changes_nothing(write):
    layer = Layer("nvfp4")
    before = layer.down.dequantize()
    with pytest.raises(RuntimeError, match="Frozen weights cannot be changed"):
        write(layer.down)
    assert_same_bits(layer.down.dequantize(), before)
