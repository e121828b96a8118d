"""What the built library holds, read by NVIDIA's own tools."""

import functools
import re
from collections import Counter, defaultdict

import pytest
from support import run_tool

import prime_kernels
from prime_kernels import _native

ARCHS = sorted({arch for kernel in prime_kernels.KERNELS for arch in _native.built_archs(kernel) or ()})
pytestmark = pytest.mark.skipif(not ARCHS, reason="this build is for the CPU alone")
each_arch = pytest.mark.parametrize("arch", ARCHS)

# What one thread block may have, on the smallest chip that the target serves.
SHARED_BYTES = {"8.0": 101376, "9.0a": 232448, "10.0f": 232448, "11.0a": 232448, "12.0f": 101376}
# Patterns of mangled names, each with the number of kernels and the instructions that every one holds.
CUTLASS = r"sm100\d+GroupedGemmIL8PkFormat"
PORTABLE = {
    r"sm80.*grouped_gemm": (8, ["HMMA.16816.F32.BF16"]),
    r"slim_gemm": (1, ["HMMA.16816.F32.BF16"]),
    r"thin_gemm": (2, ["HMMA.16816.F32.BF16"]),
    r"narrow_gemm.*Portable": (15, ["HMMA.16816.F32.BF16", "LDGSTS"]),
}
CONVERTING = {
    r"nvfp4.*quantize_(activations|weights)": (19, ["F2FP.SATFINITE.E2M1.F32"]),
    r"5mxfp4.*\dquantize_weights": (1, ["F2FP.SATFINITE.E2M1.F32"]),
}
TILES = {
    CUTLASS + "0ELi64E": (1, ["UTCHMMA ", "UTMALDG", "UTMASTG"]),
    CUTLASS + "0ELi(128|256)E": (4, ["UTCHMMA.2CTA", "UTMALDG", "UTMASTG"]),
    CUTLASS + "1ELi64E": (1, ["UTCOMMA.4X", "UTMALDG", "UTMASTG"]),
    CUTLASS + "1ELi(128|256)E": (2, ["UTCOMMA.2CTA.4X", "UTMALDG", "UTMASTG"]),
    CUTLASS + "[27]ELi64E": (2, ["UTCQMMA ", "UTCCP", "UTMALDG", "UTMASTG"]),
    CUTLASS + "[27]ELi(128|256)E": (3, ["UTCQMMA.2CTA", "UTCCP", "UTMALDG", "UTMASTG"]),
}
EXPECTED = {
    "8.0": PORTABLE,
    "9.0a": PORTABLE
    | {
        r"sm90.*Activate": (4, ["LDGSTS", "MUFU.EX2"]),
        r"sm90.*Pointwise": (4, ["UTMASTG", "MUFU.EX2"]),
        r"sm90.*5StoreE": (11, ["UTMASTG"]),
        r"narrow_gemm.*Hopper": (30, ["MMA.", "UTMALDG"]),
        # With a table of four-bit codes, the tile of 16 by 64 takes only mma.sync.
        r"narrow_gemm.*FourBitDecoder.*ShapeILi16E.*Li4ELi2E": (3, ["HMMA.16816.F32.BF16"]),
        r"narrow_gemm(?!.*FourBitDecoder.*ShapeILi16E.*Li4ELi2E).*(Bf16|Byte|FourBit)Decoder.*Hopper": (
            34,
            ["HGMMA"],
        ),
        r"narrow_gemm.*FourBitDecoder.*ScalesELb1E": (15, ["IDP.4A"]),
        r"narrow_gemm.*7FourBitI": (6, ["QGMMA", "UTMALDG", "IDP.4A"]),
        r"sm90.*grouped_gemm.*7FourBitI": (8, ["QGMMA", "UTMALDG", "IDP.4A"]),
        r"narrow_gemm.*\d+Fp8I": (12, ["QGMMA", "UTMALDG"]),
        r"sm90.*grouped_gemm(?!.*sm120)": (14, ["GMMA", "UTMALDG"]),
    },
    "10.0f": PORTABLE | CONVERTING | TILES,
    "11.0a": PORTABLE | CONVERTING | TILES,
    "12.0f": PORTABLE
    | CONVERTING
    | {
        r"sm120.*4Bf16I": (6, ["HMMA.16816.F32.BF16", "UTMALDG"]),
        r"sm120.*NativeEL8PkFormat1": (3, ["OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", "UTMALDG"]),
        r"sm120.*NativeEL8PkFormat2": (5, ["QMMA.SF.16832.F32.E4M3.E4M3.E8", "UTMALDG"]),
        r"sm120.*NativeEL8PkFormat7": (3, ["QMMA.SF.16832.F32.E2M1.E4M3.E8", "UTMALDG"]),
    },
}


def cuobjdump(*options):
    return run_tool("cuobjdump", *options, _native.__file__)


def digits(arch):
    return re.sub(r"\D", "", arch)


def of_arch(arch, option):
    return cuobjdump(option, "--gpu-architecture", f"sm_{arch.replace('.', '')}")


@functools.cache
def machine_code(arch):
    return dict(code.split("\n", 1) for code in of_arch(arch, "--dump-sass").split("Function : ")[1:])


def resources(arch):
    """Each kernel's stack, static shared memory and local memory. Emulators do not ship, and are left out."""
    text = of_arch(arch, "--dump-resource-usage")
    kernels = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", text)
    assert len(kernels) == text.count("Function ") > 30
    return {name: tuple(map(int, sizes)) for name, *sizes in kernels if "emulate" not in name}


def test_every_built_architecture_has_machine_code():
    assert set(re.findall(r"\.sm_(\d+)[af]?\.cubin", cuobjdump("--list-elf"))) == set(map(digits, ARCHS))
    assert ("sm_80.ptx" in cuobjdump("--list-ptx")) == ("8.0" in ARCHS)


def test_no_two_sources_share_a_kernel():
    """The linker would keep the launcher of one, whose code may be for another GPU."""
    cubins = cuobjdump("--dump-resource-usage").split("Fatbin elf code")
    sources = {frozenset(re.findall(r"Function (_Z\S+):", cubin)) for cubin in cubins}
    counts = Counter(name for source in sources for name in source)
    assert len(sources) > 10 and [name for name, count in counts.items() if count > 1] == []


@each_arch
def test_each_kernel_holds_its_instructions(arch):
    for pattern, (count, instructions) in EXPECTED[arch].items():
        matching = [code for name, code in machine_code(arch).items() if re.search(pattern, name)]
        assert len(matching) >= count, pattern
        assert [name for name in instructions if not all(name in code for code in matching)] == [], pattern


@each_arch
def test_no_kernel_is_a_stub(arch):
    """Code for the wrong target compiles quietly to nothing, or to a message and a trap."""
    stubs = [
        name
        for name, code in machine_code(arch).items()
        if not re.search(r"\b(STG?|UTMASTG|REDG?|ATOMG?)\b", code)
    ]
    assert len(machine_code(arch)) > 30 and stubs == []


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch in ("10.0f", "11.0a")])
def test_cutlasss_kernels_hold_no_debug_checks(arch):
    """Their PTX has no trap. ptxas adds three of its own."""
    traps = [code.count("BPT.TRAP") for name, code in machine_code(arch).items() if re.search(CUTLASS, name)]
    assert len(traps) >= 13 and max(traps) <= 3


@each_arch
def test_no_kernel_uses_local_memory_or_a_stack(arch):
    assert [name for name, (stack, _, local) in resources(arch).items() if stack or local] == []


@each_arch
def test_each_kernel_fits_the_chips_shared_memory(arch):
    def family(name):
        if "narrow_gemm" in name:
            return "portable" if "Portable" in name else "hopper"
        if "slim_gemm" in name:
            return "slim"
        if "sm120" in name:
            return "sm120"
        return match[0] if (match := re.search(r"gemm\dsm(80|90|100)", name)) else None

    dynamic = defaultdict(list)
    for name, size in re.findall(
        r"prepare_kernel(\S+?)Li([1-9]\d*)EEE9cudaError", run_tool("nm", _native.__file__)
    ):
        dynamic[family(name)].append(int(size))
    assert None not in dynamic and min(dynamic["gemm4sm80"]) > 32 * 1024
    for name, (_, static, _) in resources(arch).items():
        is_gemm = family(name) and "write_arguments" not in name
        # From Hopper on, the figure includes the 1 KiB that the driver keeps besides.
        static_bytes = max(static - 1024 * (arch != "8.0"), 0)
        assert static_bytes + (max(dynamic[family(name)]) if is_gemm else 0) <= SHARED_BYTES[arch], name


def before_the_wait(code):
    """Returns the opcodes that a thread can reach, along any branches, before its PDL wait."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+)([^;]*);", code)
    instructions = {int(address, 16): rest for address, *rest in lines}
    reached, pending = set(), [0]
    while pending:
        if (address := pending.pop()) in reached:
            continue
        reached.add(address)
        predicate, opcode, operands = instructions[address]
        name = opcode.partition(".")[0]
        assert name not in ("BRX", "JMX"), "the targets of a jump table are not known"
        if name in ("BRA", "CALL"):
            pending.append(int(operands.split()[-1], 16))
        is_conditional = predicate or (name == "BRA" and "," in operands)
        if is_conditional or name not in ("BRA", "EXIT", "RET", "ACQBULK"):
            pending.append(address + 16)
    return {instructions[address][1] for address in reached}


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "8.0"])
def test_a_kernel_that_starts_early_reads_only_settled_memory_before_it_waits(arch):
    """A compiler may move a read that it takes for constant."""
    names = "(narrow|slim)_gemm|(round|combine|epilogue)_rows|place_slots|decode_act|reduce_partials"
    names += "|cast_(?!copies)|rmsnorm"
    early = {name: code for name, code in machine_code(arch).items() if re.search(names, name)}
    assert len(early) >= 20
    for name, code in early.items():
        if "combine_rows" in name:
            # A flag picks one of two waits, and only the routing is read between them, from L2.
            before, *between, _ = code.split("ACQBULK")
            assert not re.search(r"\b(LDG|LDGSTS|STG|UTMALDG|LD|ST)\b", before), name
            assert not re.search(r"LDG\S*\.(128|CONSTANT)|STG", "".join(between)), name
            continue
        opcodes = before_the_wait(code)
        accesses = {op for op in opcodes if re.match(r"(LDG|LDGSTS|STG|UTMALDG|LD|ST|ATOMG?|REDG?)\b", op)}
        # Hopper's narrow GEMM reads the offsets from L2, and the weights by TMA.
        if re.search("narrow_gemm.*(Hopper|Fp8I|FourBitI)", name) and "Portable" not in name:
            accesses = {op for op in accesses if not re.match(r"LDG\S*\.STRONG\.GPU|UTMALDG", op)}
        assert "ACQBULK" in opcodes and not accesses, (name, accesses)


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch in ("9.0a", "12.0f")])
def test_no_stage_is_freed_while_it_is_being_read(arch):
    """An arrival can overtake a read of shared memory, and so can the TMA copy that it lets start."""
    for name, code in machine_code(arch).items():
        if "UTMALDG" not in code:
            continue
        # FP8's wide reads are of the rows' factors, which TMA never writes.
        reads = r"\bLDSM\b|\bLDS " if re.search(r"3Fp8[EI]", name) else r"\bLDSM?\b"
        # What this one reads after a stage's last multiply is of the next stage.
        reads_ahead = "Nvfp4Gradient" in name or "OverlappedGradient" in name
        unread, unread_at_multiply, multiplying = set(), set(), False
        for text, control in re.findall(r"\*/\s+([^;*]+);\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/", code):
            # An instruction names the counter that its result releases, and the counters that it waits for.
            counter, waits = int(control, 16) >> 46 & 7, int(control, 16) >> 52 & 63
            unread = {pending for pending in unread if not waits >> pending & 1}
            if re.search(reads, text) and counter != 7:
                unread.add(counter)
            # Not HFMA2.MMA, which is no product of matrices.
            is_multiply = bool(re.search(r"\wMMA\.", text))
            unread_at_multiply = set(unread) if is_multiply else unread_at_multiply & unread
            multiplying |= is_multiply
            if "SYNCS.ARRIVE" in text and multiplying:
                assert not (unread_at_multiply if reads_ahead else unread), name
                multiplying = False


def test_the_library_links_neither_torch_nor_cuda():
    linked = run_tool("ldd", _native.__file__)
    assert "libc.so" in linked and not re.search("libtorch|libc10|libcuda|libpython", linked)
