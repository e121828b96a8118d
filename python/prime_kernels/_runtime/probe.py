"""A script that prints, as JSON, each kernel's back end on one GPU.

registry.py runs it in a child process, so that the calling process does not have to start the CUDA driver.
"""

import importlib.util
import json
import sys


def _main(library: str, ordinal: str) -> None:
    # Only the Rust extension is loaded. Importing the package would import torch, which takes seconds.
    spec = importlib.util.spec_from_file_location("_native", library)
    assert spec is not None
    native, answers = importlib.util.module_from_spec(spec), {}
    assert spec.loader is not None
    spec.loader.exec_module(native)
    for kernel in native.specs():
        try:
            answers[kernel.name] = "", native.backend(kernel.name, int(ordinal))
        except (RuntimeError, ValueError) as error:
            answers[kernel.name] = type(error).__name__, str(error)
    print(json.dumps(answers))


if __name__ == "__main__":
    _main(*sys.argv[1:])
