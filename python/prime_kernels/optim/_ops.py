"""The schemas of the optimizer's ops. docs/optimizer.md describes the arguments of `adamw_step`."""

from torch import Tensor

from .._runtime.library import native_op


@native_op(mutates=("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "codes", "scales", "amaxes"))
def adamw_step(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    codes: list[Tensor],
    scales: list[Tensor],
    amaxes: list[Tensor],
    lr_tensor: Tensor | None,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
    seeds: list[int] | None = None,
) -> None:
    pass


@native_op()
def _check_adamw_step(tensors: list[Tensor], lengths: list[int]) -> None:
    pass


def check_adamw_step(lists: list[list[Tensor]]) -> None:
    """Raises the error that `adamw_step` would raise for its nine lists of tensors, and changes nothing."""
    _check_adamw_step(
        [tensor for tensors in lists for tensor in tensors], [len(tensors) for tensors in lists]
    )
