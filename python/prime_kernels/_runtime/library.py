"""Registers the native functions as ops in `torch.ops.prime_rl`."""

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
# Where existing callers look for the ops of flash_moe.
FLASH_NAMESPACE = "prime_moe"

# Fragments, so that other packages may add their ops to the namespaces. `torch.library.custom_op` would
# double each call's host time.
_LIBRARIES = {name: torch.library.Library(name, "FRAGMENT") for name in (NAMESPACE, FLASH_NAMESPACE)}
_LIBRARY = _LIBRARIES[NAMESPACE]


def native_op(
    *,
    takes_bf16: bool = False,
    quantized: bool = True,
    mutates: tuple[str, ...] = (),
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a fake into the op that runs the native function of the same name, or of `name`.

    The fake's signature is the op's schema, and its body allocates the outputs for tracing. Codes and
    scales are constants to autograd, so a `quantized` op bypasses it. A backward pass through any
    other raises.
    """

    def register(fake: Callable[..., Any]) -> Any:
        fake.__name__ = name or fake.__name__
        op, native = _define(fake, mutates), getattr(_native, fake.__name__)
        # For every device, so that one without a back end is refused by name.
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
    """Registers a function of other ops. If it has an `out`, it writes that and returns it."""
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
    """Turns a function into an op that the compiler does not look into. Without a `fake`, it is its own."""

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
    """Only the backward pass raises, since inference often runs with gradients enabled."""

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
    """So that autograd sees when a tensor that it saved has changed."""
    written = [index for index, argument in enumerate(schema_arguments(op)) if argument.is_write]

    def call(*args: Any) -> None:
        native(*args)
        for index in written:
            torch.autograd.graph.increment_version(args[index])

    return call


def _autocasting(op: Any, key: str) -> Callable[..., Any]:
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
    """One meta tensor among real ones sends a call to the fake, which would return memory never written."""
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
    """This is an op so that a compiled backward pass raises when it runs, and not when it is traced."""
    raise RuntimeError(message)


def without_gradient(name: str, message: str) -> Callable[[Tensor, list[Tensor]], Tensor]:
    """Makes an op that copies a result, and raises `message` if a source's gradient is wanted."""

    def copy(result: Tensor, sources: list[Tensor]) -> Tensor:
        return result.clone()

    copy.__name__ = name
    op = _define(copy)
    _LIBRARY.impl(op, copy, "CompositeExplicitAutograd")
    _refuse_gradients(op, message)
    return op
