"""What samples and batches are: which entries are sequences, and what progress they report."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import rfx

from ._tables import from_arrow

Sample = Mapping[str, Any]

SOURCE_KEYS = frozenset({"epoch", "seq_idx", "num_seqs", "complete_frac", "dataset_idx"})
METADATA_KEYS = SOURCE_KEYS | {"seq_tag", "chunk_idx"}
SCALAR_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


class Batch(list[Any]):
    """A list of samples, with what the pipeline knows of it and `collate` needs."""

    #: Of an empty batch: one sample, from which `collate` takes keys, shapes, dtypes and progress.
    like: Sequence[Sample] = ()
    #: The budget of frames with padding that a Batcher has kept.
    batch_size: int | Mapping[str, int] | None = None
    time_axes: Mapping[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        from .state.pickles import stored

        return stored("Batch", list(self), vars(self))


def empty_batch(like: Iterable[Sample]) -> Batch:
    batch = Batch()
    batch.like = list(like)[:1]
    return batch


def is_sequence(value: Any) -> bool:
    """Whether `value` holds numbers along a time axis: an array of any library, or a (nested) list."""
    if type(value) is np.ndarray and value.dtype.kind != "O":
        return value.ndim > 0 and value.dtype.kind not in "SUT"
    if type(value) in SCALAR_TYPES or isinstance(value, (str, bytes)):
        return False
    if type(value).__module__.startswith("pyarrow"):
        return is_sequence(from_arrow(value))
    if isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0):
        return len(value) == 0 or is_number(value[0]) or is_sequence(value[0])
    return len(getattr(value, "shape", ())) > 0


def is_number(value: Any) -> bool:
    """Whether `value` is a Python number, or a numeric scalar of any array library."""
    if isinstance(value, (np.ndarray, np.generic)):
        # To NumPy, bfloat16 and its like are of no known kind.
        return value.ndim == 0 and (value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes")
    return isinstance(value, (int, float, complex)) or getattr(value, "shape", None) == ()


def check_sample(stage: str, sample: Any, position: int) -> None:
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"{stage}: sample {position} is a {type(sample).__name__}, not a dict. "
            "Give each sample as a dict, such as {'data': array}."
        )


def taken_key(stage: str, key: str, name: str) -> ValueError:
    return ValueError(
        f"{stage}: {name} has a {key!r} of its own, which {stage} would overwrite. Rename that key in the dataset."
    )


def describe(sample: Sample, position: int) -> str:
    """A name by which the user can find the sample."""
    name = f"sample {sample.get('dataset_idx', sample.get('seq_idx', position))}"
    return f"{name} (seq_tag {str(sample['seq_tag'])!r})" if "seq_tag" in sample else name


def progress_of(sample: Sample) -> float | None:
    """The fraction of the epoch that is done with this sample, or None if that is unknown."""
    frac = sample.get("complete_frac")
    if frac is not None and frac >= 0:
        return float(frac)
    seq_idx, num_seqs = sample.get("seq_idx"), sample.get("num_seqs")
    if seq_idx is not None and num_seqs is not None and num_seqs > 0:
        return (int(seq_idx) + 1) / int(num_seqs)
    return None


def samples_in(value: Any) -> Sequence[Sample]:
    """The mappings that hold the metadata of a batch, a collated batch or a single sample."""
    if type(value) is dict:
        return (value,)
    if isinstance(value, Batch) and not value:
        return value.like
    if isinstance(value, (list, tuple)):
        return value if all(type(sample) is dict or isinstance(sample, Mapping) for sample in value) else ()
    if isinstance(value, rfx.TensorDict):
        return (value.meta,)
    return (value,) if isinstance(value, Mapping) else ()


def stamp(value: Any, updates: Sequence[Sample]) -> Any:
    """A copy of `value` with one update applied to each of `samples_in(value)`."""
    if type(value) is dict:
        return {**value, **updates[0]}
    samples = [{**sample, **update} for sample, update in zip(samples_in(value), updates)]
    if isinstance(value, (list, tuple)):
        return samples if value else empty_batch(samples)
    (sample,) = samples
    if isinstance(value, rfx.TensorDict):
        sample["epoch_continuous"] = epoch_continuous(sample.get("epoch"), progress_of(sample))
        return rfx.TensorDict(value, meta=sample)
    return sample


def progress_in(value: Any) -> float | None:
    """The progress that a batch, a collated batch or a single sample reports."""
    return max((frac for frac in map(progress_of, samples_in(value)) if frac is not None), default=None)


def with_progress(value: Any, progress: float) -> Any:
    """A copy of `value` that reports this progress."""
    count = len(samples_in(value))
    return stamp(value, [{"complete_frac": progress}] * count) if count else value


def epoch_continuous(epoch: int | None, progress: float | None) -> float | None:
    return None if epoch is None or progress is None else int(epoch) - 1 + progress


def never_stopping(function: Callable[[Any], Any], argument: Any) -> Any:
    """A StopIteration from the user's code would pass for the end of the epoch."""
    try:
        return function(argument)
    except StopIteration as error:
        raise RuntimeError("The dataset or collate_fn raised StopIteration, for example by a bare next().") from error


def check_int(stage: str, name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{stage}: {name} must be an int, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{stage}: {name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def check_ints(stage: str, name: str, value: Any) -> int | dict[str, int]:
    """A positive int, or one per key."""
    if isinstance(value, Mapping):
        return {key: check_int(stage, f"{name}[{key!r}]", entry) for key, entry in value.items()}
    return check_int(stage, name, value)
