"""What can be shown of the Blackwell kernels without the chip, beside `make interpret` and test_binary.py."""

import json
import math

import pytest
import torch
from reference import E2M1
from support import HELPERS, TESTS, assert_same_bits, find_in_site_packages, run_python, run_tool

from prime_kernels import backend, get_include

SOURCES = TESTS.parent / "csrc"

# Every tie and code, each with its two neighbours in FP32, under both signs.
QUARTERS = torch.arange(28) / 4
MAGNITUDES = torch.cat([QUARTERS, QUARTERS.nextafter(QUARTERS + 1), QUARTERS.nextafter(QUARTERS * 0)])
VALUES = torch.stack([MAGNITUDES, -MAGNITUDES], -1).flatten()


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    cutlass = find_in_site_packages("cutlass_library/source/include")
    if not cutlass:
        pytest.skip("needs the build requirements, which `make test` installs")
    program = tmp_path_factory.mktemp("host") / "layouts"
    includes = [f"-I{folder}" for folder in (SOURCES, get_include(), cutlass)]
    libraries = f"-L{find_in_site_packages('nvidia/cu13/lib')}"
    source = TESTS / "host" / "blackwell_layouts.cu"
    run_tool(
        "nvcc",
        "-std=c++20",
        "--expt-relaxed-constexpr",
        "-arch=sm_80",
        *includes,
        libraries,
        source,
        "-o",
        program,
    )
    return json.loads(run_tool(program, input=" ".join(value.hex() for value in VALUES.tolist())))


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("layout", ["scale layout", "a", "b", "sums", "a scales", "b scales"])
def test_a_layout_is_cutlasss(printed, kind, layout):
    ours, theirs = zip(*printed[f"{kind} {layout}"], strict=True)
    assert ours == theirs and len(set(ours)) >= 128


def test_the_conversion_instruction_gives_the_recipes_codes(printed):
    """As CUDA emulates it on the host."""
    distances = (VALUES.double().abs()[:, None] - E2M1[:8]).abs()
    nearest = distances == distances.amin(-1, keepdim=True)
    even_first = nearest * (2 - torch.arange(8) % 2)
    want = even_first.argmax(-1) + 8 * VALUES.signbit()
    got = torch.tensor(printed["e2m1"])[:, None] >> 4 * torch.arange(8) & 15
    assert got.flatten().tolist() == want.tolist()


EXACT_CASES = json.loads((TESTS / "gemm" / "exact_cases.json").read_text())


def integers(side, *shape):
    """From -15 to 15, by their place in memory."""
    index = torch.arange(math.prod(shape)).view(shape)
    return ((index * index + 7 * index + 500 * side) % 1009 % 31 - 15).bfloat16()


@pytest.mark.parametrize("case", EXACT_CASES, ids=lambda case: case["product"])
def test_a_gpu_gives_the_bits_that_the_interpreter_gives(device, case):
    """tests/stand_in/hopper_bits.rs runs the same cases, and its exact result has the same checksum."""
    sizes, width, columns = case["sizes"], case["width"], case["columns"]
    a, offsets = integers(0, sum(sizes), width), torch.tensor(sizes).cumsum(0).int()
    groups = a.double().split(sizes)
    if case["product"] == "weight gradient":
        op, b = torch.ops.prime_rl.grouped_bf16_weight_gradient, integers(1, sum(sizes), columns)
        want = torch.stack([rows.T @ own for rows, own in zip(groups, b.double().split(sizes), strict=True)])
    else:
        op, b = torch.ops.prime_rl.grouped_bf16_gemm, integers(1, len(sizes), width, columns)
        b = b.view(-1, columns, width).mT if case["product"] == "forward" else b
        want = torch.cat([rows @ own for rows, own in zip(groups, b.double(), strict=True)])
    # A sum that starts from zero is never a negative zero.
    want = (want + 0).bfloat16()
    codes = want.view(torch.int16).flatten().long() & 0xFFFF
    assert (codes * (torch.arange(codes.numel()) % 251 + 1)).sum() == case["checksum"]
    assert_same_bits(op(a.to(device), b.to(device), offsets.to(device)), want)


FIRST_RUN = """
import json, os, sys, warnings
import torch
sys.path.insert(0, sys.argv[1])
from support import Problem, bits
from prime_kernels import backend

# Torch's backward thread can abort a process that exits right after a step: pytorch/pytorch#38228.
torch.autograd.set_multithreading_enabled(False)
torch.manual_seed(0)
problem, seen = Problem.random("cuda"), {}
graph = torch.cuda.CUDAGraph()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    with torch.cuda.graph(graph):
        captured = problem.forward()
    seen["after capture"] = backend(), len(caught)
    graph.replay()
    eager = problem.step()[0], problem.step()[0]
seen["warnings"] = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
seen["at the end"] = backend()
os.environ["PRIME_KERNELS_BACKEND"] = "sm80"
seen["portable"] = [torch.equal(bits(got), bits(problem.forward())) for got in (captured, *eager)]
print(json.dumps(seen))
"""


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("group", "values differ from sm80's, first in row 133"), ("launch", "it was told to")],
)
def test_a_back_end_that_fails_its_first_run_gives_way_with_one_warning(gpu, monkeypatch, fault, detail):
    name = backend(gpu)
    if name in ("sm80", "sm90") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only an emulator can be told to fail")
    monkeypatch.setenv("PRIME_KERNELS_TWIN_FAULT", fault)
    seen = json.loads(run_python("-c", FIRST_RUN, HELPERS).stdout)
    assert seen["after capture"] == [name, 0] and seen["at the end"] == "sm80"
    assert seen["portable"] == [True] * 3
    (warning,) = seen["warnings"]
    assert all(phrase in warning for phrase in (name, "grouped_nvfp4_gemm", detail, "make report"))
