"""The primitives as C loops over plain CPU arrays of any backend. What C lacks is inherited:

- arithmetic and ordering in other dtypes than float16, bfloat16, float32 and float64;
- ``scatter`` by logsumexp, and by max or min of other dtypes than float32, float64 and int64, or with a gradient;
- a softmax along a Dim on which lengths depend.

The kernels read an array through Python's buffer protocol or DLPack's C exchange table, without a copy. They read each
length, mask and index once and check it, with 64-bit offsets.

A sum runs in blocks of float32, or of float64 for that dtype, and the blocks add up in float64. Its order depends only
on the sequence's own length, and not on padding, strides or threads. With GCC 12 or later on x86-64 Linux, the loops
are compiled for AVX2 too, and those that compute more than they move for AVX-512.

On a large batch, memory takes more time than arithmetic. So on Linux a torch result of 4 MiB or more gets huge pages,
and its memory is kept for the next result when it is freed. On x86-64 Linux, such a result's long padding is written
past the processor's caches. So is all of it from half the size of the last cache on, or from 16 MiB if that is less.
See ``csrc/memory.h``.

A large call releases the GIL, and uses as many threads as the framework is set to use, which is one for NumPy. A
reduction is shared by sequences and by columns, so one sequence of narrow rows gets one thread. On torch the kernels
borrow its OpenMP threads. They start their own on other backends, in a forked process, on systems without dlfcn, and
for a while after other processes have stalled torch's. Without pthreads or Windows threads they use one. See
``csrc/threads.h``.
"""

from .engine import Native
from .loading import kernels, status  # if `kernels` is None here, no call takes this engine

__all__ = ["Native", "kernels", "status"]
