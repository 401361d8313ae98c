"""Whole models, forward and backward, against careful padded code with the same weights. Wrapping is timed too."""
