"""Torch's rules: tracing, compiling, autocast, streams and graphs."""

import multiprocessing

import pytest
import torch
from op_samples import OPS, sample_arguments
from support import (
    Problem,
    assert_same_bits,
    each_forward,
    each_gemm,
    each_module,
    offsets_of,
    ops,
    with_gemms,
)
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from prime_kernels import nvfp4_moe


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name):
    op, arguments = getattr(ops, name).default, sample_arguments(device)[name]
    # opcheck cannot compare FP8 tensors, and plain FP8 has no other form.
    if name.startswith("fp8_"):
        checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
        assert set(torch.library.opcheck(op, arguments, test_utils=checks).values()) == {"SUCCESS"}
        return
    as_bytes = tree_map_only(torch.Tensor, lambda a: a.view(torch.uint8) if a.itemsize == 1 else a, arguments)
    results = torch.library.opcheck(op, tuple(as_bytes))
    assert set(results.values()) == {"SUCCESS"}


@each_gemm
def test_a_compiled_step_has_eagers_bits_for_any_number_of_rows(device, gemm):
    compiled = torch.compile(gemm, fullgraph=True)
    for index, sizes in enumerate(([5, 0, 70], [130, 9, 1], [0, 300, 41], [2, 2, 2])):
        problem = Problem.random(device, sizes, tail=index)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_same_bits(problem.step(compiled), problem.step(gemm))


@each_module
def test_quantized_tensors_cross_a_compiled_graph(device, module):
    problem = Problem.random(device)

    def run(matrix, weight, offsets, frozen):
        quantized = module.quantize_weights(weight)
        return (
            module.grouped_gemm(matrix, weight, offsets, weight_quantized=quantized),
            module.grouped_gemm(matrix, frozen, offsets),
            quantized.dequantize(),
            nvfp4_moe.quantize_activations(matrix, offsets).dequantize(),
        )

    frozen = module.quantize_weights(problem.weight)
    assert_same_bits(
        problem.forward(torch.compile(run, fullgraph=True), frozen=frozen),
        problem.forward(run, frozen=frozen),
    )


@with_gemms("nvfp4-dequant_bf16", "nvfp4-bf16", "mxfp8")
@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "compiled"])
def test_activation_checkpointing(device, mode, gemm):
    def checkpointed(*arguments):
        return checkpoint(gemm, *arguments, use_reentrant=mode == "reentrant")

    problem = Problem.random(device)
    want = problem.step(gemm)
    matrix, weight = problem.matrix.requires_grad_(), problem.weight.requires_grad_()
    out = problem.forward(torch.compile(checkpointed, fullgraph=True) if mode == "compiled" else checkpointed)
    out.backward(problem.gradient)
    assert_same_bits((out, matrix.grad, weight.grad), want)


@each_gemm
def test_autocast_rounds_fp32_inputs_to_bf16(device, gemm):
    problem = Problem.random(device)
    wide = problem.but(matrix=problem.matrix.float() * 1.001, weight=problem.weight.float() * 1.001)
    out, *gradients = problem.step(gemm)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(wide.step(gemm), [out, *(gradient.float() for gradient in gradients)])


@each_module
def test_autocast_reaches_the_quantizers(device, module):
    problem = Problem.random(device)
    op = ops.quantize_nvfp4_activations if module is nvfp4_moe else ops.quantize_mxfp8_activations

    def quantized(matrix, weight, offsets):
        return *op(matrix, offsets), module.grouped_gemm(matrix, module.quantize_weights(weight), offsets)

    want = problem.forward(quantized)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(
            quantized(problem.matrix.float() * 1.001, problem.weight.float() * 1.001, problem.offsets), want
        )


@each_module
@pytest.mark.parametrize("operand", ["matrix", "weight"])
def test_a_forward_mode_tangent_is_refused_not_dropped(device, operand, module):
    problem = Problem.random(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode AD"):
        primal = getattr(problem, operand)
        problem.but(**{operand: forward_ad.make_dual(primal, primal)}).forward(module.grouped_gemm)


def test_inference_mode(device):
    problem = Problem.random(device)
    with torch.inference_mode():
        got = problem.but(matrix=problem.matrix.clone()).forward()
    assert_same_bits(got, problem.forward())


def test_a_forked_child_can_use_the_cpu():
    problem = Problem.random("cpu", [3, 5], 32, 8)
    want = problem.forward()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same_bits(problem.forward(), want)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@each_gemm
def test_a_graph_replays_with_new_offsets_and_values(gpu, gemm):
    """Capture also fails on any sync with the host, and misses any work on another stream."""
    problem = Problem.random(gpu, [100, 200, 100])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = problem.step(gemm)
    for sizes in ([0, 399, 1], [7, 0, 130], [0, 0, 0]):
        problem.offsets.copy_(offsets_of(sizes))
        problem.matrix.normal_()
        problem.weight.mul_(0.7)
        graph.replay()
        assert_same_bits(got, problem.step(gemm))


@each_forward
def test_work_goes_on_the_current_stream_without_waiting(gpu, gemm):
    problem = Problem.random(gpu)
    want = problem.step(gemm)
    late = problem.but(matrix=torch.zeros_like(problem.matrix))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # Fills this stream's share of the allocator's cache: a fresh allocation may wait.
        late.step(gemm)
        torch.cuda._sleep(10**9)
        late.matrix.copy_(problem.matrix)
        got = late.step(gemm)
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(got, want)


def test_work_goes_on_the_tensors_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    problem = Problem.random(gpu)
    other = Problem(*(tensor.to("cuda:1") for tensor in vars(problem).values()))
    assert_same_bits(other.step(), problem.step())
    assert torch.cuda.current_device() == gpu.index
