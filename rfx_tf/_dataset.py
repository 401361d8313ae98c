"""A tf.data.Dataset over an ``rfx.data`` pipeline."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from rfx import TensorDict
from rfx._backends import Raw
from rfx._core.tensor_dict import Withheld
from rfx._display import header
from rfx._interop.boundary import Flat, Key, Rebuilt
from rfx.data import collate
from rfx.data._passes import Advancing, one_pass
from rfx.data._stage import Reader, Stage

from ._backend import TF
from ._function import array_specs
from ._hooks import CompositeTensor

_OP = "rfx_tf.dataset"

if TYPE_CHECKING:

    class Batches(tf.data.Dataset):
        """TensorFlow's own type does not say what a Dataset yields."""

        def __iter__(self) -> Iterator[TensorDict]: ...

else:
    Batches = tf.data.Dataset


def dataset(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], TensorDict] = collate, advance_epoch: bool = False
) -> Batches:
    """A ``tf.data.Dataset`` of a pipeline's batches, as TensorDicts that all reach one trace of a :func:`function`.

    Each pass gives the pipeline's current epoch: call ``set_epoch`` and ``state_dict`` on the pipeline itself. One
    batch is read at once to learn the keys and dtypes, which all others must share.

    With ``advance_epoch=True`` each pass gives the next epoch, as Keras's ``fit`` needs. If the pipeline has lengths,
    every pass then has the number of batches of the first epoch, and the dataset knows that number.

    >>> from rfx.data import Batcher, Source
    >>> batches = dataset(Batcher(Source([{"x": [1, 2]}, {"x": [3]}, {"x": [4]}]), max_seqs=2))
    >>> [(batch["x"].to_list(), batch.meta["dataset_idx"]) for batch in batches.prefetch(2)]
    [([[1, 2], [3]], [0, 1]), ([[4]], [2])]
    """
    pipeline = batches if isinstance(batches, Stage) else Reader(batches, _OP)
    once = isinstance(pipeline._reader._dataset, Iterator)
    # A pass of its own leaves the pipeline's position as it is. Of data that can be read once, that pass is kept.
    probe: Iterator[Any] = one_pass(pipeline) if once else pipeline._marked(pipeline._fresh())
    head = list(itertools.islice(probe, 1))
    if not head:
        raise ValueError(f"{_OP}: the pipeline has no batch to learn the keys and dtypes from. Check its input.")
    first, flat = _collated(collate_fn, head[0][0])
    spec, layout = _BatchSpec(flat.key), _layout(first)
    started = [itertools.chain(head, probe)] if once else []
    advancing = Advancing(pipeline) if advance_epoch else None

    def elements() -> Iterator[tuple[Raw, ...]]:
        steps = started.pop() if started else advancing or one_pass(pipeline)
        for number, (samples, current, mark) in enumerate(steps):
            batch, flat = _collated(collate_fn, samples)
            if flat.key != spec.key:
                raise ValueError(
                    f"{_OP}: batch {number} is {_layout(batch)}, but the first was {layout}. "
                    "Give all samples the same keys, dtypes and feature shapes."
                )
            element = (*flat.arrays, pickle.dumps(dict(batch.meta)))
            current.delivered = mark
            yield element

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # it would move the pipeline's state ahead of the loop
    arrays = tf.data.Dataset.from_generator(elements, output_signature=spec._component_specs)
    if advancing and advancing.steps is not None:
        arrays = arrays.apply(tf.data.experimental.assert_cardinality(advancing.steps))
    return arrays.map(tf.autograph.experimental.do_not_convert(lambda *raws: _Element(spec, raws))).with_options(
        options
    )


def _collated(collate_fn: Callable[[Any], TensorDict], samples: Any) -> tuple[TensorDict, Flat]:
    batch = collate_fn(samples)
    if not isinstance(batch, TensorDict):
        raise TypeError(f"{_OP}: collate_fn must return an rfx.TensorDict, got {type(batch).__name__}.")
    return batch, Flat(_OP, TF, [batch])


def _layout(batch: TensorDict) -> dict[str, str]:
    return {key: header(x) for key, x in batch.items()}


class _Element(CompositeTensor):
    """A batch on its way into the Dataset. It comes out as a TensorDict."""

    def __init__(self, spec: _BatchSpec, components: Sequence[Raw]) -> None:
        self.spec, self.components = spec, components

    @property
    def _type_spec(self) -> _BatchSpec:
        return self.spec


class _BatchSpec(tf.TypeSpec):
    """The components of a batch are its arrays and its pickled ``meta``."""

    value_type = TensorDict

    def __init__(self, key: Key) -> None:
        self.key = key

    def _serialize(self) -> tuple[Key]:
        return (self.key,)

    @property
    def _component_specs(self) -> tuple[tf.TensorSpec, ...]:
        return (*array_specs(self.key), tf.TensorSpec([], tf.string))

    def _to_components(self, value: _Element) -> tuple[Raw, ...]:
        return tuple(value.components)

    def _from_components(self, components: Sequence[Raw]) -> TensorDict:
        *arrays, meta = components
        metas = [pickle.loads(meta.numpy())] if tf.executing_eagerly() else [Withheld(None)]
        return Rebuilt(TF, self.key, arrays, (), (), metas).values[0]
