"""The protocol between rfx and a framework: functions on raw arrays, which never see a Dim.

A method whose name starts with an underscore is overridden by rfx's own backends only, and no release promises it.
"""

from .arrays import Array, Device, Number, Raw, Saved, Size
from .attention import Attending, Attention
from .memory import Memory

__all__ = ["Array", "Attending", "Backend", "Device", "Number", "Raw", "Saved", "Size"]


class Backend(Attention, Memory):
    """What rfx needs of a framework. Subclass it, give it a `name`, and pass an instance to `register_backend`.

    The methods work on raw arrays, and never see a Dim. rfx has checked, promoted and aligned all operands before it
    calls. Dtypes are NumPy's names. A `like` argument is an array whose device to use, or None for the host. The arrays
    themselves must support `+ - * < <= >= &`.

    The abstract methods are required. The others have defaults that suit an eager framework on the host without
    gradients.

    | For | Override |
    |---|---|
    | devices | `device`, `on_device`, `to_device`, `pin_memory`, `check` |
    | mutable variables | `is_variable` |
    | a framework without 64-bit dtypes | `held_dtype` |
    | gradients | `gradients_enabled`, `records_gradient`, `stop_gradient`, `linear` |
    | tracing | `tracing`, `size`, `decide`, `check`, `fixed_shapes`, `at_most` |
    | speed with rfx's C kernels | `lend`, `empty`, `adopt`, `threads` |
    | speed without them | `clamp`, `spread_rows`, `pad_lines`, `function`, `matmul`, `order` |

    If `Backend.view` returns an array's memory, the C kernels work on it. If it returns None, rfx composes its ops from
    your methods. With gradients, ops that move data go through `Backend.linear`, and the framework differentiates the
    arithmetic.
    """
