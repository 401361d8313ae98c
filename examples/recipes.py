"""Short patterns, each with its expected result. They need only NumPy, and work the same on every framework:

python examples/recipes.py
"""

from __future__ import annotations

import rfx


def upsample_by_durations() -> None:
    """Repeat each phone for its number of frames."""
    phones = rfx.from_list([[7, 8, 9], [5]])
    durations = rfx.convert_to_tensor([[2, 0, 1], [3, 0, 0]], dims=phones.dims)
    frames, _ = rfx.repeat(phones, axis=phones.dim("time"), repeats=durations)
    assert frames.to_list() == [[7, 7, 9], [5, 5, 5]]


def pool_subwords_into_words() -> None:
    """Special tokens belong to no word, so their index is ignored. ``mode="first"`` takes each word's first subword."""
    x = rfx.from_list([[0.0, 1.0, 3.0, 5.0], [0.0, 4.0]])
    time, word_ids = x.dim("time"), rfx.convert_to_tensor([[-1, 0, 0, 1], [-1, 0, 0, 0]], dims=x.dims)
    words = rfx.Dim(rfx.maximum(rfx.reduce_max(word_ids, axis=time), -1) + 1, name="words")
    pooled = rfx.scatter(x, indices=word_ids, indices_dim=time, out_dim=words, mode="mean", ignore_index=-1)
    assert pooled.to_list() == [[2.0, 5.0], [4.0]]


def slide_a_window_over_long_documents() -> None:
    """Pack the windows, so that a short document costs only its own, and average the scores where windows overlap.

    The padding of ``size - step`` gives a window even to a document that is shorter than the overlap.
    """
    ids = rfx.from_list([[1, 2, 3, 4, 5, 6], [7]])
    batch, time = ids.dims
    spans, windows, frame = rfx.window(ids, axis=time, size=4, step=2, padding=(0, 2), ceil_mode=True)
    packing = rfx.Packing([batch, windows])
    scores = packing.pad(packing.pack(spans) * 10)  # a model would get [windows of all documents, frame]
    scores = rfx.overlap_add(scores, dims=[windows, frame], out_dim=time, step=2, padding=(0, 2), mode="mean")
    assert scores.to_list() == [[10, 20, 30, 40, 50, 60], [70]]


def write_back_to_the_tokenizers_positions() -> None:
    """``from_attention_mask`` moves the tokens to the front. A Packing with the mask leaves them where they are."""
    dims = [rfx.Dim(2, name="batch"), rfx.Dim(3, name="position")]
    ids = rfx.convert_to_tensor([[0, 0, 7], [0, 8, 9]], dims=dims)
    packing = rfx.Packing(dims, mask=rfx.convert_to_tensor([[0, 0, 1], [0, 1, 1]], dims=dims) != 0)
    assert packing.pad(packing.pack(ids) * 10).to_list() == [[0, 0, 70], [0, 80, 90]]


def route_tokens_to_their_best_experts() -> None:
    """A Packing over ``[expert, token]`` sorts the chosen pairs by expert, and ``scatter`` adds up their results."""
    token, expert = rfx.Dim(3, name="token"), rfx.Dim(3, name="expert")
    x = rfx.convert_to_tensor([1.0, 2.0, 3.0], dims=[token])
    logits = rfx.convert_to_tensor([[1.0, 1, 0], [0, 1, 1], [1, 1, 0]], dims=[token, expert])
    best, chosen, top = rfx.top_k(logits, axis=expert, k=2)
    gates = rfx.scatter(rfx.softmax(best, axis=top), indices=chosen, indices_dim=top, out_dim=expert)
    routes = rfx.Packing([expert, token], mask=gates > 0)
    assert routes.cu_seqlens.tolist() == [0, 2, 5, 6]  # where each expert's rows start
    rows = routes.pack(x) * (routes.coords(expert) + 1)  # here, expert e multiplies by e + 1
    y = rfx.scatter(rows * routes.pack(gates), indices=routes.coords(token), indices_dim=routes.dim, out_dim=token)
    assert y.to_list() == [1.5, 5.0, 4.5]


RECIPES = [
    upsample_by_durations,
    pool_subwords_into_words,
    slide_a_window_over_long_documents,
    write_back_to_the_tokenizers_positions,
    route_tokens_to_their_best_experts,
]

if __name__ == "__main__":
    for recipe in RECIPES:
        recipe()
        print(recipe.__name__.replace("_", " "), "gives the expected result")
