"""From a list of samples to a TensorDict.

`keys` takes the samples apart by key. Each key's `values` become a column of arrays (`columns`), or else metadata.
`padded` and `rows` lay the columns out.
"""

from .padded import collate
from .rows import collate_rows

# A pickle names a function's module, so that is the public one, which never moves.
collate.__module__ = collate_rows.__module__ = "rfx.data"

__all__ = ["collate", "collate_rows"]
