"""What holds for every call: any routing, any tensor, and no row disturbing another."""

import random
from functools import partial

import pytest
import torch
from conftest import DIRT
from reference import grouped_gradients, grouped_product
from support import (
    ARITHMETICS,
    GEMMS,
    PackedProblem,
    Problem,
    assert_same_bits,
    bits,
    each_forward,
    each_gemm,
    each_kind,
    each_view,
    offsets_of,
    ops,
    relative_error,
)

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

FORCED_TILES = ("wide",)


def test_an_ops_outputs_start_dirty(device, monkeypatch):
    dirt = []
    fill = torch.UntypedStorage.fill_
    monkeypatch.setattr(torch.UntypedStorage, "fill_", lambda storage, byte: dirt.append(fill(storage, byte)))
    out = Problem.random(device).forward()
    assert out.data_ptr() in [storage.data_ptr() for storage in dirt]


@each_gemm
def test_the_same_input_gives_the_same_bits(device, gemm):
    problem = Problem.random(device, [900, 7, 1500], k=512, columns=520)
    first = problem.step(gemm)
    for _ in range(3):
        assert_same_bits(problem.step(gemm), first)


@each_forward
def test_the_thread_count_changes_no_bit(gemm):
    problem = Problem.random("cpu", [900, 7], k=544, columns=520)
    threads, want = torch.get_num_threads(), problem.step(gemm)
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert_same_bits(problem.step(gemm), want)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rows", [1, 2, 17, 100, 129, 600])
@each_forward
def test_a_row_does_not_depend_on_its_batch(device, rows, gemm):
    problem = Problem.random(device, [50, 1400], k=1056, columns=264)
    problem.matrix[701] *= 1000
    kept = slice(700 - rows, 700)
    few = problem.but(matrix=problem.matrix[kept], offsets=offsets_of([0, rows]).to(device))
    assert_same_bits(few.forward(gemm), problem.forward(gemm)[kept])


@each_gemm
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(device, routing, gemm):
    problem = Problem.random(device, ROUTINGS[routing], k=64, columns=40)
    matrix, weight, offsets = problem.matrix, problem.weight, problem.offsets
    wanted = (
        grouped_product(matrix, weight, offsets),
        *grouped_gradients(problem.gradient, matrix, weight, offsets),
    )
    got = problem.step(gemm)
    assert all(error < 0.16 for error in map(relative_error, got, wanted))
    assert not bits(got[2])[torch.tensor(ROUTINGS[routing]) == 0].any()


@each_gemm
@pytest.mark.parametrize("tail", [0, 5])
def test_no_live_rows(device, tail, gemm):
    got = Problem.random(device, [0, 0, 0], k=64, columns=40, tail=tail).step(gemm)
    assert [part.shape for part in got] == [(tail, 40), (tail, 64), (3, 64, 40)]
    assert not any(bits(part).any() for part in got)


@each_gemm
@pytest.mark.parametrize("tail", [1, 300])
def test_padding_rows_give_zeros_and_reach_nothing(device, tail, gemm):
    problem = Problem.random(device, tail=tail)
    problem.matrix[-tail:] = problem.gradient[-tail:] = torch.nan
    *by_row, grad_weight = problem.step(gemm)
    live = problem.but(matrix=problem.matrix[:-tail], gradient=problem.gradient[:-tail])
    assert_same_bits([*(part[:-tail] for part in by_row), grad_weight], live.step(gemm))
    assert not any(bits(part[-tail:]).any() for part in by_row)


FORWARDS = {
    f"{arithmetic}-{flag}": partial(GEMMS["nvfp4-bf16"], arithmetic=arithmetic, four_over_six=flag)
    for arithmetic in ARITHMETICS
    for flag in (False, True)
} | {name: GEMMS[name] for name in ("mxfp8", "mxfp8-exact")}


@pytest.mark.parametrize("recipe", FORWARDS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_spoils_its_own_row_alone(device, value, recipe):
    problem = Problem.random(device)
    clean = problem.forward(FORWARDS[recipe])
    spoiled = torch.zeros(len(clean), dtype=torch.bool, device=device)
    for row, column in ((2, 0), (3, 159), (133, 77), (-1, slice(None))):
        problem.matrix[row, column], spoiled[row] = value, True
    got = problem.forward(FORWARDS[recipe])
    assert not got[spoiled].isfinite().any()
    assert_same_bits(got[~spoiled], clean[~spoiled])


@each_gemm
def test_nan_in_one_group_reaches_no_other_experts_gradient(device, gemm):
    problem = Problem.random(device, [70, 5, 70])
    clean = problem.step(gemm)
    problem.matrix[70:75] = problem.gradient[70:75] = problem.weight[1] = torch.nan
    for got, want, poisoned in zip(problem.step(gemm), clean, (slice(70, 75),) * 2 + (1,), strict=True):
        assert got[poisoned].isnan().all()
        got[poisoned] = want[poisoned]
        assert_same_bits(got, want)


@each_view
@each_gemm
def test_any_view_gives_the_result_of_a_dense_tensor(device, view, gemm):
    problem = Problem.random(device)
    want = problem.step(gemm)
    for name, tensor in vars(problem).items():
        assert_same_bits(problem.but(**{name: view(tensor)}).step(gemm), want)
    assert_same_bits(problem.but(weight=view(problem.weight.mT).mT).step(gemm), want)


@each_view
@each_kind
def test_the_raw_gemm_takes_any_view(device, view, kind):
    problem = PackedProblem.random(kind=kind)
    arguments, want = problem.arguments(device), problem.multiply(device)
    codes = torch.float4_e2m1fn_x2 if kind == "nvfp4" else torch.float8_e4m3fn
    for name, tensor in arguments.items():
        changed = view(bits(tensor).to(device)).view(codes if tensor.dtype == torch.uint8 else tensor.dtype)
        assert_same_bits(problem.op(**arguments | {name: changed}), want)


@each_gemm
def test_expanded_tensors(device, gemm):
    problem = Problem.random(device)
    expanded = {
        "matrix": problem.matrix[:1].expand_as(problem.matrix),
        "weight": problem.weight[:1].expand_as(problem.weight),
        "gradient": problem.gradient[0, 0].expand_as(problem.gradient),
    }
    dense = {name: tensor.contiguous() for name, tensor in expanded.items()}
    assert_same_bits(problem.but(**expanded).step(gemm), problem.but(**dense).step(gemm))


def test_any_strides_are_read_right_and_only_what_is_not_dense_is_copied(device, monkeypatch):
    rng, storage, copies = random.Random(0), torch.randn(1024, device=device), []
    for _ in range(300):
        shape = rng.choices([0, 1, 2, 3], [1, 8, 8, 8], k=rng.randrange(5))
        strides = [rng.choice([dense, dense, rng.randrange(30)]) for dense in torch.empty(shape).stride()]
        x = storage.as_strided(shape, strides, rng.choice([0, 4, 8]))
        copies.append(not x.is_contiguous())
        monkeypatch.setitem(DIRT, "allowed", 1 + copies[-1])
        assert torch.equal(ops.cast_fp8(x, torch.float16)[0], x.half())
    assert 50 < sum(copies) < 250


def calls_with_offsets(device, values):
    """Each op that reads offsets, as a call that returns its floating-point output."""
    sizes = [100] + [0] * (len(values) - 1)
    problem, packed = (
        Problem.random(device, sizes, 64, 8),
        PackedProblem.random(sizes, 64, 8).arguments(device),
    )
    offsets = torch.tensor(values, dtype=torch.int32, device=device)
    quantized = packed["activations"], packed["activation_block_scales"], packed["activation_token_scales"]
    mxfp8 = PackedProblem.random(sizes, 64, 8, kind="mxfp8").arguments(device) | {"offsets": offsets}
    return [
        lambda: problem.but(offsets=offsets).forward(),
        lambda: problem.but(offsets=offsets).step(GEMMS["mxfp8"])[2],
        lambda: problem.but(offsets=offsets).step(GEMMS["mxfp8-exact"])[2],
        lambda: ops.grouped_mxfp8_gemm(**mxfp8),
        lambda: ops.grouped_mxfp8_gemm(**mxfp8, exact=True),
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
