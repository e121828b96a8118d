"""Every private name of torch that the package uses. A test checks that each exists."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled as is_forward_grad_enabled
from torch._compile import _disable_dynamo
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "is_forward_grad_enabled",
    "register_pytree_node",
    "tree_leaves",
    "tree_map_only",
]

# Rust calls these five, as torch's compiled code does. The public ones cost twice as much or more. A torch
# that is built for the CPU alone lacks the last three, and has no GPU tensor to need them.
_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda
exchange_gpu = getattr(torch._C, "_cuda_exchangeDevice", None)
restore_gpu = getattr(torch._C, "_cuda_maybeExchangeDevice", None)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

fused_rms_norm_backward = torch.ops.aten._fused_rms_norm_backward
# Reshapes a tensor that nothing else holds, as `matmul` does its result. Autograd sees no view.
unsafe_view = torch.ops.aten._unsafe_view
# Makes an instance of a tensor subclass that has a shape and no storage.
wrapper_tensor: Any = Tensor._make_wrapper_subclass


def schema_arguments(op: Any) -> list[Any]:
    return op._schema.arguments


def without_dispatch_key(key: str) -> Callable[[], AbstractContextManager[Any]]:
    return partial(
        torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced(tensor: Tensor) -> bool:
    """Whether the tensor only stands for one, as it does when the compiler traces into one of our ops."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def mark_static(tensor: Any) -> Tensor:
    """Does what `mark_static_address` of Dynamo does, so that the compiler's CUDA graphs take no copy."""
    tensor._dynamo_static_input_type = "unguarded"
    return tensor


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that `tensor` is a view of, or `tensor` if it is no view."""
    return tensor if tensor._base is None else tensor._base


def wait_for_collective(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def version_of(tensor: Tensor) -> int:
    """Returns the number of writes in place that autograd has counted. An inference tensor counts none."""
    return 0 if tensor.is_inference() else tensor._version


def local_shard(tensor: Any) -> Tensor:
    """Returns a DTensor's shard, of which `to_local` gives only a view. Other tensors pass through."""
    return getattr(tensor, "_local_tensor", tensor)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's dict of buffers. `named_buffers` takes longer than a rollout's launches."""
    return module._buffers


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` has taken the module's parameters, for the module itself or for one around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    """Whether it is an `FSDPModule`, which takes a second to import."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_records(model: Any) -> dict[tuple[torch.nn.Module, str], tuple[Any, Any]]:
    """Returns FSDP2's group and record for each parameter, by its module and its name."""
    states = [module._get_fsdp_state() for module in model.modules() if is_fsdp_unit(module)]
    # In torch 2.11, a module has at most one group.
    groups = [vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group] for state in states]
    return {
        (record._module_info.module, record._module_info.param_name): (group, record)
        for group in filter(None, chain(*groups))
        for record in group.fsdp_params
    }


def gathered_shape(record: Any) -> torch.Size:
    """Under expert parallelism, this counts the rank's own experts."""
    return record._orig_size


def reshards_to_fewer_ranks(group: Any) -> bool:
    return group._use_post_forward_mesh


def is_gathered(group: Any, record: Any) -> bool:
    """Whether the gathered parameter is in use, is on its way, or holds a gradient."""
    gradient = getattr(getattr(record, "_unsharded_param", None), "grad", None)
    return not group.is_sharded or group._all_gather_result is not None or gradient is not None


def restart_gathering(record: Any) -> None:
    """Has FSDP2 look for the all-gather hooks again, and make new buffers for what they send."""
    vars(record).pop("_unsharded_param", None)
    record.all_gather_outputs = []
    record._init_extensions()


def allowing_side_effects(function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` in compiled code, where a checkpoint would otherwise refuse its side effects."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def never_compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Does what `torch.compiler.disable` does, but imports the compiler only at the first call."""
    return _disable_dynamo(function)


def constant_when_compiled(function: Any) -> Any:
    """Does what `torch.compiler.assume_constant_result` does, without the second that its imports take."""
    function._dynamo_marked_constant = True
    return function
