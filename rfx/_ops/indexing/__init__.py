"""Ops that move rows by an index. All go through ``gather`` or ``scatter``."""
