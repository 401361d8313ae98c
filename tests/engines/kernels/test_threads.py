"""Threads change no bit of a result. A call of less than 1 MiB for each thread uses fewer."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rfx
from rfx._core import recipes
from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP, STRICT
from tests.engines.kernels.checks import check_copy, check_join, check_pack_pad_and_keep, check_take
from tests.engines.kernels.helpers import (
    CLAMP_GRADIENT,
    FLOATS,
    LOG_SOFTMAX,
    LOGSUMEXP,
    MAXIMUM,
    MEAN,
    OVER,
    SOFTMAX,
    SUM,
    WILD,
    Host,
    Plan,
    byte_mask,
    noise,
    same,
)

THREADS = [1, 2, 3, 7]
SHAPES = [(1, 300_001), (3, 100_003), (2, 3001, 65), (3, 2, 70_000), (300, 20, 64)]


def nearly_full(rng, lines, width, group_axes, mask=None):
    return Plan(rng.integers(int(width * 0.95), width + 1, lines), width, group_axes, mask)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_thread_count_moves_the_same_bytes(rng, shape):
    source, hosts, fill = noise(rng, shape, "u8"), [Host(count) for count in THREADS], noise(rng, (), "u8").tobytes()
    plain = nearly_full(rng, *shape[:2], 1)
    masked = nearly_full(rng, *shape[:2], 1, byte_mask(rng, shape[:2], 0.95))
    for plan in [plain, masked, nearly_full(rng, *shape[:2], 0)]:
        check_pack_pad_and_keep(source, plan, fill, hosts)
    check_take(source, plain, masked, rng.integers(-2, shape[1] + 2, shape[:2]), CLIP, hosts)
    for first, flips in [(1, 1), (-1, 2)]:
        check_copy(source, plain, plain, first, flips, fill, 0, hosts)
    check_join([source, source[::-1]], [plain, nearly_full(rng, *shape[:2], 1)], 1, 0, hosts)
    assert all(host.asked for host in hosts)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("lines, row", [(5, ()), (3, (24,)), (1, (333,)), (2, (2100,))])
def test_every_thread_count_computes_the_same_bits(rng, dtype, lines, row):
    width = 3_300_000 // (lines * int(np.prod(row)) * dtype.itemsize)
    x = (rng.random((lines, width, *row), "f4") - 0.5).astype(dtype)
    padded, code, rows = nearly_full(rng, lines, width, 1), FLOATS[dtype], x.reshape(-1, *row)
    packed, index = Plan(padded.lengths, width), rng.integers(0, width // 2, (lines, width))

    def results(host):
        for common, own in [((padded.handle, False, code), x), ((packed.handle, True, code), rows)]:
            yield kernels.reduce(host, SUM, *common, own, None)
            yield kernels.reduce(host, LOGSUMEXP, *common, own, None)
            yield kernels.reduce_gradient(host, MAXIMUM if own is x else MEAN, *common, own, None, x[:, 0], len(rows))
            yield kernels.softmax(host, SOFTMAX if own is x else LOG_SOFTMAX, *common, own, None, None)
            yield kernels.softmax(host, LOG_SOFTMAX if own is x else SOFTMAX, *common, own, None, own)
        yield kernels.pointwise(host, OVER, padded.handle, code, x, 3.0, 0.0, 0.0)
        yield kernels.pointwise(host, CLAMP_GRADIENT, padded.handle, code, x, x[::-1], -0.2, 0.2)
        yield kernels.add(host, padded.handle, padded.handle, index, None, STRICT, x, None, code)

    hosts = [Host(count) for count in (1, 2, 7)]
    for expected, *others in zip(*map(results, hosts)):
        assert all(same(other, expected) for other in others)
    assert all(host.asked for host in hosts)


def test_absurd_thread_counts_are_limited(rng):
    hosts = [Host(count) for count in (0, 1000, -2, *WILD)]
    check_pack_pad_and_keep(noise(rng, (3, 500, 300), "u8"), Plan([500, 0, 490], 500), hosts=hosts)


@pytest.mark.parametrize("count, error", [("many", TypeError), (2**64, OverflowError)])
def test_a_thread_count_that_is_no_int64_is_an_error(count, error):
    with pytest.raises(error):
        kernels.keep(Host(count), Plan([1], 1).handle, np.zeros((1, 1, 2**19)), None, False)


def test_a_wild_index_is_refused_whichever_thread_meets_it():
    source, plan = np.zeros((64, 16, 512)), Plan([16] * 64, 16, 1).handle
    for line in [0, 31, 63]:
        index = np.zeros((64, 16), int)
        index[line, 9] = 16
        assert kernels.take(Host(4), plan, plan, index, None, STRICT, source, None) is None
        assert kernels.add(Host(4), plan, plan, index, None, STRICT, source, None, 1) is None


def threaded_round_trip(seed):
    rng = np.random.default_rng(seed)
    plan = Plan(np.full((2, 4), 64), 64, 1, byte_mask(rng, (2, 4, 64), 0.9))
    check_pack_pad_and_keep(noise(rng, (2, 4, 64, 1024), "u8"), plan, hosts=[Host(3)])
    return seed


def test_several_python_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(threaded_round_trip, range(8))) == list(range(8))


def test_ops_are_right_while_other_threads_change_the_cache_of_recipes_and_their_arguments(monkeypatch):
    monkeypatch.setattr(recipes, "MAX_PATTERNS", 3)
    shared = rfx.from_list([[1, 2], [], [3]])
    dims = list(shared.dims)
    entries = {"x": shared}

    def work(seed):
        for step in range(400):
            dims[:], entries["x"] = shared.dims, rfx.Tensor(None, shared.dims, raw_tensor=shared.raw_tensor)
            assert rfx.pack_padded(entries, dims=dims)[0]["x"].to_list() == [1, 2, 3]
            x = rfx.from_padded(np.full((2, 3), seed + step), [3, 1], time_name=f"time{step % 5}")
            assert rfx.reduce_sum(x, axis=x.dims[1]).to_list() == [3 * (seed + step), seed + step]
        return seed

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == list(range(4))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_after_a_fork():
    threaded_round_trip(0)
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)  # a deadlock fails the test instead of hanging it
            status = threaded_round_trip(0)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_mask_or_an_index_that_changes_during_a_call_never_leads_outside_the_arrays():
    mask, index, done = np.ones((4, 50_000), bool), np.zeros((4, 50_000), int), threading.Event()
    source, plan = np.ones((4, 50_000, 3)), Plan([50_000] * 4, 50_000, 1, mask).handle
    whole = Plan([50_000] * 4, 50_000, 1).handle

    def flip():
        for value in itertools.takewhile(lambda _: not done.wait(1e-4), itertools.cycle([False, True])):
            mask[...], index[...] = value, 2**40 * value

    thread = threading.Thread(target=flip)
    thread.start()
    try:
        for rows in [source, source[..., :1]] * 3:
            packed = kernels.pack(Host(2), plan, rows, None, 50_000, None)
            assert kernels.pad(Host(2), plan, packed, None, None, None, None).all()
            assert kernels.take(Host(2), whole, plan, index, None, CLIP, rows, None).all()
            assert kernels.add(Host(2), whole, plan, index, None, CLIP, rows, None, 1).sum() == rows.size
    finally:
        done.set()
        thread.join()
