"""The frameworks, as functions on raw arrays: the protocol, who owns an array, dtypes, and NumPy."""

from .on_numpy import NUMPY
from .protocol import Array, Backend, Device, Number, Raw, Size
from .registry import backend_named, backend_of, host_backend, register_backend, under_dynamo, unwrap

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "Device",
    "Number",
    "Raw",
    "Size",
    "backend_named",
    "backend_of",
    "host_backend",
    "register_backend",
    "under_dynamo",
    "unwrap",
]
