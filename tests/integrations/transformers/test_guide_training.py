"""The guide's two jobs in transformers, up to serving. tests/integrations/vllm serves their results."""

from pathlib import Path

import pytest
import torch
from reference import decode_nvfp4
from support import assert_same_bits, relative_error

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

from guide import LORA, QAT, follow, loss_on, save_tiny_granite  # noqa: E402
from models import experts_of, logits, packed_parts, stored_tensors  # noqa: E402

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tiny_granite()


def test_quantization_aware_training_lowers_the_loss_and_exports_the_trained_weights(source):
    job = follow(QAT)
    before = load(source, experts_implementation="prime_nvfp4_a16").to(job.model.device)
    assert loss_on(job.data, job.exported) < loss_on(job.data, before) - 0.02
    assert not torch.equal(experts_of(job.model).down_proj, experts_of(before).down_proj)
    assert_same_bits(logits(job.exported), logits(job.model))
    assert transformers.AutoTokenizer.from_pretrained("export")("a").input_ids == [ord("a")]

    # The files are decoded here in plain torch. NVFP4 moves Gaussian weights by about a tenth.
    tensors = stored_tensors(Path("export"))
    stems = sorted(name for name in tensors if name.endswith("down_proj.weight"))
    for stem, master in zip(stems, experts_of(job.model).down_proj, strict=True):
        values = decode_nvfp4(tensors[stem], tensors[f"{stem}_scale"].view(torch.uint8))
        assert 0.05 < relative_error(values * tensors[f"{stem}_scale_2"], master) < 0.11


def test_lora_lowers_the_loss_and_leaves_the_experts_in_four_bits(source):
    job = follow(LORA)
    base = load("base").to(job.model.device)
    assert loss_on(job.data, job.model) < loss_on(job.data, base) - 0.02
    assert packed_parts(base)
    assert_same_bits(packed_parts(job.model), packed_parts(base))
    assert_same_bits(logits(peft.PeftModel.from_pretrained(base, "adapter")), logits(job.model))
