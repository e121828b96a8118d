"""Tests the models whose activations have parameters, against the eager experts of transformers."""

import pytest
import torch
from support import relative_error

transformers = pytest.importorskip("transformers", "5.27")

from models import COMMON, SHARED, experts_of, logits, tiny  # noqa: E402

from prime_kernels.transformers._activation import layout_of  # noqa: E402

# The limits are low, so that the activations really clamp some values.
_LIMIT = {"swiglu_limit": 0.5, "mlp_layer_types": ["sparse"], "q_lora_rank": 16, "kv_lora_rank": 16}
_INDEXER = {"index_head_dim": 64, "index_n_heads": 2, "index_topk": 16}
FAMILIES = {
    "deepseek_v4": _LIMIT | _INDEXER | {"mlp_layer_types": ["moe"], "num_key_value_heads": 1, "o_groups": 2},
    "glm5_next_text": _LIMIT | _INDEXER | {"linear_head_dim": 16, "linear_num_heads": 2},
    "hy_v4": _LIMIT | _INDEXER,
    "step3p5": {
        "num_hidden_layers": 2,
        "mlp_layer_types": ["sparse"] * 2,
        "swiglu_limits": [0.5, 0.25],
        "num_experts_per_tok": 4,
        "sliding_window": 16,
    },
    "inkling2_text": {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 0.75},
}


def step(kind, device, implementation, **changes):
    """Returns the hidden states, and the gradients of the embedding and of the experts."""
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **COMMON | SHARED | tokens | FAMILIES[kind] | changes)
    make = (
        transformers.Step3p7TextModel._from_config
        if kind == "step3p5"
        else transformers.AutoModel.from_config
    )
    model = make(
        config, dtype=torch.bfloat16, experts_implementation=implementation, attn_implementation="eager"
    )
    out = model.to(device)(torch.randint(96, (3, 40)).to(device), use_cache=False).last_hidden_state
    out.backward(torch.randn(out.shape).to(out))
    return [out] + [
        weight.grad
        for name, weight in model.named_parameters()
        if ".experts." in name or "embed_tokens" in name
    ]


@pytest.mark.parametrize("kind", FAMILIES)
def test_forward_and_backward_against_eager(device, kind):
    want, got = step(kind, device, "eager"), step(kind, device, "prime_bf16")
    unlimited = step(kind, device, "eager", swiglu_limit=99.0, swiglu_limits=[0, 0], mlp_gate_softcap=99.0)
    assert len(want) >= 4
    # Eager rounds before it clamps. A value close to the limit may therefore be clamped in only one of the
    # two implementations, which is why the gradients get a wider tolerance.
    assert relative_error(got[0], want[0]) < 0.015 and max(map(relative_error, got, want)) < 0.12
    assert max(map(relative_error, unlimited, want)) > 0.4


@pytest.mark.parametrize(("theirs", "ours"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")])
def test_ungated_gelu_against_eager(device, theirs, ours):
    want, got = (tiny("nemotron_h", device, name, mlp_hidden_act=theirs) for name in ("eager", "prime_bf16"))
    assert relative_error(logits(got), logits(want)) < 0.02
    assert not experts_of(got).has_gate and layout_of(experts_of(got)).activation == ours
