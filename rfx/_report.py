"""What rfx runs on in this process."""

from __future__ import annotations

import platform
import sys

import rfx

from ._backends import backend_named
from ._core import recipes
from ._engines import native
from ._versions import FLOORS, older

# The names under which a module is installed.
_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu", "tensorflow-rocm")}


def show_config() -> None:
    """Print the versions of rfx, Python and each framework, which kernels are on, and why any are off.

    It imports no framework, so it can tell whether the Triton kernels work only once you have imported torch.

    | Line | Is off when |
    |---|---|
    | `recipe cache` | It was not built, for want of a C compiler. Each call then repeats its checks of Dims. |
    | `native kernels` | The same, or `RFX_NATIVE=0` is set. The framework's own ops then do the work. |
    | `Triton kernels` | torch is not loaded, there is no CUDA device, or Triton is missing or fails. |
    """
    print(f"rfx {rfx.__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}{_threading()}")
    for module, floor in FLOORS.items():
        print(module, _version(module, floor))
    print("recipe cache:", "off (not built; reinstall with a C compiler)" if recipes._pattern is None else "on")
    print("native kernels:", native.status)
    print("Triton kernels:", _triton_status())


def _threading() -> str:
    return "" if getattr(sys, "_is_gil_enabled", lambda: True)() else ", without the GIL"


def _version(module: str, floor: str) -> str:
    loaded = getattr(sys.modules.get(module), "__version__", None)
    version = loaded or _installed(module)
    if version is None:
        return "not installed"
    notes = [] if loaded else ["not loaded"]
    if older(version, floor):
        notes.append(f"rfx needs {floor} or later")
    return f"{version} ({'; '.join(notes)})" if notes else version


def _installed(module: str) -> str | None:
    from importlib import metadata  # slow to import, and needed only here

    names = _DISTRIBUTIONS.get(module, (module,))
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


def _triton_status() -> str:
    if sys.modules.get("torch") is None:
        return "off (torch is not loaded)"
    try:
        backend_named("torch")
    except ImportError as error:
        return f"off ({error})"
    return sys.modules["rfx_torch._triton"].status()
