"""What each release pickled, by write.py, opens and works."""

import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import rfx

FILES = ["c497768", "c497768_portable", "d56a091", "91a64d8"]
PACKED = {
    "plain": [1, 0, 3, 4, 0, 6],
    "masked": [1, 3, 4, 6],
    "capped": [1, 0, 3, 4, 0, 6],
    "time-major": [1, 4, 0, 0, 6, 3],
    "time-major and masked": [1, 4, 6, 3],
    "by sequence": [[1, 3], [4], [6]],
    "static": [1, 2],
}


def stored(name, part):
    return pickle.loads(gzip.decompress(Path(__file__).with_name(f"{name}.pkl.gz").read_bytes()))[part]


@pytest.mark.parametrize("backend", ["numpy", "torch", "tf"])
@pytest.mark.parametrize("name", FILES)
def test_packings_open_whole(name, backend):
    loaded = pickle.loads(stored(name, backend))
    assert loaded.keys() == PACKED.keys()
    for cases in (loaded, pickle.loads(pickle.dumps(loaded))):
        for kind, (x, packing, packed) in cases.items():
            assert type(packing) is rfx.Packing and packing.dim is packed.dims[-1]
            assert packing.pack(x).to_list() == packed.to_list() == PACKED[kind]
            rfx.testing.assert_close(packing.pad(packed), x)  # what the masks leave out is 0
    x, packing, packed = loaded["masked"]
    assert packing.reduce(packed).to_list() == [4, 4, 6] and packing.position_ids.to_list() == [0, 1, 0, 0]
    assert loaded["capped"][1].dim.capacity == 8
    for kind in ("plain", "masked", "static"):
        assert type(loaded[kind][1].cu_seqlens) is type(x.raw_tensor)


@pytest.mark.parametrize("module", [rfx, rfx.testing])
@pytest.mark.parametrize("name", FILES)
def test_public_functions_and_classes_open_as_themselves(name, module):
    loaded = pickle.loads(stored(name, module.__name__))
    assert loaded and [key for key, value in loaded.items() if value is not getattr(module, key)] == []


@pytest.mark.parametrize("name", FILES[3:])
def test_what_format_2_added_opens(name):
    loaded = pickle.loads(stored(name, "format 2"))
    x, packed, (rows, packing) = loaded["batch"]["x"], loaded["longest first"], loaded["segments"]
    assert (x.to_list(), x.dims[1].total, loaded["batch"].meta) == ([[4], [1, 2, 3]], 5, {"tags": ["one", "two"]})
    assert rfx.pad_packed(packed, in_dim=packed.dims[0], dims=x.dims, enforce_sorted=True).to_list() == x.to_list()
    with pytest.raises(ValueError, match="order"):
        rfx.pad_packed(packed, in_dim=packed.dims[0], dims=x.dims)
    first, second = loaded["tops"]
    assert first.name == second.name and first != second
    assert packing.reduce(rows["x"]).to_list() == [11, 7, 17]


def test_a_program_need_not_import_rfx_first():
    program = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read())['masked'][1].cu_seqlens)"
    printed = subprocess.run([sys.executable, "-c", program], input=stored("c497768", "numpy"), capture_output=True)
    assert printed.stdout.strip() == b"[0 2 3 4]", printed.stderr
