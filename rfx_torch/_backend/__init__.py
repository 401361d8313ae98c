"""The backend protocol on PyTorch, in the parts that the protocol has."""

from .attention import TorchAttention
from .constants import TorchConstants
from .derived import TorchDerived
from .gradients import TorchGradients
from .memory import TorchMemory
from .tracing import TorchTracing, is_compiling

__all__ = ["TORCH", "TorchBackend", "is_compiling"]


class TorchBackend(TorchAttention, TorchDerived, TorchConstants, TorchGradients, TorchMemory, TorchTracing):
    name = "torch"


TORCH = TorchBackend()
