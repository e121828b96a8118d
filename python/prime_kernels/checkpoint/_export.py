"""Gives a model's quantized experts their checkpoint names, and builds the `quantization_config`."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_choice
from ..formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format, QuantizedTensor
from ..formats.parameter import is_even
from . import _fp8
from ._matrices import in_grain, matrix_tensors, split_stacks
from ._mxfp4_layouts import (
    COMPRESSED_TENSORS,
    DEEPSEEK_V4,
    GPT_OSS,
    LAYOUTS,
    Layout,
    layout_for,
    mxfp4_tensors,
)
from ._names import CONVENTIONS, NAMED, NUMBERED
from ._stacked import gpt_oss_tensors

# Each entry holds a format's name in ModelOpt, its name in compressed-tensors, and the extra fields of its
# weight scheme in compressed-tensors. Two formats have no ModelOpt name: under that convention, block FP8 is
# written as `quant_method: fp8`, and MXFP4 in the layout of the model's family. `_fp8_group` builds block
# FP8's scheme. No activation scales are stored, since `moe` scales each token at run time.
_SCHEMES: dict[str, tuple[str, str, dict[str, Any]]] = {
    NVFP4.name: ("W4A16_NVFP4", "nvfp4-pack-quantized", {"strategy": "tensor_group"}),
    MXFP4.name: ("", "mxfp4-pack-quantized", {"strategy": "group", "scale_dtype": "torch.uint8"}),
    MXFP8.name: ("MXFP8", "mxfp8-quantized", {"strategy": "group", "scale_dtype": "torch.uint8"}),
    FP8_BLOCK.name: ("", "float-quantized", {}),
}


class Export:
    """Turns layers of NVFP4, MXFP4, MXFP8 or block FP8 experts into a checkpoint's tensors and config.

    Call `layer` for each quantized layer, and then `quantization_config` once. The caller writes the files.

    Args:
        convention: whose tensor names and config to write: "modelopt" or "compressed-tensors". Under
            "modelopt", block FP8 is written as `quant_method: fp8`, and MXFP4 in the layout that the model's
            family is published in: gpt-oss's, DeepSeek-V4's, or else compressed-tensors'.

    Raises:
        ValueError: `convention` has another value.

    Example:
        >>> export = checkpoint.Export("modelopt")
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4").packed for n in (64, 32)]
        >>> min(export.layer("model.layers.0.mlp.experts.0.w2.weight", *weights))
        'model.layers.0.mlp.experts.0.w1.weight'
        >>> export.quantization_config(["model.layers.0.self_attn.q_proj.weight"])["ignore"]
        ['lm_head', 'model.layers.0.self_attn.*']
    """

    def __init__(self, convention: str = "modelopt") -> None:
        if convention in tuple(LAYOUTS.keys() - CONVENTIONS):
            raise ValueError(
                f"convention must be 'modelopt' or 'compressed-tensors', but got {convention!r}: leave it "
                "out, since the default writes that family's MXFP4 experts in its published layout. Only "
                "save_experts takes a layout's name"
            )
        check_choice("convention", convention, tuple(CONVENTIONS))
        self.convention = convention
        self._formats: dict[str, Format] = {}
        # The scale granularities (`_fp8.GRAINS`) that a block FP8 layer may still use. A config can name only
        # one, so the first such layer decides for all.
        self._grains: tuple[str, ...] = _fp8.grains_of(CONVENTIONS[convention])
        self._has_short_squares = False
        self._mxfp4_layout: Layout | None = None

    @property
    def is_whole_squares(self) -> bool:
        """Whether the layers so far are `quant_method: fp8` with one scale for each full 128 x 128 block.

        It is False if a weight's size is not a multiple of 128, or if rows within a block have different
        scales. Transformers' own FP8 loader misreads such checkpoints.
        """
        return self.convention == "modelopt" and self._grains == ("square",) and not self._has_short_squares

    def convention_for(self, format: Format) -> str:
        """Returns the convention from whose names the `like` of a layer in `format` must be chosen.

        MXFP4 has no layout with one stack for each projection, which only ModelOpt writes.
        """
        return "compressed-tensors" if format is MXFP4 else self.convention

    def check_formats(self, formats: Iterable[Format]) -> None:
        """Checks that one config in this convention can describe layers in all of `formats`.

        Raises:
            ValueError: the convention is "modelopt", and `formats` mixes block FP8 or MXFP4 with another
                format.
        """
        names = {format.standard.name for format in formats}
        if self.convention == "modelopt" and names & {FP8_BLOCK.name, MXFP4.name} and len(names) > 1:
            raise ValueError(
                f"convention must be 'compressed-tensors' for layers in {' and '.join(sorted(names))}, "
                "since ModelOpt's config describes neither block FP8 nor MXFP4"
            )

    def layer(
        self, like: str, gate_up: QuantizedTensor, down: QuantizedTensor, *, model_type: str = ""
    ) -> dict[str, Tensor]:
        """Returns one layer's tensors on the CPU, keyed by their names in the checkpoint.

        Args:
            like: the name to give the first expert's down projection, from which all other names follow. It
                ends with "0.down_proj.weight" or "0.w2.weight". If the "0." is left out, each projection is
                written as one tensor that stacks all the experts, as in Step-3.7.
            gate_up: the packed weights `[E, 2I, K]` with the gate's rows first, or `[E, I, K]` if the experts
                have no gate. Pass the `.packed` of a result of `quantize_experts`, for example.
            down: the packed weights `[E, K, I]`, in the same format.
            model_type: the model's family, as its config names it. It matters only under "modelopt", where it
                selects the layout of MXFP4. For "gpt_oss", it also selects the fused form of NVFP4, the only
                form that vLLM reads for that family. The codes are then `gate_up_proj` `[E, K/2, 2I]`, in
                which gate and up columns alternate, and `down_proj` `[E, I/2, K]`. The form cannot hold a
                global scale for each row, so weights that need one still get the names that `like` gives.

        Raises:
            ValueError: `like` has another ending, the weights are not finite, the convention cannot store
                this layer's scales, or one config could not describe both this layer and the earlier ones.
        """
        if not (found := re.fullmatch(r"(.*?)\.(0\.)?(down_proj|w2)\.weight", like)):
            raise ValueError(f"like must end with down_proj.weight or w2.weight, but got {like!r}")
        prefix, names = found[1], NAMED if found[3] == "down_proj" else NUMBERED
        parts = ["gate", "up", "down"] if gate_up.shape[1] > down.shape[2] else ["up", "down"]
        stacks = split_stacks(gate_up, len(parts) - 1) + split_stacks(down, 1)
        self.check_formats([*self._formats.values(), down.format])
        if down.format is MXFP4:
            layout, by_part = layout_for(self.convention, model_type), dict(zip(parts, stacks, strict=True))
            names = NUMBERED if layout is DEEPSEEK_V4 else names
            tensors = dict(mxfp4_tensors(f"{prefix}.", by_part, layout, names, range(down.shape[0])))
            self._formats[prefix], self._mxfp4_layout = MXFP4, layout
            return tensors
        if down.format is FP8_BLOCK:
            grain, stacks = in_grain(prefix, stacks, self._grains)
            self._grains = (grain,)
            self._has_short_squares |= any(size % _fp8.SIDE for size in down.shape[1:])
        wants_fused_form = (model_type, self.convention, down.format.standard) == (
            "gpt_oss",
            "modelopt",
            NVFP4,
        )
        if wants_fused_form and all(is_even(stack.factors) for stack in stacks):
            tensors = gpt_oss_tensors(f"{prefix}.gate_up_proj", stacks[:-1])
            tensors |= gpt_oss_tensors(f"{prefix}.down_proj", stacks[-1:])
            self._formats[prefix] = down.format
            return tensors
        tensors = {}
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
        """Returns the `quantization_config` entry of `config.json` for the layers that `layer` was given.

        Args:
            others: the names of the checkpoint's unquantized tensors. The config lists their modules as ones
                that a loader must not treat as quantized.

        Raises:
            ValueError: `layer` has not been called.
        """
        if not self._formats:
            raise ValueError("quantization_config describes quantized layers, so call layer first")
        formats = list(dict.fromkeys(self._formats.values()))
        if self._mxfp4_layout is GPT_OSS:
            plain = sorted({"lm_head", *self._innermost(others)})
            return {"quant_method": "mxfp4", "modules_to_not_convert": plain}
        if self._mxfp4_layout is DEEPSEEK_V4:
            # This family's `quant_method` describes its dense layers, and `expert_dtype` its experts.
            return self._fp8_config(_fp8.SIDE, others) | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}
        if self.convention == "modelopt" and FP8_BLOCK in formats:
            return self._fp8_config(_fp8.SIDE if self._grains == ("square",) else 1, others)
        groups = {
            f"group_{index}": _fp8_group(self._grains[0]) if format is FP8_BLOCK else _group(format)
            for index, format in enumerate(formats)
        }
        if self.convention == "modelopt" and self._mxfp4_layout is not COMPRESSED_TENSORS:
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
        # The first pattern of "ignore" matches every module outside the experts. The remaining patterns match
        # the layers whose experts stay in BF16.
        plain = self._outermost(name for name in others if re.search(r"\.experts\..*(weight|_proj)$", name))
        return {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if len(formats) > 1 else groups["group_0"]["format"],
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [r"re:(?!.*\.experts(\.|$)).*", *(_layer_pattern(name.rstrip("*")) for name in plain)],
        }

    def _fp8_config(self, block_rows: int, others: Iterable[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [block_rows, _fp8.SIDE],
            "modules_to_not_convert": sorted({"lm_head", *self._innermost(others)}),
        }

    def _innermost(self, names: Iterable[str]) -> set[str]:
        """Returns the modules that directly hold the tensors `names`, except any with quantized experts.

        A layer's experts count as one module. The names are exact, because vLLM accepts no patterns in
        `modules_to_not_convert`.
        """
        modules = {re.sub(r"(?<=\.experts)\..*", "", name.rpartition(".")[0]) for name in names} - {""}
        # vLLM fuses `q_proj`, `k_proj` and `v_proj`, and needs all three listed. Some of Gemma-4's layers
        # have no `v_proj`.
        modules |= {re.sub(r"\.k_proj$", ".v_proj", module) for module in modules}
        return {
            module
            for module in modules
            if not any(f"{prefix}.".startswith(f"{module}.") for prefix in self._formats)
        }

    def _outermost(self, names: Iterable[str]) -> list[str]:
        """Returns the largest modules that hold the tensors `names` and no quantized experts.

        The results are written as the glob patterns of ModelOpt's "ignore" list.
        """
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
                    # vLLM also matches a name as a substring, so "layers.1" would match "layers.10". A module
                    # whose name ends with a number therefore always gets ".*".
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
    """Returns compressed-tensors' config group for FP8 weights with scales of this granularity.

    The activations get the granularity for which inference engines have a kernel with such weights.
    """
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
    """Returns a compressed-tensors regex that matches everything in the decoder layer of `module`.

    Inference engines rename the modules inside a layer, but keep the layer's number.
    """
    layer = re.search(r"\w+\.\d+\.", module)
    return rf"re:(.*\.)?{re.escape(layer[0] if layer else module)}.*"
