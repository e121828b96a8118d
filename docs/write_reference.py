"""Writes reference.md from the signatures and docstrings of the public names.

The script parses the sources and imports none of them. It therefore needs neither a build nor the libraries
that we integrate with, and gives the same text on every machine.

A docstring is Markdown with Google-style sections, such as "Args:". A path such as docs/api.md in it becomes
a link. A constant is described by the string below its assignment, or else by the comment above it.
"""

import ast
import copy
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parent / "reference.md"
SOURCES = PAGE.parent.parent / "python"
# The public modules, in the order of the page. A name that two of them export is described under the first.
MODULES = [
    "prime_kernels",
    *[
        f"prime_kernels.{name}"
        for name in (
            "transformers",
            "prime_rl",
            "vllm",
            "nvfp4_moe",
            "mxfp8_moe",
            "flash_moe",
            "moe_experts",
            "dense",
            "fp8",
            "optim",
            "checkpoint",
            "formats",
        )
    ],
]

_INTRODUCTION = """\
<!-- docs/write_reference.py writes this page. Change the docstrings, and then run that script. -->

# Reference

This page gives the signature and the docstring of every public name. [API](api.md) has the notation for
shapes, the promises that every call keeps, and the ops. The examples assume `import torch` and
`from prime_kernels import *`."""
_COLUMNS = 110
# These sections are lists of "name: description".
_LIST_TITLES = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
_SECTION = re.compile(r"^([A-Z]\w+):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_PAGE_PATH = re.compile(r"(\]\()?(`?)(?<![\w/])docs/(\w+\.md(?:#[\w-]+)?)\2")


class Definition(NamedTuple):
    """The statement that defines a name, and the module that holds the statement."""

    module: str
    node: ast.stmt


def path_of(module: str) -> Path:
    path = SOURCES.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def source_of(module: str) -> str:
    return path_of(module).read_text("utf-8")


@functools.cache
def tree_of(module: str) -> ast.Module:
    return ast.parse(source_of(module))


def names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def find(module: str, name: str) -> Definition | None:
    """Follows relative imports to the definition of `name`. Returns None if no source of ours defines it."""
    if not path_of(module).exists():
        return None
    package = module.split(".")[: None if path_of(module).name == "__init__.py" else -1]
    for node in tree_of(module).body:
        if name in names_bound_by(node):
            return Definition(module, node)
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    return find(
                        ".".join([*package[: len(package) + 1 - node.level], node.module]), alias.name
                    )
    return None


def exports(module: str) -> Iterator[tuple[str, Definition]]:
    """Yields the dotted path and the definition of each name in `__all__`, except the submodules."""
    listing = find(module, "__all__")
    assert listing and isinstance(listing.node, ast.Assign), f"{module} must have an __all__"
    for name in ast.literal_eval(listing.node.value):
        if (path := f"{module}.{name}") not in MODULES:
            definition = find(module, name)
            assert definition, f"{path} must be defined in a Python source, or be listed in MODULES"
            yield path, definition


class _AliasExpander(ast.NodeTransformer):
    """Spells out type aliases, which have no entry on the page, and removes the quotes around types."""

    def __init__(self, module: str) -> None:
        self.module = module

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self.visit(ast.parse(node.value, mode="eval").body) if isinstance(node.value, str) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        # The strings in a Literal are values, not quoted types.
        return node if ast.unparse(node.value) == "Literal" else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        found = find(self.module, node.id)
        if found and isinstance(found.node, ast.Assign) and not isinstance(found.node.value, ast.Call):
            return _AliasExpander(found.module).visit(copy.deepcopy(found.node.value))
        return node


def annotation(module: str, node: ast.expr) -> str:
    # A union that is nested in another needs none of the parentheses that `unparse` would give it.
    return " | ".join(map(ast.unparse, _union_members(_AliasExpander(module).visit(copy.deepcopy(node)))))


def _union_members(node: ast.expr) -> list[ast.expr]:
    return _union_members(node.left) + _union_members(node.right) if isinstance(node, ast.BinOp) else [node]


def parameter(module: str, name: str, type_: ast.expr | None, default: ast.expr | None = None) -> str:
    text = name if type_ is None else f"{name}: {annotation(module, type_)}"
    return text if default is None else f"{text} = {ast.get_source_segment(source_of(module), default)}"


def parameters(module: str, function: ast.FunctionDef) -> list[str]:
    """Returns each parameter as it is written in a signature, without `self` or `cls`."""
    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults]
    texts = [
        parameter(module, arg.arg, arg.annotation, default)
        for arg, default in zip(positional, defaults, strict=True)
    ]
    if args.posonlyargs:
        texts.insert(len(args.posonlyargs), "/")
    if args.vararg:
        texts.append(parameter(module, f"*{args.vararg.arg}", args.vararg.annotation))
    elif args.kwonlyargs:
        texts.append("*")
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        texts.append(parameter(module, arg.arg, arg.annotation, default))
    if args.kwarg:
        texts.append(parameter(module, f"**{args.kwarg.arg}", args.kwarg.annotation))
    return [text for text in texts if text not in ("self", "cls")]


def fields(module: str, class_: ast.ClassDef) -> list[str]:
    """Returns the parameters that a dataclass or a NamedTuple takes from its annotations."""
    return [
        "*" if kind == "KW_ONLY" else parameter(module, ast.unparse(node.target), node.annotation, node.value)
        for node in class_.body
        if isinstance(node, ast.AnnAssign)
        if not (kind := ast.unparse(node.annotation)).startswith("ClassVar")
        if node.value is None or "init=False" not in ast.unparse(node.value)
    ]


def code_block(code: str, language: str = "py") -> str:
    """The language is never "python", because the tests run every block of the docs that is marked so."""
    return f"```{language}\n{code}\n```"


def signature(name: str, texts: list[str], result: str = "") -> str:
    line = f"{name}({', '.join(texts)}){result}"
    if len(line) > _COLUMNS:
        line = "\n".join([f"{name}(", *[f"    {text}," for text in texts], f"){result}"])
    return code_block(line)


def function_signature(module: str, function: ast.FunctionDef) -> str:
    result = "" if function.returns is None else annotation(module, function.returns)
    decorators = [ast.unparse(decorator) for decorator in function.decorator_list]
    if {"property", "cached_property"} & set(decorators):
        return code_block(f"{function.name}: {result}")
    prefix = "".join(f"@{name}\n" for name in decorators if name in ("classmethod", "staticmethod"))
    return signature(prefix + function.name, parameters(module, function), result and f" -> {result}")


def markdown(docstring: str | None) -> str:
    text = _SECTION.sub(_section, f"{docstring or ''}\n").replace("```python", "```py")
    # The odd pieces are code blocks, in which a path must stay as it is.
    pieces = text.split("```")
    pieces[::2] = [_PAGE_PATH.sub(_page_link, piece) for piece in pieces[::2]]
    return re.sub(r"\n{3,}", "\n\n", "```".join(pieces)).strip()


def _page_link(match: re.Match[str]) -> str:
    is_in_link, page = match[1], match[3]
    return f"]({page}" if is_in_link else f"[{page}]({page})"


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title in _LIST_TITLES:
        items = [_list_item(item) for item in re.split(r"\n+(?=\S)", body)]
        title, body = _LIST_TITLES[title], "\n".join(items)
    elif body.startswith(">>>"):
        body = code_block(re.sub(r" +# doctest:.*", "", body), "pycon")
    return f"\n**{title}**\n\n{body}\n\n"


def _list_item(item: str) -> str:
    item = item.replace("\n    ", "\n  ")
    if match := re.match(r"([\w*.]+(?:,\s+[\w*.]+)*):(\s.*)", item, re.DOTALL):
        item = ", ".join(f"`{name.strip()}`" for name in match[1].split(",")) + f":{match[2]}"
    return f"- {item}"


def link(path: str) -> str:
    return f"[`{path}`](#{path.replace('.', '').lower()})"


def describe_constant(name: str, module: str, node: ast.Assign | ast.AnnAssign) -> Iterator[str]:
    if isinstance(node.value, ast.Constant):
        yield code_block(f"{name} = {ast.unparse(node.value)}")
    body = tree_of(module).body
    below = next(iter(body[body.index(node) + 1 :]), None)
    if isinstance(below, ast.Expr) and isinstance(below.value, ast.Constant):
        yield markdown(inspect.cleandoc(str(below.value.value)))
    else:
        above = reversed(source_of(module).splitlines()[: node.lineno - 1])
        comment = [line[2:] for line in takewhile(lambda line: line.startswith("#"), above)]
        yield markdown("\n".join(reversed(comment)))


def bases_of(module: str, class_: ast.ClassDef) -> list[Definition]:
    return [found for base in class_.bases if (found := find(module, ast.unparse(base)))]


def methods_of(
    module: str, class_: ast.ClassDef, homes: dict[Definition, str]
) -> dict[str, tuple[str, ast.FunctionDef]]:
    """Returns each method with its module, by name. Inherited ones count unless their class has an entry."""
    methods: dict[str, tuple[str, ast.FunctionDef]] = {}
    # Of a property's getter and setter, the getter comes first.
    for node in class_.body:
        if isinstance(node, ast.FunctionDef):
            methods.setdefault(node.name, (module, node))
    for base in bases_of(module, class_):
        if base not in homes and isinstance(base.node, ast.ClassDef):
            for name, method in methods_of(base.module, base.node, homes).items():
                methods.setdefault(name, method)
    return methods


def describe_class(
    path: str, module: str, class_: ast.ClassDef, homes: dict[Definition, str]
) -> Iterator[str]:
    methods = methods_of(module, class_, homes)
    constructor = methods.get("__new__") or methods.get("__init__")
    yield signature(
        f"class {class_.name}", parameters(*constructor) if constructor else fields(module, class_)
    )
    yield markdown(ast.get_docstring(class_))
    for base in bases_of(module, class_):
        if base in homes:
            yield f"This class also has the methods and attributes of {link(homes[base])}."
    for name, (method_module, method) in methods.items():
        # Only torch calls `extra_repr`.
        if not name.startswith("_") and name != "extra_repr":
            yield f"#### `{path}.{name}`"
            yield function_signature(method_module, method)
            yield markdown(ast.get_docstring(method))


def describe(path: str, definition: Definition, homes: dict[Definition, str]) -> Iterator[str]:
    module, node = definition
    yield f"### `{path}`"
    if homes[definition] != path:
        yield f"This is {link(homes[definition])}."
    elif isinstance(node, ast.FunctionDef):
        yield function_signature(module, node)
        yield markdown(ast.get_docstring(node))
    elif isinstance(node, ast.ClassDef):
        yield from describe_class(path, module, node, homes)
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        yield from describe_constant(path.rpartition(".")[2], module, node)


def reference() -> str:
    """Returns the text of the page."""
    # The dotted path under which each definition is described.
    homes: dict[Definition, str] = {}
    for module in MODULES:
        for path, definition in exports(module):
            homes.setdefault(definition, path)
    blocks = [_INTRODUCTION, "\n".join(f"- {link(module)}" for module in MODULES)]
    for module in MODULES:
        blocks += [f"## `{module}`", markdown(ast.get_docstring(tree_of(module)))]
        for path, definition in exports(module):
            blocks += describe(path, definition, homes)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
