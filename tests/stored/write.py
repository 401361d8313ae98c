"""Wrote the pickles of a release, with that release installed: ``python write.py NAME.pkl.gz``.

Never write them anew. ``RFX_NATIVE=0`` gives the second kind of plan that c497768 had.
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np

import rfx
import rfx.testing


def packings(backend):
    x = rfx.from_padded(np.array([[1, 0, 3], [4, 9, 9], [0, 6, 9]]), [3, 1, 2])
    grid = rfx.convert_to_tensor(np.array([[1, 0], [0, 2]]), dims=[rfx.Dim(2), rfx.Dim(2)])
    x, grid = rfx.TensorDict(x=x, grid=grid).to(backend).values()
    batch, time = x.dims
    made = {
        "plain": (x, rfx.Packing(x.dims)),
        "masked": (x, rfx.Packing(x.dims, mask=x != 0)),
        "capped": (x, rfx.Packing(x.dims, capacity=8)),
        "time-major": (x, rfx.Packing([time, batch])),
        "time-major and masked": (x, rfx.Packing([time, batch], mask=x != 0)),
        "by sequence": (x, rfx.Packing([time], mask=x != 0)),
        "static": (grid, rfx.Packing(grid.dims, mask=grid != 0)),
    }
    return {name: (x, packing, packing.pack(x)) for name, (x, packing) in made.items()}


def format_2():
    """What the first format lacked."""
    x = rfx.from_padded(np.array([[4, 9, 9], [1, 2, 3]]), [1, 3], total=5)
    rows = rfx.data.collate_rows([{"x": [5, 6]}, {"x": [7]}, {"x": [8, 9]}], length=4)
    grid = rfx.convert_to_tensor(np.array([[1, 5], [3, 2]]), dims=[rfx.Dim(2, name="a"), rfx.Dim(2, name="b")])
    return {
        "batch": rfx.TensorDict({"x": x}, meta={"tags": ["one", "two"]}),
        "longest first": rfx.pack_padded(x, dims=x.dims, enforce_sorted=True)[0],
        "tops": [rfx.top_k(grid, axis=axis, k=1)[2] for axis in grid.dims],
        "segments": (rows, rfx.Packing.from_segment_ids(rows["segment_ids"])),
    }


def names(module):
    public = [name for name in getattr(module, "__all__", ()) if callable(getattr(module, name))]
    return {name: getattr(module, name) for name in public}


if __name__ == "__main__":
    parts = {backend: packings(backend) for backend in ("numpy", "torch", "tf")}
    parts |= {"rfx": names(rfx), "rfx.testing": names(rfx.testing)}
    if hasattr(rfx.Dim, "total"):
        parts["format 2"] = format_2()
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps({k: pickle.dumps(v) for k, v in parts.items()}), mtime=0))
