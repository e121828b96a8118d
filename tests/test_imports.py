"""Which parts of the source may use which."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python" / "prime_kernels"


def python_imports():
    """Each part of the package, with the path of a name that it imports from another part."""
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
                path = [*own[: -node.level], *(node.module or "").split("."), alias.name]
                path = [part for part in path if part]
                if path[0] != own[0]:
                    yield own[0], path


def test_no_package_imports_anothers_private_parts():
    imports = list(python_imports())
    assert len(imports) > 100
    assert [(own, path) for own, path in imports if any(part.startswith("_") for part in path[1:])] == []


@pytest.mark.parametrize("integration", ["prime_rl", "transformers", "vllm"])
def test_the_integrations_use_public_names_and_what_is_made_for_them(integration):
    used = {path[0] for own, path in python_imports() if own == integration}
    shared = {"_checkpoint", "_checks", "_foreign", "_options"}
    assert "moe" in used and {name for name in used if name.startswith("_")} <= shared


def test_the_rust_modules_import_one_way():
    graph = {}
    for file in (ROOT / "src").rglob("*.rs"):
        own, code = file.relative_to(ROOT / "src").with_suffix("").parts[0], file.read_text()
        for names in re.findall(r"^use crate::(\w+|\{[^}]*\})", code, re.MULTILINE):
            graph.setdefault(own, set()).update(set(re.findall(r"\w+", names)) - {own})
        assert own == "python" or "pyo3" not in code, file
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("cuda") < order.index("backend") < order.index("lower") < order.index("python")
