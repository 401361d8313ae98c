import re

import pytest
import torch
from torch.nn import functional

import rfx
import rfx_torch
from tests.rfx_torch.layers.alone import padded

FRAMES, LABELS = [7, 0, 2, 4, 5], [[1, 3, 3], [], [1, 3, 1], [], [4]]  # the third has too few frames


def _batch(frames=FRAMES, labels=LABELS):
    torch.manual_seed(0)
    scores = [torch.randn(n, 5, dtype=torch.float64, requires_grad=True) for n in frames]
    x = rfx.from_padded(padded(scores), frames)
    words = padded([torch.tensor(ids, dtype=torch.int32) for ids in labels], fill=-9)
    y = rfx.from_padded(words, [len(ids) for ids in labels], batch=x.dims[0], time_name="words")
    return scores, rfx.log_softmax(x, axis=x.dims[2]), y


def _assert_as_alone(loss, blank=0, frames=FRAMES, labels=LABELS):
    scores, log_probs, words = _batch(frames, labels)
    found = loss(log_probs.copy_masked(torch.nan), words, blank=blank, zero_infinity=True)
    wanted = [
        functional.ctc_loss(x.log_softmax(1), torch.tensor(ids, dtype=int), [len(x)], [len(ids)], blank, "sum", True)
        if len(x)
        else x.sum()
        for x, ids in zip(scores, labels)
    ]
    weights = torch.arange(1.0, len(frames) + 1, dtype=torch.float64)
    assert found.dims == log_probs.dims[:1]
    pair = found.raw_tensor, torch.stack(wanted)
    torch.testing.assert_close(*[(losses, torch.autograd.grad(losses, scores, weights)) for losses in pair])


@pytest.mark.parametrize("blank", [0, 2])
def test_each_sequence_has_the_loss_and_gradient_that_it_has_alone(blank):
    _assert_as_alone(rfx_torch.ctc_loss, blank)


def test_any_axis_order_and_labels_on_numpy_give_the_same():
    _, log_probs, words = _batch()
    plain = rfx_torch.ctc_loss(log_probs, words).to_list()
    assert plain[2] == float("inf") and plain[1] == 0
    words = rfx.convert_to_tensor(words.raw_tensor.numpy(), dims=words.dims)
    turned = [x.copy_transpose(x.dims[::-1]) for x in (log_probs, words)]
    assert rfx_torch.ctc_loss(*turned).to_list() == plain


def test_each_hypothesis_of_a_list_gets_its_own_loss():
    _, log_probs, words = _batch()
    both = rfx.stack([words, rfx.slice(words, axis=words.dims[1], end=1)[0]], name="hypothesis")[0]
    found = rfx_torch.ctc_loss(log_probs, both).copy_transpose(both.dims[:2]).to_list()
    assert found == [rfx_torch.ctc_loss(log_probs, entry).to_list() for entry in both.unbind(both.dims[0])]


@pytest.mark.parametrize("count, width", [(0, 3), (2, 0)])
def test_a_batch_without_frames(count, width):
    x = rfx.from_padded(torch.zeros(count, width, 5), [0] * count)
    labels = rfx.from_padded(torch.zeros(count, 0, dtype=int), [0] * count, batch=x.dims[0], time_name="words")
    assert rfx_torch.ctc_loss(x, labels).to_list() == [0] * count


def test_transcripts_that_are_all_empty_lists():
    log_probs = rfx.from_list([torch.full((2, 2), -1.0), torch.full((1, 2), -1.0)])
    labels = rfx.from_list([[], []], batch=log_probs.dim("batch"), time_name="words")
    assert rfx_torch.ctc_loss(log_probs, labels).to_list() == [2, 1]


def test_what_torch_would_compute_wrongly_is_refused():
    _, log_probs, words = _batch()
    other = rfx.from_list([[1]] * 5, time_name="words")
    for error, named, arguments, blank in [
        (ValueError, "the label 5 at batch 4, words 0 is blank, or outside (feature=5)", (log_probs, words + 1), 0),
        (ValueError, "the label 3 at batch 0, words 1 is blank", (log_probs, words), 3),
        (ValueError, "blank is 5", (log_probs, words), 5),
        (ValueError, "share the name 'batch'", (log_probs, other), 0),
        (TypeError, "labels integers", (log_probs, words * 1.0), 0),
    ]:
        with pytest.raises(error, match=re.escape(named)):
            rfx_torch.ctc_loss(*arguments, blank=blank)


@pytest.mark.dynamo
def test_it_compiles_to_one_graph_for_all_batches():
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = rfx_torch.compile(rfx_torch.ctc_loss, fullgraph=True, backend=counter)
    _assert_as_alone(compiled)
    _assert_as_alone(compiled, frames=[9, 3, 6], labels=[[1, 2, 1, 2, 4], [3], [2, 2]])
    assert counter.frame_count == 1
