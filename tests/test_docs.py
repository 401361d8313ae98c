"""Every ```python block of the manual runs, in order and in one namespace per page, and every relative link leads
somewhere. A block with ``>>>`` runs as a doctest."""

import doctest
import re
import sys
import types
from pathlib import Path
from urllib.parse import unquote

import pytest

import rfx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)


def examples(page):
    """Each Python block, and how many lines of the page come before it."""
    text = page.read_text("utf-8")
    for match in BLOCK.finditer(text):
        if match[2] in ("python", "pycon"):
            yield re.sub(rf"(?m)^{match[1]}", "", match[3]), text.count("\n", 0, match.start(3))


def run_examples(page, namespace):
    for code, line in examples(page):
        if not re.search(r"^>>>", code, re.M):
            exec(compile("\n" * line + code, str(page), "exec"), namespace)
            continue
        test, report = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line), []
        test.globs = namespace
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = re.findall(r'(?:\]\(|\b(?:src|srcset|href)="|^\[[^\]]+\]: )([^\s)"]+)', text, re.M)
    return [unquote(target) for target in targets if not re.match(r"\w+:", target)]


def broken_links(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType(f"manual_{page.stem}")  # a real module, so that what a page defines can be pickled
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(rfx._backends.registry, "_registered", [])
    monkeypatch.chdir(tmp_path)
    run_examples(page, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_readme_links_to_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(PAGES[0])} >= set(PAGES[1:])


def test_the_op_reference_covers_every_public_name():
    text = (ROOT / "docs/ops.md").read_text("utf-8")
    assert [name for name in rfx.__all__ if not re.search(rf"`{name}[(`]", text)] == []


@pytest.mark.parametrize("block", ["assert x == 2", ">>> x\n2"])
def test_a_wrong_example_is_noticed(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n>>> x = 1\n```\n\n```python\n{block}\n```\n")
    with pytest.raises(AssertionError) as error:
        run_examples(page, {})
    assert "NameError" not in str(error.value)


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[1](page.md#a-b) [2](#c) ![3](d.svg) [4](https://example.org) `x[0](y)`\n")
    assert list(broken_links(page)) == ["#c", "d.svg"]
