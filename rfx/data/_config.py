"""Choosing a batcher from a configuration."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._samples import Sample
from .stages.batcher import Batcher
from .stages.bucket_batcher import BucketBatcher

_CLASSES = {"Batcher": Batcher, "BucketBatcher": BucketBatcher}
_LIMITS = ("batch_size", "max_seqs", "packed_batch_size")


def batching_from_config(
    samples: Iterable[Sample], config: Mapping[str, Any] | Callable[..., Any], *, train: bool
) -> Any:
    """Build the batcher that a mapping asks for. Keys that are not about batching are ignored.

    - `batch_size`, `max_seqs` and `packed_batch_size` give a `Batcher`.
    - `batching` takes their place. It is a function that is called as `f(samples, train=train)`, or a dict of a `class`
      and its arguments, such as `{"class": "BucketBatcher", "buckets": [(64, 32)], "length_key": "x"}`. The class is
      given as itself, or by the name of one of these two batchers. Either may also be the whole `config`.

    Each of the four keys has the variants `<key>_train` and `<key>_dev`, which win over the plain one.

    >>> from rfx.data import batching_from_config
    >>> config = {"max_seqs": 2, "max_seqs_dev": 3}
    >>> [len(batch) for batch in batching_from_config([{"x": [0]}] * 4, config, train=False)]
    [3, 1]
    """
    if not isinstance(config, Mapping) or "class" in config:
        return _build(samples, config, train)
    suffix = "_train" if train else "_dev"
    chosen = {key: config.get(key + suffix, config.get(key)) for key in ("batching", *_LIMITS)}
    if (batching := chosen.pop("batching")) is not None:
        return _build(samples, batching, train)
    if not any(key in config or key + suffix in config for key in _LIMITS):
        raise ValueError(
            f"batching_from_config: the config has none of the keys {[*_LIMITS, 'batching']}, "
            f"plain or with {suffix!r}. Set at least one."
        )
    return Batcher(samples, **chosen)


def _build(samples: Iterable[Sample], batching: Any, train: bool) -> Any:
    if callable(batching):
        return _call(batching, samples, {"train": train})
    if not isinstance(batching, Mapping) or "class" not in batching:
        raise TypeError(f"batching_from_config: expected a dict with the key 'class', or a function; got {batching!r}.")
    arguments = dict(batching)
    name = arguments.pop("class")
    cls = _CLASSES.get(name) if isinstance(name, str) else name
    if not callable(cls):
        raise ValueError(
            f"batching_from_config: unknown class {name!r}. Name one of {list(_CLASSES)}, or pass a class."
        )
    return _call(cls, samples, arguments)


def _call(function: Callable[..., Any], samples: Iterable[Sample], arguments: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(samples, **arguments)
    except TypeError as error:
        name = getattr(function, "__name__", repr(function))
        raise TypeError(
            f"batching_from_config: {name} cannot be called with the samples and {list(arguments)}: {error}."
        ) from None
    return function(samples, **arguments)
