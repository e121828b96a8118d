"""Every private name of vLLM that we use. A test checks that each exists."""

from typing import Any


def is_processed(layer: Any) -> bool:
    return getattr(layer, "_already_called_process_weights_after_loading", False)


def mark_processed(layer: Any) -> None:
    layer._already_called_process_weights_after_loading = True


def scheme_of_experts(config: Any, layer: Any, prefix: str) -> Any:
    """Returns a compressed-tensors config's scheme for a layer's experts, or None if it has none."""
    config._add_fused_moe_to_target_scheme_map()
    return config.get_scheme_dict(layer, f"{prefix}.0.{layer.ckpt_down_proj_name}")
