"""Writes reference.md from the signatures and docstrings of the public names.

griffe parses the sources and imports none of them. This script therefore needs neither a build nor the
libraries that we integrate with, and gives the same text on every machine.

A docstring is Markdown with Google-style sections, such as "Args:". A path such as docs/api.md in it becomes
a link. A constant is described by the string below its assignment.
"""

import functools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

PAGE = Path(__file__).resolve().parent / "reference.md"
# The public modules, in the order of the page. A name that two of them export is described under the first.
SUBMODULES = (
    "transformers prime_rl vllm nvfp4_moe mxfp8_moe flash_moe moe_experts dense fp8 optim checkpoint formats"
)
MODULES = ["prime_kernels", *(f"prime_kernels.{name}" for name in SUBMODULES.split())]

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
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


@functools.cache
def package() -> griffe.Object | griffe.Alias:
    return griffe.load("prime_kernels", search_paths=[PAGE.parent.parent / "python"], allow_inspection=False)


def code_block(code: str, language: str = "py") -> str:
    """The language is never "python", because the tests run every block of the docs that is marked so."""
    return f"```{language}\n{code}\n```"


def link(path: str) -> str:
    return f"[`{path}`](#{path.replace('.', '').lower()})"


def annotation(expression: str | griffe.Expr | None) -> str:
    """Spells out our type aliases, which have no entry on the page."""
    if not isinstance(expression, griffe.Expr):
        return str(expression)
    pieces = []
    for piece in expression.iterate(flat=True):
        if isinstance(piece, griffe.ExprName) and piece.canonical_path.startswith("prime_kernels."):
            named = package().modules_collection[piece.canonical_path]
            if named.is_attribute and not isinstance(named.value, griffe.ExprCall):
                piece = annotation(named.value)
        pieces.append(str(piece))
    return "".join(pieces)


def signature(name: str, parameters: griffe.Parameters, result: str = "") -> str:
    texts: list[str] = []
    for parameter in parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(text[0] == "*" for text in texts):
            texts.append("*")
        if parameter.name not in ("self", "cls"):
            stars = _STARS.get(parameter.kind, "") if parameter.kind else ""
            default = "" if stars or parameter.default is None else f" = {parameter.default}"
            texts.append(f"{stars}{parameter.name}: {annotation(parameter.annotation)}{default}")
    line = f"{name}({', '.join(texts)}){result}"
    if len(line) > _COLUMNS:
        line = "\n".join([f"{name}(", *[f"    {text}," for text in texts], f"){result}"])
    return code_block(line)


def markdown(docstring: griffe.Docstring | None) -> str:
    text = _SECTION.sub(_section, f"{docstring.value}\n" if docstring else "").replace("```python", "```py")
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


def describe_member(member: griffe.Object) -> Iterator[str]:
    """Describes a function, a method or a property."""
    if isinstance(member, griffe.Function):
        prefix = "".join(f"@{name}\n" for name in member.labels & {"classmethod", "staticmethod"})
        yield signature(prefix + member.name, member.parameters, f" -> {annotation(member.returns)}")
    elif isinstance(member, griffe.Attribute):
        yield code_block(f"{member.name}: {annotation(member.annotation)}")
    yield markdown(member.docstring)


def describe_class(path: str, class_: griffe.Class, homes: dict[str, str]) -> Iterator[str]:
    constructor = class_.members.get("__new__")
    parameters = constructor.parameters if isinstance(constructor, griffe.Function) else class_.parameters
    if "NamedTuple" in map(str, class_.bases):
        fields = (field for field in class_.attributes.values() if "property" not in field.labels)
        parameters = griffe.Parameters(
            *(
                griffe.Parameter(field.name, annotation=field.annotation, default=field.value)
                for field in fields
            )
        )
    yield signature(f"class {class_.name}", parameters)
    yield markdown(class_.docstring)
    # What a class inherits is described with it, unless the base has an entry of its own.
    members = dict(class_.members)
    for base in class_.resolved_bases:
        if base.path in homes:
            yield f"This class also has the methods and attributes of {link(homes[base.path])}."
        else:
            members |= {name: member for name, member in base.members.items() if name not in members}
    for name, member in members.items():
        # Only torch calls `extra_repr`.
        is_public = not name.startswith("_") and name != "extra_repr"
        if (
            is_public
            and isinstance(member, griffe.Object)
            and (member.is_function or "property" in member.labels)
        ):
            yield f"#### `{path}.{name}`"
            yield from describe_member(member)


def describe(path: str, definition: griffe.Object, homes: dict[str, str]) -> Iterator[str]:
    yield f"### `{path}`"
    if homes[definition.path] != path:
        yield f"This is {link(homes[definition.path])}."
    elif isinstance(definition, griffe.Class):
        yield from describe_class(path, definition, homes)
    elif isinstance(definition, griffe.Attribute):
        assert definition.docstring, f"{path} must have a string below its assignment"
        if isinstance(definition.value, str):
            yield code_block(f"{definition.name} = {definition.value}")
        yield markdown(definition.docstring)
    else:
        yield from describe_member(definition)


def exports(module: str) -> Iterator[tuple[str, griffe.Object]]:
    """Yields the dotted path and the definition of each name in `__all__`, except the submodules."""
    for name in package().modules_collection[module].exports:
        if (path := f"{module}.{name}") not in MODULES:
            member = package().modules_collection[path]
            # `nvfp4_moe.grouped_gemm` names both a module and the function in it.
            member = member[name] if member.is_module else member
            yield path, member.final_target if member.is_alias else member


def reference() -> str:
    """Returns the text of the page."""
    # The public path under which each definition is described.
    homes: dict[str, str] = {}
    for module in MODULES:
        for path, definition in exports(module):
            homes.setdefault(definition.path, path)
    blocks = [_INTRODUCTION, "\n".join(f"- {link(module)}" for module in MODULES)]
    for module in MODULES:
        blocks += [f"## `{module}`", markdown(package().modules_collection[module].docstring)]
        for path, definition in exports(module):
            blocks += describe(path, definition, homes)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
