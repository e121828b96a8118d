"""Lets PEFT's `target_parameters` reach frozen experts. Importing this wraps PEFT's `inject_adapter`."""

import functools
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper as PeftWrapper
from peft.tuners.tuners_utils import BaseTuner, check_adapters_to_merge
from torch import Tensor

from .. import QuantizedExperts
from ._experts import PREFIX, frozen_form, in_our_layout
from ._host import implementation_of
from ._options import experts_modules


def _stand_in(module: Any, frozen: QuantizedExperts) -> torch.nn.Parameter:
    """With the shape that the weight had, and no memory."""
    rows, (experts, n, k) = next(frozen.buffers()), frozen.shape
    shape = (experts, k, n) if module.is_transposed else (experts, n, k)
    return torch.nn.Parameter(rows.new_zeros((), dtype=torch.bfloat16).expand(shape), requires_grad=False)


class ParamWrapper(PeftWrapper):
    """Hands its pair to `moe`, where PEFT's would add a product to the weight. PEFT knows it by its name."""

    def get_param(self) -> Any:
        module: Any = self.get_base_layer()
        weight = getattr(module, self.parameter_name)
        return _stand_in(module, weight) if isinstance(weight, QuantizedExperts) else weight

    def _activate_lora(self, active_adapters: list[str]) -> Any:
        return nullcontext()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        active = [name for name in self.active_adapters if name in self.lora_A]
        if active and not (self.disable_adapters or self.merged):
            a, b = zip(*map(self._pair, active), strict=True)
            pair = torch.cat(a, 1).bfloat16(), torch.cat(b, 2).bfloat16()
            kwargs["prime_lora"] = kwargs.get("prime_lora", {}) | {self.parameter_name: pair}
        return super().forward(x, *args, **kwargs)

    def _pair(self, adapter: str) -> tuple[Tensor, Tensor]:
        a: Any = self.lora_A[adapter].weight
        b: Any = self.lora_B[adapter].weight
        experts = self.num_experts
        return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1) * self.scaling[
            adapter
        ]

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        module: Any = self.get_base_layer()
        name, frozen = self.parameter_name, getattr(module, self.parameter_name)
        change = in_our_layout(module, name, torch.stack([*map(self.get_delta_weight, names)]).sum(0))
        merged = frozen.dequantize() + change
        if safe_merge and not merged.isfinite().all():
            raise ValueError(f"{name} must stay finite, but would not with {', '.join(names)} merged")
        recipe = implementation_of(module.config).removeprefix(PREFIX)
        frozen.load_state_dict(frozen_form(recipe, module, merged).state_dict())
        self.merged_adapters.extend(names)
        error, moved, size = (
            torch.linalg.vector_norm(values, dtype=torch.float32)
            for values in (frozen.dequantize() - merged, change, merged)
        )
        warnings.warn(
            f"Merging quantized {name} again. That adds an error of {error / size:.2g} of its norm, "
            f"where the adapter moved it by {moved / size:.2g}",
            stacklevel=1,
        )

    def unmerge(self) -> None:
        if self.merged:
            raise RuntimeError(
                f"{self.parameter_name} was quantized again by the merge, which cannot be undone"
            )


_inject_adapter = BaseTuner.inject_adapter


@functools.wraps(_inject_adapter)
def _inject_with_stand_ins(tuner: BaseTuner, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """PEFT looks for parameters, and only warns if it finds none."""
    frozen = [
        (module, name, weight)
        for module in experts_modules(model).values()
        for name, weight in module.named_children()
        if isinstance(weight, QuantizedExperts)
    ]
    try:
        for module, name, weight in frozen:
            delattr(module, name)
            setattr(module, name, _stand_in(module, weight))
        _inject_adapter(tuner, model, *args, **kwargs)
    finally:
        for module, name, weight in frozen:
            delattr(module, name)
            setattr(module, name, weight)
        for wrapper in model.modules():
            if type(wrapper) is PeftWrapper and isinstance(wrapper.get_param(), QuantizedExperts):
                wrapper.__class__ = ParamWrapper
    # Earlier versions take a weight's two sides the other way round.
    if any(
        isinstance(wrapper, ParamWrapper) and not hasattr(wrapper, "_did_swap_in_out_features")
        for wrapper in model.modules()
    ):
        raise RuntimeError("LoRA on frozen experts needs a later PEFT: 0.22 is known to work")


BaseTuner.inject_adapter = _inject_with_stand_ins  # type: ignore[assignment, method-assign]
