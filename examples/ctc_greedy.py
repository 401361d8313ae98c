"""CTC greedy decoding and blank-frame removal: one function for NumPy, torch and TensorFlow, eager and compiled.

python examples/ctc_greedy.py
"""

from __future__ import annotations

import numpy as np

import rfx

ALPHABET = "_ehilo"
BLANK = 0


def decode(scores: rfx.Tensor) -> tuple[rfx.Tensor, rfx.Tensor]:
    """The labels of the best path through ``[batch, time, vocab]``, and the frames at which it is not blank."""
    _, time, vocab = scores.dims
    best = rfx.reduce_argmax(scores, axis=vocab)
    changed = best != rfx.shift_right(best, axis=time, pad_value=BLANK)
    labels, _ = rfx.masked_select(best, mask=changed & (best != BLANK), dims=[time])
    frames, _ = rfx.masked_select(scores, mask=best != BLANK, dims=[time])
    return labels, frames


def main() -> None:
    import rfx_tf
    import rfx_torch

    paths = ["hh_ell_lo_", "___", "_hii"]
    one_hot = np.eye(len(ALPHABET), dtype=np.float32)
    batch = rfx.TensorDict(scores=rfx.from_list([one_hot[[*map(ALPHABET.index, path)]] for path in paths]))
    for name, backend, function in [
        ("numpy", "numpy", decode),
        ("torch", "torch", decode),
        ("torch, compiled", "torch", rfx_torch.compile(decode, fullgraph=True)),
        ("tf", "tf", decode),
        ("tf, compiled", "tf", rfx_tf.function(decode)),
    ]:
        labels, frames = function(batch.to(backend)["scores"])
        texts = ["".join(ALPHABET[label] for label in row) for row in labels.to_list()]
        print(f"{name:16} {texts} from {frames.dims[1].get_size_tensor().to_list()} frames")


if __name__ == "__main__":
    main()
