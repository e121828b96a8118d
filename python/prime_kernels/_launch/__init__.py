"""Implements `prime-kernels run`, which turns our integrations on in a command and in its child processes.

`supervisor.py` starts the command with `startup/` on its `PYTHONPATH`, so every Python process imports
`startup/sitecustomize.py`. That module waits until a host library (transformers or Prime-RL) is imported, and
then calls the function in `hosts.py` that patches the library.
"""

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from ..recipe import model_recipe

_FOLDER = Path(__file__).parent


def checked_recipe(text: str) -> str:
    """Checks the value of `--recipe`, and returns the text that the child processes will read.

    A name is returned unchanged. JSON is returned with every default filled in, so that it overrides all of
    the options in the model's config.
    """
    if not text.lstrip().startswith("{"):
        return model_recipe(recipe=text).default.name
    try:
        options = json.loads(text)
    except ValueError as error:
        raise ValueError(
            f"{text} is not JSON ({error}). In a shell, put the JSON in single quotes, and its strings in "
            "double quotes"
        ) from None
    if "recipe" not in options:
        raise ValueError(f'the JSON must have the key "recipe", but is {text}')
    return json.dumps({"layers": {}} | model_recipe(options).to_dict())


def run(command: list[str], recipe: str | None) -> NoReturn:
    """Replaces this process with the supervisor, so that torch's memory and threads are released."""
    supervisor = sys.executable, "-I", "-S", str(_FOLDER / "supervisor.py")
    os.execv(sys.executable, [*supervisor, str(_FOLDER / "startup"), recipe or "", *command])
