import functools
import itertools

import numpy as np
import pytest

import rfx
from examples.ctc_greedy import BLANK, decode, main
from rfx.testing import assert_close, assert_padding_invariant


def utterances(lengths, blank_bonus=0.5):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(n, 3)) + blank_bonus * np.eye(3)[BLANK]).astype(np.float32) for n in lengths]


def check(function, backend):
    for rows in [utterances([12, 0, 7, 1]), utterances([5, 9, 2], blank_bonus=100), utterances([3, 8])]:
        labels, frames = function(rfx.TensorDict(x=rfx.from_list(rows)).to(backend)["x"])
        paths = [row.argmax(1) for row in rows]
        assert_close(labels, [[label for label, _ in itertools.groupby(path) if label != BLANK] for path in paths])
        assert_close(frames, [row[path != BLANK] for row, path in zip(rows, paths)])


def test_it_decodes_each_utterance_and_an_all_blank_batch(backend):
    check(decode, backend)


def test_it_does_so_compiled_by_torch():
    import rfx_torch

    check(rfx_torch.compile(decode, fullgraph=True, backend="aot_eager"), "torch")


@pytest.mark.tf
def test_it_does_so_as_a_tf_function():
    import rfx_tf

    check(rfx_tf.function(decode), "tf")


def test_nothing_leaks():
    assert_padding_invariant(decode, rfx.from_list(utterances([12, 0, 7, 1])))


@pytest.mark.tf
def test_all_five_ways_print_the_same(capsys, monkeypatch):
    import rfx_torch

    # Generating C++ would take most of a minute.
    monkeypatch.setattr(rfx_torch, "compile", functools.partial(rfx_torch.compile, backend="eager"))
    main()
    lines = capsys.readouterr().out.splitlines()
    assert [line[17:] for line in lines] == ["['hello', '', 'hi'] from [7, 0, 3] frames"] * 5
