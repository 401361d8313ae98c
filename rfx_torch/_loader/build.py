"""`data_loader`, which picks the loader that suits a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

from torch.utils.data import IterableDataset

import rfx
from rfx.data import collate
from rfx.data.pipeline import check_int, pipeline_of

from .base import Batch, Loader
from .planned import planned_loader
from .streamed import StreamedLoader, Streaming

#: How many batches a worker makes between two of its states, unless `stateful=True` asks for one with each.
_BATCHES_PER_SNAPSHOT = 100


@overload
def data_loader(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], Batch], stateful: bool = False, **options: Any
) -> Loader[Batch]: ...
@overload
def data_loader(batches: Iterable[Any], *, stateful: bool = False, **options: Any) -> Loader[rfx.TensorDict]: ...
def data_loader(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], Any] = collate, stateful: bool = False, **options: Any
) -> Loader:
    """A `DataLoader` that yields the batches of a pipeline as TensorDicts on torch.

    It has `epoch`, `set_epoch`, `state_dict` and `load_state_dict`. `options` go to the DataLoader: `num_workers`,
    `persistent_workers`, `pin_memory` and so on.

    With `Source(lengths=)`, the workers only read and collate. The loader then has a `len()`, which is the same in all
    epochs, and suits the Hugging Face Trainer, accelerate, Lightning and Fabric. Without lengths, each worker runs the
    pipeline over every `num_workers`-th sample, so which samples share a batch depends on their number.
    `stateful=True` then gives a `StatefulDataLoader` of torchdata, whose workers report their state with every batch.

    >>> from rfx.data import Batcher, Source
    >>> loader = data_loader(Batcher(Source([{"x": [1, 2]}, {"x": [3]}]), max_seqs=2))
    >>> [batch["x"].raw_tensor.tolist() for batch in loader]
    [[[1, 2], [3, 0]]]
    """
    for name in ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"):
        if name in options:
            raise TypeError(f"data_loader: {name} has no meaning here. The pipeline orders and batches the samples.")
    pipeline, snapshot_every_n_steps = pipeline_of(batches, "data_loader"), options.pop("snapshot_every_n_steps", None)
    if pipeline.planned:
        return planned_loader(pipeline, collate_fn, **options)
    num_workers = options.get("num_workers", 0)
    _check_workers(pipeline.dataset, num_workers)
    every = 1 if stateful else _BATCHES_PER_SNAPSHOT
    if snapshot_every_n_steps is not None:
        steps = check_int("data_loader", "snapshot_every_n_steps", snapshot_every_n_steps, minimum=0)
        every = max(steps // max(num_workers, 1), 1)
    cls: type[StreamedLoader] = StreamedLoader
    if stateful:
        from .stateful import StatefulLoader

        cls = StatefulLoader
    return cls(Streaming(pipeline, collate_fn, every), batch_size=None, **options)


def _check_workers(dataset: Any, num_workers: int) -> None:
    if num_workers > 0 and isinstance(dataset, Iterator):
        raise ValueError(
            f"data_loader: workers cannot share a {type(dataset).__name__}, which can be read only once. "
            "Start the pipeline from a sequence or an object whose __iter__ starts afresh, or use num_workers=0."
        )
    if num_workers > 1 and isinstance(dataset, IterableDataset):
        raise ValueError(
            f"data_loader: {type(dataset).__name__} is an IterableDataset, which may split itself among workers. "
            "Splitting it again would lose samples. Use num_workers=1, or a dataset that can be indexed."
        )
