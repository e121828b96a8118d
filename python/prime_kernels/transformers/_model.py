"""Wraps methods of `PreTrainedModel`, so that they neither ignore our settings nor lose expert weights."""

import inspect
from typing import Any

from transformers import PreTrainedModel

from ._adapter_recipe import follow_recorded_recipe, record_recipe
from ._experts import check_can_run
from ._frozen import check_formats, is_frozen, our_modules
from ._host import can_set_implementation, has_own_adapter, implementation_of, set_implementation, wraps
from ._options import (
    NAMES,
    PREFIX,
    experts_modules,
    follow_implementation,
    link_config,
    stored_name,
    with_sub_configs,
)
from ._resume import as_weights
from ._save import recording_recipes, save_frozen

_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


def _no_effect(name: str, model: PreTrainedModel) -> ValueError:
    return ValueError(
        f"experts_implementation={name!r} would have no effect: {type(model).__name__} does not use the "
        "experts interface in this version of transformers. Pass experts_implementation='eager' to load it"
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
    check_formats(model, NAMES[name])


@wraps(PreTrainedModel)
def get_correct_experts_implementation(
    original: Any, model: PreTrainedModel, requested_experts: str | None
) -> str:
    """Accepts our implementations' names, and defaults to the recipe that the config records.

    Transformers 5.6 rejects any name but its built-in ones. In every version, a model that does not use the
    experts interface silently ignores the name, so that case raises here.
    """
    if requested_experts is None and (recipe := stored_name(model.config)):
        if (requested_experts := PREFIX + recipe) not in NAMES:
            raise ValueError(
                f"prime_options must name one of {', '.join(NAMES.values())}, but names {recipe!r}"
            )
        for config in with_sub_configs(model.config):
            set_implementation(config, implementation_of(config) or requested_experts)
    if requested_experts not in NAMES:
        return original(model, requested_experts)
    # Keep these two tests in this order. A config with a different number of experts in each layer raises
    # when it is asked for a single count.
    if not can_set_implementation(model) and any(
        getattr(model.config, name, None) for name in _EXPERT_COUNTS
    ):
        raise _no_effect(requested_experts, model)
    return requested_experts


@wraps(PreTrainedModel)
def post_init(original: Any, model: PreTrainedModel) -> None:
    original(model)
    _check_can_take(model, implementation_of(model.config))
    link_config(model)


@wraps(PreTrainedModel)
def set_experts_implementation(original: Any, model: PreTrainedModel, experts_implementation: Any) -> None:
    """Makes sure that the implementation reaches every experts module, or raises.

    Transformers silently skips a submodel that cannot take the name, and also some submodels that can.
    """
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
    was_ours = bool(our_modules(model))
    original(model, experts_implementation)
    for part in parts:
        link_config(part)
        vars(part).pop("_prime_recipe_is_default", None)
    if not isinstance(experts_implementation, dict):
        for module in experts_modules(model).values():
            if NAMES.keys() & {experts_implementation, implementation_of(module.config)}:
                set_implementation(module.config, experts_implementation)
    # Frozen experts keep their recipe's name under another library's implementation, since they are still
    # saved in its format.
    if not (modules := our_modules(model)):
        if was_ours:
            follow_implementation(model.config, None)
    elif (name := implementation_of(modules[0].config)) in NAMES:
        follow_implementation(model.config, name)


@wraps(PreTrainedModel)
def save_pretrained(original: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """Records the recipe with the model, and writes frozen experts in their packed form."""
    # After `add_adapter` or `load_adapter`, transformers saves only the adapter.
    if has_own_adapter(model):
        original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        if given.get("is_main_process", True):
            record_recipe(model, given["save_directory"])
        return None
    if not (modules := our_modules(model)):
        return original(model, *args, **kwargs)
    check_formats(model)
    with recording_recipes(model, modules[0]):
        if any(map(is_frozen, modules)):
            return save_frozen(original, model, *args, **kwargs)
        if "convention" in kwargs:
            raise ValueError(
                "convention is for frozen experts, but this model's are trainable: call freeze_experts first"
            )
        return original(model, *args, **kwargs)


@wraps(PreTrainedModel)
def load_adapter(original: Any, model: Any, peft_model_id: Any = None, *args: Any, **kwargs: Any) -> Any:
    result = original(model, peft_model_id, *args, **kwargs)
    if peft_model_id is not None:
        hub = kwargs | (kwargs.get("adapter_kwargs") or {})
        follow_recorded_recipe(model, peft_model_id, len(model.peft_config), hub)
    return result


@wraps(PreTrainedModel)
def load_state_dict(
    original: Any, model: Any, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    """Accepts a checkpoint's tensor names as well as the keys of the model's `state_dict`.

    `Trainer` resumes by passing the tensors that `save_pretrained` wrote to this method. The experts' tensors
    often have other names there than in the model, and would be silently skipped.
    """
    return original(
        model, as_weights(model, state_dict, strict) if experts_modules(model) else state_dict, strict, assign
    )
