"""All that ``rfx_torch``, ``rfx_tf`` and ``rfx_jax`` use of rfx's inside. No release promises it to anyone else.

Loaders also build on ``rfx.data.pipeline``, and the Triton engine, being an engine, on ``rfx._engines``.
"""

from ._backends import NUMPY, Array, Backend, Device, Number, Raw, Size, meshes, verdicts
from ._backends.dtypes import INT_RANGE, KINDS, PLAIN_FLOATS, check_positions, narrowed, to_index
from ._backends.on_numpy import numpy_dtype
from ._backends.protocol import Attending, Saved
from ._core.checked import checked
from ._core.dim import scope
from ._core.structure import describe
from ._core.tensor import refilled, type_name
from ._core.tensor_dict import Withheld
from ._display import header
from ._engines import native
from ._engines.axes import product
from ._interop import ctc, ragged
from ._interop.boundary import Flat, Key, Rebuilt, call, may_hold_dims, static_shapes
from ._interop.flow import Flow
from ._released import old_module
from ._versions import FLOORS, older, require
from .data._samples import METADATA_KEYS, check_int, is_sequence
from .data._tables import by_rows, is_instance
from .data.state import saved

# fmt: off
__all__ = [
    # To implement a backend
    "NUMPY", "Array", "Attending", "Backend", "Device", "Number", "Raw", "Saved", "Size",
    "meshes", "native", "product", "verdicts",
    "INT_RANGE", "KINDS", "PLAIN_FLOATS", "check_positions", "narrowed", "numpy_dtype", "to_index",
    # To take Tensors across a compile boundary, through a framework's nests, and to its other layouts
    "Flat", "Key", "Rebuilt", "Withheld", "call", "may_hold_dims", "scope", "static_shapes",
    "checked", "ragged", "refilled",
    # To run its layers and losses
    "Flow", "ctc",
    # To check arguments and word errors
    "FLOORS", "check_int", "describe", "header", "is_sequence", "older", "require", "type_name",
    # To read datasets and their samples
    "METADATA_KEYS", "by_rows", "is_instance",
    # To read what was stored
    "old_module", "saved",
]
# fmt: on
