import re

import pytest
import torch

from examples import varlen_transformer as example
from tests.support import modes

LENGTHS = [5, 0, 1, 3]


def model_and_batch(device="cpu"):
    torch.manual_seed(0)
    model, (tokens, _, labels) = example.Classifier(64, 2, 5, 12), example.make_batch(4, 5, torch.device(device))
    return model.to(device), tokens, torch.tensor(LENGTHS, device=device), labels


def like_the_kernel(q, k, v, offsets, *rest, plain=example.plain_attention):
    """Rows that are in no sequence get NaN, in the result and in the gradients."""
    tail = (torch.arange(len(q)) >= offsets[-1])[:, None, None]
    for x in (q, k, v):
        x.register_hook(lambda gradient: gradient.masked_fill(tail, torch.nan))
    return plain(q, k, v, offsets, *rest).masked_fill(tail, torch.nan)


@pytest.mark.parametrize("mode", modes.params([modes.TORCH, modes.TRITON[0]]))
def test_both_versions_give_the_scores_and_gradients_of_each_sequence_alone(mode, monkeypatch):
    monkeypatch.setattr(example, "plain_attention", like_the_kernel)
    model, tokens, lengths, _ = model_and_batch()
    alone = [model.padded(row[None, :n], n[None])[0] if n else model.head.bias for row, n in zip(tokens, lengths)]
    with mode.active():
        found = [
            (y, torch.autograd.grad((y**2).sum(), list(model.parameters())))
            for y in (torch.stack(alone), model.padded(tokens, lengths), model.packed(tokens, lengths))
        ]
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=1e-4, atol=1e-5)


def test_the_step_calls_torchs_varlen_attention_and_reads_no_value(monkeypatch):
    from torch.nn.attention import varlen

    calls, real = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given: calls.append(given) or real(*given))
    model, *batch = model_and_batch("meta")  # which has no values to read
    assert example.training_step(model, "packed")(*batch).shape == ()
    assert [(q.shape, offsets.shape, offsets.dtype, n) for q, _, _, offsets, _, n, _ in calls] == [
        ((12, 2, 32), (5,), torch.int32, 5)
    ] * 2


def test_an_older_torch_is_told_what_the_gpu_version_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1+cu128"))
    with pytest.raises(ImportError, match="needs torch 2.10"):
        example.attention_for(torch.device("cuda"))


@pytest.mark.parametrize(
    ("device", "runs", "tolerance"), [("cpu", 2, 1e-3), pytest.param("cuda", 4, 5e-2, marks=pytest.mark.cuda)]
)
def test_all_versions_learn_alike(capsys, device, runs, tolerance):
    example.main(steps=10, batch=8, width=12, size=32, device=device)
    losses = [(float(a), float(b)) for a, b in re.findall(r"loss ([\d.]+) -> ([\d.]+)", capsys.readouterr().out)]
    assert losses == [pytest.approx(losses[0], abs=tolerance)] * runs and losses[0][1] < losses[0][0]
