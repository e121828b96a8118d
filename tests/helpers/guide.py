"""Runs the code blocks of docs/guide.md as the page has them, with a tiny model under Granite's name."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from support import ROOT

from prime_kernels.__main__ import main

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QAT, LORA = "Quantization-aware training", "LoRA on a quantized model"


def section(heading):
    page = (ROOT / "docs" / "guide.md").read_text("utf-8")
    (text,) = (text for text in page.split("\n## ") if text.startswith(f"{heading}\n"))
    return text


def blocks(heading):
    """Returns the language and the text of each code block under a heading."""
    return re.findall(r"```(\w+)\n(.*?)```", section(heading), re.DOTALL)


def commands(script):
    """Splits a block of shell commands into the words of each command."""
    return [shlex.split(line) for line in script.replace("\\\n", "").splitlines()]


def run_our_command(words):
    """Runs `prime-kernels ...` in this process, which saves importing torch again.

    Where the launcher would replace this process with another program, that program runs as a child.
    """

    def run_and_exit(_, arguments):
        sys.exit(subprocess.run(arguments, timeout=600).returncode)

    assert words[0] == "prime-kernels"
    with patch.object(sys, "argv", words), patch("os.execv", run_and_exit), pytest.raises(SystemExit) as end:
        sys.exit(main())
    assert end.value.code == 0


def save_tiny_granite():
    """A local folder takes precedence over the hub's model of the same name, so the page needs no edit."""
    import tokenizers
    import transformers
    from models import tiny

    tiny("granitemoe", vocab_size=128, tie_word_embeddings=True).save_pretrained(MODEL)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(MODEL)
    return Path(MODEL)


def follow(heading):
    """Does a job's steps in order, in the current folder, up to those that need a GPU.

    Returns the variables of the job's Python blocks, and the words of its `vllm` and `curl` commands.
    """
    variables, served = {}, {}
    for language, text in blocks(heading):
        if language == "python":
            exec(text, variables)
            continue
        for words in commands(text):
            if words[0] == "prime-kernels":
                run_our_command(words)
            else:
                assert words[0] in {"vllm", "curl"} - set(served), f"no test would run {words}"
                served[words[0]] = words
    return SimpleNamespace(**variables, **served)


@torch.no_grad()
def loss_on(data, model):
    ids = torch.stack([row["input_ids"] for row in data]).to(model.device)
    return model.eval()(ids, labels=ids).loss.item()
