import inspect
import re

import pytest
import torch

import rfx_torch
from examples.conformer import Layers, main, plain_step, random_batch, step, wrapped
from tests.examples.lines import lines_of


def _batch(lengths):
    x, *others = random_batch(lengths, 12, 9)
    return x.requires_grad_(), *others


def _assert_same(layers, batch, fn, totals=(None, None)):
    losses, sources = (
        [fn(layers, *wrapped(*batch, totals)), plain_step(layers, *batch)],
        [batch[0], *layers.parameters()],
    )
    found, expected = [[loss, *torch.autograd.grad(loss, sources)] for loss in losses]
    assert all(part.isfinite().all() and part.any() for part in found[:5])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("lengths", [[61, 0, 43, 1], [40, 80]])
def test_the_loss_and_all_gradients_are_those_of_plain_torch(lengths):
    torch.manual_seed(0)
    _assert_same(Layers(12, 16, 9), _batch(lengths), step)


def test_an_utterance_has_the_same_loss_however_wide_its_batch_is():
    torch.manual_seed(0)
    layers, (x, lengths, labels, *others) = Layers(12, 16, 9), [part[:1] for part in random_batch([45, 90], 12, 9)]
    tight = step(layers, *wrapped(x[:, :45], lengths, labels[:, :2], *others))
    torch.testing.assert_close(step(layers, *wrapped(x, lengths, labels, *others)), tight)


@pytest.mark.slow
def test_it_compiles_to_one_graph_for_all_batches():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.manual_seed(0)
    torch.compiler.reset()
    layers, counter = Layers(12, 16, 9), CompileCounterWithBackend("aot_eager")
    compiled = rfx_torch.compile(step, fullgraph=True, backend=counter)
    for lengths in ([61, 0, 43, 1], [70, 94, 50]):
        _assert_same(layers, _batch(lengths), compiled, (220, 12))
    assert counter.frame_count == 1


def test_it_is_shorter_than_the_plain_version_and_minds_no_lengths():
    assert lines_of(step) < lines_of(plain_step)
    assert not re.search("mask|length|size", inspect.getsource(step))


def test_it_prints_both_losses(capsys):
    main()
    assert capsys.readouterr().out.startswith("rfx ")
