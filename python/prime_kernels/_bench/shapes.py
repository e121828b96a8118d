"""The models' shapes and the routing that the benchmark measures, and the input tensors made from them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from ..nvfp4_moe import TOKEN_GROUP_ALIGNMENT

# For each routing, the standard deviation of the logarithm of the experts' popularity.
ROUTINGS = {"lognormal": 0.5, "uniform": 0.0, "skewed": 3.0}


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    hidden: int
    intermediate: int
    tokens: int
    top_k: int = 8
    routing: str = "lognormal"


MODELS = (
    Model("qwen3", 128, 2048, 768, 16384),
    Model("dsv3_ep8", 32, 7168, 2048, 8192),
    Model("glm45_air", 128, 4096, 1408, 8192),
)
# These models are measured only when `--model` names them.
OTHER_MODELS = (
    Model("gpt_oss", 32, 2880, 2880, 8192, 4),
    Model("mixtral", 8, 4096, 14336, 8192, 2),
    Model("granite", 32, 1024, 512, 16384),
    Model("many_small", 512, 2048, 512, 16384, 10),
)
DENSE_MODEL = Model("dense", 1, 8192, 8192, 8192, 1)
CPU_MODEL = Model("qwen3_16_experts", 16, 2048, 768, 512)


@lru_cache(1)
def route(model: Model) -> Tensor:
    """Returns expert ids `[tokens, top_k]`, drawn with a fixed seed from a log-normal popularity."""
    generator = torch.Generator().manual_seed(0)
    popularity = (ROUTINGS[model.routing] * torch.randn(model.experts, generator=generator)).exp()
    return torch.multinomial(popularity.expand(model.tokens, -1), model.top_k, generator=generator)


def active_experts(model: Model) -> int:
    return len(route(model).unique())


@dataclass(frozen=True)
class Projection:
    """The case of one of a layer's two grouped GEMMs. Its Gaussian operands are made on first use."""

    model: Model
    name: str
    device: torch.device
    alignment: int = TOKEN_GROUP_ALIGNMENT

    @property
    def k(self) -> int:
        return self.model.hidden if self.name == "up" else self.model.intermediate

    @property
    def columns(self) -> int:
        return 2 * self.model.intermediate if self.name == "up" else self.model.hidden

    @property
    def flop(self) -> int:
        """The floating-point operations of the GEMM, not counting the rows that pad each group."""
        return 2 * self.model.tokens * self.model.top_k * self.k * self.columns

    @property
    def active_weights(self) -> int:
        return active_experts(self.model) * self.k * self.columns

    @cached_property
    def offsets(self) -> Tensor:
        sizes = route(self.model).flatten().bincount(minlength=self.model.experts)
        return (sizes + -sizes % self.alignment).cumsum(0).int().to(self.device)

    @cached_property
    def matrix(self) -> Tensor:
        return self._normal(int(self.offsets[-1]), self.k)

    @cached_property
    def weight(self) -> Tensor:
        return self._normal(self.model.experts, self.columns, self.k, std=0.02).mT

    @cached_property
    def gradient(self) -> Tensor:
        return self._normal(len(self.matrix), self.columns)

    def _normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=torch.bfloat16).normal_(std=std)


@dataclass(frozen=True)
class Layer:
    """The case of a whole expert layer. Its tensors are made on first use."""

    model: Model
    device: torch.device

    @property
    def flop(self) -> int:
        """The floating-point operations of the forward pass."""
        return 6 * self.model.tokens * self.model.top_k * self.model.hidden * self.model.intermediate

    @property
    def active_weights(self) -> int:
        return 3 * active_experts(self.model) * self.model.hidden * self.model.intermediate

    @cached_property
    def topk_ids(self) -> Tensor:
        return route(self.model).to(self.device, torch.int32)

    @cached_property
    def leaves(self) -> list[Tensor]:
        """The inputs that take gradients: `x`, `gate_up`, `down` and `topk_weights`."""
        weights = [Projection(self.model, name, self.device).weight.mT for name in ("up", "down")]
        topk_weights = torch.randn(self.topk_ids.shape, device=self.device).softmax(-1)
        return [leaf.requires_grad_() for leaf in (torch.randn_like(self.gradient), *weights, topk_weights)]

    @cached_property
    def gradient(self) -> Tensor:
        return torch.randn(self.model.tokens, self.model.hidden, device=self.device, dtype=torch.bfloat16)

    @cached_property
    def measured(self) -> dict[bool, float]:
        """The compiled baseline's times, which several rows share, keyed by whether the backward ran."""
        return {}
