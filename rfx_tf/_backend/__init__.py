"""The backend protocol on TensorFlow, in the parts that the protocol has."""

from .attention import TensorFlowAttention
from .gradients import TensorFlowGradients
from .lines import TensorFlowLines
from .memory import TensorFlowMemory
from .tracing import TensorFlowTracing


class TensorFlowBackend(TensorFlowLines, TensorFlowAttention, TensorFlowGradients, TensorFlowMemory, TensorFlowTracing):
    name = "tf"


TF = TensorFlowBackend()
