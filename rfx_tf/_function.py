"""tf.function for functions of Tensors and Dims."""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import tensorflow as tf

from rfx._frameworks import Flat, Key, Raw, Rebuilt, call, scope, static_shapes

from . import _hooks
from ._backend import TF
from ._flags import FailedCheck, Flags, collecting

_OP = "rfx_tf.function"
_serials = itertools.count()
Wrapped = TypeVar("Wrapped", bound=Callable[..., Any])


def _unconverted(fn: Any) -> Any:
    """Keep AutoGraph from rewriting ``fn``. Unlike ``do_not_convert``, this leaves it on for the user's code below."""
    vars(fn)["autograph_info__"] = None
    return fn


@overload
def function(fn: None = None, /, **options: Any) -> Callable[[Wrapped], Wrapped]: ...
@overload
def function(fn: Wrapped, /, **options: Any) -> Wrapped: ...
def function(fn: Any = None, /, **options: Any) -> Any:
    """`tf.function` for a function, method or module that takes or returns Tensors and Dims.

    It also works as a decorator, and `options` go to `tf.function`, except for `input_signature`, which the Dims
    replace. A function of raw arrays that calls `from_padded` inside needs only plain `tf.function`, and that is the
    way to export one.

    Arguments and results follow the rules of `rfx_torch.compile`. One trace serves all batch sizes and lengths, 0 and 1
    included. XLA compiles that trace again for each shape, so limit the shapes with buckets or `pad_to_multiple`.

    A failed check of values raises `tf.errors.InvalidArgumentError`. With `jit_compile=True` it does so after the
    function has run, so a variable that it updates may have become NaN. There, a check in the body of a `tf.while_loop`
    or a `tf.cond` cannot raise, and gives NaN.

    >>> import tensorflow as tf, rfx_tf
    >>> @rfx_tf.function
    ... def doubled(x):
    ...     return x * 2
    >>> x = rfx.from_list([tf.constant([1, 2]), tf.constant([3])])
    >>> doubled(x).to_list(), doubled(x).dims == x.dims
    ([[2, 4], [6]], True)
    """
    if fn is None:
        return functools.partial(function, **options)
    if not callable(fn):
        raise TypeError(f"{_OP}: expected a function or a module, got {type(fn).__name__}.")
    if options.get("input_signature") is not None:
        raise TypeError(
            f"{_OP}: the Dims give the signature, so leave out input_signature. "
            "To export, use tf.function on raw arrays, and call from_padded inside."
        )
    return _Function(fn, options)


def array_specs(key: Key) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape, layout[1]) for shape, layout in zip(static_shapes(key), key[2])]


class _Arrays(NamedTuple):
    """The arrays of a call. tf.function finds them as in any tuple, but tells calls apart by ``signature`` alone."""

    signature: _Signature
    arrays: list[Raw]

    def __tf_tracing_type__(self, context: Any) -> _Signature:
        return self.signature


class _Signature(tf.types.experimental.TraceType):
    def __init__(self, key: Key) -> None:
        self.key = key
        self.under_xla = _hooks.under_xla()  # which would drop the asserts of a trace that was made outside it

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and (self.key, self.under_xla) == (other.key, other.under_xla)

    def __hash__(self) -> int:
        return hash(self.key)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[Any]) -> _Signature | None:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, context: Any) -> _Arrays:
        return _Arrays(self, [spec.placeholder_value(context) for spec in array_specs(self.key)])

    def cast(self, value: _Arrays, context: Any) -> _Arrays:
        return value

    def flatten(self) -> list[tf.TensorSpec]:
        return array_specs(self.key)

    def to_tensors(self, value: _Arrays) -> list[Raw]:
        return list(value.arrays)

    def from_tensors(self, tensors: Iterator[Raw]) -> _Arrays:
        return _Arrays(self, [next(tensors) for _ in self.key[2]])


@contextlib.contextmanager
def _own_scope() -> Iterator[None]:
    outer, scope.current = scope.current, f"tf_{next(_serials)}"
    try:
        yield
    finally:
        scope.current = outer


def _stacked(flags: Flags) -> dict[tuple[str, ...], Raw]:
    """One array for all flags, since each result of a compiled function takes time."""
    return {tuple([message for message, _ in flags]): tf.stack([failed for _, failed in flags])} if flags else {}


def _check(messages: Sequence[str], failed: Raw) -> None:
    if TF.tracing():
        for message, flag in zip(messages, tf.unstack(failed)):
            TF.check(tf.logical_not(flag), message)
    elif (flags := TF.to_numpy(failed)).any():
        raise FailedCheck(None, None, messages[int(flags.argmax())])


class _Function:
    """The traces of one function. Attributes that it lacks are those of that function or module."""

    def __init__(self, fn: Any, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._options = options
        self._methods: dict[int, _Function] = {}
        self._keys: list[Key] = []
        keys = self._keys

        @_unconverted
        def inside(user: Callable[..., Any], given: _Arrays, others: list[Any], keywords: Sequence[str]) -> Any:
            with _own_scope(), collecting() as flags:
                flat = call(_OP, TF, user, Rebuilt(TF, given.signature.key, given.arrays, others), keywords)
            if flat.key not in keys:
                keys.append(flat.key)
            # Of a result, only the nest stays static.
            return {keys.index(flat.key): (flat.arrays, flat.others, _stacked(flags))}

        def entry(given: _Arrays, others: list[Any], keywords: Sequence[str]) -> Any:
            def user(*args: Any, **kwargs: Any) -> Any:  # defined here, so that AutoGraph rewrites what it calls
                return fn(*args, **kwargs)

            return inside(user, given, others, keywords)

        entry.__name__ = entry.__qualname__ = getattr(fn, "__name__", type(fn).__name__).strip("<>_") or "function"
        self._traced = tf.function(entry, **options)

    @_unconverted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flat = Flat(_OP, TF, (*args, *kwargs.values()))
        given = _Arrays(_Signature(flat.key), [TF.convert(raw, None) for raw in flat.arrays])
        ((number, (arrays, others, flags)),) = self._traced(given, flat.others, tuple(kwargs)).items()
        for messages, failed in flags.items():
            _check(messages, failed)
        return Rebuilt(TF, self._keys[number], arrays, others, flat.dims, flat.metas, _OP).values[0]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, each instance has its own traces, which may create its variables and end with it."""
        if instance is None:
            return self
        if id(instance) not in self._methods:
            fn, alive = self.__wrapped__, weakref.ref(instance)

            def method(*args: Any, **kwargs: Any) -> Any:
                return fn(alive(), *args, **kwargs)

            self._methods[id(instance)] = _Function(method, self._options)
            weakref.finalize(instance, self._methods.pop, id(instance))
        bound = functools.partial(_call_method, self._methods[id(instance)], instance)
        vars(bound)["__wrapped__"] = types.MethodType(self.__wrapped__, instance)  # for inspect.signature
        return bound

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


@_unconverted
def _call_method(traces: _Function, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return traces(*args, **kwargs)  # the instance is an argument only so that it lives as long as its bound method
