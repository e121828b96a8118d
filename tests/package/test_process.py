"""The state of a process: forks, floating-point modes and CUDA contexts. Each test starts its own."""

import textwrap

import pytest
import torch
from support import run_python


def run(script):
    return run_python("-c", "import os, torch, prime_kernels\n" + textwrap.dedent(script)).stdout.strip()


def test_a_fork_beside_threads_with_other_thread_counts():
    script = """
        import signal, threading
        x, stop = torch.randn(8, 64).bfloat16(), threading.Event()
        quantize = torch.ops.prime_rl.quantize_mxfp8_rows
        want = bytes(quantize(x)[0].untyped_storage())

        def work(counts):
            while not stop.is_set():
                for count in counts:
                    torch.set_num_threads(count)
                    quantize(x)

        threads = [threading.Thread(target=work, args=(counts,)) for counts in ((2, 3, 4), (5, 6, 7))]
        [thread.start() for thread in threads]
        failures = 0
        for _ in range(60):
            if (child := os.fork()) == 0:
                signal.alarm(10)
                os._exit(bytes(quantize(x)[0].untyped_storage()) != want)
            failures += os.waitpid(child, 0)[1] != 0
        stop.set()
        print(failures)
    """
    assert run(script) == "0"


def test_torchs_flushing_of_subnormals_changes_no_byte():
    script = """
        x = torch.full((64, 64), 2.0**-130)
        for flush, threads in ((True, 3), (False, 3), (True, 3)):
            torch.set_flush_denormal(flush)
            torch.set_num_threads(threads)
            print(prime_kernels.fp8.cast(x, torch.float32, scale=2.0**100).log2().mean().item())
    """
    assert run(script).split() == ["-30.0"] * 3


def test_asking_under_the_nvml_check_gives_the_same_answers(monkeypatch):
    script = "print([prime_kernels.status(device) for device in (None, 'cuda', 'cuda:99')])"
    want = run(script)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    assert run(script) == want and "nvfp4_moe" in want


@pytest.mark.parametrize("gpu", ["sm80"], indirect=True)
def test_asking_under_the_nvml_check_leaves_cuda_to_a_forked_child(gpu, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    script = """
        print(prime_kernels.is_available("nvfp4_moe"), prime_kernels.backend(), flush=True)
        if os.fork() == 0:
            print(prime_kernels.fp8.cast(torch.ones(8, device="cuda"), torch.half).sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(script).split() == ["True", "sm80", "8.0"]


def test_under_a_green_context_our_kernels_keep_their_order_with_torchs(gpu):
    if not torch.cuda.green_contexts.SUPPORTED:
        pytest.skip("this torch has no green contexts")
    script = """
        x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in ((2048, 512), (4, 512, 512)))
        ids, weights = torch.randint(4, (2048, 2), device="cuda"), torch.rand(2048, 2, device="cuda")

        def results():
            outs = []
            for recipe in prime_kernels.RECIPES:
                for tokens in (4, 2048):
                    # The input is written late, so a kernel on another stream reads zeros.
                    late = torch.zeros_like(x)
                    torch.cuda._sleep(20_000_000)
                    arguments = late.copy_(x)[:tokens], w, w, ids[:tokens], weights[:tokens]
                    outs.append(prime_kernels.moe(*arguments, recipe=recipe, activation="relu2").cpu())
            return outs

        want, context = results(), torch.cuda.green_contexts.GreenContext.create(32, 0)
        context.set_context()
        got = results()
        context.pop_context()
        print(all(map(torch.equal, got, want)))
    """
    assert run(script) == "True"
