"""A torch DataLoader over an `rfx.data` pipeline."""

from . import released  # noqa: F401  (it makes the names in old pickles importable)
from .adapters import for_accelerate, for_lightning
from .build import data_loader

__all__ = ["data_loader", "for_accelerate", "for_lightning"]
