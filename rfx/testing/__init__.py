"""Checks for your own functions: that nothing leaks from padding or between sequences, and that backends agree.

They work with any test runner. A failed check raises an AssertionError that names the first difference.

| `inputs` | How `fn` is called |
|---|---|
| a Tensor | `fn(inputs)` |
| a list or a tuple | `fn(*inputs)` |
| a dict or a TensorDict | `fn(**inputs)` if `fn` has parameters of those names, and otherwise `fn(inputs)` |

Tensors and Dims may be nested in lists, tuples and dicts, in the result too. Any other argument, a raw array included,
is passed as it is. The checks make new Dims, so `fn` must take them from its arguments, as in `x.dim("time")`. It must
also be deterministic, so turn dropout off.

**Gradients** are those of the sum of the valid float results, each times a fixed factor that differs from position to
position. Each gradient must be finite, and exactly zero in padding. If none reaches the weights, or without weights the
inputs, that is a ValueError. The default `atol` is multiplied by a gradient's largest entry, if that is above 1.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from .._backends import backend_named
from .._core.dim import Dim
from .._core.tensor import Tensor
from ._autodiff import AUTODIFF
from ._calls import batch_of, call, has_dim, input_dims, leaves_of, results_of
from ._compare import Comparison
from ._forms import POISONS, on_backend, one_sequence, poisoned
from ._gradients import Gradients

__all__ = ["assert_backends_agree", "assert_close", "assert_padding_invariant"]


def assert_close(
    a: Any, b: Any, *, rtol: float | None = None, atol: float | None = None, check_dtype: bool = True
) -> None:
    """Check that `a` and `b` have the same lengths and nearly the same valid values.

    Each is a Tensor of any backend, a Dim, a raw array, nested lists without padding, or a list, tuple or dict of
    those. Dims pair up by name, and the rest in order. Padding and capacities do not count, and NaN equals NaN. A value
    passes if `|a - b| <= atol + rtol * |b|`, with these defaults:

    | Dtype | `rtol` | `atol` |
    |---|---|---|
    | float64, complex128 | 1e-7 | 1e-9 |
    | float32, complex64 | 1e-4 | 1e-5 |
    | float16 | 2e-3 | 1e-3 |
    | bfloat16 | 2e-2 | 1e-2 |
    | float8_e4m3fn, float8_e5m2 | 0.125, 0.25 | 1e-2 |
    | any other | 0 | 0 |

    The dtypes must agree, unless `check_dtype=False`. Where JAX has 32 bits in place of 64, they count as equal, and
    the tolerance is that of 32 bits.

    >>> from rfx.testing import assert_close
    >>> assert_close(rfx.from_padded([[1, 2], [3, 99]], [2, 1]), [[1, 2], [4]])
    Traceback (most recent call last):
    AssertionError: assert_close: the values differ at batch 1, time 0: 3 and 4
    """
    if problem := Comparison(rtol, atol, check_dtype).difference(a, b):
        raise AssertionError(f"assert_close: {problem}")


def assert_backends_agree(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    backends: Sequence[str] | None = None,
    gradients: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run `fn` with its inputs on each backend, and compare the results as `assert_close` does.

    `backends` defaults to NumPy and each of torch and TensorFlow that is installed. JAX joins them if an input is
    JAX's, or if it is the only framework installed. Fewer than two backends are a ValueError.

    With `gradients=True`, the gradients of the float Tensors among the inputs must agree too, which takes two backends
    other than NumPy. To check weights, pass them as Tensors among the inputs.

    >>> from rfx.testing import assert_backends_agree
    >>> x = rfx.from_list([[1.0, 2.0], [3.0]])
    >>> assert_backends_agree(lambda x: rfx.softmax(x, axis=x.dim("time")), x, backends=["numpy", "torch"])
    """
    op = "assert_backends_agree"
    input_dims(op, inputs)
    if backends is None:
        backends = _default_backends(inputs)
    if isinstance(backends, str) or len(set(backends)) < 2:
        raise ValueError(f"{op}: {backends!r} leaves nothing to compare. Install and name at least two backends.")
    differentiable = [name for name in dict.fromkeys(backends) if name in AUTODIFF] if gradients else []
    if gradients and len(differentiable) < 2:
        raise ValueError(f"{op}: {backends!r} leaves no gradients to compare. Name two of {', '.join(AUTODIFF)}.")
    moved, comparison = {name: on_backend(backend_named(name), inputs) for name in backends}, Comparison(rtol, atol)
    results = [call(op, fn, moved[name], f"on {name}") for name in backends]
    for name, result in zip(backends[1:], results[1:]):
        if problem := comparison.difference(results[0], result):
            raise AssertionError(f"{op}: {backends[0]} and {name} disagree: {problem}")
    if gradients:
        checks = Gradients(op, fn, inputs, None, None, comparison)
        first, *others = [checks.of(moved[name], f"on {name}") for name in differentiable]
        for name, other in zip(differentiable[1:], others):
            if problem := checks.difference(first, other):
                raise AssertionError(f"{op}: the gradients of {differentiable[0]} and {name} disagree: {problem}")
        checks.check_reached(first)


def _default_backends(inputs: Any) -> list[str]:
    """Other packages bring JAX along, and its 32 bits would fail a function that is not meant for it."""
    modules = {"numpy": "numpy", "torch": "torch", "tf": "tensorflow"}
    names = [name for name, module in modules.items() if importlib.util.find_spec(module)]
    used = any(isinstance(x, Tensor) and x._backend.name == "jax" for x in leaves_of(inputs).values())
    return [*names, "jax"] if used or (len(names) < 2 and importlib.util.find_spec("jax")) else names


def assert_padding_invariant(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    batch: Dim | None = None,
    alone: bool = True,
    gradients: bool = False,
    weights: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Check that the result of `fn` does not depend on the padding, and that no sequence's depends on the others.

    `fn` gets a list of `inputs` as its arguments, and a dict as its keywords if it takes all of those. Put a module in
    `eval()` mode: dropout fails the check, and BatchNorm would learn from it.

    It compares the result on your inputs with:

    1. Three runs with more padding, which contains NaN (1 for integers), the dtype's largest value, and its smallest.
       Nested lengths that lie in padding get these values too.
    2. A run on each sequence alone, as a batch of one. `batch` defaults to the Dim named `batch`, or else to the one
       that the lengths vary along. A result without that Dim, such as a total loss or packed rows, skips this step.
       `alone=False` skips it for all, which suits a function that mixes sequences on purpose.

    A function can give the right values and still ruin training: masking a layer's result leaves `0 * NaN` in the
    gradient of its weights. `gradients=True` checks the gradients of the float Tensors among the inputs. `weights`
    turns that on too, and adds those of an array, a torch module, a Keras layer, or a list, dict or iterator of those.
    No `.grad` is changed.

    More padding must change no gradient. An input over the batch must get the gradient that it gets alone, and a weight
    or any other input the sum over the sequences. Only results over the batch count for that, so return a loss for each
    sequence. The inputs or the weights must be a framework's, since NumPy has no gradients. On JAX the weights must be
    among the inputs too, as in `assert_padding_invariant(fn, [params, x], weights=params)`.

    >>> from rfx.testing import assert_padding_invariant
    >>> x = rfx.from_list([[1.0, 2.0], [3.0]])
    >>> assert_padding_invariant(lambda x: rfx.reduce_sum(x, axis=x.dim("time")), x)
    >>> def raw_sum(x):
    ...     return rfx.convert_to_tensor(x.raw_tensor.sum(1), dims=[x.dim("batch")])
    >>> assert_padding_invariant(raw_sum, x)
    Traceback (most recent call last):
    AssertionError: assert_padding_invariant: padding leaks. ... the values differ at batch 0: 3.0 and nan
    """
    op, comparison = "assert_padding_invariant", Comparison(rtol, atol)
    batch = batch_of(op, input_dims(op, inputs), batch, alone)
    expected = results_of(op, call(op, fn, inputs, "on the inputs as given"))
    for poison in POISONS:
        case = f"with more padding, holding {poison}"
        try:
            result = call(op, fn, poisoned(inputs, poison), case)
        except Exception as error:
            raise AssertionError(
                f"{op}: fn fails {case}: {error!r}. Either it reads padding, or it uses a Dim that is not from its "
                "arguments."
            ) from error
        result = results_of(op, result)
        for path in expected | result:
            if problem := comparison.difference(expected.get(path), result.get(path), path):
                again = results_of(op, call(op, fn, inputs, "on the inputs as given"))
                if comparison.difference(expected.get(path), again.get(path), path):
                    raise AssertionError(f"{op}: fn gives two results for the same inputs. Turn dropout off.")
                raise AssertionError(f"{op}: padding leaks. Between the inputs as given and {case}, {problem}")
    count = int(batch.get_size_tensor()) if alone and batch is not None else 0
    for i in range(count):
        single = results_of(op, call(op, fn, one_sequence(inputs, batch, i), f"on sequence {i} alone"))
        for path, x in expected.items():
            if has_dim(x, batch):
                if problem := comparison.difference(one_sequence(x, batch, i), single.get(path), path):
                    raise AssertionError(
                        f"{op}: sequence {i} depends on the rest of the batch. Between it in the batch and alone, "
                        f"{problem}"
                    )
    if not gradients and weights is None:
        return
    checks = Gradients(op, fn, inputs, weights, batch, comparison)  # by now, a lazy layer has made its weights
    given = checks.of(inputs, "on the inputs as given")
    checks.check_reached(given)
    for poison in POISONS:
        case = f"with more padding, holding {poison}"
        if problem := checks.difference(given, checks.of(poisoned(inputs, poison), case)):
            raise AssertionError(
                f"{op}: padding leaks into the gradients. Between the inputs as given and {case}, {problem}"
            )
    if count and any(has_dim(x, batch) for x in expected.values()):
        checks.check_each_sequence(inputs, count)
