"""The floors of the frameworks, the errors below them, and what show_config says."""

import configparser
import platform
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import rfx
from rfx import _report
from rfx._core import recipes
from rfx._versions import FLOORS, older

ROOT = Path(__file__).parents[1]


def test_the_package_the_oldest_environment_and_the_manual_name_the_same_floors():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    declared = "\n".join([config["options"]["install_requires"], *config["options.extras_require"].values()])
    assert dict(re.findall(r"^(\w+)>=(.+)$", declared, re.M)) == FLOORS
    pinned = re.findall(r"^(\w+)(?:-cpu)?==([\d.]+)", (ROOT / "requirements-oldest.txt").read_text(), re.M)
    assert {(name, version.removesuffix(".0")) for name, version in pinned} == set(FLOORS.items())
    rows = re.findall(r"^\| (\w+) \| ([\d.]+) \|", (ROOT / "docs/platforms.md").read_text("utf-8"), re.M)
    assert {name.lower(): floor for name, floor in rows} == {"python": "3.11", **FLOORS}


@pytest.mark.parametrize("version", ["2.9.1", "2.9.0+cu128", "1.13.1", "2.2.0.dev20231010"])
def test_an_earlier_release_is_older(version):
    assert older(version, "2.10")


@pytest.mark.parametrize("version", ["2.10", "2.10.0rc1", "2.10.0a0+git1", "2.11.0.dev20260101", "3.0.0", "10.0"])
def test_the_release_its_development_builds_and_later_ones_are_not(version):
    assert not older(version, "2.10")


def test_compiling_on_an_old_torch_names_the_version_that_it_needs(monkeypatch):
    import torch

    from rfx_torch._compile import compile

    monkeypatch.setattr(torch, "__version__", "2.8.0+cpu")
    with pytest.raises(ImportError, match=r"rfx_torch.compile needs torch 2.10 or later, but this is torch 2.8.0\+cpu"):
        compile(lambda x: x)


def shown(capsys):
    rfx.show_config()
    return capsys.readouterr().out.splitlines()


def test_a_torch_below_the_floor_is_refused_by_its_version(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__="2.7.1"))
    monkeypatch.delitem(sys.modules, "rfx_torch", raising=False)
    message = "rfx_torch needs torch 2.8 or later, but this is torch 2.7.1. Upgrade torch."
    with pytest.raises(ImportError, match=re.escape(message)):
        import rfx_torch  # noqa: F401
    assert {"torch 2.7.1 (rfx needs 2.8 or later)", f"Triton kernels: off ({message})"} <= set(shown(capsys))


def test_show_config_gives_the_versions_and_loads_no_framework():
    import torch

    code = "import sys, rfx; rfx.show_config(); assert not {'torch', 'tensorflow', 'jax'} & set(sys.modules)"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[:4] == [
        f"rfx {rfx.__version__}",
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
        f"numpy {np.__version__}",
        f"torch {torch.__version__} (not loaded)",
    ]
    assert re.fullmatch(r"tensorflow 2\.\S+ \(not loaded\)\njax 0\.\S+ \(not loaded\)", "\n".join(lines[4:6]))
    assert lines[6:] == ["recipe cache: on", "native kernels: on", "Triton kernels: off (torch is not loaded)"]


def test_show_config_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(recipes, "_pattern", None)
    monkeypatch.setattr(_report, "FLOORS", {"no_such_framework": "1.0"})
    assert shown(capsys)[2:4] == [
        "no_such_framework not installed",
        "recipe cache: off (not built; reinstall with a C compiler)",
    ]
