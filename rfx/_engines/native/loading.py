"""The C module, which a user may lack or turn off."""

from __future__ import annotations

import importlib
import os
from typing import Any


def _load() -> tuple[Any, str]:
    if os.environ.get("RFX_NATIVE") == "0":
        return None, "off (RFX_NATIVE=0)"
    try:
        return importlib.import_module("rfx._engines._kernels"), "on"
    except ImportError as error:
        return None, f"off (not built: {error}; reinstall with a C compiler)"


kernels, status = _load()
