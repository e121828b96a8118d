"""The guide's two jobs that end in `vllm serve`, from training to the output of vLLM's MoE block.

The server needs a GPU. So vLLM's own parsers read the page's command and its request, and vLLM's model code
then loads the files on the CPU with the arguments that the command gave.
"""

import importlib.util
from pathlib import Path

import pytest
from support import relative_error

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

from sampler import Sampler, assert_has_the_trainers_bits, tokens  # isort: skip
from guide import LORA, QAT, follow, save_tiny_granite
from vllm import EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_granite()


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def serve(job, parser):
    """Returns the loaded model, and the folder of the adapter that the job's request names, if any."""
    arguments, defaults = (parser.parse_args(words) for words in (job.vllm[1:], job.vllm[1:3]))
    ServeSubcommand().validate(arguments)
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in EngineArgs.__dataclass_fields__ and value != getattr(defaults, name)
    }
    adapters = {adapter.name: Path(adapter.path) for adapter in arguments.lora_modules or ()}
    request = CompletionRequest.model_validate_json(job.curl[job.curl.index("-d") + 1])
    assert job.curl[1] == f"localhost:{arguments.port}/v1/completions" and not request.model_extra
    assert request.model in (arguments.model_tag, *adapters)
    return Sampler(Path(arguments.model_tag).resolve(), **given), adapters.get(request.model)


def test_the_export_is_served_with_the_trained_models_bits(parser):
    sampler, adapter = serve(job := follow(QAT), parser)
    assert adapter is None
    assert_has_the_trainers_bits(sampler, job.model.cpu())


def test_the_adapter_is_served_with_the_trained_models_bits(parser):
    sampler, adapter = serve(job := follow(LORA), parser)
    sampler.use_adapters([None] * len(tokens()))
    without_adapter = sampler(tokens())[0]
    sampler.use_adapters([adapter] * len(tokens()))
    assert_has_the_trainers_bits(sampler, job.model.get_base_model().cpu())
    assert relative_error(sampler(tokens())[0], without_adapter) > 0.01
