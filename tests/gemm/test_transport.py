"""The all-to-alls, between real processes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import round_to_mxfp8
from support import assert_same_bits, join

from prime_kernels.mxfp8_moe import all_to_all_combine, all_to_all_dispatch

WIDTH = 96
# Entry [s][r] is how many rows rank s sends to rank r.
TRAFFIC = {
    "ragged": [[3, 40, 1], [7, 0, 33], [2, 5, 9]],
    "rank 1 sends nothing, and rank 2 receives nothing": [[4, 6, 0], [0, 0, 0], [5, 1, 0]],
    "no rows at all": [[0] * 3] * 3,
}


def rounded(rows):
    return round_to_mxfp8(rows, 1).to(rows.dtype)


def check_exchange(traffic, dtype, device, wrap=lambda function: function):
    """Every rank draws every rank's rows, and so knows what it must receive."""
    torch.manual_seed(0)
    rank = dist.get_rank()
    rows, gradients = (
        [[torch.randn(n, WIDTH).to(dtype) for n in sent] for sent in traffic] for _ in range(2)
    )
    received = [sent[rank] for sent in traffic]
    want, want_gradient = torch.cat([sent[rank] for sent in rows]), torch.cat(gradients[rank])
    for function, wanted in (
        (all_to_all_dispatch, (rounded(want), want_gradient)),
        (all_to_all_combine, (want, rounded(want_gradient))),
    ):
        x = torch.cat(rows[rank]).to(device).requires_grad_()
        out = wrap(function)(x, received, traffic[rank], dist.group.WORLD)
        out.backward(torch.cat([sent[rank] for sent in gradients]).to(device))
        assert out.dtype == dtype
        assert_same_bits((out, x.grad), wanted)


def run_rank(rank, folder):
    join("gloo", folder, rank, 3)
    for traffic in TRAFFIC.values():
        for dtype in (torch.bfloat16, torch.float32):
            check_exchange(traffic, dtype, "cpu")
    dist.destroy_process_group()


def test_three_processes_over_gloo(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=3)


def test_one_rank_eager_and_compiled(device, one_rank):
    """Over NCCL on a GPU."""
    for rows in (0, 70):
        check_exchange([[rows]], torch.bfloat16, device)
    check_exchange([[70]], torch.bfloat16, device, lambda function: torch.compile(function, fullgraph=True))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_codes_and_scales_share_one_collective(one_rank):
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        all_to_all_dispatch(torch.ones(5, WIDTH), [5], [5], None)
    assert [call.args[1].nbytes for call in collective.call_args_list] == [5 * (WIDTH + WIDTH // 32)]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("function", [all_to_all_dispatch, all_to_all_combine])
def test_wrong_arguments_raise_before_any_collective(one_rank, function):
    x = torch.ones(5, WIDTH)
    for arguments, kind, message in [
        ((x, [4], [4]), ValueError, r"input_splits must add up to the 5 rows of x, but got \[4\]"),
        ((x, [6], [5]), ValueError, r"output_splits\[0\] must be the 5 rows"),
        ((x, [5, 0], [5]), ValueError, "output_splits must hold a row count for each of the 1 ranks"),
        ((x, [-5], [5]), ValueError, "output_splits must hold a row count"),
        ((x, [5], torch.tensor([5])), TypeError, "input_splits must be a list of ints"),
        ((x[:, :40], [5], [5]), ValueError, "x must have K a multiple of 32"),
        ((x[0], [5], [5]), ValueError, r"x must have shape \[M, K\]"),
        ((x.int(), [5], [5]), TypeError, "x must have dtype"),
    ]:
        with mock.patch.object(dist, "all_to_all_single") as collective, pytest.raises(kind, match=message):
            function(*arguments, None)
        collective.assert_not_called()
