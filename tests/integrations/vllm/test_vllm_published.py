"""The configs of published models, each built with us and without us on the meta device.

published_configs.json holds the configs of the models that it names, as github.com/ai-dynamo/aiconfigurator
(Apache-2.0) keeps them at 095f58a. Each is cut to four layers, and its lists of modules to the first expert.
"""

import importlib.util
import json
import re
import sys
from contextlib import nullcontext
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
import torch

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import HAS_DEEPSEEK_V4, engine_config, join  # isort: skip
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionImplBase

from prime_kernels.vllm._host import AfterLoading, selecting_no_kernel
from prime_kernels.vllm._method import PrimeMoEMethod

PUBLISHED = json.loads(Path(__file__).with_name("published_configs.json").read_text())
IN_FP8 = "XiaomiMiMo/MiMo-V2-Flash"
pytestmark = pytest.mark.skipif(not HAS_DEEPSEEK_V4, reason="0.26 itself builds few of these on the CPU")


class MockedCutlass(MetaPathFinder, Loader):
    """Mocks the packages `cutlass` and `quack`, which some of vLLM's models import as they are built."""

    def find_spec(self, name, *others):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ("cutlass", "quack") else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """Mocks the kernels that the CPU lacks: those of quantized dense layers, and of sparse attention."""
    for name in filter(re.compile(r"init_\w+_kernel").fullmatch, dir(modelopt)):
        monkeypatch.setattr(modelopt, name, Mock())
    # 0.33 refuses experts with no gate on the CPU.
    monkeypatch.setattr(moe_config, "current_platform", Mock(wraps=CpuPlatform(), is_cuda_alike=lambda: True))
    choose = CpuPlatform.get_attn_backend_cls

    def choose_dense(backend, attn_selector_config, **others):
        return choose(
            backend, attn_selector_config._replace(use_sparse=False, kv_cache_dtype="auto"), **others
        )

    monkeypatch.setattr(CpuPlatform, "get_attn_backend_cls", staticmethod(choose_dense))
    monkeypatch.setattr(AttentionImplBase, "is_sparse", True, raising=False)
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, MockedCutlass()])


def built(folder, files, method):
    """Returns the engine's quantization config, and the method of each layer by its name."""
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    config = engine_config(
        folder, method, dtype="bfloat16", language_model_only=True, enable_prefix_caching=False
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        join(config, folder)
        with torch.device("meta"), nullcontext() if method else selecting_no_kernel():
            layers = dict(initialize_model(config).named_modules())
    methods = {name: getattr(layer, "quant_method", None) for name, layer in layers.items()}
    experts = [name for name, layer in layers.items() if isinstance(layer, RoutedExperts)]
    return (
        config.quant_config,
        {name: method for name, method in methods.items() if method and not isinstance(method, AfterLoading)},
        experts,
    )


def assert_only_the_experts_are_ours(folder, files, recipe="nvfp4_a16"):
    config, stock, experts = built(folder, files, None)
    our_config, ours, _ = built(folder, files, f"prime_{recipe}")
    assert config is None or isinstance(our_config, type(config))
    assert experts and len(stock) > 2 * len(experts)
    for name in experts:
        method = ours.pop(name)
        assert type(method) is PrimeMoEMethod and method.recipe.name == recipe
        assert type(method.stored.method) is type(stock[name])
    assert {name: type(method) for name, method in ours.items()} == {
        name: type(method)
        for name, method in stock.items()
        if name not in experts and ".routed_experts." not in name
    }
    return ours


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_other_layer_has_the_method_that_it_has_without_us(tmp_path, name):
    assert_only_the_experts_are_ours(
        tmp_path, PUBLISHED[name], "fp8_block" if name == IN_FP8 else "nvfp4_a16"
    )


@pytest.mark.parametrize(
    "name", ["deepseek-ai/DeepSeek-V4-Flash", "moonshotai/Kimi-K3", "openai/gpt-oss-20b"]
)
def test_a_model_that_is_published_in_mxfp4_takes_an_mxfp4_recipe(tmp_path, name):
    assert_only_the_experts_are_ours(tmp_path, PUBLISHED[name], "mxfp4_a8")


@pytest.mark.skipif(
    not importlib.util.find_spec("vllm.models.deepseek_v41"), reason="this vLLM lacks the model"
)
def test_deepseek_v41_has_the_config_that_vllm_picks_for_a_gpu(tmp_path, monkeypatch):
    """Its dense layers have blocks of 32 by 32, which the config class for the CPU does not know."""
    monkeypatch.setattr(quantization, "current_platform", Mock(is_cuda=lambda: True))
    config = PUBLISHED["deepseek-ai/DeepSeek-V4-Flash"]["config.json"]
    stored = config["quantization_config"] | {"weight_block_size": [32, 32]}
    ours = assert_only_the_experts_are_ours(
        tmp_path, {"config.json": config | {"quantization_config": stored}}
    )
    assert type(ours["model.layers.0.ffn.shared_experts.down_proj"]) is modelopt.ModelOptLinearMethod
