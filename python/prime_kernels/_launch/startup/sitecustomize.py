"""Turns on each integration just after its host library has been imported.

Every Python process under `prime-kernels run` imports this module as it starts, including a process from
another environment, which may lack our package. So nothing of ours is imported until a host library is.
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

# The host modules that we still wait for, each with the function of `hosts.py` that patches it.
_WAITING = {"transformers.modeling_utils": "on_transformers"}
if os.environ.get("PRIME_KERNELS_RUN_RECIPE"):
    _WAITING.update({"prime_rl.trainer.model": "on_trainer", "prime_rl.configs.inference": "on_sampler"})
# Our transformers integration imports from these packages. To avoid a circular import, it is turned on only
# when no module of theirs is in the middle of being imported.
_IMPORTED_BY_US = "transformers", "peft", "prime_kernels"


class _Watcher(threading.local):
    """An import finder that lets the other finders find a module, and adds a step after the module runs."""

    # How many imports from `_IMPORTED_BY_US` are in progress on this thread.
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
        """Stands in for the loader's `exec_module` once: runs the module, and turns on what is then ready."""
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
    """Returns whether transformers' models have been imported, and our integration has yet to be turned on.

    The answer is always False in an environment that lacks our package, which then runs as it would without
    the launcher.
    """
    name = "transformers.modeling_utils"
    return name in _WAITING and name in sys.modules and importlib.util.find_spec("prime_kernels") is not None


def _turn_on(name: str) -> None:
    function = _WAITING.pop(name)
    getattr(importlib.import_module("prime_kernels._launch.hosts"), function)(sys.modules[name])


def _run_the_hidden_one() -> None:
    """Runs the environment's own `sitecustomize`, if any. Python imports only the first on its path."""
    rest = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Watcher())
_run_the_hidden_one()
