"""Tests the plugin in vLLM's model code. `make integrations` runs these tests with each version of vLLM."""

import importlib.util
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import assert_same_bits, relative_error, run_python

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import Sampler, assert_has_the_trainers_bits, tokens  # isort: skip
import transformers
import vllm
from model_files import KINDS, OPTIONS, save_in_4_bits, saved
from models import COMMON, experts_of, tiny

from prime_kernels import RECIPES, Recipe, identify_activation
from prime_kernels.activations import checked_tag
from prime_kernels.formats import NVFP4, SHUFFLED_NVFP4, shuffled
from prime_kernels.transformers import freeze_experts
from prime_kernels.transformers._options import experts_modules
from prime_kernels.vllm import _method
from prime_kernels.vllm._layer import check_engine, check_settings, checked_layout


@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in KINDS), ("glm4_moe", {"routed_scaling_factor": 2.5})]
)
def test_the_moe_block_matches_that_of_transformers(tmp_path, kind, changes):
    (model := tiny(kind, **changes)).save_pretrained(tmp_path)
    want = model.model.layers[0].mlp(tokens()[None])
    want = want[0] if isinstance(want, tuple) else want
    # A token whose scores tie may go to another expert.
    errors = map(relative_error, Sampler(tmp_path, "prime_bf16")(tokens())[0], want[0])
    assert sorted(errors)[-3] < 0.02


def test_the_sampler_quantizes_with_the_trainers_options(tmp_path):
    options = {"four_over_six": {"bound": 256, "error": "mse"}, "scale_search": True}
    trainer = saved(tmp_path, options=options)
    assert_has_the_trainers_bits(Sampler(tmp_path, "prime_nvfp4"), trainer)


def test_options_given_to_vllm_take_the_place_of_the_models(tmp_path):
    trainer = saved(tmp_path, options=OPTIONS)
    trainer.config.prime_options = {"arithmetic": "flashinfer-exact"}
    sampler = Sampler(tmp_path, "prime_nvfp4", hf_overrides={"prime_options": trainer.config.prime_options})
    assert_has_the_trainers_bits(sampler, trainer)
    assert pickle.loads(pickle.dumps(sampler.config.quant_config)).recipes.default == Recipe(
        "nvfp4", **trainer.config.prime_options
    )
    for options, message in (({"four_over_six": 1}, "must be a bool"), ({"fast": True}, "but got fast")):
        with pytest.raises(TypeError, match=message):
            Sampler(tmp_path, "prime_nvfp4", hf_overrides={"prime_options": options})


def test_a_layer_takes_the_recipe_that_the_model_gives_it(tmp_path):
    options = {"layers": {"0": "bf16", "2": {"recipe": "mxfp8"}}}
    trainer = saved(tmp_path, options=options, num_hidden_layers=3)
    sampler = Sampler(tmp_path, "prime_nvfp4")
    assert [layer.quant_method.recipe.name for layer in sampler.layers] == ["bf16", "nvfp4", "mxfp8"]
    assert_has_the_trainers_bits(sampler, trainer)
    with pytest.raises(ValueError, match=r"layers has '3-5', and the model's MoE layers are \[0, 1, 2\]"):
        Sampler(tmp_path, "prime_nvfp4", hf_overrides={"prime_options": {"layers": {"3-5": "bf16"}}})


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_model_in_which_no_layer_would_be_ours_is_refused(tmp_path, load_format):
    config = transformers.AutoConfig.for_model("qwen3", **COMMON)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="prime_nvfp4 would run no layer of this model"):
        Sampler(tmp_path, "prime_nvfp4", load_format=load_format)


def test_a_token_does_not_depend_on_its_batch(tmp_path):
    saved(tmp_path)
    sampler, x = Sampler(tmp_path, "prime_nvfp4"), tokens(200)
    out, ids, weights = sampler(x)
    assert_same_bits(sampler.experts.forward_modular(x[7:8], weights[7:8], ids[7:8]), out[7:8])


def test_nvfp4_a8_is_not_held_in_the_layout_that_its_kernels_cannot_read(tmp_path, monkeypatch):
    """The patch stands in for Hopper, where the other NVFP4 recipes get the shuffled layout."""
    monkeypatch.setattr(shuffled, "_gains_by_shuffling", lambda device: True)
    save_in_4_bits(tmp_path, "qwen3_moe", "modelopt")
    for recipe, format in (("nvfp4_a16", SHUFFLED_NVFP4), ("nvfp4_a8", NVFP4)):
        served = Sampler(tmp_path, f"prime_{recipe}").experts.quant_method.loader.served
        assert [projection.weight.format for projection in served] == [format] * 2


def test_router_weights_on_the_input(tmp_path):
    trainer = saved(tmp_path, recipe="bf16", num_experts_per_tok=1, norm_topk_prob=False)
    sampler, x = Sampler(tmp_path, "prime_bf16"), tokens()
    sampler.experts.apply_router_weight_on_input = True
    got, ids, weights = sampler(x)
    assert weights.max() < 0.99
    assert_same_bits(got, experts_of(trainer)(x * weights.bfloat16(), ids, torch.ones_like(weights)))


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"dtype": "float16"}, r"torch\.float16 is not supported for quantization method prime_nvfp4"),
        ({}, {"cpu_offload_gb": 1}, "with cpu_offload_gb"),
        ({}, {"offload_group_size": 2}, "with offload_group_size"),
        ({}, {"load_format": "sharded_state"}, "with load_format='sharded_state'"),
        ({}, {"moe_backend": "marlin"}, "with moe_backend='marlin'"),
        ({"moe_intermediate_size": 48}, {}, "hidden_dim must be a positive multiple of 32"),
    ],
)
def test_an_unsupported_engine_setting_is_refused_by_name(tmp_path, changes, arguments, message):
    tiny("qwen3_moe", **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        Sampler(tmp_path, "prime_nvfp4", **arguments)


def test_kernels_and_transfers_that_would_bypass_our_layers_are_refused_by_name(tmp_path, monkeypatch):
    """On the CPU, vLLM would refuse these settings first, so the test sets them on a finished config."""
    saved(tmp_path)
    config = Sampler(tmp_path, "prime_nvfp4").config
    config.weight_transfer_config = SimpleNamespace(backend="nccl")
    check_engine("prime_nvfp4", config)
    for owner, name, value in (
        (config.kernel_config, "moe_backend", "deep_gemm_mega_moe"),
        (config.weight_transfer_config, "backend", "sparse_nccl"),
    ):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=f"cannot run with .*{value}"):
            patch.setattr(owner, name, value)
            check_engine("prime_nvfp4", config)


def test_an_unsupported_layer_setting_is_refused_by_name(tmp_path, monkeypatch):
    """On the CPU, vLLM would refuse these settings first, so the test sets them on a finished layer."""
    saved(tmp_path)
    layer = Sampler(tmp_path, "prime_nvfp4").experts
    parallel, kinds = layer.moe_config.moe_parallel_config, type(layer.activation)
    for owner, changes, message in (
        (parallel, {"enable_eplb": True}, "enable_eplb"),
        (
            parallel,
            {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_low_latency"},
            "deepep_low_latency",
        ),
        (layer, {"apply_router_weight_on_input": True}, "apply_router_weight_on_input with more than one"),
        (layer, {"swiglu_alpha": 1.5}, r"for silu, but has \(None, 1.5,"),
        (layer, {"activation": kinds.SWIGLUOAI, "swiglu_alpha": 1.5}, "for swigluoai, but has"),
        (layer, {"activation": kinds.GELU, "swiglu_limit": 7.0}, "for gelu, but has"),
        (layer, {"activation": kinds.RELU2}, "but has relu2"),
    ):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):
            for name, value in changes.items():
                patch.setattr(owner, name, value)
            check_settings("layer", layer)
            checked_layout("layer", layer)


def test_each_activation_matches_vllms_own():
    from vllm.model_executor.layers import activation as theirs
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation

    def with_settings(kind, **settings):
        return partial(kind.forward_native, SimpleNamespace(**settings))

    def ungated(kind, x):
        rows = x.reshape(-1, x.shape[-1])
        apply_moe_activation(kind, out := torch.empty_like(rows), rows)
        return out.view_as(x)

    clamped = partial(with_settings, theirs.SiluAndMulWithClamp)
    cases = [
        ("silu", None, theirs.SiluAndMul.forward_native),
        ("silu", (10.0, None, None), clamped(swiglu_limit=10.0, alpha=1.0, beta=0.0)),
        ("gelu", None, with_settings(theirs.GeluAndMul, approximate="none")),
        ("gelu_tanh", None, with_settings(theirs.GeluAndMul, approximate="tanh")),
        ("relu2_no_mul", None, with_settings(theirs.ReLUSquaredActivation)),
        ("swigluoai", None, with_settings(theirs.SwigluOAIAndMul, limit=7.0, alpha=1.702)),
        ("swigluoai_uninterleave", (5.0, 1.5, 1.0), clamped(swiglu_limit=5.0, alpha=1.5, beta=1.0)),
        ("swiglustep", None, with_settings(theirs.SwigluStepAndMul, limit=7.0)),
    ]
    for kind in (MoEActivation.GELU_NO_MUL, MoEActivation.GELU_TANH_NO_MUL):
        cases.append((kind.value, None, partial(ungated, kind)))
    if hasattr(theirs, "SituAndMul"):
        cases.append(("situ", None, with_settings(theirs.SituAndMul, beta=4.0, linear_beta=25.0)))
    for name, numbers, function in cases:
        layer = SimpleNamespace(
            activation=SimpleNamespace(value=name),
            moe_config=SimpleNamespace(activation_situ_beta=4.0, activation_situ_linear_beta=25.0),
        )
        layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta = numbers or [None] * 3
        (ours, _, interleaved), gated = checked_layout("layer", layer), not name.endswith("_no_mul")

        def of_halves(gate, up):
            return function(torch.stack([gate, up], -1 if interleaved else -2).flatten(-2) if gated else up)  # noqa: B023

        assert checked_tag(identify_activation(of_halves, gated)) == checked_tag(ours), name


def test_stock_vllm_loads_our_checkpoint_as_nvfp4(tmp_path, monkeypatch):
    """vLLM has no NVFP4 kernel for the CPU, so the test checks only what vLLM's method loads."""
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a4_nvfp4 as stock,
    )

    def start(self, moe, *args, use_a16=False, **kwargs):
        FusedMoEMethodBase.__init__(self, moe)
        self.group_size, self.use_a16, self.use_global_sf = 16, use_a16, False

    method = stock.CompressedTensorsW4A4Nvfp4MoEMethod
    monkeypatch.setattr(method, "__init__", start)
    monkeypatch.setattr(method, "process_weights_after_loading", lambda self, layer: None)
    for kind in (*KINDS[:3], "granitemoe"):
        freeze_experts(model := tiny(kind), "nvfp4_a16")
        model.save_pretrained(tmp_path / kind, convention="compressed-tensors")
        layer, want = Sampler(tmp_path / kind, None).experts, next(iter(experts_modules(model).values()))
        assert isinstance(layer.quant_method, method) and layer.quant_method.use_a16
        assert_same_bits(
            (layer.w13_weight_packed, layer.w2_weight_packed, 1 / layer.w2_weight_global_scale),
            (want.gate_up_proj.codes, want.down_proj.codes, want.down_proj.global_scales),
        )


def test_an_untried_version_warns_and_a_changed_interface_raises(tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    monkeypatch.setattr(_method.OnlineMoEMethodBase, "__init__", lambda self, moe, more: None)
    with (
        pytest.warns(UserWarning, match=r"not 0\.99\.1"),
        pytest.raises(RuntimeError, match="whose interface"),
    ):
        Sampler(tmp_path, "prime_nvfp4")


@pytest.mark.parametrize("version", [vllm.__version__, "0.99.1"])
@pytest.mark.filterwarnings("ignore:prime_nvfp4 has been tried")
def test_an_error_of_ours_is_not_blamed_on_the_version(tmp_path, monkeypatch, version):
    def refuse(*arguments):
        raise TypeError("limit must be a number")

    saved(tmp_path)
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setattr(_method, "checked_layout", refuse)
    with pytest.raises(TypeError, match="limit must be a number"):
        Sampler(tmp_path, "prime_nvfp4")


def test_the_entry_point_adds_the_names_and_imports_no_layer():
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
before = set(QUANTIZATION_METHODS)
assert "prime_kernels" not in sys.modules
load_general_plugins()
print(*sorted(set(QUANTIZATION_METHODS) - before), "prime_kernels.vllm._method" in sys.modules)
"""
    printed = run_python("-c", script).stdout.splitlines()[-1]
    assert printed.split() == [*sorted(f"prime_{recipe}" for recipe in RECIPES), "False"]
