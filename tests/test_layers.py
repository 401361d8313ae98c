"""The folders of rfx import one way, and each keeps to its own job."""

import ast
import functools
from importlib.util import resolve_name
from pathlib import Path

import rfx

ROOT = Path(__file__).parent.parent
LAYERS = ["_backends", "_engines", "_core", "_ops", "_interop"]


@functools.cache
def nodes(*packages):
    paths = [path for package in packages for path in sorted((ROOT / package).rglob("*.py"))]
    assert paths
    return [(path.relative_to(ROOT), node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imports():
    """Each file of rfx with each full name that it imports, split at the dots."""
    for path, node in nodes("rfx"):
        if isinstance(node, ast.Import):
            yield from [(path, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
            yield from [(path, [*module.split("."), alias.name]) for alias in node.names]


def layer(parts):
    return LAYERS.index(parts[1]) if len(parts) > 1 and parts[1] in LAYERS else len(LAYERS)


def test_a_folder_imports_only_from_those_before_it():
    assert [(path, name) for path, name in imports() if name[0] == "rfx" and layer(name) > layer(path.parts)] == []


def test_only_the_registry_imports_the_packages_of_the_frameworks():
    assert {path.as_posix() for path, name in imports() if name[0] in ("rfx_torch", "rfx_tf", "rfx_jax")} == {
        "rfx/_backends/registry.py"
    }


def test_the_packages_of_the_frameworks_use_the_stated_interface():
    found = {
        (path.as_posix(), node.module)
        for path, node in nodes("rfx_torch", "rfx_tf", "rfx_jax")
        if isinstance(node, ast.ImportFrom) and node.level == 0 and node.module.startswith("rfx.")
    }
    others = [(path, name) for path, name in found if name not in ("rfx._frameworks", "rfx.data", "rfx.data.pipeline")]
    assert [(path, name) for path, name in others if "_triton/" not in path or "._engines" not in name] == []


def test_backends_and_engines_name_no_dim_or_tensor():
    def names(node):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("torch", "tf", "tensorflow"):
            return set()  # a framework's own class
        return {getattr(node, field, None) for field in ("id", "attr", "name")}

    found = nodes("rfx/_backends", "rfx/_engines")
    assert [(path, node.lineno) for path, node in found if names(node) & {"Dim", "Tensor", "TensorDict"}] == []


def test_only_the_core_assigns_the_slots_of_dims_and_tensors():
    slots = {*rfx.Dim.__slots__, *rfx.Tensor.__slots__}

    def assigns(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setattr", "__setattr__")):
            return any(isinstance(given, ast.Constant) and given.value in slots for given in node.args[:2])
        if not isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Load):
            return False
        return node.attr in slots and ast.unparse(node.value) != "self"  # another class may use the same names

    found = [(path, node.lineno) for path, node in nodes("rfx", "rfx_torch", "rfx_tf", "rfx_jax") if assigns(node)]
    assert found and [(path, line) for path, line in found if path.parts[1] != "_core"] == []
