"""The headers that the wheel ships."""

import torch
from reference import scale_indices
from support import TESTS, find_in_site_packages, run_tool

import prime_kernels


def test_a_separate_cuda_file_builds_against_them(tmp_path):
    source, program, on_gpu = (
        TESTS / "host" / "codecs.cu",
        tmp_path / "codecs",
        torch.cuda.is_available(),
    )
    libraries = f"-L{find_in_site_packages('nvidia/cu13/lib')}"
    run_tool(
        "nvcc",
        f"-arch={'native' if on_gpu else 'sm_80'}",
        f"-I{prime_kernels.get_include()}",
        libraries,
        source,
        "-o",
        program,
    )
    offset, *values = run_tool(program, *["gpu"][:on_gpu]).split()
    assert int(offset) == scale_indices(256, 6)[161, 5]
    assert list(map(float, values)) == ([3, 2.75, 2.5, 2**-7] if on_gpu else [])
