"""torch's stock layers on Tensors, with the result of each sequence alone.

``call`` turns a module into a *step*, which is a function of the batch's ``Flow``. A module's options are refused while
its step is built, and so before anything has run. The other files build the steps of one kind of layer each.
"""

from .call import call
from .ctc import ctc_loss

__all__ = ["call", "ctc_loss"]
