"""The primitives that all ops are made of, on raw arrays. Nothing here sees a Dim.

``plans`` has what a primitive is told about its arrays. The ``portable`` engine defines each primitive in the
framework's own ops, and ``native`` overrides them with C. ``choose`` picks an engine for some arrays, and ``adjoints``
is how an op calls one, so that the result has its gradient.
"""
