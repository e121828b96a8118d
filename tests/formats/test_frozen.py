"""`QuantizedExperts` in a module: each method and each wrapper keeps its values, or raises."""

import copy

import pytest
import torch
from layers import Layer, each_recipe
from support import assert_same_bits, relative_error
from torch.nn.parallel import DistributedDataParallel

from prime_kernels import QuantizedExperts, moe, quantize_experts
from prime_kernels.nvfp4_moe import NVFP4Tensor


class Block(torch.nn.Module):
    def __init__(self, layer, recipe, **options):
        super().__init__()
        self.gain, self.recipe = torch.nn.Parameter(torch.ones((), device=layer.x.device)), recipe
        self.gate_up, self.down = (
            quantize_experts(weight, recipe, **options) for weight in (layer.gate_up, layer.down)
        )

    def forward(self, x, ids, weights):
        return moe(x, self.gate_up, self.down, ids, weights * self.gain.float(), recipe=self.recipe)


def inputs(layer):
    return layer.x, layer.topk_ids, layer.topk_weights


def with_scales_by_row(experts, spread=2):
    """As from a checkpoint whose gate and up have their own scales."""
    codes, block_scales, factors = (part.clone() for part in experts.state_dict().values())
    factors = factors[:, None].repeat(1, codes.shape[1])
    factors[:, : codes.shape[1] // 2] *= spread
    return QuantizedExperts(NVFP4Tensor(codes, block_scales, factors))


def addresses(module):
    return [buffer.data_ptr() for buffer in module.buffers()]


@each_recipe
def test_each_method_keeps_the_values_and_the_dtypes(device, recipe):
    layer = Layer.random(device)
    block = Block(layer, recipe)
    want, state = block(*inputs(layer)), copy.deepcopy(block.down.state_dict())
    for change in (
        torch.nn.Module.half,
        torch.nn.Module.double,
        torch.nn.Module.share_memory,
        lambda module: module.type(torch.float16),
        lambda module: module.to("cpu", torch.bfloat16).to(device),
        lambda module: module.requires_grad_().train(),
        copy.deepcopy,
    ):
        block = change(block)
        assert_same_bits(block(*inputs(layer)), want)
        assert [getattr(block.down, name).dtype for name in state] == [part.dtype for part in state.values()]
    for arguments in ((torch.half,), (device, torch.half), (layer.x,), (device, torch.half, True)):
        assert_same_bits(block.down.to(*arguments).state_dict().values(), state.values())
    assert block.down.to(dtype=torch.half, device="meta").dequantize().is_meta


@each_recipe
def test_it_does_not_follow_the_original(device, recipe):
    weight = torch.randn(2, 32, 64, device=device).bfloat16()
    frozen = quantize_experts(weight, recipe)
    want = frozen.dequantize().clone()
    weight.mul_(2)
    frozen.dequantize().mul_(2)
    assert_same_bits(frozen.dequantize(), want)


@each_recipe
def test_under_ddp(device, one_rank, recipe):
    layer = Layer.random(device)
    block = Block(layer, recipe)
    want, wrapped = block(*inputs(layer)), DistributedDataParallel(block)
    for _ in range(2):
        (got := wrapped(*inputs(layer))).sum().backward()
        assert_same_bits(got, want)
    assert block.gain.grad != 0


@each_recipe
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_under_accelerates_offloading(device, recipe, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    layer = Layer.random(device)
    block = Block(layer, recipe)
    want = block(*inputs(layer))
    accelerate.cpu_offload(block.cpu(), device, offload_buffers=offload_buffers)
    for _ in range(2):
        assert_same_bits(block(*inputs(layer)), want)
        assert next(block.down.buffers()).is_meta == offload_buffers


@each_recipe
def test_ways_of_taking_anothers_weights(device, recipe):
    layer = Layer.random(device)
    source = Block(layer, recipe)
    want, buffers = source(*inputs(layer)), dict(source.named_buffers())
    blocks = [Block(layer.but(gate_up=-layer.down.new_ones(layer.gate_up.shape)), recipe) for _ in range(4)]
    assert_same_bits(torch.func.functional_call(blocks[0], buffers, inputs(layer)), want)
    before = addresses(blocks[0])
    blocks[0].load_state_dict(source.state_dict())
    blocks[1].load_state_dict(buffers, strict=False)
    blocks[2].to("meta").load_state_dict(source.state_dict(), assign=True)
    blocks[3].to_empty(device=device).load_state_dict(source.state_dict())
    assert_same_bits([block(*inputs(layer)) for block in blocks], [want] * 4)
    assert addresses(blocks[0]) == before
    assert not any(buffer.is_floating_point() and buffer.itemsize == 1 for buffer in blocks[2].buffers())


def test_fp8_values_cannot_be_copied_into_their_bytes():
    frozen = quantize_experts(torch.randn(1, 32, 64).bfloat16(), "nvfp4")
    with pytest.raises(RuntimeError, match="match"):
        dict(frozen.named_buffers())["block_scales"].copy_(frozen.state_dict()["block_scales"].clone())


def test_a_state_that_does_not_fit_changes_nothing(device):
    weight = torch.randn(2, 32, 64, device=device).bfloat16()
    frozen = quantize_experts(weight, "nvfp4")
    want, state = frozen.dequantize(), quantize_experts(-weight, "nvfp4").state_dict()
    for wrong, message in (
        (quantize_experts(weight[..., :32], "mxfp8").state_dict(), "codes must have dtype torch.uint8"),
        (state | {"block_scales": state["block_scales"].float()}, "block_scales must have dtype"),
        (state | {"global_scales": state["global_scales"][:1]}, r"global_scales must have shape \[2\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            frozen.load_state_dict(wrong, strict=False)
        assert_same_bits(frozen.dequantize(), want)


def test_a_forward_only_state_renews_the_transposed_form(device):
    layer = Layer.random(device)
    block = Block(layer.but(gate_up=-layer.gate_up, down=layer.down * 3), "mxfp8")
    block.load_state_dict(Block(layer, "mxfp8", forward_only=True).state_dict())
    x = layer.x.clone().requires_grad_()
    got, want = (
        torch.autograd.grad(module(x, *inputs(layer)[1:]).square().sum(), x)[0]
        for module in (block, Block(layer, "mxfp8"))
    )
    assert relative_error(got, want) < 0.06


def test_scales_by_expert_load_into_scales_by_row_in_place_and_back(device):
    weight = torch.randn(2, 64, 64, device=device).bfloat16()
    plain = quantize_experts(weight, "nvfp4")
    by_row = with_scales_by_row(quantize_experts(-weight, "nvfp4"))
    saved, before = copy.deepcopy(by_row), addresses(by_row)
    by_row.load_state_dict(plain.state_dict())
    assert addresses(by_row) == before and torch.equal(by_row.dequantize(), plain.dequantize())
    plain.load_state_dict(saved.state_dict())
    assert_same_bits(plain.dequantize(), saved.dequantize())


@pytest.mark.parametrize("by_row", [False, True])
@torch.no_grad()
def test_a_captured_graph_sees_each_load_or_the_load_raises(gpu, by_row):
    layer = Layer.random(gpu)
    block, other = Block(layer.but(gate_up=layer.gate_up * -3), "nvfp4"), Block(layer, "nvfp4")
    block.gate_up = with_scales_by_row(block.gate_up) if by_row else block.gate_up
    block(*inputs(layer))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = block(*inputs(layer))
    want, before = other(*inputs(layer)), addresses(block)
    block.gate_up.load_state_dict(other.gate_up.state_dict(), assign=True)
    block.gate_up.load_state_dict(with_scales_by_row(other.gate_up, 1).state_dict())
    if not by_row:
        with pytest.raises(RuntimeError, match="as when a CUDA graph captured these weights"):
            block.gate_up.load_state_dict(with_scales_by_row(other.gate_up).state_dict())
    graph.replay()
    assert addresses(block) == before and torch.equal(out, want)


@each_recipe
def test_compiled_and_exported(device, recipe):
    torch.compiler.reset()
    layer = Layer.random(device)
    block = Block(layer, recipe).requires_grad_(False)
    programs = torch.compile(block, fullgraph=True), torch.export.export(block, inputs(layer)).module()
    assert_same_bits([program(*inputs(layer)) for program in programs], [block(*inputs(layer))] * 2)
