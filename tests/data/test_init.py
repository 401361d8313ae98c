import subprocess
import sys

import rfx.data


def test_the_public_names_are_these():
    names = "Batcher BucketBatcher Chunker LaplaceOrdering Map PaddingStats RowPacker Shard ShuffleBuffer Source"
    assert rfx.data.__all__ == [*names.split(), "batching_from_config", "collate", "collate_rows"]
    assert sorted(name for name in vars(rfx.data) if not name.startswith("_")) == rfx.data.__all__


def test_batching_imports_no_framework():
    code = (
        "import sys; from rfx.data import *; [collate(b) for b in Batcher(Source([{'x': [1]}]))];"
        "print([name for name in ('torch', 'tensorflow') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
