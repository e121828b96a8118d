"""`torch.export` and `FlopCounterMode`."""

from functools import partial

import pytest
import torch
from layers import Layer, each_recipe
from support import Problem, assert_same_bits, each_gemm
from torch.utils.flop_counter import FlopCounterMode

from prime_kernels import fp8, grouped_experts, linear, moe, nvfp4_moe, rmsnorm_quantize


class Residual(torch.nn.Module):
    def __init__(self, kind, layer, trains):
        super().__init__()
        self.kind = kind
        self.gate_up, self.down = (
            torch.nn.Parameter(weight, trains) for weight in (layer.gate_up, layer.down)
        )

    def forward(self, x, ids, weights, offs):
        if self.kind == "moe":
            return x + moe(x, self.gate_up, self.down, ids, weights, recipe="nvfp4")
        if self.kind == "grouped_experts":
            return x + grouped_experts(x, self.gate_up, self.down, offs, recipe="mxfp8")
        if self.kind == "grouped_gemm":
            return x + nvfp4_moe.grouped_gemm(x, self.gate_up[:, :160].mT, offs)
        rows = rmsnorm_quantize(x, self.down[0, :, 0])[0]
        return x + linear(linear(rows, self.gate_up[0, :192], quantize_output=True), self.down[0])


@pytest.mark.parametrize("kind", ["moe", "grouped_experts", "grouped_gemm", "dense"])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_has_the_forward_and_refuses_a_backward_pass(device, kind, trains, strict):
    layer, offs = Layer.random(device), torch.tensor([9, 9, 70, 100, 150], dtype=torch.int32, device=device)
    module, others = Residual(kind, layer, trains), (layer.topk_ids, layer.topk_weights, offs)
    program = torch.export.export(module, (layer.x, *others), strict=strict)
    for exported in (program, program.run_decompositions())[: 1 + (kind == "moe")]:
        out = exported.module()(layer.x.detach().requires_grad_(), *others)
        assert_same_bits(out, module(layer.x, *others))
        with pytest.raises(RuntimeError, match="no gradient in an exported program"):
            out.sum().backward()


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@each_recipe
def test_a_layer_counts_what_torch_counts_for_its_products(device, recipe):
    layer = Layer.random(device)
    layer.topk_ids[:10] = -1
    rows = layer.x[10:].repeat(3, 1)
    want = flops(lambda: (rows @ layer.gate_up[0].T)[:, :192] @ layer.down[0].T)
    halves = layer.but(gate_up=layer.gate_up.chunk(2, 1))
    assert [
        flops(partial(each.forward, recipe=recipe)) for each in (layer, halves, layer.frozen(recipe))
    ] == [want] * 3
    assert flops(partial(layer.step, recipe=recipe)) == 3 * want
    pair = layer.down.new_ones(5, 16, 192), layer.down.new_ones(5, 160, 16)
    low_rank = flops(lambda: rows.new_ones(len(rows), 192) @ pair[0][0].T @ pair[1][0].T)
    assert flops(partial(layer.forward, recipe=recipe, down_lora=pair)) == want + low_rank


@each_gemm
def test_so_does_a_grouped_gemm(device, gemm):
    # An MXFP8 input gradient pads other widths to whole blocks, and counts the padding.
    problem = Problem.random(device, columns=128, tail=5)
    assert flops(partial(problem.step, gemm)) == 3 * flops(lambda: problem.matrix[:-5] @ problem.weight[0])


@each_recipe
def test_so_do_the_dense_layers(device, recipe):
    x, weight = (torch.randn(rows, 64).bfloat16().to(device).requires_grad_() for rows in (40, 96))
    want = flops(lambda: x @ weight.T)
    assert flops(lambda: linear(x, weight, recipe=recipe).sum().backward()) == 3 * want
    assert flops(lambda: fp8.matmul(x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).T)) == want
