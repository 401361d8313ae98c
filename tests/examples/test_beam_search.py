import pytest
import torch

from examples.beam_search import BLANK, main, search
from rfx.testing import assert_close


def search_one(frames, bigrams, size):
    beam = [(0.0, [])]
    for frame in frames:
        extended = [
            (score + log_prob, hyp if token == BLANK else [*hyp, token])
            for score, hyp in beam
            for token, log_prob in enumerate((bigrams[hyp[-1] if hyp else BLANK] + frame).log_softmax(0).tolist())
        ]
        beam = sorted(extended, reverse=True)[:size]
    return beam


@pytest.mark.parametrize("size", [1, 3, 7])
def test_the_beams_are_those_of_a_search_on_lists(size):
    torch.manual_seed(size)
    acoustics, bigrams = torch.randn(3, 9, 4), torch.randn(4, 4)
    acoustics[0, :, BLANK] += 10  # its best hypothesis stays empty
    hyps, scores = search(acoustics, bigrams, size)
    beams = [search_one(frames, bigrams, size) for frames in acoustics]
    assert_close(hyps, [[hyp for _, hyp in beam] for beam in beams])
    assert_close(scores, [[score for score, _ in beam] for beam in beams])
    assert len({len(hyp) for beam in beams for _, hyp in beam}) > 1


def test_it_prints_hypotheses_and_scores(capsys):
    main()
    assert capsys.readouterr().out.count("Tensor[batch=2, beam=3") == 2
