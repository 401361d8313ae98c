"""The reference is made from the docstrings, so every public name has to be on one of its pages, and to have one."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

PAGES = sorted((Path(__file__).parents[1] / "docs/reference").glob("*.md"))
LISTED = [path for page in PAGES for path in re.findall(r"^::: (\S+)$", page.read_text("utf-8"), re.M)]
MODULES = [
    "rfx",
    "rfx.data",
    "rfx.testing",
    "rfx_torch",
    pytest.param("rfx_tf", marks=pytest.mark.tf),
    pytest.param("rfx_jax", marks=pytest.mark.jax),
]


def exports(name):
    module = importlib.import_module(name)
    return {f"{name}.{export}": getattr(module, export) for export in module.__all__}


def members(path, cls):
    """The public methods and properties that rfx defines. Those of tuple and Mapping are Python's to document."""
    for base in cls.__mro__[::-1]:
        for name, member in vars(base).items() if base.__module__.startswith("rfx") else ():
            if not name.startswith("_"):
                yield f"{path}.{name}", member


def docstrings(name):
    found = exports(name)
    for path, export in list(found.items()):
        found.update(members(path, export) if inspect.isclass(export) else ())
    return {path: inspect.cleandoc(thing.__doc__ or "") for path, thing in found.items()}


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_listed_once(name):
    assert [path for path in exports(name) if LISTED.count(path) != 1] == []


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_and_member_has_a_docstring_that_opens_with_one_line(name):
    assert [path for path, text in docstrings(name).items() if not re.match(r".+(\n\n|\Z)", text)] == []


@pytest.mark.parametrize("name", MODULES)
def test_no_docstring_has_a_role_that_markdown_would_show_raw(name):
    assert [path for path, text in docstrings(name).items() if re.search(r":\w+:`", text)] == []


def test_no_private_name_is_listed():
    assert [path for path in LISTED if "._" in path] == []
