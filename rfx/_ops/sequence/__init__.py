"""Ops that cut, shift, extend and join sequences, and the Dims that follow."""
