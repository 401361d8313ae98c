"""A tf.data.Dataset over an ``rfx.data`` pipeline."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from rfx import TensorDict
from rfx._frameworks import Flat, Key, Raw, Rebuilt, Withheld, header
from rfx.data import collate
from rfx.data.pipeline import pipeline_of

from ._backend import TF
from ._function import array_specs
from ._hooks import CompositeTensor
from ._passes import Passes

_OP = "rfx_tf.dataset"

if TYPE_CHECKING:

    class Batches(tf.data.Dataset):
        """TensorFlow's own type does not say what a Dataset yields."""

        def __iter__(self) -> Iterator[TensorDict]: ...

else:
    Batches = tf.data.Dataset


def dataset(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], TensorDict] = collate, advance_epoch: bool | None = None
) -> Batches:
    """A `tf.data.Dataset` that yields the batches of a pipeline as TensorDicts.

    One batch is read at once to learn the keys and dtypes, which all others must share. So all batches reach one trace
    of a `function`. A function that you give to `map` gets a TensorDict, and must return raw arrays.

    Call `set_epoch` and `state_dict` on the pipeline itself. `prefetch` moves that state ahead of your loop by its
    buffer, so leave it out where a run must resume exactly.

    A pass that follows a complete one gives the next epoch if the pipeline shuffles. With `advance_epoch=True` it
    always does, which a pipeline with a `Shard` of several ranks needs under Keras's `fit`, and with False never. With
    `Source(lengths=...)` and fixed limits, all epochs have one number of batches, and the dataset knows that number.

    The dataset is made from a generator, for which TensorFlow lowers the process's malloc trim threshold, and logs
    that.

    >>> import rfx_tf
    >>> from rfx.data import Batcher, Source
    >>> batches = rfx_tf.dataset(Batcher(Source([{"x": [1, 2]}, {"x": [3]}, {"x": [4]}]), max_seqs=2))
    >>> [(batch["x"].to_list(), batch.meta["dataset_idx"]) for batch in batches]
    [([[1, 2], [3]], [0, 1]), ([[4]], [2])]
    """
    passes = Passes(pipeline_of(batches, _OP), None if advance_epoch is None else bool(advance_epoch))
    if (head := passes.first_batch()) is None:
        raise ValueError(f"{_OP}: the pipeline has no batch to learn the keys and dtypes from. Check its input.")
    first, flat = _collated(collate_fn, head)
    spec, layout = _BatchSpec(flat.key), _layout(first)

    def element(number: int, samples: Any) -> tuple[Raw, ...]:
        batch, flat = _collated(collate_fn, samples)
        if flat.key != spec.key:
            raise ValueError(
                f"{_OP}: batch {number} is {_layout(batch)}, but the first was {layout}. "
                "Give all samples the same keys, dtypes and feature shapes."
            )
        return (*flat.arrays, pickle.dumps(dict(batch.meta)))

    # Either would read ahead of the loop, so that a saved state would count batches that no model has seen.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    arrays = _generated(partial(passes.one, element), spec._component_specs, passes.steps)
    wrap = tf.autograph.experimental.do_not_convert(lambda *raws: _Element(spec, raws))
    return arrays.map(wrap).with_options(options)


def _generated(one_pass: Callable[[], Iterator[Any]], specs: Any, steps: int | None) -> tf.data.Dataset:
    """A Dataset whose cardinality is `steps`, although a pass that resumes has fewer.

    `assert_cardinality` would refuse that pass. But `repeat().take(steps)` has that cardinality too, and it ends early
    if a repetition is empty. So the call that follows a short pass gives nothing.
    """
    if steps is None:
        return tf.data.Dataset.from_generator(one_pass, output_signature=specs)
    was_short = False

    def elements() -> Iterator[Any]:
        nonlocal was_short
        if was_short:
            was_short = False
            return
        count = 0
        for element in one_pass():
            count += 1
            yield element
        was_short = 0 < count < steps

    return tf.data.Dataset.from_generator(elements, output_signature=specs).repeat().take(steps)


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
