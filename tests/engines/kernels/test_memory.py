"""Large results: their memory is used again, and they are written past the caches."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP, FLIP_SOURCE
from tests.engines.kernels.helpers import LOG_SOFTMAX, MEAN, PLUS, Host, Plan, same
from tests.engines.kernels.test_dlpack import Lent, taken_over

MIB = 2**20


def filled(size, value, length):
    """A result of the exchange table with ``size`` bytes, of which the first ``length`` hold the value."""
    source = Lent(np.broadcast_to(np.uint64(value * 0x0101010101010101), (1, size // 8)))
    return kernels.keep(Host(), Plan([length // 8], size // 8).handle, source, None, False)


@pytest.mark.parametrize("sizes", [[5, 5, 4, 6], [18, 17]])
def test_a_result_shows_nothing_of_the_one_that_had_its_memory_before(sizes):
    for size in sizes:
        assert (taken_over(filled(size * MIB, 9, size * MIB)).view("u1") == 9).all()
        result = taken_over(filled(size * MIB - 8, 7, 1000)).view("u1")[0]
        assert (result[:1000] == 7).all() and not result[1000:].any()
        taken_over(filled(size * MIB, 9, size * MIB))
        assert not taken_over(kernels.zeros(Host(), [size * MIB], Lent(np.zeros(1, "u1")))).any()


def test_results_that_live_at_once_share_no_memory():
    def work(first):
        for _ in range(3):
            results = {value: filled(4 * MIB, value, 4 * MIB) for value in range(first, first + 3)}
            assert all((taken_over(owned).view("u1") == value).all() for value, owned in results.items())

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [1, 11, 21]))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps memory")
def test_only_so_much_memory_is_kept():
    def mapped():
        return int(Path("/proc/self/statm").read_text().split()[0]) * ctypes.CDLL(None).getpagesize()

    before, like = mapped(), Lent(np.zeros(1, "u1"))
    for owned in [kernels.zeros(Host(), [size * MIB], like) for size in [100] * 8 + [300]]:
        owned.release(ctypes.addressof(owned))
    assert mapped() - before < 600 * MIB  # with 256 MiB kept, and as much in a sanitizer's quarantine


@pytest.mark.parametrize("columns, threads", [(1, 1), (16, 1), (25, 2), (301, 1), (1040, 2)])
def test_results_that_stream_are_complete_wherever_their_rows_begin(rng, columns, threads):
    host, width = Host(threads), 17 * MIB // (3 * 4 * columns)
    lengths = [width - 1, 3, width // 2]
    plan, flat = Plan(lengths, width, 1), Plan(lengths, width)
    x, valid = rng.random((3, width, columns), "f4"), plan.valid[..., None]
    kept = np.where(valid, x, 0)
    assert same(kernels.keep(host, plan.handle, x, None, False), kept)
    packed = kernels.pack(host, flat.handle, x, None, 3 * width, None)
    assert same(packed[: flat.largest], x[plan.valid]) and not packed[flat.largest :].any()
    assert same(kernels.pad(host, flat.handle, packed, None, None, None, None), kept)
    assert same(kernels.pointwise(host, PLUS, plan.handle, 0, x, 1.0, 0.0, 0.0), np.where(valid, x + 1, 0))

    flipped = kernels.copy(host, plan.handle, plan.handle, x, None, 0, 0, FLIP_SOURCE, None)
    picks = (plan.handle, plan.handle, np.array(lengths)[:, None] - 1 - np.arange(width), None, CLIP)
    assert same(kernels.take(host, *picks, x, None), flipped) and same(flipped[1, :3], x[1, 2::-1])
    assert same(kernels.add(host, *picks, flipped, None, 0), kept)

    shares = kernels.reduce_gradient(host, MEAN, plan.handle, False, 0, None, None, x[:, 0], 0)
    assert same(shares, np.where(valid, x[:, :1] / np.array(lengths, "f4")[:, None, None], 0))
    logs = kernels.softmax(host, LOG_SOFTMAX, plan.handle, False, 0, x, None, None)
    for line, length in enumerate(lengths):
        alone = kernels.softmax(host, LOG_SOFTMAX, Plan(length, length).handle, False, 0, x[line, :length], None, None)
        assert same(logs[line, :length], alone) and not logs[line, length:].any()
