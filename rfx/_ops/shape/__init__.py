"""Making Tensors, and changing which Dims describe an array."""
