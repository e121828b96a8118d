"""Stands in for NCCL in the two collectives by which vLLM's data parallelism shares its tokens."""

import torch
import torch.distributed as dist


def all_gatherv(group, tensors, dim=0, sizes=None):
    ranks = [None] * group.world_size
    dist.all_gather_object(ranks, [tensor.cpu() for tensor in tensors], group.cpu_group)
    assert sizes is None or sizes == [len(parts[0]) for parts in ranks]
    return [torch.cat(parts).to(tensors[0].device) for parts in zip(*ranks, strict=True)]


def reduce_scatterv(group, tensor, dim=0, sizes=None):
    dist.all_reduce(total := tensor.float().cpu(), group=group.cpu_group)
    return total.split(sizes)[group.rank_in_group].to(tensor)


def gather_through_gloo():
    from vllm.distributed import GroupCoordinator

    GroupCoordinator.all_gatherv, GroupCoordinator.reduce_scatterv = all_gatherv, reduce_scatterv
