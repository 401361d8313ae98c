"""The portable engine: every primitive in the framework's own ops. It runs anywhere, and all other engines extend it.

``engine`` lists the primitives and says what each does. The other modules hold the longer ones.
"""

from .engine import Engine

__all__ = ["Engine"]
