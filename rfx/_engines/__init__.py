"""The primitives that all ops are made of, on raw arrays. Nothing here sees a Dim.

``interface.Engine`` defines them, in the framework's own ops. ``native`` overrides them with C. ``choice`` picks an
engine for some arrays, and ``gradients`` is how ops call one.
"""
