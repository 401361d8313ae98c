"""Ops that compute: elementwise, reductions and products."""
