"""The plugin, in vLLM's own model code. `make integrations` runs this in an environment for each version."""

import importlib.util
import json
import pickle
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from checkpoints import mxfp4, write
from layers import RECIPES, each_recipe
from safetensors.torch import load_file, save_file
from support import assert_same_bits, count_weight_quantizations, relative_error, run_python

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import Sampler  # isort: skip
import vllm
from models import experts_of, save_as_deepseek_v4, tiny

from prime_kernels import Recipe, identify_activation, quantize_experts
from prime_kernels.activations import checked_tag
from prime_kernels.transformers import freeze_experts, load_model
from prime_kernels.transformers._options import experts_modules
from prime_kernels.vllm import _method
from prime_kernels.vllm._layer import check_settings, checked_layout
from prime_kernels.vllm._weights import as_experts

KINDS = ("qwen3_moe", "mixtral", "glm4_moe", "gpt_oss")
OPTIONS = {"four_over_six": True, "arithmetic": "prime", "backward": "bf16"}


def saved(folder, kind="qwen3_moe", recipe="nvfp4", options=None, **changes):
    trainer = tiny(kind, implementation=f"prime_{recipe}", **changes)
    if options:
        trainer.config.prime_options = options
    trainer.save_pretrained(folder)
    return trainer


def tokens(count=33, width=64):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1)).bfloat16()


def assert_has_the_trainers_bits(sampler, trainer):
    """On the routing that vLLM chose. Its block adds any shared expert."""
    x, block = tokens(width=trainer.config.hidden_size), trainer.model.layers[0].mlp
    got, ids, weights = sampler(x)
    want = block.experts(x, ids, weights)
    assert want.any()
    if shared := getattr(sampler.block, "shared_experts", None):
        want = want + shared(x)
    assert_same_bits(got, want)


@pytest.mark.parametrize("kind", KINDS)
@each_recipe
def test_the_trainers_bits_before_and_after_a_reload(tmp_path, kind, recipe):
    trainer = saved(tmp_path, kind, recipe, OPTIONS)
    sampler = Sampler(tmp_path, f"prime_{recipe}")
    assert_has_the_trainers_bits(sampler, trainer)
    addresses = {name: own.data_ptr() for name, own in sampler.experts.named_parameters()}
    for step in range(2):
        for weight in experts_of(trainer).parameters():
            weight.data.normal_(std=0.1 * (step + 1))
        trainer.save_pretrained(tmp_path)
        sampler.reload(tmp_path)
        assert_has_the_trainers_bits(sampler, trainer)
        assert {name: own.data_ptr() for name, own in sampler.experts.named_parameters()} == addresses


@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in KINDS), ("glm4_moe", {"routed_scaling_factor": 2.5})]
)
def test_the_block_is_that_of_transformers(tmp_path, kind, changes):
    (model := tiny(kind, **changes)).save_pretrained(tmp_path)
    want = model.model.layers[0].mlp(tokens()[None])
    want = want[0] if isinstance(want, tuple) else want
    # A token whose scores tie may go to another expert.
    errors = map(relative_error, Sampler(tmp_path, "prime_bf16")(tokens())[0], want[0])
    assert sorted(errors)[-3] < 0.02


def test_a_quantizers_settings_are_the_trainers(tmp_path):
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


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_one_layer_at_a_time_is_in_bf16(tmp_path, monkeypatch, kind):
    def count_and_process(method, layer):
        layers.add(layer)
        held.append(
            sum(own.w2_weight.dtype == torch.bfloat16 and not own.w2_weight.is_meta for own in layers)
        )
        process(method, layer)

    def remember(method, layer, **arguments):
        layers.add(layer)
        create(method, layer, **arguments)

    layers, held, method = set(), [], _method.PrimeMoEMethod
    process, create = method.process_weights_after_loading, method.create_weights
    monkeypatch.setattr(method, "process_weights_after_loading", count_and_process)
    monkeypatch.setattr(method, "create_weights", remember)
    saved(tmp_path, kind, num_hidden_layers=4)
    Sampler(tmp_path, "prime_nvfp4_a16")
    assert len(layers) == 4 and max(held) == 1


def test_dummy_weights_then_a_reload_and_never_half_of_one(tmp_path):
    trainer = saved(tmp_path)
    sampler = Sampler(tmp_path, "prime_nvfp4", load_format="dummy")
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, trainer)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts must get all 73728 values"):
        sampler.reload(tmp_path, lambda name: "experts.2.up_proj" not in name)


def test_a_token_does_not_depend_on_its_batch(tmp_path):
    saved(tmp_path)
    sampler, x = Sampler(tmp_path, "prime_nvfp4"), tokens(200)
    out, ids, weights = sampler(x)
    assert_same_bits(sampler.experts.forward_modular(x[7:8], weights[7:8], ids[7:8]), out[7:8])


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
        ({}, {"enable_lora": True}, "with enable_lora"),
        ({}, {"moe_backend": "marlin"}, "with moe_backend='marlin'"),
        ({"moe_intermediate_size": 48}, {}, "hidden_dim must be a positive multiple of 32"),
    ],
)
def test_what_vllm_is_asked_for_is_refused_by_name(tmp_path, changes, arguments, message):
    tiny("qwen3_moe", **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        Sampler(tmp_path, "prime_nvfp4", **arguments)


def test_what_a_layer_asks_for_is_refused_by_name(tmp_path, monkeypatch):
    """vLLM on the CPU would refuse these before us, so they are set on a layer that it made."""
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


def test_each_activation_is_vllms():
    from vllm.model_executor.layers import activation as own

    def with_settings(kind, **settings):
        return partial(kind.forward_native, SimpleNamespace(**settings))

    clamped = partial(with_settings, own.SiluAndMulWithClamp)
    cases = [
        ("silu", None, own.SiluAndMul.forward_native),
        ("silu", (10.0, None, None), clamped(swiglu_limit=10.0, alpha=1.0, beta=0.0)),
        ("gelu", None, with_settings(own.GeluAndMul, approximate="none")),
        ("gelu_tanh", None, with_settings(own.GeluAndMul, approximate="tanh")),
        ("relu2_no_mul", None, with_settings(own.ReLUSquaredActivation)),
        ("swigluoai", None, with_settings(own.SwigluOAIAndMul, limit=7.0, alpha=1.702)),
        ("swigluoai_uninterleave", (5.0, 1.5, 1.0), clamped(swiglu_limit=5.0, alpha=1.5, beta=1.0)),
        ("swiglustep", None, with_settings(own.SwigluStepAndMul, limit=7.0)),
    ]
    if hasattr(own, "SituAndMul"):
        cases.append(("situ", None, with_settings(own.SituAndMul, beta=4.0, linear_beta=25.0)))
    for name, numbers, function in cases:
        layer = SimpleNamespace(
            activation=SimpleNamespace(value=name),
            moe_config=SimpleNamespace(activation_situ_beta=4.0, activation_situ_linear_beta=25.0),
        )
        layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta = numbers or [None] * 3
        (ours, _, interleaved), gated = checked_layout("layer", layer), name != "relu2_no_mul"

        def theirs(gate, up):
            return function(torch.stack([gate, up], -1 if interleaved else -2).flatten(-2) if gated else up)  # noqa: B023

        assert checked_tag(identify_activation(theirs, gated)) == checked_tag(ours), name


def as_modelopt_writes_it(folder):
    """With a scale of its own for each gate, and scales for the activations."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("weight_global_scale"):
            tensors[name.replace("weight_global", "input")] = torch.ones(())
            name, tensor = name.replace("global_scale", "scale_2"), (1.5 if "gate" in name else 1) / tensor[0]
        tensors[name.replace("weight_packed", "weight")] = tensor
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    ignored = ["lm_head", "*self_attn*", "*.mlp.gate", "*shared_experts*", "*.block_sparse_moe.gate"]
    stored = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ignored}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_a16"])
@pytest.mark.parametrize("change", [lambda folder: None, as_modelopt_writes_it], ids=["ours", "modelopt"])
def test_an_nvfp4_checkpoint_is_served_as_it_is(tmp_path, kind, recipe, change):
    for step in range(2):
        experts_of(model := tiny(kind)).down_proj.data.mul_(step + 1)
        freeze_experts(model, recipe, four_over_six=True)
        model.save_pretrained(tmp_path)
        change(tmp_path)
        if step == 0:
            sampler, count = count_weight_quantizations(lambda: Sampler(tmp_path, f"prime_{recipe}"))
            assert (
                count == 0 and pickle.loads(pickle.dumps(sampler.config.quant_config)).ours.recipe == recipe
            )
        else:
            sampler.reload(tmp_path)
        assert_has_the_trainers_bits(sampler, load_model(tmp_path, recipe))
    with pytest.raises(ValueError, match="prime_mxfp8 cannot serve a checkpoint in"):
        Sampler(tmp_path, "prime_mxfp8")


def save_in_mxfp4(folder, kind, span=3, **changes):
    """Random codes in the place of the experts, as gpt-oss or compressed-tensors names them."""
    tiny(kind, **changes).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
        if kind == "gpt_oss":
            codes, scales = mxfp4(*tensors.pop(name).mT.shape, span=span)
            tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        else:
            codes, scales = mxfp4(*tensors.pop(name).shape, span=span)
            tensors |= {f"{name}_packed": codes.flatten(1), f"{name}_scale": scales}
    save_file(tensors, folder / "model.safetensors")
    stored = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    if kind != "gpt_oss":
        from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

        groups = {"experts": preset_name_to_scheme("MXFP4A16", [r"re:.*\.experts\..*"])}
        stored = QuantizationConfig(config_groups=groups, format="mxfp4-pack-quantized").model_dump(
            mode="json"
        )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_a16"])
def test_an_mxfp4_checkpoint_is_served_as_it_is(tmp_path, kind, recipe):
    save_in_mxfp4(tmp_path, kind)
    sampler, count = count_weight_quantizations(lambda: Sampler(tmp_path, f"prime_{recipe}"))
    assert count == 0 and pickle.loads(pickle.dumps(sampler.config.quant_config)).ours.recipe == recipe
    assert_has_the_trainers_bits(sampler, load_model(tmp_path, recipe))
    addresses = {name: own.data_ptr() for name, own in sampler.experts.named_parameters()}
    # Now each row needs a global scale of its own.
    save_in_mxfp4(tmp_path, kind, 18)
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, load_model(tmp_path, recipe))
    assert {name: own.data_ptr() for name, own in sampler.experts.named_parameters()} == addresses


def test_deepseek_v4_is_served_as_it_is(tmp_path, monkeypatch):
    def route(_, logits, bias, count, *options):
        weights, ids = logits.softmax(-1).topk(count)
        return weights, ids.int()

    # Only the wheel for CPUs has these, for its attention and its router.
    for name, op in (("convert_weight_packed", torch.clone), ("biased_topk_cpu", route)):
        monkeypatch.setattr(torch.ops._C, name, op, raising=False)
    save_as_deepseek_v4(tmp_path)
    sampler, count = count_weight_quantizations(lambda: Sampler(tmp_path, "prime_nvfp4_a16"))
    assert (
        count == 0 and type(sampler.block.shared_experts.down_proj.quant_method).__name__ == "Fp8LinearMethod"
    )
    assert_has_the_trainers_bits(sampler, load_model(tmp_path))
    save_as_deepseek_v4(tmp_path, 18)
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, load_model(tmp_path))
    save_as_deepseek_v4(tmp_path, expert_dtype="fp8")
    with pytest.raises(ValueError, match="experts must be in MXFP4, but is in fp8"):
        Sampler(tmp_path, "prime_nvfp4_a16")


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_mxfp4_after_dummy_weights_and_what_is_refused_by_name(tmp_path, kind):
    save_in_mxfp4(tmp_path, kind)
    sampler = Sampler(tmp_path, "prime_nvfp4_a16", load_format="dummy")
    sampler.reload(tmp_path)
    assert_has_the_trainers_bits(sampler, load_model(tmp_path))
    with pytest.raises(ValueError, match=r"experts must get all \d+ values"):
        sampler.reload(
            tmp_path, lambda name: not name.endswith(("2.up_proj.weight_packed", "up_proj_blocks"))
        )
    tensors = load_file(tmp_path / "model.safetensors")
    write(tmp_path, {name: own for name, own in tensors.items() if not re.search("down_proj.*scale", name)})
    with pytest.raises(ValueError, match=r"experts\.w2_weight_scale must give finite weights"):
        Sampler(tmp_path, "prime_nvfp4_a16")
    save_in_mxfp4(tmp_path, kind, 19)
    with pytest.raises(ValueError, match=r"experts\.w13_weight_scale must have scales within 18 powers"):
        Sampler(tmp_path, "prime_nvfp4_a16")


def test_stock_vllm_takes_our_checkpoint_for_nvfp4(tmp_path, monkeypatch):
    """It has no kernel for that on the CPU, so its method only loads."""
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
        model.save_pretrained(tmp_path / kind)
        layer, want = Sampler(tmp_path / kind, None).experts, next(iter(experts_modules(model).values()))
        assert isinstance(layer.quant_method, method) and layer.quant_method.use_a16
        assert_same_bits(
            (layer.w13_weight_packed, layer.w2_weight_packed, 1 / layer.w2_weight_global_scale),
            (want.gate_up_proj.codes, want.down_proj.codes, want.down_proj.global_scales),
        )


def check_two_ranks(rank, folder, experts_are_split):
    for kind in ("qwen3_moe", "gpt_oss"):
        for recipe in RECIPES:
            trainer = tiny(
                kind, implementation=f"prime_{recipe}", intermediate_size=192, moe_intermediate_size=192
            )
            sampler = Sampler(
                folder / kind,
                f"prime_{recipe}",
                rank,
                tensor_parallel_size=2,
                enable_expert_parallel=experts_are_split,
            )
            for _ in range(2):
                got, ids, weights = sampler(tokens())
                # Under "nvfp4", each rank scales a token's activations by the largest of its own share.
                limit = 0.2 if recipe == "nvfp4" and not experts_are_split else 0.006
                assert relative_error(got, experts_of(trainer)(tokens(), ids, weights)) < limit, (
                    kind,
                    recipe,
                )
                if kind == "qwen3_moe" and recipe != "bf16":
                    assert_holds_its_share(sampler, experts_of(trainer), recipe, rank, experts_are_split)
                sampler.reload(folder / kind)
    arguments = {"tensor_parallel_size": 2, "enable_expert_parallel": experts_are_split}
    for packed in sorted(folder.glob("packed*")):
        got, ids, weights = Sampler(packed, "prime_nvfp4_a16", rank, **arguments)(tokens())
        assert relative_error(got, experts_of(load_model(packed))(tokens(), ids, weights)) < 0.006, packed


def assert_holds_its_share(sampler, whole, recipe, rank, experts_are_split):
    gate_up, down = (
        quantize_experts(own, recipe).dequantize() for own in (whole.gate_up_proj, whole.down_proj)
    )
    if experts_are_split:
        want = gate_up.chunk(2)[rank], down.chunk(2)[rank]
    else:
        want = torch.cat(gate_up.chunk(4, 1)[rank::2], 1), down.chunk(2, 2)[rank]
    parts = (
        [own for name, own in sampler.experts.named_parameters() if name.startswith(w)] for w in ("w13", "w2")
    )
    assert_same_bits([as_experts(own, Recipe(recipe)).dequantize() for own in parts], want)


@pytest.mark.parametrize("experts_are_split", [False, True], ids=["tensor", "expert"])
def test_both_kinds_of_parallelism_between_two_processes(tmp_path, experts_are_split):
    for kind in ("qwen3_moe", "gpt_oss"):
        saved(tmp_path / kind, kind, intermediate_size=192, moe_intermediate_size=192)
        save_in_mxfp4(tmp_path / f"packed_{kind}", kind, intermediate_size=192, moe_intermediate_size=192)
    load_model(tmp_path / "qwen3_moe").save_pretrained(tmp_path / "packed")
    torch.multiprocessing.spawn(check_two_ranks, (tmp_path, experts_are_split), nprocs=2)


def test_an_untried_version_warns_and_a_changed_interface_raises(tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    monkeypatch.setattr(_method.OnlineMoEMethodBase, "__init__", lambda self, moe, more: None)
    with (
        pytest.warns(UserWarning, match=r"not 0\.99\.1"),
        pytest.raises(RuntimeError, match="whose interface"),
    ):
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
    assert printed == "prime_bf16 prime_mxfp8 prime_nvfp4 prime_nvfp4_a16 False"
