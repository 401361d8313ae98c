import pytest
import torch

import rfx
from examples.beam_search import BOS, EOS, Decoder, main, plain_search, search
from rfx.testing import assert_close
from tests.examples.lines import lines_of

STEPS = 6


def _case(seed):
    torch.manual_seed(seed)
    model, lengths = Decoder(5, 8).double(), torch.tensor([4, 0, 2])
    model.out.weight.data *= 4
    encoded = torch.randn(3, 4, 8).double().where((torch.arange(4) < lengths[:, None])[..., None], torch.nan)
    return model, encoded.requires_grad_(), lengths


def search_one(model, rows, size):
    beam = [(0.0, [BOS], rows.sum(0) / max(1, len(rows)))]
    for _ in range(STEPS):
        extended = [entry for entry in beam if entry[1][-1] == EOS]
        for score, hyp, state in [entry for entry in beam if entry[1][-1] != EOS]:
            (state,), (log_probs,) = model(state[None], torch.tensor(hyp[-1:]))
            extended += [(score + value, [*hyp, token], state) for token, value in enumerate(log_probs.tolist())]
        beam = sorted(extended, key=lambda entry: -entry[0])[:size]
    return beam


@pytest.mark.parametrize("size", [1, 3, 7])
def test_the_beams_are_those_of_a_search_on_lists(size):
    model, encoded, lengths = _case(size)
    hyps, scores = search(model, rfx.from_padded(encoded, lengths), size, STEPS)
    beams = [search_one(model, rows[:n], size) for rows, n in zip(encoded, lengths)]
    assert_close(hyps, [[[token for token in hyp if token != EOS] for _, hyp, _ in beam] for beam in beams])
    assert_close(scores, [[score for score, _, _ in beam] for beam in beams])
    assert size == 1 or len({len(hyp) for beam in beams for _, hyp, _ in beam}) > 1


def test_the_hypotheses_scores_and_gradients_are_those_of_plain_torch():
    model, encoded, lengths = _case(3)
    hyps, scores = search(model, rfx.from_padded(encoded, lengths), 3, STEPS)
    plain, counts, expected = plain_search(model, encoded, lengths, 3, STEPS)
    assert hyps.to_list() == [[hyp[:n].tolist() for hyp, n in zip(*beam)] for beam in zip(plain, counts)]
    sources = [encoded, *model.parameters()]
    results = [[y, *torch.autograd.grad(y.sum(), sources)] for y in (scores.raw_tensor, expected)]
    torch.testing.assert_close(*results)


def test_it_is_no_longer_than_the_plain_version():
    assert lines_of(search) <= lines_of(plain_search)


def test_it_prints_hypotheses_and_scores(capsys):
    main()
    assert capsys.readouterr().out.count("Tensor[batch=2, beam=3") == 2
