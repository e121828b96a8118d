"""Each public function and class has a docstring with an example, and the examples run."""

import doctest
import importlib

import pytest
import torch

pytest.importorskip("transformers")

from interface import MODULES

import prime_kernels

PUBLIC = {
    f"{suffix}.{name}"[1:]: value
    for suffix in MODULES
    for module in [importlib.import_module(f"prime_kernels{suffix}")]
    for name in module.__all__
    if callable(value := getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(prime_kernels) | {"torch": torch}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    assert test.examples and doctest.DocTestRunner(verbose=False).run(test).failed == 0
