"""rfx as users get it: installed outside the checkout, where NumPy is the only other package."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rfx

ROOT = Path(__file__).parents[1]
EXAMPLE = """
import numpy as np
import rfx

x = rfx.from_padded(np.array([[4, 5, 9], [9, 9, 9], [6, 9, 9]]), [2, 0, 1])
packed, rows = rfx.pack_padded(x, dims=x.dims)
y = rfx.pad_packed(packed * 10, in_dim=rows, dims=x.dims)
assert y.to_list() == [[40, 50], [], [60]] and rfx.reduce_mean(y, axis=x.dims[1]).to_list() == [45, 0, 60]
"""
MANUAL = f"""
import pathlib, runpy
import rfx, rfx_torch

root = pathlib.Path({str(ROOT)!r})
run_examples = runpy.run_path(root / "tests/test_docs.py")["run_examples"]
for page in ("README.md", "docs/tutorial.md"):
    run_examples(root / page, {{"__name__": "manual"}})
assert not rfx_torch.__file__.startswith(str(root))
"""
NO_TORCH = "Triton kernels: off (torch is not loaded)"


def run(*command, cwd, **variables):
    # GIT_ variables, as a hook has them, would point git at the real repository.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("RFX_", "GIT_", "PYTHON"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree without what git ignores, as a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    return copy


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def install(source, folder, **variables):
    """Install into an empty folder beside NumPy. Returns a function that runs code with nothing else on the path."""
    site = folder / "site"
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, source, cwd=folder, **variables)
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)

    def python(code, *, alone=True, **variables):
        code += f"\nassert rfx.__file__.startswith({str(site)!r})"
        return run(sys.executable, *["-S"] * alone, "-c", code, cwd=folder, PYTHONPATH=str(site), **variables)

    return python


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_a_source_install_runs_an_example_on_the_kernels(kind, built, repository, tmp_path):
    python = install(f"git+{repository.as_uri()}" if kind == "git" else built[kind], tmp_path)
    assert "native kernels: on" in python(EXAMPLE + "rfx.show_config()")
    if kind == "git":
        python(MANUAL, alone=False)


@pytest.mark.slow
def test_the_wheel_runs_an_example_with_the_kernels_on_and_off(built, tmp_path):
    python = install(built["wheel"], tmp_path)
    code = (
        EXAMPLE + "import sys, rfx.data, rfx.testing\nrfx.show_config()\nprint('rfx._engines._kernels' in sys.modules)"
    )
    assert python(code).endswith(f"jax not installed\nrecipe cache: on\nnative kernels: on\n{NO_TORCH}\nTrue\n")
    assert python(code, RFX_NATIVE="0").endswith(f"native kernels: off (RFX_NATIVE=0)\n{NO_TORCH}\nFalse\n")
    python(MANUAL, alone=False)


@pytest.mark.slow
def test_without_a_compiler_the_install_succeeds_and_runs_the_portable_way(built, tmp_path):
    python = install(built["sdist"], tmp_path, CC="false")
    assert "native kernels: off (not built" in python(EXAMPLE + "rfx.show_config()")


@pytest.mark.slow
def test_the_wheel_serves_every_later_python_and_needs_only_numpy(built):
    assert built["wheel"].name.startswith(f"rfx_frontend-{rfx.__version__}-cp311-abi3-")
    info, packages = (
        f"rfx_frontend-{rfx.__version__}.dist-info",
        [path.parent.name for path in ROOT.glob("rfx*/__init__.py")],
    )
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names, metadata = set(wheel.namelist()), wheel.read(f"{info}/METADATA").decode()
    assert {name.split("/")[0] for name in names} == {info, *packages}
    assert names >= {
        "rfx/_engines/_kernels.abi3.so",
        "rfx/_core/_pattern.abi3.so",
        *[f"{package}/py.typed" for package in packages],
    }
    assert re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*$", metadata, re.M) == ["numpy"]
    assert {"torch", "tf", "jax"} <= set(re.findall(r"^Provides-Extra: (\w+)", metadata, re.M))


@pytest.mark.slow
def test_the_wheel_holds_every_module(built, repository):
    """A checkout also imports from a folder without an ``__init__.py``, which a build leaves out."""
    modules = {path.relative_to(repository).as_posix() for path in repository.glob("rfx*/**/*.py")}
    with zipfile.ZipFile(built["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if name.endswith(".py")} == modules


@pytest.mark.slow
def test_the_sdist_holds_the_packages_whole_and_no_tests(built, repository):
    with tarfile.open(built["sdist"]) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    assert {name for name in names if name.startswith(("tests/", "conftest"))} == set()
    assert names >= set(run("git", "ls-files", "rfx*", cwd=repository).split())


def test_the_c_sources_return_no_singleton_without_a_reference():
    """In the headers of Python 3.12, Py_RETURN_NONE and its kin take none. A wheel built there would crash 3.11."""
    sources = {path.name: path.read_text("utf-8") for path in ROOT.glob("rfx/**/*.[ch]")}
    borrowed = re.compile(r"Py_RETURN_\w+|(?:return|[^=!]=|[?:]) Py_(?:None|True|False|NotImplemented)\b")
    assert {"module.c", "pattern.c"} <= sources.keys()
    assert [(name, found) for name, text in sources.items() for found in borrowed.findall(text)] == []


def test_importing_and_using_rfx_loads_no_framework():
    code = EXAMPLE + "import sys, rfx.data, rfx.testing\nprint(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code, cwd=ROOT).split())
    assert loaded & {"rfx", "rfx_torch", "rfx_tf", "rfx_jax", "torch", "tensorflow", "jax"} == {"rfx"}


@pytest.mark.parametrize("status", [0, 3])
def test_make_shows_an_installs_output_only_if_it_fails(status):
    script = f"echo collecting; echo warning >&2; exit {status}"
    command = ["bash", ".ci/quietly", "Installing", "sh", "-c", script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    failure = f"failed:\n$ sh -c {script}\ncollecting\nwarning\n"
    assert (done.returncode, done.stdout) == (status, "")
    assert re.sub(r"\d+ s", "N s", done.stderr) == "Installing ... " + (failure if status else "done in N s\n")
