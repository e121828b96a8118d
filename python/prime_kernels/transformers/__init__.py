"""Importing this lets transformers take `experts_implementation="prime_<recipe>"`."""

from functools import partial

from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import RECIPES
from ._experts import PREFIX, experts_forward, freeze_experts

__all__ = ["freeze_experts"]

_NAMES = {PREFIX + recipe: recipe for recipe in RECIPES}
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_check_other_name = PreTrainedModel.get_correct_experts_implementation


def _check_name(model: PreTrainedModel, requested_experts: str | None) -> str:
    """Version 5.6 knows only its own names, and every version lets a model ignore the one it is given."""
    if requested_experts not in _NAMES:
        return _check_other_name(model, requested_experts)
    if (
        any(getattr(model.config, name, None) for name in _EXPERT_COUNTS)
        and not model._can_set_experts_implementation()
    ):
        raise ValueError(
            f"experts_implementation={requested_experts!r} would have no effect: {type(model).__name__} "
            "does not use the experts interface in this version of transformers"
        )
    return requested_experts


PreTrainedModel.get_correct_experts_implementation = _check_name  # type: ignore[assignment,method-assign]
for _name, _recipe in _NAMES.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, partial(experts_forward, _recipe))
