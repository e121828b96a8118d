"""What holds for every call: any routing, any tensor, and no row disturbing another."""

import pytest
import torch
from reference import grouped_gradients, grouped_product
from support import (
    ARITHMETICS,
    BACKWARDS,
    PackedProblem,
    Problem,
    assert_same_bits,
    bits,
    offsets_of,
    ops,
    relative_error,
)

each_backward = pytest.mark.parametrize("backward", BACKWARDS)

ROUTINGS = {
    "one-row groups": [1] * 70,
    "all on the first": [300, 0, 0],
    "all on the last": [0] * 40 + [300],
    "1024 experts": [index * 7 % 5 for index in range(1024)],
}
WRONG_OFFSETS = {
    "falling": [40, 20, 100],
    "negative": [-1, 50, 100],
    "past the rows": [10, 50, 101],
    "extreme": [2**31 - 1, -(2**31), 100],
    "late": [0] * 1000 + [60, 59, 100],
}


def test_an_ops_outputs_start_dirty(device, monkeypatch):
    dirt = []
    fill = torch.UntypedStorage.fill_
    monkeypatch.setattr(torch.UntypedStorage, "fill_", lambda storage, byte: dirt.append(fill(storage, byte)))
    out = Problem.random(device).forward()
    assert out.data_ptr() in [storage.data_ptr() for storage in dirt]


@each_backward
def test_the_same_input_gives_the_same_bits(device, backward):
    problem = Problem.random(device, [900, 7, 1500], depth=512, columns=520)
    first = problem.step(backward=backward)
    for _ in range(3):
        assert_same_bits(problem.step(backward=backward), first)


def test_the_thread_count_changes_no_bit():
    problem = Problem.random("cpu", [900, 7], depth=544, columns=520)
    threads, want = torch.get_num_threads(), problem.step()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert_same_bits(problem.step(), want)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rows", [1, 2, 17, 100, 129, 600])
def test_a_row_does_not_depend_on_its_batch(device, rows):
    problem = Problem.random(device, [50, 1400], depth=1056, columns=264)
    problem.matrix[701] *= 1000
    kept = slice(700 - rows, 700)
    few = problem.but(matrix=problem.matrix[kept], offsets=offsets_of([0, rows]).to(device))
    assert_same_bits(few.forward(), problem.forward()[kept])


@each_backward
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(device, routing, backward):
    problem = Problem.random(device, ROUTINGS[routing], depth=64, columns=40)
    matrix, weight, offsets = problem.matrix, problem.weight, problem.offsets
    wanted = (
        grouped_product(matrix, weight, offsets),
        *grouped_gradients(problem.gradient, matrix, weight, offsets),
    )
    got = problem.step(backward=backward)
    assert all(error < 0.16 for error in map(relative_error, got, wanted))
    assert not bits(got[2])[torch.tensor(ROUTINGS[routing]) == 0].any()


@each_backward
@pytest.mark.parametrize("tail", [0, 5])
def test_no_live_rows(device, tail, backward):
    got = Problem.random(device, [0, 0, 0], depth=64, columns=40, tail=tail).step(backward=backward)
    assert [part.shape for part in got] == [(tail, 40), (tail, 64), (3, 64, 40)]
    assert not any(bits(part).any() for part in got)


@each_backward
@pytest.mark.parametrize("tail", [1, 300])
def test_padding_rows_give_zeros_and_reach_nothing(device, tail, backward):
    problem = Problem.random(device, tail=tail)
    problem.matrix[-tail:] = problem.gradient[-tail:] = torch.nan
    *by_row, of_weight = problem.step(backward=backward)
    live = problem.but(matrix=problem.matrix[:-tail], gradient=problem.gradient[:-tail])
    assert_same_bits([*(part[:-tail] for part in by_row), of_weight], live.step(backward=backward))
    assert not any(bits(part[-tail:]).any() for part in by_row)


@pytest.mark.parametrize("four_over_six", [False, True])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_spoils_its_own_row_alone(device, value, arithmetic, four_over_six):
    problem = Problem.random(device)
    recipe = {"arithmetic": arithmetic, "four_over_six": four_over_six}
    clean = problem.forward(**recipe)
    spoiled = torch.zeros(len(clean), dtype=torch.bool, device=device)
    for row, column in ((2, 0), (3, 159), (133, 77), (-1, slice(None))):
        problem.matrix[row, column], spoiled[row] = value, True
    got = problem.forward(**recipe)
    assert not got[spoiled].isfinite().any()
    assert_same_bits(got[~spoiled], clean[~spoiled])


@each_backward
def test_nan_in_one_group_reaches_no_other_experts_gradient(device, backward):
    problem = Problem.random(device, [70, 5, 70])
    clean = problem.step(backward=backward)
    problem.matrix[70:75] = problem.gradient[70:75] = problem.weight[1] = torch.nan
    for got, want, own in zip(
        problem.step(backward=backward), clean, (slice(70, 75),) * 2 + (1,), strict=True
    ):
        assert got[own].isnan().all()
        got[own] = want[own]
        assert_same_bits(got, want)


def shifted(tensor):
    """Dense, and off a 16-byte boundary."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def sliced(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


def reversed_axes(tensor):
    axes = list(range(tensor.ndim))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


each_view = pytest.mark.parametrize("view", [shifted, spaced, sliced, reversed_axes, torch.Tensor.contiguous])


@each_view
@each_backward
def test_any_view_gives_the_result_of_a_dense_tensor(device, view, backward):
    problem = Problem.random(device)
    want = problem.step(backward=backward)
    for name, tensor in vars(problem).items():
        assert_same_bits(problem.but(**{name: view(tensor)}).step(backward=backward), want)
    assert_same_bits(problem.but(weight=view(problem.weight.mT).mT).step(backward=backward), want)


@each_view
def test_the_raw_gemm_takes_any_view(device, view):
    arguments = PackedProblem.random().arguments(device)
    want = ops.grouped_nvfp4_gemm(**arguments)
    for name, tensor in arguments.items():
        dtype = torch.float4_e2m1fn_x2 if tensor.dtype == torch.uint8 else tensor.dtype
        changed = view(bits(tensor).to(device)).view(dtype)
        assert_same_bits(ops.grouped_nvfp4_gemm(**arguments | {name: changed}), want)


@each_backward
def test_expanded_tensors(device, backward):
    problem = Problem.random(device)
    expanded = {
        "matrix": problem.matrix[:1].expand_as(problem.matrix),
        "weight": problem.weight[:1].expand_as(problem.weight),
        "gradient": problem.gradient[0, 0].expand_as(problem.gradient),
    }
    dense = {name: tensor.contiguous() for name, tensor in expanded.items()}
    assert_same_bits(
        problem.but(**expanded).step(backward=backward), problem.but(**dense).step(backward=backward)
    )


def calls_with_offsets(device, values):
    """Each op that reads offsets, as a call that returns its floating-point output."""
    sizes = [100] + [0] * (len(values) - 1)
    problem, packed = (
        Problem.random(device, sizes, 64, 8),
        PackedProblem.random(sizes, 64, 8).arguments(device),
    )
    offsets = torch.tensor(values, dtype=torch.int32, device=device)
    quantized = packed["activations"], packed["activation_block_scales"], packed["activation_token_scales"]
    return [
        lambda: problem.but(offsets=offsets).forward(),
        lambda: ops.quantize_nvfp4_activations(problem.matrix, offsets)[2],
        lambda: ops.dequantize_nvfp4_activations(*quantized, offsets),
        lambda: ops.grouped_nvfp4_gemm(**packed | {"offsets": offsets}),
        lambda: ops.grouped_bf16_gemm(problem.matrix, problem.weight, offsets),
        lambda: ops.grouped_bf16_gemm(problem.gradient, problem.weight.mT, offsets),
        lambda: ops.grouped_bf16_weight_gradient(problem.gradient, problem.matrix, offsets),
    ]


@pytest.mark.parametrize("fault", WRONG_OFFSETS)
def test_wrong_offsets_raise_on_the_cpu_and_give_nan_on_a_gpu(device, fault, zeroed_memory):
    for call in calls_with_offsets(device, WRONG_OFFSETS[fault]):
        if device.type == "cpu":
            with pytest.raises(ValueError, match="offsets must be running totals"):
                call()
        else:
            assert call().isnan().all()
