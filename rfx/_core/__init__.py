"""Dims and Tensors, and what turns them into calls of an engine.

Only this package assigns their slots. The ops may read these internals, which no release promises:

- of a Tensor: ``_raw``, ``_dims``, ``_dtype``, ``_backend``, ``_name``, ``_sparse`` and ``_feature``
- of a Dim: ``_name``, ``_extent``, ``_size``, ``_deps``, ``_static``, ``_capped``, ``_padded``, ``_backend``,
  ``_mirror``, ``_order``, ``_total`` and ``_selected``. No user may be handed the array of ``_size``.
"""

from . import dim  # noqa: F401  (first, since a Dim's sizes are a Tensor, which has Dims)
