"""What the built library holds, read by NVIDIA's own tools."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import prime_kernels
from prime_kernels import _native

ARCHS = sorted({arch for kernel in prime_kernels.KERNELS for arch in _native.built_archs(kernel) or ()})
pytestmark = pytest.mark.skipif(not ARCHS, reason="this build is for the CPU alone")


def cuobjdump(*options):
    path = os.pathsep.join([*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), os.environ["PATH"]])
    command = [shutil.which("cuobjdump", path=path) or "cuobjdump", *options, _native.__file__]
    return subprocess.run(
        command, check=True, capture_output=True, text=True, env=os.environ | {"PATH": path}
    ).stdout


def test_every_built_architecture_has_machine_code():
    held = set(re.findall(r"\.sm_(\d+)[af]?\.cubin", cuobjdump("--list-elf")))
    assert held == {re.sub(r"\D", "", arch) for arch in ARCHS}
    assert ("sm_80.ptx" in cuobjdump("--list-ptx")) == ("8.0" in ARCHS)


def test_no_kernel_uses_local_memory_or_a_stack():
    text = cuobjdump("--dump-resource-usage")
    kernels = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
    assert len(kernels) == text.count("Function ") > 15 * len(ARCHS)
    assert [name for name, stack, local in kernels if (stack, local) != ("0", "0")] == []


@pytest.mark.skipif("9.0a" not in ARCHS, reason="this build leaves Hopper out")
def test_each_hopper_gemm_runs_on_wgmma_and_tma():
    functions = cuobjdump("--dump-sass", "--gpu-architecture", "sm_90a").split("Function : ")
    tuned = [code for code in functions if re.match(r"\S*sm90\S*grouped_gemm", code)]
    assert len(tuned) >= 8
    assert all(name in code for code in tuned for name in ("GMMA", "UTMALDG", "UTMASTG"))


def test_the_library_links_neither_torch_nor_cuda():
    linked = subprocess.run(["ldd", _native.__file__], check=True, capture_output=True, text=True).stdout
    assert "libc.so" in linked and not re.search("libtorch|libc10|libcuda|libpython", linked)
