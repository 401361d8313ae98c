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


def names(module):
    public = [name for name in getattr(module, "__all__", ()) if callable(getattr(module, name))]
    return {name: getattr(module, name) for name in public}


if __name__ == "__main__":
    parts = {backend: packings(backend) for backend in ("numpy", "torch", "tf")}
    parts |= {"rfx": names(rfx), "rfx.testing": names(rfx.testing)}
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps({k: pickle.dumps(v) for k, v in parts.items()}), mtime=0))
