"""FP8 with no block scales."""

import itertools
import random

import pytest
import torch
from support import assert_refused, assert_rounded_once, assert_same_bits, each_view, ops, relative_error

from prime_kernels import backend, fp8
from prime_kernels.fp8._scaled_mm import scaled_mm

E4M3, E5M2 = FP8 = torch.float8_e4m3fn, torch.float8_e5m2
WIDE = torch.bfloat16, torch.float16, torch.float32
each_pairing = pytest.mark.parametrize(
    "pairing", list(itertools.product(FP8, FP8)), ids=["44", "45", "54", "55"]
)


def every_value(dtype):
    """For FP32, every tie of a narrower type and its two neighbours."""
    if dtype == torch.float32:
        ties = torch.arange(1 << 20).mul(1 << 12).int()
        return torch.cat([ties[::8] - 1, ties, ties[::8] + 1]).view(dtype)
    integers = torch.uint8 if dtype in FP8 else torch.int16
    return torch.arange(256**dtype.itemsize).to(integers).view(dtype)


def saturated(values, dtype, scale=1.0):
    values, largest = values.float(), torch.finfo(dtype).max
    clamped = (values * scale).clamp(-largest, largest)
    return (clamped if dtype in FP8 else torch.where(values.isinf(), values, clamped)).to(dtype)


def assert_same_values(got, want):
    assert got.dtype == want.dtype
    got, want = got.cpu().float(), want.cpu().float()
    assert_same_bits(torch.where(got.isnan(), torch.nan, got), torch.where(want.isnan(), torch.nan, want))


@pytest.mark.parametrize("target", [*FP8, *WIDE], ids=str)
@pytest.mark.parametrize("source", [*FP8, *WIDE], ids=str)
def test_a_cast_of_every_value_is_torchs_but_that_it_saturates(device, source, target):
    values = every_value(source)
    for scale in (None, 0.37, 3e4):
        got = fp8.cast(values.to(device), target, scale=scale)
        assert_same_values(got, saturated(values, target, scale or 1))
    assert_same_bits(got, fp8.cast(values, target, scale=scale))


@pytest.mark.parametrize("count", [1, 7, 8191, 8192, 8193, 30011])
def test_amax_reports_overflow_and_nan_wherever_they_lie(device, count):
    for value in (-500.0, torch.inf, torch.nan):
        for place in {0, count // 2, count - 1}:
            x = torch.randn(count).bfloat16()
            x[place] = value
            got, amax = fp8.cast(x.to(device), E4M3, scale=torch.tensor(2.0, device=device), return_amax=True)
            assert_same_values(got, saturated(x, E4M3, 2))
            assert_same_values(amax, torch.tensor(abs(value)))


def test_a_cast_of_nothing_and_of_one_value(device):
    got, amax = fp8.cast(torch.empty(0, 3, device=device), E5M2, return_amax=True)
    assert got.shape == (0, 3) and amax == 0
    assert fp8.cast(torch.tensor(1.3, device=device), E5M2).float() == 1.25


def operands(device, rows=70, k=160, columns=136, pairing=(E4M3, E4M3)):
    a, b = (
        (torch.randn(lines, k) * torch.randn(lines, k).exp()).clamp(-400, 400).to(dtype).to(device)
        for lines, dtype in zip((rows, columns), pairing, strict=True)
    )
    return a, b.mT


def exact(tensor):
    return tensor.cpu().double()


@each_pairing
@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_every_tile_gives_one_product_rounded_once(device, each_tile, seed, is_exact, pairing):
    rng = random.Random(seed)
    rows, k, columns = [1, 8, 50, 300][seed], rng.randint(1, 1500), 8 * rng.randint(1, 50)
    a, b = operands(device, rows, k, columns, pairing)
    scale_a, scale_b, bias = (
        torch.randn(shape, device=device) for shape in ((rows, 1), (1, columns), columns)
    )
    options = {"scale_a": scale_a, "scale_b": scale_b, "alpha": -0.3, "bias": (50 * bias).to(WIDE[seed % 3])}
    options["exact"] = is_exact
    want = -0.3 * (exact(a) * exact(scale_a)) @ (exact(b) * exact(scale_b)) + exact(options["bias"])
    first, *others = [
        (fp8.matmul(a, b, **options), fp8.matmul(a, b, **options, out_dtype=torch.float32))
        for _ in each_tile()
    ]
    if is_exact or backend(device) != "sm90":
        assert_rounded_once(first[0], want)
        assert relative_error(first[1], want) < 3e-6
    assert relative_error(first[0], want) < 3e-3
    assert_same_bits(first[1].bfloat16(), first[0])
    assert_same_bits(others, [first] * len(others))
    alone = fp8.matmul(a[-1:], b, **options | {"scale_a": scale_a[-1]}, out_dtype=torch.float32)
    assert_same_bits(alone, first[1][-1:])


@each_pairing
def test_the_product_of_every_two_codes_is_exact(device, each_tile, pairing):
    a, b = (torch.zeros(256, 32, dtype=torch.uint8) for _ in range(2))
    a[:, 21] = b[:, 21] = torch.arange(256)
    a, b = a.view(pairing[0]), b.view(pairing[1]).mT
    want = (a[:, 21:22].float() * b[21:22].float()) + 0
    for _ in each_tile():
        assert_same_values(fp8.matmul(a.to(device), b.to(device), out_dtype=torch.float32, exact=True), want)


@pytest.mark.parametrize("rows", [3, 270])
@pytest.mark.parametrize("dtype", [*FP8, *WIDE], ids=str)
def test_each_output_is_one_rounding_of_the_fp32_result(device, dtype, rows):
    (a, b), c = operands(device, rows, pairing=(E5M2, E4M3)), torch.randn(rows, 136, device=device).half()
    options = {
        "scale_a": 0.5,
        "scale_b": torch.tensor([0.25], device=device),
        "c": c,
        "beta": -3.0,
        "exact": True,
    }
    full = fp8.matmul(a, b, **options, out_dtype=torch.float32)
    assert relative_error(full, exact(a) @ exact(b) / 8 - 3 * exact(c)) < 2e-6
    got, amax = fp8.matmul(a, b, **options, out_dtype=dtype, out_scale=20.0, return_amax=True)
    assert_same_values(got, saturated(full.cpu(), dtype, 20))
    assert amax == full.abs().max() and amax * 20 > 448


@each_view
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_a_main_gradient_accumulates_in_place(device, dtype, view):
    gradient, x = operands(device, 40, 77, 64, (E5M2, E4M3))
    c = torch.randn(40, 64, device=device).to(dtype)
    want, main = fp8.matmul(gradient, x, c=c), view(c.clone())
    for got, limit in ((want, 3e-3), (fp8.matmul(gradient, x, c=c.clone(), inplace=True, exact=True), 1e-6)):
        assert relative_error(got, exact(gradient) @ exact(x) + exact(c)) < torch.finfo(dtype).eps + limit
    version = main._version
    assert fp8.matmul(gradient, x, c=main, inplace=True) is main and main._version > version
    assert_same_bits(main.contiguous(), want)
    fp8.matmul(gradient, x, c=main.fill_(torch.nan), beta=0, inplace=True)
    assert_same_bits(main.contiguous(), fp8.matmul(gradient, x, out_dtype=dtype))


@each_view
def test_any_view_gives_the_result_of_a_copy(device, view):
    a, b = operands(device, pairing=(E5M2, E5M2))
    viewed = [view(part.view(torch.uint8)).view(E5M2) for part in (a, b)]
    assert_same_bits(fp8.matmul(*viewed), fp8.matmul(a, b))
    assert_same_bits(fp8.cast(viewed[0], torch.half), a.half())


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.bfloat16], ids=str)
def test_an_inf_is_not_saturated_away_and_touches_no_other_row(device, dtype):
    a, b = operands(device, pairing=(E5M2, E4M3))
    want = fp8.matmul(a, b, out_dtype=dtype)
    a.view(torch.uint8)[0, 150] = 0x7C
    got = fp8.matmul(a, b, out_dtype=dtype)
    assert not got[0].float().isfinite().any()
    assert_same_bits(got[1:], want[1:])


def test_no_rows_and_no_depth(device):
    got, amax = fp8.matmul(*operands(device, 0), out_dtype=E4M3, return_amax=True)
    assert got.shape == (0, 136) and amax == 0
    bias = torch.randn(136, device=device).bfloat16()
    assert_same_bits(fp8.matmul(*operands(device, 2, 0), bias=bias), bias.expand(2, -1).contiguous())


@pytest.mark.parametrize("pairing", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)], ids=["44", "54", "45"])
def test_beside_torchs_scaled_mm(gpu, pairing):
    if torch.cuda.get_device_capability(gpu) < (8, 9):
        pytest.skip("torch needs FP8 tensor cores")
    (a, b), bias = operands(gpu, 64, 1024, 128, pairing), torch.randn(128, device=gpu).bfloat16()
    for shapes in [((), ()), ((64, 1), (1, 128))][: 1 + (pairing == (E4M3, E4M3))]:
        scale_a, scale_b = (torch.rand(shape, device=gpu) for shape in shapes)
        want = torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16)
        assert relative_error(fp8.matmul(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias), want) < 3e-3
        assert relative_error(scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16), want) < 3e-3


@pytest.mark.parametrize("dtype", [E4M3, *WIDE], ids=str)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("rows", "k"), [(1, 77), (70, 160), (300, 40)])
def test_one_operand_can_be_bf16(device, rows, k, side, dtype):
    pair = list(operands(device, rows, k, pairing=(E5M2, E4M3)))
    pair[side] = torch.randn(pair[side].shape, device=device).bfloat16()
    scale_a, scale_b, bias, c = (torch.randn(s, device=device) for s in ((rows, 1), 136, 136, (rows, 136)))
    options = {"scale_a": scale_a, "scale_b": scale_b, "alpha": 0.7, "bias": bias.half(), "c": c, "beta": 2.0}
    want = 0.7 * (exact(pair[0]) * exact(scale_a)) @ exact(pair[1]) * exact(scale_b)
    full = fp8.matmul(*pair, **options)
    assert relative_error(full, want + exact(bias.half()) + 2 * exact(c)) < 3e-6
    got, amax = fp8.matmul(*pair, **options, out_dtype=dtype, out_scale=4.0, return_amax=True)
    assert_same_values(got, saturated(full.cpu(), dtype, 4))
    assert amax == full.abs().max()
    assert fp8.matmul(*pair, **options, inplace=True) is c and torch.equal(c, full)
    with pytest.raises(ValueError, match="scale_a must have shape"):
        fp8.matmul(*pair, scale_a=bias)
    with pytest.raises(ValueError, match="bias must have shape"):
        fp8.matmul(*pair, bias=bias[:1])


@each_pairing
def test_our_scaled_mm_is_torchs_on_the_cpu(device, pairing):
    arguments = *operands("cpu", 64, 96, 128, pairing), torch.rand(()), torch.rand(()), torch.randn(128)
    got = scaled_mm(*(part.to(device) for part in arguments), out_dtype=torch.float32)
    assert relative_error(got, torch._scaled_mm(*arguments, out_dtype=torch.float32)) < 3e-3
    assert scaled_mm(*(part.to(device) for part in arguments)).dtype == pairing[0]


@each_pairing
def test_torchs_scaled_mm_takes_the_portable_path_once_enabled(gpu, pairing, launches):
    fp8.enable_scaled_mm()
    (a, b), scale = operands(gpu, 64, 1024, 128, pairing), torch.tensor(0.5, device=gpu)
    is_ours = backend(gpu) == "sm80"
    if not is_ours and pairing == (E5M2, E5M2):
        pytest.skip("torch's own kernel lacks this pairing")
    results = [torch.empty(0, dtype=torch.bfloat16, device=gpu)]
    torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16, out=results[0])
    names = launches(lambda: results.append(torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16)))
    assert any("prime_kernels" in name for name in names) == is_ours
    assert all(relative_error(got, exact(a) @ exact(b) / 4) < 4e-3 for got in results)


def test_few_rows_take_the_narrow_gemm(gpu, launches):
    a, b = operands(gpu, 8, 1024, 1024)
    names = launches(lambda: fp8.matmul(a, b))
    assert len(names) == (1 if backend(gpu) == "sm90" else 2) and "narrow_gemm" in names[-1]


def step(x, weight, main):
    a, amax = fp8.cast(x, E5M2, scale=4.0, return_amax=True)
    fp8.matmul(a.mT, a, c=main, inplace=True)
    return fp8.matmul(a, weight, scale_a=amax, out_dtype=torch.half)


def test_compiled_calls_give_eagers_bits(device):
    torch.compiler.reset()
    compiled, weight = torch.compile(step, fullgraph=True, dynamic=True), operands(device)[1]
    for rows in (5, 70):
        x, mains = torch.randn(rows, 160, device=device), torch.ones(2, 160, 160, device=device)
        main = mains[0].clone()
        assert_same_bits(compiled(x, weight, main), step(x, weight, mains[1]))
        assert_same_bits(main, mains[1])


def test_a_graph_sees_new_values(gpu):
    x, weight, mains = torch.randn(9, 160, device=gpu), operands(gpu)[1], torch.zeros(2, 160, 160, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step(x, weight, mains[0])
    for std in (5, 1):
        x.normal_(std=std)
        graph.replay()
        assert_same_bits([got, mains[0]], [step(x, weight, mains[1]), mains[1]])


def test_wrong_arguments_are_refused(device):
    (a, b), ones = operands(device), torch.ones(70, 136, device=device)
    cases = [
        ({"a": a.half()}, TypeError, "a must have dtype torch.float8_e4m3fn or torch.float8_e5m2"),
        ({"a": a.bfloat16(), "b": b.bfloat16()}, TypeError, "b must have dtype torch.float8_e4m3fn or"),
        ({"b": b[None]}, ValueError, "b must have shape [K, N]"),
        ({"b": b[:32]}, ValueError, "b must be [K, N] with K = 160"),
        ({"scale_a": ones.double()}, TypeError, "scale_a must have dtype torch.float32"),
        ({"alpha": ones}, TypeError, "alpha must be a number"),
        ({"out_dtype": "bf16"}, TypeError, "out_dtype must be a torch.dtype"),
        ({"inplace": True}, ValueError, "inplace=True writes the result into c"),
    ]
    assert_refused(fp8.matmul, {"a": a, "b": b}, cases)
    for change, kind, message in [
        ({"b": b[:, :4]}, ValueError, "b must have N a positive multiple of 8"),
        ({"scale_a": ones[0]}, ValueError, r"scale_a must have shape \[70, 1\] or"),
        ({"scale_b": ones[:, :1]}, ValueError, r"scale_b must have shape \[1, 136\] or"),
        ({"out_scale": ones[0]}, ValueError, "out_scale must have one value"),
        ({"bias": ones[0, :8]}, ValueError, r"bias must have shape \[136\]"),
        ({"bias": ones[0].double()}, TypeError, "bias must have dtype"),
        ({"c": ones[1:]}, ValueError, r"c must have shape \[70, 136\]"),
        ({"c": ones[1:], "inplace": True}, ValueError, r"c must have shape \[70, 136\]"),
        ({"out_dtype": torch.int8}, ValueError, "out_dtype must be bfloat16 or"),
    ]:
        with pytest.raises(kind, match=message):
            fp8.matmul(**{"a": a, "b": b} | change)
    with pytest.raises(TypeError, match="x must have dtype"):
        fp8.cast(ones.double(), E4M3)
    with pytest.raises(ValueError, match="a must have K a positive multiple of 32"):
        ops.fp8_matmul(a[:, :16], b[:16], torch.float32)
