"""Sorts a whole checkpoint's tensors into quantized experts, quantized dense weights and all the rest."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import MXFP4, MXFP8, NVFP4, Format
from . import _fp8
from ._config import check_folder
from ._files import Checkpoint
from ._load import format_of_layer, read_projections
from ._matrices import is_mxfp4, is_mxfp8, read_matrix, scales_name
from ._names import FUSED_WEIGHT, STACKED_WEIGHT, WEIGHT, check_not_smoothed, convention_of

# The names of a quantized weight's scales.
_SCALE = re.compile(r".*[._](?:weight_scale_2|scale_inv|scales?)")
# The scales of a quantized KV cache. A checkpoint with quantized experts has them left out of `plain`, since
# keys and values stay in BF16.
_UNUSED = re.compile(r".*\.[kv]_scale")


class StoredModel(Checkpoint):
    """Reads a whole model's checkpoint, with its tensors sorted by how they are stored.

    Tensors are read on demand. Use it as a context manager, which closes the files on exit.

    Args:
        source: a safetensors file, an index, a folder that holds either, a list of files, or a dict of
            tensors by name.

    Attributes:
        experts: a dict with an entry for each layer of quantized experts. The key is the layer's prefix,
            including the final dot, and the value lists the layer's tensor names after that prefix.
        dense: the names of the other quantized weights, as a BF16 checkpoint would name them. Pass these to
            `read_dense`.
        plain: the names of the remaining tensors, which `read(name)` returns as they are stored. The scales
            of the weights above and of their activations are left out, and so are a KV cache's scales if the
            experts are quantized. A weight that is quantized in a layout that we do not recognize is listed
            here.

    Raises:
        FileNotFoundError: there is nothing at `source`.
        ValueError: a file is broken, or the weights are smoothed (`pre_quant_scale`) or rotated
            (`transform_config`).

    Example:
        >>> weights = [quantize_experts(torch.randn(2, n, 32).bfloat16(), "nvfp4") for n in (64, 32)]
        >>> save_experts("folder", "model.layers.0.mlp.experts", *weights)
        >>> with checkpoint.StoredModel("folder") as stored:
        ...     [stored.read_experts(prefix, "down_proj").shape for prefix in stored.experts]
        [(2, 32, 32)]
    """

    def __init__(self, source: str | os.PathLike[str] | Sequence[str] | Mapping[str, Tensor]) -> None:
        super().__init__(source)
        check_folder(self.folder)
        check_not_smoothed("", self.files)
        layers: dict[str, list[str]] = defaultdict(list)
        for name in self.files:
            if prefix := self._prefix_of(name):
                layers[prefix].append(name.removeprefix(prefix))
        self.experts = {
            prefix: _fp8.name_each_experts_scales(self, prefix, names)
            for prefix, names in layers.items()
            if any(_SCALE.fullmatch(name) or self._is_quantized(prefix + name) for name in names)
        }
        taken = {prefix + name for prefix, names in self.experts.items() for name in names}
        others = [name for name in self.files if name not in taken]
        self.dense = [
            name.removesuffix("_packed")
            for name in others
            if name.endswith((".weight", ".weight_packed"))
            and self._is_quantized(name)
            and self.read(name).ndim == 2
        ]
        quantized = {name.removesuffix("weight") for name in self.dense}
        self.plain = [
            name
            for name in others
            if not (name[: name.rfind(".") + 1] in quantized and re.search(r"\.weight|[._]scale$", name))
            and not (self.experts and _UNUSED.fullmatch(name))
        ]

    def format_of_experts(self, prefix: str) -> Format:
        """Returns the `Format` in which the layer `prefix`, a key of `experts`, is stored.

        FP8 counts as block FP8, unless it has the scales of MXFP8.
        """
        return format_of_layer(self, prefix, self.experts[prefix])

    def read_experts(
        self,
        prefix: str,
        projection: str,
        experts: Sequence[int] | None = None,
        interleaved: bool | None = None,
        format: Format | None = None,
    ) -> Any:
        """Reads one projection of a layer's experts, without changing any value.

        Args:
            prefix: a key of `experts`.
            projection: "gate_up_proj", "up_proj" or "down_proj".
            experts: the numbers of the experts to read, in order. The default is all of them.
            interleaved: whether gate rows and up rows alternate in a stacked `gate_up_proj`, as in
                gpt-oss. By default this is inferred, as in `load_experts`.
            format: the format to return. The default is `format_of_experts(prefix)`. The only other choice is
                NVFP4, for a layer that is stored in MXFP4.

        Returns:
            A `QuantizedTensor` `[E, N, K]` on the CPU, with the gate's rows first.

        Raises:
            ValueError: a tensor is missing, truncated, or of the wrong dtype or shape, or the layer cannot
                be converted exactly to `format` (see `as_nvfp4`), or `interleaved` is None and cannot be
                inferred.
        """
        parts = tuple(projection.split("_")[:-1])
        chosen = None if experts is None else list(experts)
        stack, _ = read_projections(self, prefix, self.experts[prefix], format, parts, chosen, interleaved)
        return stack.packed()

    def dense_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of `read_dense(name)`, without reading the weight's values."""
        *rows, width = (codes := self.read(name if name in self.files else f"{name}_packed")).shape
        return *rows, width if codes.is_floating_point() else 2 * width

    def read_dense(self, name: str) -> Tensor:
        """Returns the weight `name`, an entry of `dense`, dequantized to BF16 `[N, K]`."""
        stem = name.removesuffix("weight")
        if self.dtype(name) != torch.float8_e4m3fn or is_mxfp8(self, stem):
            convention = convention_of([f"{name}_packed"] * (name not in self.files))
            format = MXFP8 if is_mxfp8(self, stem) else MXFP4 if is_mxfp4(self, stem, convention) else NVFP4
            return read_matrix(self, stem, convention, format).packed().dequantize()[0].T
        return self.read_fp8(name)

    def read_fp8(self, name: str) -> Tensor:
        """Returns the FP8 weight `name` dequantized to BF16. It may belong to a dense layer or to experts."""
        is_fused = not name.endswith(".weight")
        scales = f"{name}_scale_inv" if is_fused else scales_name(self, name.removesuffix("weight"))
        codes = self.read_bytes(name, (torch.float8_e4m3fn,)).view(torch.float8_e4m3fn)
        return _fp8.dequantized(scales, codes, self.read(scales))

    def _is_quantized(self, name: str) -> bool:
        return self.dtype(name) in (torch.uint8, torch.int8, torch.float8_e4m3fn)

    def _prefix_of(self, name: str) -> str | None:
        """Returns the layer's prefix if `name` is a weight or a scale of experts, and None otherwise."""
        if found := re.fullmatch(r"((?:.*\.)?experts\.)(.*)", name):
            # Static activation scales count as part of their layer, so that they stay out of `plain`.
            rest = re.sub(r"(input(_global)?|activation)_scale$", "weight_scale", found[2])
            if WEIGHT.fullmatch(rest) or FUSED_WEIGHT.fullmatch(rest):
                return found[1]
        # Step-3.7's names do not say "experts". Only the third axis tells its stacks from dense weights.
        if found := re.fullmatch(r"(.*\.)(\w+_proj\.)(.*)", name):
            is_known = STACKED_WEIGHT.fullmatch(found[2] + found[3]) or _SCALE.fullmatch(name)
            if is_known and (weight := f"{found[1]}{found[2]}weight") in self.files:
                return found[1] if self.read(weight).ndim == 3 else None
        return None
