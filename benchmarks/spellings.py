"""The same small pack and pad, spelled in each way that rfx allows. All should cost about the same."""

import rfx

from .cells import Framework
from .race import Rival
from .workloads import Workload

ROUND_TRIP, WRAP_AND_PACK = "pack and pad", "from_padded and pack"
SPELLINGS = (ROUND_TRIP, WRAP_AND_PACK)
PREFIX = "rfx, "  # of the side of each spelling but the plain one


def _round_trip(source, dims, pack=None, both=None):
    pack, both = (pack or {}) | (both or {}), both or {}

    def call():
        packed, rows = rfx.pack_padded(source, dims=dims, **pack)
        return rfx.pad_packed(packed, in_dim=rows, dims=dims, **both)

    return call


def _spellings(workload: Workload, framework: Framework) -> list[Rival]:
    """Each spelling is a side of one race, so that a change in the machine's speed meets all alike."""
    raw, lengths = framework.array(workload.values), workload.lengths
    x = rfx.from_padded(raw, framework.array(lengths))
    batch, time, feature = x.dims
    dims = [batch, time]
    transposed = rfx.convert_to_tensor(
        framework.array(workload.values.swapaxes(0, 1).copy()), dims=[time, batch, feature]
    )

    def with_lengths(held):
        other = rfx.from_padded(raw, held)
        return _round_trip(other, other.dims[:2])

    def result(y):
        y = y if isinstance(y, rfx.Tensor) else y["x"]
        return y.to_raw(*map(y.dim, ("batch", "time", "feature")))

    calls = {
        "dict of one entry": _round_trip({"x": x}, dims),
        "capacity": _round_trip(x, dims, pack={"capacity": -(-int(lengths.sum()) // 128) * 128}),
        "out_dim": _round_trip(x, dims, pack={"out_dim": rfx.pack_padded(x, dims=dims)[1]}),
        "enforce_sorted": _round_trip(x, dims, both={"enforce_sorted": True}),
        "transposed source": _round_trip(transposed, dims),
        "time-major dims": _round_trip(x, [time, batch]),
    }
    for dtype in ("int32", "int16", "uint8"):
        calls[f"torch {dtype} lengths"] = with_lengths(framework.array(lengths.astype(dtype)))
    for dtype in ("int64", "int32", "int16", "uint8"):
        calls[f"NumPy {dtype} lengths"] = with_lengths(lengths.astype(dtype))
    plain = Rival("rfx", "plain, torch int64 lengths", _round_trip(x, dims), result=result)
    return [plain, *(Rival(PREFIX + name, name, call, result=result) for name, call in calls.items())]


def _wrap_and_pack(raw, lengths, sizes):
    x = rfx.from_padded(raw, lengths)
    return rfx.pack_padded(x, dims=x.dims[:2])[0].raw_tensor


def rivals(job: str, workload: Workload, framework: Framework) -> list[Rival]:
    """The hand-written code starts from the lengths, and makes its mask in each call."""
    args = (framework.array(workload.values), framework.array(workload.lengths), framework.host_array(workload.lengths))
    if job == ROUND_TRIP:
        own, idioms = _spellings(workload, framework), framework.idioms.ROUND_TRIP
    else:
        own, idioms = [Rival("rfx", "rfx", _wrap_and_pack, lambda: args)], framework.idioms.PACK
    return own + [Rival("hand", name, idiom, lambda: args) for name, idiom in idioms.items()]
