"""The quantization config classes that the plugin registers with vLLM, one for each recipe.

Every vLLM process imports this module, whether or not it uses the plugin. So the other modules of the plugin
are imported only inside methods, once the user has chosen one of these configs.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .. import ModelRecipe, model_recipe

# The minor versions of vLLM that the tests run with.
TRIED = ("0.26", "0.33", "0.36")


class PrimeConfig(QuantizationConfig):  # type: ignore[misc]
    """The config for `quantization="prime_<recipe>"`.

    For a BF16 checkpoint, this class chooses every layer's method. For a quantized checkpoint,
    `maybe_update_config` turns the object into the config that vLLM picks without the plugin, with
    `_OurExperts` mixed in.
    """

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
        """Claims a quantized checkpoint only if the user passed this config's name as `quantization`."""
        return chosen if chosen == cls.get_name() else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PrimeConfig":
        """Returns a config that records only that the checkpoint is quantized.

        vLLM's own choice of config class depends on the model's whole config, which this method is not given.
        `maybe_update_config` is given the whole config, and makes the choice.
        """
        if config.get("transform_config"):
            raise ValueError(
                f"{cls.get_name()} cannot serve a checkpoint that has a transform_config, since its weights "
                "are stored rotated: use a checkpoint that was quantized without transforms"
            )
        return cls(is_quantized=True)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None, **_: object
    ) -> None:
        """Reads the model's `prime_options` and, for a quantized checkpoint, takes on vLLM's own config.

        vLLM has already applied any `hf_overrides` to `hf_config`.
        """
        if not _is_tried():
            warnings.warn(
                f"{self.get_name()} has been tried with vLLM {', '.join(TRIED)}, but not {vllm.__version__}",
                stacklevel=1,
            )
        self.recipes = model_recipe(hf_config, recipe=self.recipe)
        if self.is_quantized:
            with _expecting_the_interface():
                from ._host import config_without_us

                picked = config_without_us(model_name, hf_config, revision)
            # The object has to change in place, since the caller keeps it. It has to change its class too,
            # since vLLM's models check their quantization config with `isinstance`.
            self.__class__ = _with_our_experts(picked.__class__)
            self.__dict__.update(vars(picked))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with _expecting_the_interface():
            from ._choice import method_for

            return method_for(layer, prefix, self.recipes)


class _OurExperts(QuantizationConfig):  # type: ignore[misc]
    """A mixin that puts our method on the routed experts of a quantized checkpoint.

    It precedes vLLM's config class in the method resolution order. `method_for` still asks vLLM's class about
    every layer, since the method that vLLM picks for the experts is what loads their tensors.
    """

    recipes: ModelRecipe

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with _expecting_the_interface():
            from ._choice import method_for

            return method_for(layer, prefix, self.recipes, self, super().get_quant_method)

    def get_cache_scale_mapper(self) -> Any:
        """Adds the renaming of expert scales that gpt-oss and Llama-4 need (see `_stacked.py`).

        The mapper is meant for KV cache scales, but vLLM applies it to the name of every tensor that it
        loads.
        """
        from ._stacked import SCALE_NAMES

        return super().get_cache_scale_mapper() | SCALE_NAMES

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets vLLM pickle the config for its workers, although the class was made at run time."""
        return _blank_config, type(self).__bases__[1:], vars(self)


@functools.cache
def _with_our_experts(config_class: type) -> Any:
    """Returns a subclass of one of vLLM's config classes, of the same name, with `_OurExperts` mixed in."""
    return type(config_class.__name__, (_OurExperts, config_class), {})


def _blank_config(config_class: type) -> Any:
    return object.__new__(_with_our_experts(config_class))


def _is_tried() -> bool:
    return ".".join(vllm.__version__.split(".")[:2]) in TRIED


@contextmanager
def _expecting_the_interface() -> Iterator[None]:
    """Under an untested version of vLLM, reports a missing name or a changed signature as a version mismatch.

    Under a tested version, such an error is a fault of ours, and passes through unchanged.
    """
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if _is_tried() or (isinstance(error, TypeError) and " argument" not in str(error)):
            raise
        raise RuntimeError(
            f"prime_kernels cannot run in vLLM {vllm.__version__}, whose interface differs from that of "
            f"{', '.join(TRIED)} ({error}): install one of those versions, or upgrade prime_kernels"
        ) from error


# These classes are written out, and not made in a loop, because vLLM pickles its config for its workers and
# pickle finds a class by its name.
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


class Nvfp4A8Config(PrimeConfig):
    recipe = "nvfp4_a8"


class Mxfp4A16Config(PrimeConfig):
    recipe = "mxfp4_a16"


class Mxfp4A8Config(PrimeConfig):
    recipe = "mxfp4_a8"


CONFIGS = tuple(PrimeConfig.__subclasses__())
