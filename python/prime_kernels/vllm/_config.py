"""The quantization configs. Each vLLM process imports this, so all else waits until one of them is chosen."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .. import ModelRecipe, model_recipe

TRIED = ("0.26", "0.33", "0.36")


class PrimeConfig(QuantizationConfig):  # type: ignore[misc]
    """Serves a BF16 checkpoint. For a quantized one, it turns into the config that vLLM picks without us."""

    recipe: ClassVar[str]

    def __init__(self, is_quantized: bool = False) -> None:
        super().__init__()
        self.recipes, self.is_quantized = model_recipe(recipe=self.recipe), is_quantized

    @classmethod
    def get_name(cls) -> str:
        return f"prime_{cls.recipe}"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, stored: object, chosen: str | None, **_: object) -> str | None:
        """A quantized checkpoint is ours only if the user says so."""
        return chosen if chosen == cls.get_name() else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PrimeConfig":
        """vLLM's choice depends on the model's whole config, which only `maybe_update_config` is given."""
        if config.get("transform_config"):
            raise ValueError(f"{cls.get_name()} cannot serve a checkpoint that has a transform_config")
        return cls(is_quantized=True)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None, **_: object
    ) -> None:
        """vLLM has put any `hf_overrides` in the config by now."""
        if not _is_tried():
            warnings.warn(
                f"{self.get_name()} has been tried with vLLM {', '.join(TRIED)}, and not {vllm.__version__}",
                stacklevel=1,
            )
        self.recipes = model_recipe(hf_config, recipe=self.recipe)
        if self.is_quantized:
            with _expecting_the_interface():
                from ._host import config_without_us

                picked = config_without_us(model_name, hf_config, revision)
            # The caller keeps this object, and vLLM's models test the class of their config.
            self.__class__ = _with_our_experts(picked.__class__)
            self.__dict__.update(vars(picked))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with _expecting_the_interface():
            from ._choice import method_for

            return method_for(layer, prefix, self.recipes)


class _OurExperts(QuantizationConfig):  # type: ignore[misc]
    """Comes before vLLM's config class for a quantized checkpoint, which still answers for every layer."""

    recipes: ModelRecipe

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with _expecting_the_interface():
            from ._choice import method_for

            return method_for(layer, prefix, self.recipes, self, super().get_quant_method)

    def get_cache_scale_mapper(self) -> Any:
        """vLLM applies this mapper to the name of every tensor that it loads."""
        from ._stacked import SCALE_NAMES

        return super().get_cache_scale_mapper() | SCALE_NAMES

    def __reduce__(self) -> tuple[Any, ...]:
        """vLLM pickles its config for its workers, and pickle cannot find a class made at run time."""
        return _blank_config, type(self).__bases__[1:], vars(self)


@functools.cache
def _with_our_experts(config_class: type) -> Any:
    return type(config_class.__name__, (_OurExperts, config_class), {})


def _blank_config(config_class: type) -> Any:
    return object.__new__(_with_our_experts(config_class))


def _is_tried() -> bool:
    return ".".join(vllm.__version__.split(".")[:2]) in TRIED


@contextmanager
def _expecting_the_interface() -> Iterator[None]:
    """In a version that we have not tried, blames the version for a missing name or a changed signature."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if _is_tried() or (isinstance(error, TypeError) and " argument" not in str(error)):
            raise
        raise RuntimeError(
            f"prime_kernels cannot run in vLLM {vllm.__version__}, whose interface is not that of "
            f"{', '.join(TRIED)} ({error}): install one of those, or a later prime-kernels"
        ) from error


# Each has a name of its own, since vLLM pickles its config for its workers.
class Bf16Config(PrimeConfig):
    recipe = "bf16"


class Mxfp8Config(PrimeConfig):
    recipe = "mxfp8"


class Fp8BlockConfig(PrimeConfig):
    recipe = "fp8_block"


class Nvfp4Config(PrimeConfig):
    recipe = "nvfp4"


class Nvfp4A16Config(PrimeConfig):
    recipe = "nvfp4_a16"


CONFIGS = Bf16Config, Mxfp8Config, Fp8BlockConfig, Nvfp4Config, Nvfp4A16Config
