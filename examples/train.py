"""Train a byte-level language model on Python's own manual, in two processes:

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py --out run

Batch size, gradient accumulation and learning rate follow `epoch_continuous`. Kill the run at any time and give the
same command again: it goes on from its last checkpoint, and ends with the same weights. Needs tqdm.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import rfx
import rfx_torch
from rfx.data import Batcher, Chunker, LaplaceOrdering, PaddingStats, Shard, ShuffleBuffer, Source, collate


def paragraphs() -> list[dict[str, np.ndarray]]:
    texts = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    tokens = (np.array([0, *text.encode()]) for text in texts if text)
    return [{"inputs": each[:-1], "targets": each[1:]} for each in tokens]


def batch_size(*, epoch_continuous: float, **_: Any) -> int:
    return int(512 * (1 + min(epoch_continuous, 1)))


def accumulation(epoch_continuous: float) -> int:
    return 1 if epoch_continuous < 1.5 else 2


def learning_rate(epoch_continuous: float, epochs: int) -> float:
    warmup = min(epoch_continuous / 0.1, 1)
    return 0.01 * warmup * (0.55 + 0.45 * math.cos(math.pi * epoch_continuous / epochs))


def pipelines(data: list[dict[str, np.ndarray]]) -> tuple[Iterable[Any], Iterable[Any]]:
    """The batches for training, and for evaluation on every tenth paragraph."""

    def chunks(part: list[dict[str, np.ndarray]], shuffle: bool) -> Chunker:
        lengths = [len(sample["targets"]) for sample in part]  # with these, a rank reads only its own samples
        return Chunker(Source(part, shuffle=shuffle, lengths=lengths), size=128)

    training = chunks([sample for index, sample in enumerate(data) if index % 10], shuffle=True)
    samples = LaplaceOrdering(training, num_seqs_per_bin=1000, length_key="targets")
    train = ShuffleBuffer(Batcher(samples, batch_size=batch_size), buffer_size=100)
    return train, Batcher(chunks(data[::10], shuffle=False), batch_size=2048)


def collate_pairs(samples: list[Any]) -> rfx.TensorDict:
    return collate(samples, time_dims={"inputs": "time", "targets": "time"})


class Model(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(256, width), nn.GRU(width, width), nn.Linear(width, 256)

    def forward(self, batch: rfx.TensorDict) -> torch.Tensor:
        """The loss, summed over the tokens."""
        log_probs = rfx_torch.call(nn.Sequential(self.embed, self.rnn, self.head, nn.LogSoftmax(-1)), batch["inputs"])
        right = rfx.gather(log_probs, indices=batch["targets"], axis=log_probs.feature_dim)
        return -rfx.reduce_sum(right, axis=right.dims).raw_tensor


def sum_over_ranks(loss: float, stats: PaddingStats) -> torch.Tensor:
    """The loss, the tokens, and the tokens with padding."""
    totals = torch.tensor([loss, stats.packed.get("targets", 0), stats.padded.get("targets", 0)], dtype=torch.float64)
    dist.all_reduce(totals)
    return totals


@torch.no_grad()
def evaluate(model: Model, batches: Iterable[Any]) -> float:
    loss, stats = 0.0, PaddingStats()
    for batch in rfx_torch.data_loader(batches, collate_fn=collate_pairs):
        stats.update(batch)
        loss += model(batch).item()
    loss, tokens, _ = sum_over_ranks(loss, stats).tolist()
    return loss / tokens


def save(state: dict[str, Any], path: Path) -> None:
    """Write and rename, so that a kill never leaves half a file."""
    torch.save(state, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)


def main(args: argparse.Namespace) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    train_batches, dev_batches = pipelines(paragraphs()[: args.paragraphs])
    # Shard cuts batches so that all ranks take the same steps. No sample is dropped, and no batch is empty.
    train = Shard(train_batches, rank=rank, world_size=world_size)
    dev = Shard(dev_batches, rank=rank, world_size=world_size)
    loader = rfx_torch.data_loader(train, collate_fn=collate_pairs)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    updates, epoch_totals = 0, torch.zeros(3, dtype=torch.float64)
    checkpoint = args.out / "checkpoint.pt"
    args.out.mkdir(parents=True, exist_ok=True)

    def log(line: str) -> None:
        if rank == 0:
            tqdm.write(line)

    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        loader.load_state_dict(state["data"])  # the same on all ranks, so rank 0 has saved it for all
        updates, epoch_totals = state["updates"], state["epoch_totals"]
        log(f"resumed in epoch {loader.epoch} after update {updates}")
    parallel = DistributedDataParallel(model)

    for epoch in range(loader.epoch, args.epochs + 1):
        loader.set_epoch(epoch)  # with several ranks, a pipeline does not move on by itself
        bar = tqdm(total=1.0, desc=f"epoch {epoch}", bar_format="{l_bar}{bar}| {elapsed}", disable=rank > 0)
        steps, loss, stats = 0, 0.0, PaddingStats()
        for batch in loader:
            # All ranks see the same progress, so they agree on the learning rate and on when to update.
            frac, now = batch.meta["complete_frac"], batch.meta["epoch_continuous"]
            steps += 1
            update = steps >= accumulation(now) or frac == 1
            with contextlib.nullcontext() if update else parallel.no_sync():
                batch_loss = parallel(batch)
                batch_loss.backward()
            loss += batch_loss.item()
            stats.update(batch)
            bar.update(frac - bar.n)
            if not update:
                continue

            totals = sum_over_ranks(loss, stats)
            grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            for grad in grads:  # from the mean over ranks to the mean over all their tokens
                grad *= world_size / totals[1].item()
            norm = nn.utils.get_total_norm(grads, norm_type=args.norm_type)
            rate = optimizer.param_groups[0]["lr"] = learning_rate(now, args.epochs)
            optimizer.step()
            optimizer.zero_grad()
            updates, epoch_totals = updates + 1, epoch_totals + totals
            if updates % args.save_every == 0 and rank == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": loader.state_dict()}
                save({**state, "updates": updates, "epoch_totals": epoch_totals}, checkpoint)
                log(f"update {updates}: at {now:.3f}, {steps} step(s), lr {rate:.5f}, gradient norm {norm:.3f}")
            steps, loss, stats = 0, 0.0, PaddingStats()
        bar.close()
        total_loss, tokens, padded = epoch_totals
        dev_loss = evaluate(model, dev)
        log(
            f"epoch {epoch}: loss {total_loss / tokens:.4f}, dev loss {dev_loss:.4f}, padding {1 - tokens / padded:.1%}"
        )
        epoch_totals = torch.zeros_like(epoch_totals)
    if rank == 0:
        save(model.state_dict(), args.out / "weights.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="folder for the checkpoint and the final weights")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--paragraphs", type=int, help="use only so many paragraphs")
    parser.add_argument("--save-every", type=int, default=20, help="updates between checkpoints and log lines")
    parser.add_argument("--norm-type", type=float, default=2.0, help="p of the logged gradient norm; inf works too")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    main(arguments)
    dist.destroy_process_group()
