"""A transducer's joint network and its cross-entropy over a packed lattice, beside the padded version:

    python examples/transducer.py

The lattice has a node for each frame and each number of labels so far. Every node is scored on its next label, or
on blank after the last. The full transducer loss, which sums over paths, starts from the same log-probabilities.
"""

from __future__ import annotations

import multiprocessing
import resource
import sys

import torch
from torch import nn

import rfx

BLANK = 0


class Transducer(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.vocab, self.hidden = rfx.Dim(vocab_size, name="vocab"), rfx.Dim(hidden_size, name="feature")
        self.predictor = nn.Embedding(vocab_size, hidden_size)  # it sees only the previous label
        self.joint = nn.Sequential(nn.Tanh(), nn.Linear(hidden_size, vocab_size), nn.LogSoftmax(-1))

    def packed(self, encoded: rfx.Tensor, labels: rfx.Tensor) -> torch.Tensor:
        """The loss of each sequence, from ``[batch, time, hidden]`` and ``[batch, labels]``."""
        batch, time, _ = encoded.dims
        targets, steps = rfx.concat((labels, labels.dims[1]), (BLANK, None))
        history = rfx.shift_right(targets, axis=steps, pad_value=BLANK)
        predicted = rfx.apply(self.predictor, history, out_dims=[self.hidden])
        lattice = rfx.Packing([batch, time, steps])
        nodes = lattice.pack(encoded) + lattice.pack(predicted)  # [batch, time, steps, hidden] never exists
        log_probs = rfx.apply(self.joint, nodes, in_dims=[self.hidden], out_dims=[self.vocab])
        losses = -rfx.gather(log_probs, indices=lattice.pack(targets), axis=self.vocab)
        return rfx.reduce_sum(lattice.pad(losses), axis=[time, steps]).raw_tensor

    def padded(self, encoded: rfx.Tensor, labels: rfx.Tensor) -> torch.Tensor:
        """The same in plain torch, for inputs that are padded with zeros."""
        frames, steps = (torch.as_tensor(rfx.sequence_mask(x.dims[:2]).raw_tensor) for x in (encoded, labels))
        valid = frames[:, :, None] & nn.functional.pad(steps, (1, 0), value=True)[:, None]
        history, targets = (nn.functional.pad(labels.raw_tensor, side, value=BLANK) for side in [(1, 0), (0, 1)])
        log_probs = self.joint(encoded.raw_tensor[:, :, None] + self.predictor(history)[:, None])
        losses = -log_probs.gather(3, targets[:, None, :, None].expand(*valid.shape, 1))[..., 0]
        return (losses * valid).sum((1, 2))


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(version: str, size: int, frames: int) -> str:
    torch.manual_seed(0)
    model, lengths = Transducer(vocab_size=512, hidden_size=256), torch.linspace(frames // 8, frames, size).int()
    encoded = rfx.from_list([torch.randn(n, 256, requires_grad=True) for n in lengths])
    labels = rfx.from_list(
        [torch.randint(1, 512, [n // 5]) for n in lengths], batch=encoded.dim("batch"), time_name="labels"
    )
    before = peak_mib()
    loss = getattr(model, version)(encoded, labels).mean()
    loss.backward()
    return f"{version}: loss {loss.item():.1f}, peak memory {peak_mib() - before:.0f} MiB"


def main(size: int = 16, frames: int = 200) -> None:
    print(f"forward and backward: {size} sequences of {frames // 8} to {frames} frames, a label for every 5 frames")
    for version in ["padded", "packed"]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process has only one peak
            print(pool.apply(measure, [version, size, frames]))


if __name__ == "__main__":
    main()
