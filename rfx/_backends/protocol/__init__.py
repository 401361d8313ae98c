"""The protocol between rfx and a framework: functions on raw arrays, which never see a Dim.

A method whose name starts with an underscore is overridden by rfx's own backends only, and no release promises it.
"""

from .arrays import Array, Device, Number, Raw, Saved, Size
from .attention import Attending, Attention
from .memory import Memory

__all__ = ["Array", "Attending", "Backend", "Device", "Number", "Raw", "Saved", "Size"]


class Backend(Attention, Memory):
    """What rfx needs of a framework. Implement it, and pass an instance to :func:`register_backend`.

    Dtypes are NumPy's names. A ``like`` argument is an array whose device to use, or None for the host. rfx has
    checked, promoted and aligned all operands before it calls. It also uses ``+ - * < <= >= &`` on index arrays.
    """
