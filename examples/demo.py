"""Prepare text with rfx's six core ops, on NumPy, torch and TensorFlow. Then run a model on it."""

import argparse
import os
import re
import string
import sys
import time
import unicodedata
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import rfx
from rfx.data import Batcher

BACKENDS = ("numpy", "torch", "tf")
MOVES = ("pack", "pad", "take")  # the kernels that the six ops end in
KNOWN = 1000  # this many of the most frequent tokens keep their own id, and the next id stands for all others
FEATURES = 64
MARKS = frozenset(string.punctuation + "“”„‘’«»…–—¡¿、。，！？")
TOKEN = re.compile(r"[{0}]|[^\s{0}]+".format(re.escape("".join(sorted(MARKS)))))


def with_rfx(batch: rfx.TensorDict) -> dict[str, rfx.Tensor]:
    """A model's inputs and targets, and the steps on the way. This one function runs on every backend."""
    tokens, is_word, table = batch["tokens"], batch["is_word"], batch["table"]
    sequences, token_dim = tokens.dims

    # Rare tokens become <unk>, and the punctuation goes.
    known = rfx.clip_by_value(tokens, None, KNOWN)
    words, word_dim = rfx.masked_select(known, mask=is_word, dims=[token_dim])

    # Inputs: embed the real words only, then pad again for a model that wants rows.
    packed, packed_dim = rfx.pack_padded(words, dims=[sequences, word_dim])
    vectors = rfx.gather(table, indices=packed, axis=table.dim("vocabulary"))
    inputs = rfx.pad_packed(vectors, in_dim=packed_dim, dims=[sequences, word_dim])

    # Targets: each word's successor (the last word is its own), back in place among the punctuation.
    following = rfx.gather(words, indices=rfx.range_over_dim(word_dim) + 1, axis=word_dim, clip_to_valid=True)
    targets = rfx.masked_scatter(following, known, mask=is_word, dims=[token_dim], in_dim=word_dim)
    return dict(known=known, words=words, packed=packed, inputs=inputs, following=following, targets=targets)


def by_hand(tokens: Any, lengths: Any, is_word: Any, table: Any) -> tuple[Any, Any]:
    """The same inputs and targets in plain torch."""
    import torch

    valid = torch.arange(tokens.shape[1]) < lengths[:, None]
    keep = is_word & valid
    known = tokens.clamp(max=KNOWN)
    packed, counts = known[keep], keep.sum(1)
    filled = torch.arange(int(counts.max())) < counts[:, None]
    inputs = table.new_zeros(filled.numel(), FEATURES)
    inputs.index_copy_(0, filled.view(-1).nonzero()[:, 0], table.index_select(0, packed))
    last = torch.repeat_interleave(counts.cumsum(0) - 1, counts)
    following = packed[torch.minimum(torch.arange(1, len(packed) + 1), last)]
    return inputs.view(*filled.shape, FEATURES), known.masked_scatter(keep, following) * valid


def read_lines(path: Path) -> list[str]:
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Name a UTF-8 text file with one sequence a line.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.")
    if not any(line.strip() for line in lines):
        sys.exit(f"{path} has no text. Name a file with one sequence a line.")
    return lines


def python_manual() -> list[str]:
    """The sentences of the prose in Python's built-in help."""
    paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    prose = [part for part in paragraphs if part[:1].isupper() and part.endswith(".")]
    return [sentence for part in prose for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", part)]


def tokenize(lines: list[str]) -> list[list[str]]:
    return [tokens for line in lines if (tokens := TOKEN.findall(unicodedata.normalize("NFC", line)))]


class Vocabulary:
    """Ids by falling frequency, and a random embedding for each id up to that of <unk>."""

    def __init__(self, sequences: list[list[str]]) -> None:
        self.tokens = [token for token, _ in Counter(t for sequence in sequences for t in sequence).most_common()]
        self.ids = {token: i for i, token in enumerate(self.tokens)}
        table = np.random.default_rng(0).standard_normal((KNOWN + 1, FEATURES), np.float32)
        dims = [rfx.Dim(KNOWN + 1, name="vocabulary"), rfx.Dim(FEATURES, name="feature")]
        self.table = rfx.convert_to_tensor(table, dims=dims)

    def batch(self, sequences: list[list[str]]) -> rfx.TensorDict:
        tokens = rfx.from_list([[self.ids[token] for token in sequence] for sequence in sequences])
        is_word = rfx.from_list([[token not in MARKS for token in sequence] for sequence in sequences]).raw_tensor
        return rfx.TensorDict(tokens=tokens, is_word=rfx.convert_to_tensor(is_word, dims=tokens.dims), table=self.table)

    def text(self, ids: list[int]) -> str:
        return " ".join(self.tokens[i] if i < KNOWN else "<unk>" for i in ids)


def show_example(sequences: list[list[str]], vocabulary: Vocabulary) -> None:
    short = [s for s in sequences if 5 <= len(s) <= 9 and MARKS.intersection(s[:-1])] or sequences
    example = [sequence[:9] for sequence in short[:2]]
    steps = with_rfx(vocabulary.batch(example))

    def show(op: str, purpose: str, lines: list[str]) -> None:
        print(f"  {op:<15} {purpose}", *[f"{'':<20}{line}" for line in lines], sep="\n")

    def rows(step: str) -> list[str]:
        return [vocabulary.text(ids) for ids in steps[step].to_list()]

    print("\nA worked example")
    show("text", "split into tokens", [" ".join(sequence) for sequence in example])
    show("clip_by_value", f"all but the {KNOWN:,} most frequent tokens become <unk>", rows("known"))
    show("masked_select", "drops the punctuation", rows("words"))
    show("pack_padded", "drops the padding, so only words are embedded", [vocabulary.text(steps["packed"].to_list())])
    show("pad_packed", "gives the vectors their rows again", repr(steps["inputs"]).splitlines()[:1])
    show("gather", "takes each next word, clipped to its own sentence", rows("following"))
    show("masked_scatter", "puts those targets back among the punctuation", rows("targets"))


def raw_arrays(batch: rfx.TensorDict) -> list[Any]:
    tokens = batch["tokens"]
    return [x.raw_tensor for x in (tokens, tokens.dim("time").get_size_tensor(), batch["is_word"], batch["table"])]


def check_agreement(batches: dict[str, list[rfx.TensorDict]]) -> None:
    for i in range(len(batches["numpy"])):
        expected = by_hand(*raw_arrays(batches["torch"][i]))
        for backend in BACKENDS:
            results = with_rfx(batches[backend][i])
            for key, wanted in zip(("inputs", "targets"), expected):
                if not np.array_equal(results[key].raw_tensor, wanted.numpy()):
                    sys.exit(f"In batch {i}, the {key} on {backend} differ from those of hand-written torch.")
    print(f"\nAgreement: {', '.join(BACKENDS)} and hand-written torch give identical results on every batch.")


def show_padding(batches: list[rfx.TensorDict]) -> None:
    steps = [(step["packed"].raw_tensor.size, step["words"].raw_tensor.size) for step in map(with_rfx, batches)]
    real, padded = map(sum, zip(*steps))
    saved = 1 - real / padded if padded else 0
    print(f"Padding saved: {saved:.0%}. Packing embedded {real:,} words in place of {padded:,} padded positions.\n")


def count_kernel_calls(batches: list[rfx.TensorDict]) -> Counter[str]:
    calls: Counter[str] = Counter()

    def watch(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and str(function.__module__).endswith("_kernels") and function.__name__ in MOVES:
            calls[function.__name__] += 1

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        for batch in batches:
            with_rfx(batch)
    finally:
        sys.setprofile(previous)
    return calls


def show_kernels(batches: dict[str, list[rfx.TensorDict]]) -> None:
    rfx.show_config()
    for backend in BACKENDS:
        calls = ", ".join(f"{name} {n}" for name, n in sorted(count_kernel_calls(batches[backend][:1]).items()))
        print(f"  kernel calls for a batch on {backend + ':':<6} {calls or 'none; the portable way moved the rows'}")


def show_race(title: str, rivals: dict[str, Any], rounds: int = 3) -> None:
    """Each rival is a function and the arguments of its calls. The first is the measure of the others."""
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, (function, calls) in rivals.items():
            start = time.perf_counter()
            for arguments in calls:
                function(*arguments)
            best[name] = min(best[name], time.perf_counter() - start)
    print(f"\n{title}, the best of {rounds} rounds")
    for name, seconds in best.items():
        print(f"  {name:<20}{seconds * 1e3:8.1f} ms  {next(iter(best.values())) / seconds:6.2f} times as fast")


def show_times(batches: dict[str, list[rfx.TensorDict]]) -> None:
    rivals: dict[str, Any] = {"hand-written torch": (by_hand, [raw_arrays(batch) for batch in batches["torch"]])}
    rivals |= {f"rfx on {backend}": (with_rfx, [[batch] for batch in batches[backend]]) for backend in BACKENDS}
    show_race("Time for all batches", rivals)


def show_model(sequences: list[list[str]], vocabulary: Vocabulary) -> None:
    import torch
    from torch import nn

    import rfx_torch

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    embed, encoder = nn.Embedding(KNOWN + 1, 128), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(embed, encoder)
    chosen = [sequences[i][:256] for i in torch.randperm(len(sequences))[:48].tolist()]
    ids = rfx.clip_by_value(vocabulary.batch(chosen)["tokens"], None, KNOWN).to("torch")
    batch, lengths = ids.dim("batch"), ids.dim("time").get_size_tensor().raw_tensor

    pairs = zip(rfx_torch.call(model, ids).unbind(batch), ids.unbind(batch))
    apart = max((y.raw_tensor - model(alone.raw_tensor[None])[0]).abs().max().item() for y, alone in pairs)
    if not apart < 1e-4:
        sys.exit(f"The model's result in a batch differs by {apart} from that of each sequence alone.")
    share = 1 - lengths.sum().item() / ids.raw_tensor.numel()
    print(f"\nA whole model: rfx_torch.call(nn.Sequential(embedding, encoder), ids), with {share:.0%} padding")
    print(f"  Without a mask, each of {len(chosen)} sequences gets what it would alone, to within {apart:.0e}.")

    def padded(raw: Any) -> None:
        padding = torch.arange(raw.shape[1]) >= lengths[:, None]
        encoder(embed(raw), src_key_padding_mask=padding)[..., 0].masked_fill(padding, 0).sum().backward()

    def called(raw: Any) -> None:
        y = rfx_torch.call(model, rfx.from_padded(raw, lengths))
        rfx.reduce_sum(rfx.gather(y, indices=0, axis=y.feature_dim), axis=y.dims[:2]).raw_tensor.backward()

    calls = [[ids.copy_masked(0).raw_tensor]]
    show_race("Forward and backward", {"torch with a mask": (padded, calls), "rfx_torch.call": (called, calls)})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, one sequence a line (default: Python's help)")
    path = parser.parse_args(argv).file
    sequences = tokenize(python_manual() if path is None else read_lines(path))
    vocabulary = Vocabulary(sequences)
    samples = [{"length": np.zeros(len(sequence)), "text": sequence} for sequence in sequences]
    groups = Batcher(samples, batch_size=32768, max_seqs=256)  # the budget keeps one long line from padding many
    host = [vocabulary.batch([sample["text"] for sample in group]) for group in groups]
    print(f"Text: {path or 'the English of pydoc_data.topics'}")
    print(f"Sequences: {len(sequences):,}, tokens: {sum(map(len, sequences)):,}, batches: {len(host):,}")
    show_example(sequences, vocabulary)

    batches = {backend: [batch.to(backend) for batch in host] for backend in BACKENDS}
    check_agreement(batches)
    show_padding(host)
    show_kernels(batches)
    show_times(batches)
    show_model(sequences, vocabulary)


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # TensorFlow's notes on loading would bury the output
    sys.stdout.reconfigure(errors="backslashreplace")  # the text may hold what the terminal cannot show
    main()
