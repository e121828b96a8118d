"""The quantization configs. Each vLLM process imports this, so all else waits until one of them is chosen."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .. import model_recipe

TRIED = ("0.26", "0.33", "0.36")


class PrimeConfig(QuantizationConfig):  # type: ignore[misc]
    recipe: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.recipes = model_recipe(recipe=self.recipe)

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
    def from_config(cls, config: dict[str, Any]) -> Any:
        with cls._expecting_the_interface():
            from ._stored import stored_config

            return stored_config(cls(), config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, **_: object) -> None:
        """vLLM has put any `hf_overrides` in the config by now."""
        if ".".join(vllm.__version__.split(".")[:2]) not in TRIED:
            warnings.warn(
                f"{self.get_name()} has been tried with vLLM {', '.join(TRIED)}, and not {vllm.__version__}",
                stacklevel=1,
            )
        self.recipes = model_recipe(hf_config, recipe=self.recipe)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with self._expecting_the_interface():
            from ._method import method_for

            return method_for(layer, prefix, self.recipes.of_layer(prefix))

    @classmethod
    @contextmanager
    def _expecting_the_interface(cls) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError, TypeError) as error:
            raise RuntimeError(
                f"{cls.get_name()} cannot run in vLLM {vllm.__version__}, whose interface is not that of "
                f"{', '.join(TRIED)} ({error}): install one of those, or a later prime-kernels"
            ) from error


# Each has a name of its own, since vLLM pickles its config for its workers.
class Bf16Config(PrimeConfig):
    recipe = "bf16"


class Mxfp8Config(PrimeConfig):
    recipe = "mxfp8"


class Nvfp4Config(PrimeConfig):
    recipe = "nvfp4"


class Nvfp4A16Config(PrimeConfig):
    recipe = "nvfp4_a16"


CONFIGS = Bf16Config, Mxfp8Config, Nvfp4Config, Nvfp4A16Config
