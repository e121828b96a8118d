"""`prime-kernels run`: runs a command with our integrations on, in each Python process that it starts.

`startup/` goes on the command's `PYTHONPATH`, so each Python imports the `sitecustomize` there. That waits
until a host library is imported, and then calls `hosts.py`.
"""

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from ..recipe import model_recipe

_FOLDER = Path(__file__).parent


def checked_recipe(text: str) -> str:
    """Returns a name as it is, and JSON with each default filled in."""
    if not text.lstrip().startswith("{"):
        return model_recipe(recipe=text).default.name
    options = json.loads(text)
    if "recipe" not in options:
        raise ValueError(f'the JSON must have the key "recipe", but is {text}')
    return json.dumps({"layers": {}} | model_recipe(options).to_dict())


def run(command: list[str], recipe: str | None) -> NoReturn:
    """Turns this process into the supervisor, which holds neither torch's memory nor its threads."""
    supervisor = sys.executable, "-I", "-S", str(_FOLDER / "supervisor.py")
    os.execv(sys.executable, [*supervisor, str(_FOLDER / "startup"), recipe or "", *command])
