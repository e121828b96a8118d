"""The optimizer's op."""

from torch import Tensor

from .._library import native_op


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
) -> None:
    pass
