"""Wraps methods of `PreTrainedModel`, so that none ignores our settings or loses frozen weights."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from .. import RECIPES
from ._experts import PREFIX, check_can_run
from ._freeze import is_frozen
from ._host import can_set_implementation, has_own_adapter, implementation_of, set_implementation
from ._options import experts_modules, link_config
from ._save import save_frozen

NAMES = {PREFIX + recipe: recipe for recipe in RECIPES}
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


def _wraps_method(wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper` in place of the method of its name, which it takes first."""
    original = getattr(PreTrainedModel, wrapper.__name__)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(PreTrainedModel, wrapper.__name__, method)


def _no_effect(name: str, model: PreTrainedModel) -> ValueError:
    return ValueError(
        f"experts_implementation={name!r} would have no effect: {type(model).__name__} "
        "does not use the experts interface in this version of transformers"
    )


def _check_can_take(model: PreTrainedModel, name: Any) -> None:
    if name not in NAMES:
        return
    has_experts = any(type(part).__name__.endswith("Experts") for part in model.modules())
    modules = experts_modules(model)
    if has_experts and not modules:
        raise _no_effect(name, model)
    for module in modules.values():
        check_can_run(module)


@_wraps_method
def get_correct_experts_implementation(
    original: Any, model: PreTrainedModel, requested_experts: str | None
) -> str:
    """Version 5.6 knows only its own names, and every version lets a model ignore the one it is given."""
    if requested_experts not in NAMES:
        return original(model, requested_experts)
    # In this order, since a config that counts its experts by layer raises when asked for one count.
    if not can_set_implementation(model) and any(
        getattr(model.config, name, None) for name in _EXPERT_COUNTS
    ):
        raise _no_effect(requested_experts, model)
    return requested_experts


@_wraps_method
def post_init(original: Any, model: PreTrainedModel) -> None:
    original(model)
    _check_can_take(model, implementation_of(model.config))
    link_config(model)


@_wraps_method
def set_experts_implementation(original: Any, model: PreTrainedModel, experts_implementation: Any) -> None:
    """Transformers passes over a submodel that cannot take the name, and some that can."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if isinstance(experts_implementation, dict):
        configs = {
            key: getattr(model.config, key, None) if key else model.config for key in experts_implementation
        }
        wanted = [
            (part, experts_implementation[key])
            for key, config in configs.items()
            for part in parts
            if part.config is config
        ]
    else:
        wanted = [(model, experts_implementation)]
    for part, name in wanted:
        _check_can_take(part, name)
    original(model, experts_implementation)
    for part in parts:
        link_config(part)
    if not isinstance(experts_implementation, dict):
        for module in experts_modules(model).values():
            if NAMES.keys() & {experts_implementation, implementation_of(module.config)}:
                set_implementation(module.config, experts_implementation)


@_wraps_method
def save_pretrained(original: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    # With an adapter of transformers' own, it saves only that.
    if any(map(is_frozen, experts_modules(model).values())) and not has_own_adapter(model):
        return save_frozen(original, model, *args, **kwargs)
    return original(model, *args, **kwargs)
