"""The generated reference is current, and the links between the pages resolve."""

import re
import runpy
from collections import Counter
from urllib.parse import unquote

import pytest
from interface import MODULES
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    """The text of a page without its code blocks and comments, which hold no headings or links."""
    text = re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    return re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL)


def anchors(page):
    """GitHub lowers a heading's case, drops its punctuation, hyphenates its spaces and numbers any repeat."""
    found, counts = set(), Counter()
    for heading in re.findall(r"^#{1,6} +(.*?) *$", prose(page), re.MULTILINE):
        shown = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
        anchor = re.sub(r"[^\w\- ]", "", shown.lower()).replace(" ", "-")
        found.add(f"{anchor}-{counts[anchor]}" if counts[anchor] else anchor)
        counts[anchor] += 1
    return found


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r'(?:src|href)="([^"]+)"', text)
    targets += re.findall(r"^\[[^\]]+\]: +(\S+)$", text, re.MULTILINE)
    broken = []
    for target in dict.fromkeys(targets):
        if re.match(r"[a-z]+:", target):
            continue
        path, _, anchor = unquote(target).partition("#")
        file = page.parent / path if path else page
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file)):
            broken.append(target)
    return broken


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(ROOT / "docs" / "write_reference.py")


def test_the_reference_is_what_the_script_writes(script):
    is_current = script["PAGE"].read_text("utf-8") == script["reference"]()
    assert is_current, "docs/reference.md is out of date: run python docs/write_reference.py"


def test_the_reference_covers_every_public_module(script):
    assert {f"prime_kernels{suffix}" for suffix in [*MODULES, ".vllm"]} == set(script["MODULES"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_the_link_check_sees_a_wrong_file_and_a_wrong_anchor(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# Hopper's `a.b_c`\n## Twice\n## Twice\n```sh\n# Comment\n```\n"
        "[a](#hoppers-ab_c) [b](page.md#twice-1) [c](https://example.com) `f[0](x)`\n"
        "[d](#twice-2) [`e`](other.md) [f](#comment)\n"
    )
    assert broken_links(page) == ["#twice-2", "other.md", "#comment"]
