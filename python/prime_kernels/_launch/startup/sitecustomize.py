"""Turns on each integration once its host library has been imported. Until then it imports nothing of ours.

Every Python that the command starts runs this, also one of another environment.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
from typing import Any

# For each module of a host, the function of `hosts.py` that takes it.
_WAITING = {"transformers.modeling_utils": "on_transformers"}
if os.environ.get("PRIME_KERNELS_RUN_RECIPE"):
    _WAITING.update({"prime_rl.trainer.model": "on_trainer", "prime_rl.configs.inference": "on_sampler"})
# Our integrations import from these, so they wait until no module of theirs is half imported.
_IMPORTED_BY_US = "transformers", "peft", "prime_kernels"


class _Watcher(threading.local):
    """A finder that lets the others find each module, and only adds a step after its import."""

    depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not _WAITING or not (name in _WAITING or name.partition(".")[0] in _IMPORTED_BY_US):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self.execute, name, spec.loader)
        return spec

    def execute(self, name: str, loader: Any, module: Any) -> None:
        del vars(loader)["exec_module"]
        is_counted = not name.startswith("prime_rl.")
        self.depth += is_counted
        try:
            loader.exec_module(module)
        finally:
            self.depth -= is_counted
        if not is_counted:
            _turn_on(name)
        elif self.depth == 0 and _is_waiting_for_transformers():
            _turn_on("transformers.modeling_utils")


def _is_waiting_for_transformers() -> bool:
    """An environment that lacks our package runs as it would without the launcher."""
    name = "transformers.modeling_utils"
    return name in _WAITING and name in sys.modules and importlib.util.find_spec("prime_kernels") is not None


def _turn_on(name: str) -> None:
    function = _WAITING.pop(name)
    getattr(importlib.import_module("prime_kernels._launch.hosts"), function)(sys.modules[name])


def _run_the_hidden_one() -> None:
    """Python imports only the first `sitecustomize` on its path, and the environment may have its own."""
    rest = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Watcher())
_run_the_hidden_one()
