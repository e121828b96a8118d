"""Which parts of the source may use which."""

import ast
import graphlib
import importlib
import importlib.util
import re
from pathlib import Path

import pytest
from support import HELPERS, ROOT

PACKAGE = ROOT / "python" / "prime_kernels"
TREES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}
# The one file for each host that may use its private names.
HOST_FILES = {
    "torch": "prime_kernels._runtime.torch_private",
    "transformers": "prime_kernels.transformers._host",
    "peft": "prime_kernels.transformers._peft",
    "vllm": "prime_kernels.vllm._host",
    "prime_rl": "prime_kernels.prime_rl._host",
}


def imports(name):
    """Yields the module and the name of each import from our own package, those inside functions too."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), name.rpartition(".")[0]
            )
            yield from ((module, alias.name) for alias in node.names)


def area(name):
    return name.split(".")[:2]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_package_imports_anothers_private_parts():
    paths = [
        f"{module}.{item}"
        for name in TREES
        for module, item in imports(name)
        if area(f"{module}.{item}") != area(name)
    ]
    assert len(paths) > 100
    assert [path for path in paths if any(map(is_private, path.split(".")[2:]))] == []


@pytest.mark.parametrize("integration", ["prime_rl", "transformers", "vllm"])
def test_the_integrations_use_public_names_only(integration):
    inside = ["prime_kernels", integration]
    imported = {
        pair for name in TREES if area(name) == inside for pair in imports(name) if area(pair[0]) != inside
    }
    assert ("prime_kernels", "moe") in imported
    for module, item in imported:
        assert "._" not in module and item in importlib.import_module(module).__all__, (module, item)


def test_the_python_modules_import_one_way():
    def source(module, item):
        return next(
            (
                name
                for name in (f"{module}.{item}", module)
                for name in (name, f"{name}.__init__")
                if name in TREES
            ),
            module,
        )

    graph = {name: {source(*pair) for pair in imports(name) if pair[1] != "_native"} for name in TREES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("prime_kernels.recipe") < order.index("prime_kernels.formats.base")
    assert order.index("prime_kernels.formats.base") < order.index("prime_kernels.layers.projection")


def private_names(tree):
    """Those that the code reads from another object, or imports from another library."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Call):
            yield from (keyword.arg or "" for keyword in node.keywords)
            if getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
                yield str(getattr(node.args[1], "value", ""))


def foreign_names(name):
    """The private names in a module that the package does not define. Ours on a host's object say "prime"."""
    ours = {"_asdict", "_fields", "_replace", "_json"}
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and getattr(node.value, "id", "") == "self"
        ):
            ours.add(node.attr)
    found = {item for item in private_names(TREES[name]) if is_private(item) and item not in ours}
    # Torch documents its `_foreach_` functions.
    return {item for item in found if not re.match(r"_foreach_|.*prime_(?!rl)", item)}


def test_a_hosts_private_names_stand_in_one_file():
    # The benchmark times whatever other libraries offer, under any name.
    others = [name for name in TREES if name not in HOST_FILES.values() and "._bench." not in name]
    assert {name: found for name in others if (found := foreign_names(name))} == {}


@pytest.mark.parametrize("host", HOST_FILES)
def test_each_private_name_exists_in_its_host(host):
    if host == "prime_rl":
        # It is on no index, so its stand-in answers for it.
        files = [HELPERS / "trainer.py", ROOT / "tests" / "integrations" / "prime_rl" / "test_prime_rl.py"]
    elif (spec := importlib.util.find_spec(host)) is None:
        pytest.skip(f"needs {host}")
    else:
        files = Path(spec.origin).parent.rglob("*.py*")
    missing = foreign_names(HOST_FILES[host])
    assert missing
    for file in (file for file in files if missing and file.suffix != ".pyc"):
        text = file.read_text(errors="ignore")
        missing = {name for name in missing if not (name in text and re.search(rf"\b{name}\b", text))}
    assert missing == set()


def test_the_rust_modules_import_one_way():
    graph = {}
    for file in (ROOT / "src").rglob("*.rs"):
        module, code = file.relative_to(ROOT / "src").with_suffix("").parts[0], file.read_text()
        for names in re.findall(r"^use crate::(\w+|\{[^}]*\})", code, re.MULTILINE):
            graph.setdefault(module, set()).update(set(re.findall(r"\w+", names)) - {module})
        assert module == "python" or "pyo3" not in code, file
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("cuda") < order.index("backend") < order.index("lower") < order.index("python")
