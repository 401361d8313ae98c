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
    """A torch `DataLoader` that yields the batches of a pipeline, as TensorDicts on torch.

    `options` are the DataLoader's own, such as `num_workers`, `persistent_workers` and `pin_memory`. Those that order
    or batch samples are refused. After an exception in reading or collating, you can go on with `next`. The loader
    takes no number from torch's generator, so a run that restores that generator resumes with the same dropout.

    The loader has `epoch`, `set_epoch`, `state_dict` and `load_state_dict`, which work as a pipeline's do: see
    `Batcher.epoch` and `Batcher.state_dict`. It also takes `set_epoch(0)`, as one more epoch with an order of its own,
    in which `epoch_continuous` runs from -1 to 0.

    | | With `Source(lengths=...)` | Without, or with a `Map` |
    |---|---|---|
    | Each worker | reads and collates whole batches | runs the pipeline over every `num_workers`-th sample |
    | The batches | are the same for any `num_workers` | depend on `num_workers`, so use the same on all ranks |
    | Buffers, warnings and drop counts | are in the main process | are each worker's own |
    | `len()` | is the same in every epoch | is a TypeError |
    | Resuming within an epoch | works with any `num_workers` | needs the same `num_workers` |
    | Resuming between epochs | works with any `num_workers` and any number of ranks | the same |

    **With lengths**, it suits the Trainer of transformers, accelerate, Lightning and Fabric. Those ask for `len()`
    once, while each new order gives a few batches more or fewer. So the loader has one length for all epochs, which may
    be a little above the pipeline's. An epoch with too few batches has its largest ones cut in two, and one with too
    many is shuffled again. That loses no sample and exceeds no limit.

    - On several ranks, batches are also cut until every rank has as many. If there are too few samples for that, the
      error names the choices that `Shard` offers.
    - If stages follow a `Shard` in a pipeline that shuffles, there is no `len()`, and the ranks may take different
      numbers of steps.
    - If a limit of `Batcher` is a function of `epoch` or `epoch_continuous`, the epochs keep their own batches, and
      there is no `len()`.

    **Without lengths**, workers have these limits:

    - The loader combines their progress in a TensorDict's `meta`. A limit's function, and a `collate_fn` that returns
      something else, see the progress of one worker.
    - Each worker reads a stream whole and keeps its share. Meanwhile `get_worker_info()` reports a single worker, so
      that the stream does not split itself too. All workers must see one order. It is an error if their first samples
      differ, or at the epoch's end if some later ones did.
    - Workers refuse a generator. A torch or Hugging Face `IterableDataset` allows one worker, unless it is inside an
      iterable of your own.
    - A worker sends its state with every 100th batch, or as the option `snapshot_every_n_steps` says, and on resuming
      makes the later batches again. It is an error if those come out differently, as when augmentation changes the
      lengths at random. Then pass `stateful=True`, which sends the state with every batch and needs the package
      `torchdata`. Resuming within an epoch on another number of ranks needs that too.

    >>> import rfx_torch
    >>> from rfx.data import Batcher, Source
    >>> loader = rfx_torch.data_loader(Batcher(Source([{"x": [1, 2]}, {"x": [3]}]), max_seqs=2))
    >>> [batch["x"].raw_tensor.tolist() for batch in loader]
    [[[1, 2], [3, 0]]]
    """
    for name in ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"):
        if name in options:
            raise TypeError(f"data_loader: {name} has no meaning here. The pipeline orders and batches the samples.")
    for name in ("time_dims", "pad_value", "pad_to_multiple", "meta_keys"):
        if name in options:
            raise TypeError(f"data_loader: {name} is collate's. Pass collate_fn=partial(collate, {name}=...).")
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
