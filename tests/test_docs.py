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
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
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
    """Those of the headings, and of the docstrings that the site puts in the place of a line ``::: name``."""
    titles, names = [re.findall(rf"^{start} (.*)", prose(page), re.M) for start in ("#+", ":::")]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles} | set(names)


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
@pytest.mark.again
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


def test_some_page_links_to_every_example_and_picture():
    linked = {(page.parent / link.partition("#")[0]).resolve() for page in PAGES for link in links(page)}
    files = {*ROOT.glob("examples/*.py"), *ROOT.glob("docs/**/*.svg")} - {ROOT / "examples/demo.py"}  # `make demo`
    assert {path.resolve() for path in files} - linked == set()


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md"])
def test_the_first_pages_import_only_rfx_and_torch(name):
    code = "\n".join(code for code, _ in examples(ROOT / name))
    imports = re.findall(r"^(?:>>> )? *(?:from (\S+) import .*|import (.*))", code, re.M)
    packages = {module.partition(".")[0] for found in imports for module in "".join(found).split(", ")}
    assert packages - sys.stdlib_module_names == {"rfx", "rfx_torch", "torch"}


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


def test_a_link_to_a_name_that_the_page_does_not_list_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("::: rfx.pad\n[1](#rfx.pad) [2](#rfx.slice)\n")
    assert list(broken_links(page)) == ["#rfx.slice"]
