"""Races the Conformer step and the beam search against their plain versions: ``python -m benchmarks.models``."""

import functools

import numpy as np
import torch

import rfx
from examples import beam_search, conformer

from .race import Rival, race

ROUNDS = 15


def _conformer(count, width, size, vocab):
    layers, lengths = conformer.Layers(80, size, vocab), np.linspace(width // 8, width, count, dtype=int).tolist()
    batch = conformer.random_batch(lengths, 80, vocab)

    def train(step):
        loss = step()
        return [loss.detach().numpy(), torch.autograd.grad(loss, list(layers.parameters()))[0].numpy()]

    return [
        functools.partial(train, lambda: conformer.step(layers, *conformer.wrapped(*batch))),
        functools.partial(train, lambda: conformer.plain_step(layers, *batch)),
    ]


def _search(count, beam, hidden, vocab):
    model, encoded = beam_search.Decoder(vocab, hidden).requires_grad_(False), torch.randn(count, 100, hidden)
    lengths = torch.randint(1, 101, [count])
    return [
        torch.no_grad()(
            lambda: [beam_search.search(model, rfx.from_padded(encoded, lengths), beam, 30)[1].to_raw().numpy()]
        ),
        torch.no_grad()(lambda: [beam_search.plain_search(model, encoded, lengths, beam, 30)[2].numpy()]),
    ]


CASES = {
    "Conformer step, 16 x 800 frames, 256 units, 500 labels": lambda: _conformer(16, 800, 256, 500),
    "Conformer step, 4 x 200 frames, 64 units, 30 labels": lambda: _conformer(4, 200, 64, 30),
    "beam search, 16 x 8 hypotheses, 256 units, 1,000 labels": lambda: _search(16, 8, 256, 1000),
    "beam search, 4 x 4 hypotheses, 64 units, 100 labels": lambda: _search(4, 4, 64, 100),
}


def main() -> None:
    torch.set_num_threads(1)
    for name, make in CASES.items():
        torch.manual_seed(0)
        rivals = [Rival(side, side, call, tolerance=1e-3) for side, call in zip(("rfx", "hand"), make())]
        times = race(rivals, np.asarray, ROUNDS)
        ours, theirs = times["rfx"]["seconds"], times["hand"]["seconds"]
        print(f"{name}: {ours * 1e3:.1f} ms, {theirs / ours:.2f}x as fast as the plain version")


if __name__ == "__main__":
    main()
