"""Registers Rust's functions, and some of Python's, as ops in `torch.ops.prime_rl`.

A *fake* is torch's word for a function that gives an op's outputs their shapes and dtypes, without computing
them. The compiler calls it while tracing, and so does a call on meta tensors.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .checks import autocast_input, check_beside
from .torch_private import is_traced, schema_arguments, without_dispatch_key
from .tracing import key_compile_caches

NAMESPACE = "prime_rl"
# Existing callers of flash_moe look for its ops in this second namespace.
FLASH_NAMESPACE = "prime_moe"

# The libraries are fragments, so that other packages can add ops to the same namespaces. We do not use
# `torch.library.custom_op`, which would double the host time of each call.
_LIBRARIES = {name: torch.library.Library(name, "FRAGMENT") for name in (NAMESPACE, FLASH_NAMESPACE)}
_LIBRARY = _LIBRARIES[NAMESPACE]


def native_op(
    *,
    takes_bf16: bool = False,
    quantized: bool = True,
    mutates: tuple[str, ...] = (),
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that replaces a fake by an op, which runs the Rust function of the same name.

    The fake's signature becomes the op's schema.

    Args:
        takes_bf16: whether autocast applies to the op's inputs.
        quantized: if True, the op bypasses autograd and its outputs are constants, as codes and scales should
            be. If False, a backward pass that reaches the op raises.
        mutates: the names of the arguments that the op writes.
        name: the name of the op and of the Rust function, if the fake has another name.
    """

    def register(fake: Callable[..., Any]) -> Any:
        fake.__name__ = name or fake.__name__
        op, native = _define(fake, mutates), getattr(_native, fake.__name__)
        # The op is registered for every device type, so that Rust can refuse an unsupported one with an error
        # that names it.
        _LIBRARY.impl(op, _counting_writes(native, op) if mutates else native, "CompositeExplicitAutograd")
        for key in ("AutocastCPU", "AutocastCUDA") if takes_bf16 else ():
            _LIBRARY.impl(op, _autocasting(op, key), key)
        if quantized:
            _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
        else:
            _refuse_gradients(op, no_gradient_in(fake.__name__))
        torch.library.register_fake(op, _on_one_device(fake), lib=_LIBRARY)
        return op

    return register


def composite_op(function: Callable[..., Any], namespace: str) -> None:
    """Registers as an op a Python function that calls other ops. Autograd and the compiler see those calls.

    If the function has a parameter `out`, the schema says that the op writes that tensor and returns it.
    """
    mutated = {"out"} & set(inspect.signature(function).parameters)
    schema = torch.library.infer_schema(function, op_name=function.__name__, mutates_args=mutated)
    if mutated:
        schema = re.sub(r"(Tensor\(\w+!\))(.*-> )Tensor", r"\1\2\1", schema)
    _LIBRARIES[namespace].define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def call(first: Tensor | list[Tensor], *args: object, **kwargs: object) -> Any:
        if is_traced(first[0] if isinstance(first, list) else first):
            key_compile_caches()
        return function(first, *args, **kwargs)

    _LIBRARIES[namespace].impl(function.__name__, call, "CompositeImplicitAutograd")


def opaque_op(
    fake: Callable[..., Any] | None = None, mutates: tuple[str, ...] = (), tags: tuple[torch.Tag, ...] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that turns a Python function into an op that the compiler does not trace into.

    The op bypasses autograd. If no `fake` is given, the compiler runs the function itself on fake tensors.
    """

    def register(function: Callable[..., Any]) -> Any:
        op = _define(function, mutates, tags)
        _LIBRARY.impl(op, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
        if fake:
            torch.library.register_fake(op, fake, lib=_LIBRARY)
        return op

    return register


def _define(
    function: Callable[..., Any], mutates: tuple[str, ...] = (), tags: tuple[torch.Tag, ...] = ()
) -> Any:
    name = function.__name__
    schema = torch.library.infer_schema(function, op_name=name, mutates_args=mutates)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def no_gradient_in(name: str) -> str:
    return (
        f"{name} has no gradient, but a backward pass reached it: detach its inputs, "
        "or train through grouped_gemm, linear or moe"
    )


def _refuse_gradients(op: Any, message: str) -> None:
    """Makes a backward pass through `op` raise `message`.

    The forward call must still succeed, since inference often runs with gradients enabled.
    """

    def describe(argument: Any) -> Any:
        if isinstance(argument, list):
            return [describe(item) for item in argument]
        return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else None

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = describe(list(inputs))
        outputs = output if isinstance(output, list) else [output]
        ctx.mark_non_differentiable(*(part for part in outputs if part.dtype == torch.float8_e8m0fnu))

    def backward(ctx: Any, gradients: Any) -> tuple[Any, ...]:
        def refuse(described: Any, needed: Any) -> Any:
            if isinstance(described, list):
                return list(map(refuse, described, needed))
            gradient = gradients[0] if isinstance(gradients, list) else gradients
            return _no_gradient(gradient, *described, message) if needed else None

        return tuple(map(refuse, ctx.inputs, ctx.needs_input_grad))

    torch.library.register_autograd(op, backward, setup_context=setup, lib=_LIBRARY)


def _counting_writes(native: Callable[..., None], op: Any) -> Callable[..., None]:
    """Wraps `native` to bump the version counter of each tensor that it writes.

    Autograd relies on that counter to notice that a tensor which it saved has changed.
    """
    written = [index for index, argument in enumerate(schema_arguments(op)) if argument.is_write]

    def call(*args: Any) -> None:
        native(*args)
        for index in written:
            torch.autograd.graph.increment_version(args[index])

    return call


def _autocasting(op: Any, key: str) -> Callable[..., Any]:
    """Returns the autocast kernel of `op`. It casts every argument but the scales, which can be FP32."""
    are_scales = [argument.name.endswith("scales") for argument in schema_arguments(op)]
    without_autocast = without_dispatch_key(key)

    def cast_and_call(*args: object, **kwargs: object) -> Any:
        cast = [
            value if kept else autocast_input(value) for value, kept in zip(args, are_scales, strict=False)
        ]
        with without_autocast():
            return op(*cast, **kwargs)

    return cast_and_call


def _on_one_device(fake: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a fake so that it refuses tensors on different devices.

    A single meta tensor among real ones makes torch call the fake, which would return uninitialized memory.
    """
    names = tuple(inspect.signature(fake).parameters)

    @functools.wraps(fake)
    def checked(*args: object, **kwargs: object) -> Any:
        tensors = [
            (name, part)
            for name, arg in zip(names, args, strict=False)
            for part in (arg if isinstance(arg, list) else [arg])
            if isinstance(part, Tensor)
        ]
        for other in tensors[1:]:
            check_beside(*other, *tensors[0])
        return fake(*args, **kwargs)

    return checked


@opaque_op(fake=lambda gradient, shape, dtype, _: gradient.new_empty(shape, dtype=dtype))
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> Tensor:
    """Raises `message`. As an op, it raises when a compiled backward pass runs, not while that is traced."""
    raise RuntimeError(message)


def without_gradient(name: str, message: str) -> Callable[[Tensor, list[Tensor]], Tensor]:
    """Defines an op `(result, sources)` that copies `result`, and ties the copy to `sources` for autograd.

    A backward pass that needs the gradient of a source raises `message`, instead of silently leaving it out.
    """

    def copy(result: Tensor, sources: list[Tensor]) -> Tensor:
        return result.clone()

    copy.__name__ = name
    op = _define(copy)
    _LIBRARY.impl(op, copy, "CompositeExplicitAutograd")
    _refuse_gradients(op, message)
    return op
