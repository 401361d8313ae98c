"""The backend protocol on TensorFlow, in the parts that the protocol has."""

from .gradients import TensorFlowGradients
from .memory import TensorFlowMemory
from .rows import TensorFlowRows
from .tracing import TensorFlowTracing


class TensorFlowBackend(TensorFlowRows, TensorFlowGradients, TensorFlowMemory, TensorFlowTracing):
    name = "tf"


TF = TensorFlowBackend()
