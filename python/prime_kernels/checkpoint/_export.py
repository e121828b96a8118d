"""Names a whole model's quantized experts, and describes them in a `quantization_config`."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_choice
from ..formats import FP8_BLOCK, MXFP8, NVFP4, Format, QuantizedTensor
from . import _fp8
from ._matrices import in_grain, matrix_tensors, split_stacks
from ._names import CONVENTIONS, NAMED, NUMBERED

# For each format: its name in ModelOpt, its name in compressed-tensors, and the rest of the latter's scheme.
# Activations have no scales to store, since `moe` scales each token as it comes.
_SCHEMES: dict[str, tuple[str, str, dict[str, Any]]] = {
    NVFP4.name: ("W4A16_NVFP4", "nvfp4-pack-quantized", {"strategy": "tensor_group"}),
    MXFP8.name: ("MXFP8", "mxfp8-quantized", {"strategy": "group", "scale_dtype": "torch.uint8"}),
    FP8_BLOCK.name: ("", "float-quantized", {}),
}


class Export:
    """Turns layers of NVFP4, MXFP8 or block FP8 experts into a checkpoint's tensors, and then describes them.

    Args:
        convention: "modelopt" or "compressed-tensors". Under the first, block FP8 is `quant_method: fp8`.

    Raises:
        ValueError: the convention is neither.

    Example:
        >>> export = checkpoint.Export("modelopt")
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4").packed for n in (64, 32)]
        >>> min(export.layer("model.layers.0.mlp.experts.0.w2.weight", *weights))
        'model.layers.0.mlp.experts.0.w1.weight'
        >>> export.quantization_config(["model.layers.0.self_attn.q_proj.weight"])["ignore"]
        ['lm_head', 'model.layers.0.self_attn.*']
    """

    def __init__(self, convention: str = "modelopt") -> None:
        check_choice("convention", convention, tuple(CONVENTIONS))
        self.convention = convention
        self._formats: dict[str, Format] = {}
        # What shares a scale in block FP8. A config has one answer, which the first layer gives.
        self._grains: tuple[str, ...] = _fp8.grains_of(CONVENTIONS[convention])
        self._has_short_squares = False

    @property
    def is_whole_squares(self) -> bool:
        """Whether the layers so far are `quant_method: fp8`, with no block but whole ones of 128 x 128."""
        return self.convention == "modelopt" and self._grains == ("square",) and not self._has_short_squares

    def check_formats(self, formats: Iterable[Format]) -> None:
        """Raises `ValueError` if the convention cannot describe layers in all of these formats."""
        names = {format.standard.name for format in formats}
        if self.convention == "modelopt" and FP8_BLOCK.name in names and len(names) > 1:
            raise ValueError(
                f"convention must be 'compressed-tensors' for layers in {' and '.join(sorted(names))}, "
                "since quant_method fp8 describes no other format"
            )

    def layer(self, like: str, gate_up: QuantizedTensor, down: QuantizedTensor) -> dict[str, Tensor]:
        """Returns a layer's tensors by name, on the CPU.

        Args:
            like: the name of the first expert's last projection, which ends with "0.down_proj.weight" or
                "0.w2.weight". With no "0.", each projection is one stack of all the experts, as in Step-3.7.
            gate_up, down: the weights. `gate_up` has the gate's rows first, or no gate.

        Raises:
            ValueError: `like` has another ending, a weight is not finite, or no config could describe the
                layer beside the earlier ones.
        """
        if not (found := re.fullmatch(r"(.*?)\.(0\.)?(down_proj|w2)\.weight", like)):
            raise ValueError(f"like must end with down_proj.weight or w2.weight, but got {like!r}")
        prefix, names = found[1], NAMED if found[3] == "down_proj" else NUMBERED
        parts = ["gate", "up", "down"] if gate_up.shape[1] > down.shape[2] else ["up", "down"]
        stacks = split_stacks(gate_up, len(parts) - 1) + split_stacks(down, 1)
        self.check_formats([*self._formats.values(), down.format])
        if down.format is FP8_BLOCK:
            grain, stacks = in_grain(prefix, stacks, self._grains)
            self._grains = (grain,)
            self._has_short_squares |= any(size % _fp8.SIDE for size in down.shape[1:])
        tensors: dict[str, Tensor] = {}
        for part, stack in zip(parts, stacks, strict=True):
            stems = [f"{prefix}.{expert}.{names[part]}." for expert in range(down.shape[0])]
            each = dict(matrix_tensors(stems, stack, CONVENTIONS[self.convention], {}))
            if not found[2]:
                endings = [name.removeprefix(stems[0]) for name in each if name.startswith(stems[0])]
                each = {
                    f"{prefix}.{names[part]}.{ending}": torch.stack([each[stem + ending] for stem in stems])
                    for ending in endings
                }
            tensors |= each
        self._formats[prefix] = down.format
        return tensors

    def quantization_config(self, others: Iterable[str]) -> dict[str, Any]:
        """Returns the entry of `config.json` for the layers so far, given the names of the other tensors."""
        formats = list(dict.fromkeys(self._formats.values()))
        if self.convention == "modelopt" and FP8_BLOCK in formats:
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [_fp8.SIDE if self._grains == ("square",) else 1, _fp8.SIDE],
                "modules_to_not_convert": sorted({"lm_head", *self._innermost(others)}),
            }
        groups = {
            f"group_{index}": _fp8_group(self._grains[0]) if format is FP8_BLOCK else _group(format)
            for index, format in enumerate(formats)
        }
        if self.convention == "modelopt":
            algorithms = {prefix: _SCHEMES[format.name][0] for prefix, format in self._formats.items()}
            config: dict[str, Any] = {"quant_method": "modelopt", "producer": {"name": "prime-kernels"}}
            if len(formats) > 1:
                layers = {prefix: {"quant_algo": algorithm} for prefix, algorithm in algorithms.items()}
                config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
            else:
                config |= {"quant_algo": min(algorithms.values()), "group_size": formats[0].block[1]}
                config |= {"config_groups": groups}
            return config | {"ignore": sorted({"lm_head", *self._outermost(others)})}
        for group, format in zip(groups.values(), formats, strict=True):
            group["format"] = _SCHEMES[format.name][1]
            if len(formats) > 1:
                prefixes = [prefix for prefix, other in self._formats.items() if other is format]
                group["targets"] = [_layer_pattern(prefix + ".") for prefix in prefixes]
        plain = self._outermost(name for name in others if re.search(r"\.experts\..*(weight|_proj)$", name))
        return {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if len(formats) > 1 else groups["group_0"]["format"],
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [r"re:(?!.*\.experts(\.|$)).*", *(_layer_pattern(name.rstrip("*")) for name in plain)],
        }

    def _innermost(self, names: Iterable[str]) -> set[str]:
        """Returns the modules that hold these tensors and no quantized ones. vLLM takes no pattern here."""
        modules = {re.sub(r"(?<=\.experts)\..*", "", name.rpartition(".")[0]) for name in names} - {""}
        # vLLM wants all three of the projections that it fuses, and some of Gemma-4's layers have no third.
        modules |= {re.sub(r"\.k_proj$", ".v_proj", module) for module in modules}
        return {
            module
            for module in modules
            if not any(f"{prefix}.".startswith(f"{module}.") for prefix in self._formats)
        }

    def _outermost(self, names: Iterable[str]) -> list[str]:
        """Returns the largest modules that hold these tensors and no quantized ones, as ModelOpt's globs."""
        above = {
            ".".join(prefix.split(".")[:end])
            for prefix in self._formats
            for end in range(1, prefix.count(".") + 2)
        }
        found = set()
        for name in names:
            modules = name.split(".")[:-1]
            for end in range(1, len(modules) + 1):
                if (module := ".".join(modules[:end])) not in above:
                    # vLLM also looks for a name inside a longer one, so "layers.1" would take in "layers.10".
                    found.add(
                        module if end == len(modules) and not modules[-1].isdecimal() else f"{module}.*"
                    )
                    break
        return sorted(found)


def _group(format: Format) -> dict[str, Any]:
    weights = {"num_bits": 8 // format.packing, "type": "float", "group_size": format.block[1]}
    weights |= {"symmetric": True, "dynamic": False} | _SCHEMES[format.name][2]
    return {"targets": ["Linear"], "weights": weights}


def _fp8_group(grain: str) -> dict[str, Any]:
    """Each scheme pairs the weights with the activations that engines have a kernel for."""
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    weights: dict[str, Any] = {"strategy": "block", "block_structure": [_fp8.SIDE, _fp8.SIDE]}
    rows: dict[str, Any] = {"strategy": "group", "group_size": _fp8.SIDE}
    if grain == "channel":
        weights, rows = {"strategy": "channel"}, {"strategy": "token"}
    return {
        "targets": ["Linear"],
        "weights": common | weights | {"dynamic": False},
        "input_activations": common | rows | {"dynamic": True},
    }


def _layer_pattern(module: str) -> str:
    """Engines name a layer's parts in their own ways, but keep its number."""
    layer = re.search(r"\w+\.\d+\.", module)
    return rf"re:(.*\.)?{re.escape(layer[0] if layer else module)}.*"
