"""The oldest releases of the frameworks that rfx supports, and the error of a feature that needs a later one."""

from __future__ import annotations

import re

#: By module. setup.cfg and requirements-oldest.txt say the same. NumPy 1.26.0 cannot read NumPy 2's pickles.
FLOORS = {"numpy": "1.26.1", "torch": "2.8", "tensorflow": "2.19", "jax": "0.6.2"}


def older(version: str, than: str) -> bool:
    """Whether ``version`` belongs to an earlier release. A development build counts as the release that it leads to.

    >>> older("2.9.1+cpu", "2.10"), older("2.10.0a0+git1234", "2.10")
    (True, False)
    """
    found, needed = ([int(number) for number in re.findall(r"\d+", text)[:3]] for text in (version, than))
    return found < needed


def require(feature: str, package: str, version: str, needed: str, otherwise: str = "") -> None:
    if older(version, needed):
        remedy = f"Upgrade {package}, or {otherwise}." if otherwise else f"Upgrade {package}."
        raise ImportError(f"{feature} needs {package} {needed} or later, but this is {package} {version}. {remedy}")
