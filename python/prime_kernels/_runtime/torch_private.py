"""Holds the package's uses of torch's private names, apart from those of the benchmark.

tests/package/test_imports.py checks that the installed torch has them all.
"""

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

# Rust allocates tensors, switches GPUs and finds the current stream through the next five functions, as
# torch's compiled code does. The public equivalents take at least twice as long. A CPU-only build of torch
# lacks the last three, which are needed only for GPU tensors.
_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda
exchange_gpu = getattr(torch._C, "_cuda_exchangeDevice", None)
restore_gpu = getattr(torch._C, "_cuda_maybeExchangeDevice", None)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

fused_rms_norm_backward = torch.ops.aten._fused_rms_norm_backward
# Reshapes a tensor without autograd recording a view, as `matmul` does for its result. That is safe only if
# nothing else refers to the tensor.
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
    """Whether the tensor is a placeholder with no values, as when the compiler traces into one of our ops."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def mark_static(tensor: Any) -> Tensor:
    """Does what Dynamo's `mark_static_address` does, so that the compiler's CUDA graphs make no copy."""
    tensor._dynamo_static_input_type = "unguarded"
    return tensor


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that `tensor` is a view of, or `tensor` if it is no view."""
    return tensor if tensor._base is None else tensor._base


def wait_for_collective(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def version_of(tensor: Tensor) -> int:
    """Returns autograd's count of in-place writes to the tensor, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def local_shard(tensor: Any) -> Tensor:
    """Returns a DTensor's shard itself, whereas `to_local` gives a view of it. Other tensors pass through."""
    return getattr(tensor, "_local_tensor", tensor)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's dict of buffers. `named_buffers` would take longer than a rollout's launches."""
    return module._buffers


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP2 manages the module, because `fully_shard` was applied to it or to a module around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    """Whether the module is an `FSDPModule`. This avoids importing that class, which takes a second."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_records(model: Any) -> dict[tuple[torch.nn.Module, str], tuple[Any, Any]]:
    """Maps `(module, parameter name)` to FSDP2's `FSDPParamGroup` and `FSDPParam` for that parameter.

    The functions below call those two objects `group` and `record`.
    """
    states = [module._get_fsdp_state() for module in model.modules() if is_fsdp_unit(module)]
    # Torch 2.11 keeps at most one group for a module, and later versions keep a list of groups.
    groups = [vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group] for state in states]
    return {
        (record._module_info.module, record._module_info.param_name): (group, record)
        for group in filter(None, chain(*groups))
        for record in group.fsdp_params
    }


def gathered_shape(record: Any) -> torch.Size:
    """Returns the parameter's unsharded shape. Under expert parallelism, it has only this rank's experts."""
    return record._orig_size


def reshards_to_fewer_ranks(group: Any) -> bool:
    """Whether `reshard_after_forward` is a number, so that FSDP2 reshards over a smaller mesh."""
    return group._use_post_forward_mesh


def is_gathered(group: Any, record: Any) -> bool:
    """Whether the parameter is unsharded now, has an all-gather in flight, or holds an unsharded gradient."""
    gradient = getattr(getattr(record, "_unsharded_param", None), "grad", None)
    return not group.is_sharded or group._all_gather_result is not None or gradient is not None


def restart_gathering(record: Any) -> None:
    """Makes FSDP2 look up the parameter's all-gather hooks again, and allocate new buffers for them."""
    vars(record).pop("_unsharded_param", None)
    record.all_gather_outputs = []
    record._init_extensions()


def allowing_side_effects(function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` under Dynamo, allowing side effects that Dynamo would refuse inside a checkpoint."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def never_compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Does what `torch.compiler.disable` does, but imports the compiler only at the first call."""
    return _disable_dynamo(function)


def constant_when_compiled(function: Any) -> Any:
    """Does what `torch.compiler.assume_constant_result` does, without its imports, which take a second."""
    function._dynamo_marked_constant = True
    return function
