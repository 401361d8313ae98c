import numpy as np
import pytest
import torch

import rfx
from tests.support import oracle
from tests.support.oracle import check
from tests.support.strategies import in_every_mode


@in_every_mode
def test_pad_extends_each_sequence_at_its_own_ends(mode, draw):
    axes = draw.axes()
    axis, left, right = draw.one_of(axes[::-1]), draw.integer(0, 2), draw.integer(0, 2)
    how, value = draw.one_of(["constant", "replicate", "reflect"]), draw.one_of([0, 1])
    if how == "reflect":
        left, right = [min(side, *[n - 1 for n in axis.sizes.values()], 2) for side in (left, right)]
        left, right = max(left, 0), max(right, 0)
    new = oracle.axis_of(
        f"{axis.name}2", axis.deps, lambda at: axis.size(at) + left + right, axis.extent + left + right
    )

    def source(at):
        n, i = axis.size(at), at[new.name] - left
        if how == "reflect":
            return -i if i < 0 else i if i < n else 2 * (n - 1) - i
        return i if 0 <= i < n else min(max(i, 0), n - 1) if how == "replicate" and n else None

    check(
        mode,
        lambda d, x: rfx.pad(x, axis=d(axis), left=left, right=right, value=value, mode=how)[0].copy_masked(value),
        lambda x: oracle.gather(x, axis, source, [new], value),
        draw.ref(draw.order(axes), draw.dtype()),
    )


@pytest.mark.parametrize("how", ["constant", "reflect", "replicate"])
def test_pad_is_torchs_on_each_sequence_alone(array, how):
    rows = [np.arange(n) + 1.0 for n in (4, 9, 5)]
    x = rfx.from_list([array(row) for row in rows])
    expected = [torch.nn.functional.pad(torch.tensor(row)[None], (3, 2), how)[0].tolist() for row in rows]
    assert rfx.pad(x, axis=x.dim("time"), left=3, right=2, mode=how)[0].to_list() == expected


def test_the_value_may_differ_from_sequence_to_sequence(array):
    x = rfx.from_padded(array([[1, 2], [7, 7]]), [2, 0])
    value = rfx.convert_to_tensor(array([8, 9]), dims=x.dims[:1])
    assert rfx.pad(x, axis=x.dim("time"), left=1, right=1, value=value)[0].to_list() == [[8, 1, 2, 8], [9, 9]]
    assert rfx.pad(x, axis=x.dim("time"), left=1, value=value, mode="replicate")[0].to_list() == [[1, 1, 2], [9]]


def test_bad_arguments_are_refused(array):
    x = rfx.from_padded(array(np.ones((2, 3), np.int32)), [3, 2])
    for error, message, options in [
        (ValueError, "a reflection .* 2 entries of 2 .* at batch 1", {"right": 2, "mode": "reflect"}),
        (ValueError, "left is -1", {"left": -1}),
        (TypeError, "right must be an int", {"right": 1.0}),
        (ValueError, "'wrap' is not a mode", {"mode": "wrap"}),
        (TypeError, "the number 0.5", {"left": 1, "value": 0.5}),
        (TypeError, "the number 0.5", {"left": 1, "value": 0.5, "mode": "replicate"}),
        (ValueError, "more than 256 GiB", {"left": 2**35}),
        (ValueError, "more than 256 GiB", {"left": 2**35, "mode": "replicate"}),
    ]:
        with pytest.raises(error, match=f"pad: .*{message}"):
            rfx.pad(x, axis=x.dim("time"), **options)
