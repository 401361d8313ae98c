"""Lengths in both places, on the stand-in for a device: NumPy's arrays are the host's, and torch's the device's."""

import contextlib
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import rfx
import rfx_torch
from rfx_torch._backend import TorchBackend
from tests.support import modes, programs

pytestmark = pytest.mark.triton
ROWS = [[1.0, 2.0, 3.0], [], [4.0, 5.0]]
PADDED = [[1.0, 2.0, 3.0], [9.0, 9.0, 9.0], [4.0, 5.0, 9.0]]


@pytest.fixture(params=[True, False], ids=["triton", "portable"])
def counted(request):
    """Runs a function on the stand-in, and gives its result and its Work."""
    from tests.support.counting import Work

    def run(function, *arguments):
        with Work().counting(request.param) as work:
            return function(*arguments), work

    return run


def by_dim():
    raw, batch = torch.tensor(PADDED), rfx.Dim(3, name="batch")
    time = rfx.Dim(rfx.convert_to_tensor([3, 0, 2], dims=[batch]), name="time", like=raw)
    return rfx.convert_to_tensor(raw, dims=[batch, time])


def uncapped():
    batch = rfx.Dim(3, name="batch")
    time = rfx.Dim(rfx.convert_to_tensor(np.array([3, 0, 2], np.int32), dims=[batch]), name="time")
    return rfx.convert_to_tensor(np.array(PADDED), dims=[batch, time])


ON_THE_HOST = {
    "from_padded": lambda: rfx.from_padded(torch.tensor(PADDED), [3, 0, 2]),
    "from_padded, with a batch": lambda: rfx.from_padded(torch.tensor(PADDED), [3, 0, 2], batch=rfx.Dim(3)),
    "from_list": lambda: rfx.from_list([torch.tensor(row) for row in ROWS]),
    "from_attention_mask": lambda: rfx.from_attention_mask(torch.tensor(PADDED), np.array(PADDED) < 9),
    "Dim": by_dim,
}
MOVED = {
    "Tensor.to": lambda: uncapped().to("torch"),
    "TensorDict.to": lambda: rfx.TensorDict(x=rfx.from_list(ROWS)).to("torch")["x"],
    "to twice": lambda: uncapped().to("torch").to("torch"),
}
MAKERS = ON_THE_HOST | MOVED


def model(x):
    """Ops whose new Dims need an extent, each on the Dim that the last has made."""
    batch, time = x.dims
    y, time = rfx.slice(x, axis=time, start=1)
    y, time = rfx.concat((y, time), (7, None), (x, x.dims[1]))
    packed, frames = rfx.pack_padded(y, dims=[batch, time])
    y = rfx.pad_packed(packed, in_dim=frames, dims=[batch, time])
    packing = rfx.Packing(y.dims, capacity=16)
    rows = packing.pack(y)
    beside = [time.get_size_tensor(like=x), x.dims[1].get_size_tensor(like=x)]
    return [y, packing.reduce(rows), rfx.reduce_sum(rows, axis=packing.dim), *beside]


EXPECTED = [[[2, 3, 7, 1, 2, 3], [7], [5, 7, 4, 5]], [18, 7, 21], 46, [6, 1, 4], [3, 0, 2]]


@pytest.mark.parametrize("maker", MAKERS)
def test_later_ops_neither_upload_nor_wait(counted, maker):
    x, making = counted(MAKERS[maker])
    results, work = counted(model, x)
    assert making.totals[2] == 0 and work.totals[1:] == (0, 0)
    assert [y.to_list() for y in results] == EXPECTED


@pytest.mark.parametrize("maker", MAKERS)
def test_a_packing_keeps_its_plan_on_the_device_and_knows_its_longest_sequence(counted, maker):
    x = counted(MAKERS[maker])[0]
    packing, making = counted(rfx.Packing, x.dims)
    (rows, longest), work = counted(lambda: (packing.pad(packing.pack(x)), packing.max_seqlen))
    assert making.totals == (0, 0, 0) and work.totals[1:] == (0, 0) and (rows.to_list(), longest) == (ROWS, 3)
    assert len(counted(packing.pack, x)[1].launched) == 1


@pytest.mark.parametrize("maker", MAKERS)
def test_sizes_and_offsets_lie_where_they_would_without_a_copy(counted, maker):
    def parts(x):
        packing = rfx.Packing(x.dims, capacity=8)
        tensors = [x.dims[1].dyn_size_ext, packing.dim.dyn_size_ext, packing.position_ids, rfx.sequence_mask(x.dims)]
        return [packing.cu_seqlens, *[y.raw_tensor for y in tensors]]

    x = counted(MAKERS[maker])[0]
    assert {type(raw) for raw in counted(parts, x)[0]} == {torch.Tensor if maker in MOVED else np.ndarray}
    copy = pickle.loads(pickle.dumps(x))
    assert copy.to_list() == ROWS and copy.dims[1].dyn_size_ext.dtype == x.dims[1].dyn_size_ext.dtype


def test_a_dim_that_is_renamed_or_merged_is_in_both_places_too(counted):
    for maker in ("from_padded", "Tensor.to"):
        x = counted(MAKERS[maker])[0]
        y, time = counted(lambda x: rfx.replace_dim(x, in_dim=x.dims[1], out_dim="frames"), x)[0]
        results, work = counted(model, y)
        assert work.totals[1:] == (0, 0) and [y.to_list() for y in results] == EXPECTED
        assert type(time.dyn_size_ext.raw_tensor) is type(x.dims[1].dyn_size_ext.raw_tensor)


@pytest.mark.parametrize("maker", ["from_padded", "Tensor.to"])
def test_a_derived_dim_is_in_both_places_too(counted, maker):
    def longer(x):
        return rfx.pad(x, axis=x.dims[1], right=1)[0]

    def shifted(y):
        packing = rfx.Packing(y.dims)
        return rfx.shift_left(packing.pack(y), axis=packing, pad_value=0)

    y, making = counted(longer, counted(MAKERS[maker])[0])
    rows, work = counted(shifted, y)
    assert making.totals[2] == 0 and work.totals[1:] == (0, 0) and rows.to_list() == [2, 3, 0, 0, 0, 5, 0, 0]


@pytest.mark.parametrize("maker", ON_THE_HOST)
def test_what_is_asked_for_beside_the_data_is_not_uploaded(counted, maker):
    def parts(x):
        packing = rfx.Packing(x.dims)
        mask, positions = rfx.sequence_mask(x.dims, like=x), packing.get_position_ids(like=x)
        return mask.raw_tensor.sum(1), positions.raw_tensor, packing.get_cu_seqlens(like=x)

    raws, work = counted(parts, counted(MAKERS[maker])[0])
    assert work.totals[1:] == (0, 0) and [raw.tolist() for raw in raws] == [[3, 0, 2], [0, 1, 2, 0, 1], [0, 3, 3, 5]]


def test_nested_lengths_are_moved_with_their_copies(counted):
    x = counted(rfx.from_list([[[1, 2], [3]], [[4]]]).to, "torch")[0]
    (packed, _), work = counted(lambda: rfx.pack_padded(x, dims=x.dims))
    assert packed.to_list() == [1, 2, 3, 4] and work.totals[1:] == (0, 0)


def test_moved_lengths_are_checked_on_the_host(counted):
    x, rows = counted(MAKERS["Tensor.to"])[0], rfx.Dim(4)
    with pytest.raises(ValueError, match="has the size 5, but there is room for only 4"):
        counted(lambda: rfx.pack_padded(x, dims=x.dims, capacity=4))
    with pytest.raises(ValueError, match="the lengths give 5 positions"):
        counted(lambda: rfx.pad_packed(rfx.convert_to_tensor(torch.ones(4), dims=[rows]), in_dim=rows, dims=x.dims))


OVERWRITTEN = {
    "on the host": MAKERS["from_padded"],
    "on the device": lambda: rfx.from_padded(torch.tensor(PADDED), torch.tensor([3, 0, 2])),
    "moved": lambda: rfx.from_padded(PADDED, [3, 0, 2]).to("torch", "cpu"),
}


def sums_and_rows(x):
    return rfx.reduce_sum(x, axis=x.dims[1]).to_list(), rfx.pack_padded(x, dims=x.dims)[0].to_list()


@pytest.mark.parametrize("maker", OVERWRITTEN)
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_lengths_that_a_dim_hands_out_may_be_overwritten(counted, maker, context):
    with context():
        x = counted(OVERWRITTEN[maker])[0]
        x.dims[1].dyn_size_ext.raw_tensor[...] = 1
        assert counted(sums_and_rows, x)[0] == ([6, 0, 9], [1, 2, 3, 4, 5]) and x.to_list() == ROWS


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_lengths_on_the_device_may_be_overwritten_once_a_dim_has_them(counted, dtype):
    lengths = torch.tensor([3, 0, 2], dtype=dtype)
    x = counted(rfx.from_padded, torch.tensor(PADDED), lengths)[0]
    lengths.fill_(1)
    sizes = x.dims[1].dyn_size_ext.raw_tensor
    assert counted(sums_and_rows, x)[0] == ([6, 0, 9], [1, 2, 3, 4, 5]) and x.to_list() == ROWS
    assert sizes.dtype == dtype


def test_lengths_that_are_uploaded_in_inference_mode_are_in_both_places():
    with torch.inference_mode():
        assert rfx.from_list(ROWS).to("meta").dims[1]._mirror is not None


@pytest.mark.parametrize("maker", OVERWRITTEN)
def test_the_number_of_packed_rows_may_be_overwritten_once_it_has_served(counted, maker):
    x = counted(OVERWRITTEN[maker])[0]
    counted(lambda: rfx.Packing(x.dims, capacity=8))[0].dim.dyn_size_ext.raw_tensor[...] = 0  # as all_reduce would
    assert counted(sums_and_rows, x)[0] == ([6, 0, 9], [1, 2, 3, 4, 5])


@pytest.mark.parametrize("compile_", [torch.compile, rfx_torch.compile], ids=["plain", "rfx_torch"])
@pytest.mark.again
def test_a_compiled_function_passes_the_copies_over(compile_):
    def pooled(x):
        return rfx.reduce_mean(rfx.shift_left(x, axis=x.dims[1], pad_value=0), axis=x.dims[1]).raw_tensor

    graphs = []
    compiled = compile_(pooled, fullgraph=True, backend=lambda graph, _, **options: graphs.append(graph) or graph)
    for lengths in ([3, 0, 2], [1, 1, 3]):
        x = rfx.from_padded(PADDED, lengths).to("meta")
        assert x.dims[1]._mirror is not None and compiled(x).shape == (3,)
    assert len(graphs) == 1


def test_sizes_beside_the_data_may_be_overwritten(counted):
    x = counted(MAKERS["from_padded"])[0]
    counted(lambda: x.dims[1].get_size_tensor(like=x).raw_tensor.zero_())
    assert counted(sums_and_rows, x)[0] == ([6, 0, 9], [1, 2, 3, 4, 5])


USES = {
    "reduce": lambda x, packing: rfx.reduce_sum(x, axis=x.dims[1]),
    "pack": lambda x, packing: rfx.pack_padded(x, dims=x.dims, capacity=9),
    "Packing": lambda x, packing: packing.pack(x),
    "mask": lambda x, packing: rfx.sequence_mask(x.dims, like=x),
    "sizes": lambda x, packing: x.dims[1].get_size_tensor(like=x),
    "slice": lambda x, packing: rfx.slice(x, axis=x.dims[1], start=1),
}


@pytest.mark.parametrize("maker", OVERWRITTEN)
@pytest.mark.parametrize("use", USES)
def test_a_cuda_graph_refuses_a_dim_from_outside(counted, maker, use):
    from tests.support.counting import capturing

    x = counted(OVERWRITTEN[maker])[0]
    packing = counted(lambda: rfx.Packing(x.dims, capacity=9))[0]
    with capturing(), pytest.raises(ValueError, match="'time' were set outside this CUDA graph.*inside the captured"):
        counted(USES[use], x, packing)


def test_a_cuda_graph_takes_the_dims_that_it_makes(counted):
    from tests.support.counting import capturing

    with capturing():
        x = counted(OVERWRITTEN["on the device"])[0]
        packing = counted(lambda: rfx.Packing(x.dims, capacity=9))[0]
        results = {name: counted(use, x, packing)[0] for name, use in USES.items()}
    assert results["reduce"].to_list() == [6, 0, 9] and results["Packing"].to_list() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("maker", OVERWRITTEN)
def test_another_stream_takes_only_the_copy_on_the_host(counted, maker):
    x = counted(OVERWRITTEN[maker])[0]
    packing = counted(rfx.Packing, x.dims)[0] if maker == "on the host" else None
    if maker != "on the device":
        x.dims[1]._mirror.near.lengths().zero_()  # as if its upload had not happened yet
    with mock.patch.object(TorchBackend, "_queue", lambda self, like: "another stream"):
        (sums, (rows, _)), work = counted(lambda: (rfx.reduce_sum(x, axis=x.dims[1]), rfx.pack_padded(x, dims=x.dims)))
        assert (sums.to_list(), rows.to_list()) == ([6, 0, 9], [1, 2, 3, 4, 5])
        assert packing is None or counted(packing.pack, x)[0].to_list() == [1, 2, 3, 4, 5]
    assert work.totals[2] == (maker == "on the device")


def test_the_portable_engine_waits_for_a_dims_rows_once_on_each_stream():
    from tests.support.counting import Work

    def waits(function, *arguments):
        with Work().counting(kernels=False) as work:
            return function(*arguments), work.totals[2]

    x = waits(OVERWRITTEN["on the device"])[0]
    assert [waits(sums_and_rows, x)[0] for _ in range(2)] == [([6, 0, 9], [1, 2, 3, 4, 5])] * 2
    packing, again = waits(rfx.Packing, x.dims)
    selected = waits(lambda: rfx.masked_select(x, mask=x > 2, dims=x.dims)[0].to_list())[0]
    means = waits(lambda: [rfx.reduce_mean(x, axis=axis).to_list() for axis in (x.dims[1], x.dims)])[0]
    assert (again, selected, means) == (0, [3, 4, 5], [[2, 0, 4.5], 3])
    with mock.patch.object(TorchBackend, "_queue", lambda self, like: "another stream"):
        assert waits(rfx.Packing, x.dims)[1] == 1


def test_positions_that_a_user_overwrites_are_not_those_that_stay_on_the_device(counted):
    def positions():
        x = rfx.from_padded(torch.tensor(PADDED), torch.tensor([3, 3, 3]))
        time, packing = x.dims[1], rfx.Packing(x.dims, capacity=9)
        return [rfx.range_over_dim(time), packing.position_ids, packing.coords(time), rfx.sort(x, axis=time)[1]]

    expected = [y.raw_tensor.tolist() for y in counted(positions)[0]]
    for y in counted(positions)[0]:
        y.raw_tensor.fill_(7)
    assert [y.raw_tensor.tolist() for y in counted(positions)[0]] == expected
    assert expected[1] == [0, 1, 2] * 3


def test_a_queue_on_cuda_is_its_stream_and_none_in_a_capture():
    like = SimpleNamespace(device=torch.device("cuda", 1))

    def queue(stream, capturing=False):
        with (
            mock.patch("rfx_torch._backend.tracing.PLAIN", (SimpleNamespace,)),
            mock.patch("torch.cuda.is_current_stream_capturing", lambda: capturing),
            mock.patch("torch.accelerator.current_stream", lambda device: torch.Stream(stream, device.index, 1)),
        ):
            return TorchBackend()._queue(like)

    assert queue(7) == queue(7) and queue(7) not in (queue(8), None) and queue(7, True) is None


def test_neither_a_dim_nor_a_packing_holds_the_data(counted):
    def parts(x):
        packing = rfx.Packing(x.dims)
        packing.pack(x)
        return weakref.ref(x.raw_tensor), packing, rfx.slice(x, axis=x.dims[1], start=1)[1]

    data, *kept = counted(lambda: parts(MAKERS["from_padded"]()))[0]
    assert data() is None and len(kept) == 2


def test_a_dim_from_inference_mode_serves_training(counted):
    with torch.inference_mode():
        dims = counted(MAKERS["from_padded"])[0].dims
    raw = torch.tensor(PADDED, requires_grad=True)
    counted(lambda: (rfx.convert_to_tensor(raw, dims=dims) ** 2).copy_masked(0).raw_tensor.sum().backward())
    assert raw.grad.tolist() == [[2, 4, 6], [0, 0, 0], [8, 10, 0]]


def test_a_packing_that_has_reduced_in_inference_mode_serves_the_frameworks_own_gradients():
    with OnTheStandIn("portable", "device").active():
        packing, rows = rfx.Packing(OVERWRITTEN["on the device"]().dims), torch.zeros(5, requires_grad=True)
        y = rfx.convert_to_tensor(rows, dims=[packing.dim])
        with torch.inference_mode():
            packing.reduce(y, "logsumexp")
        total = packing.reduce(y, "logsumexp").raw_tensor[::2].sum()
        (gradient,) = torch.autograd.grad(total, rows, create_graph=True)
    assert gradient.tolist() == pytest.approx([1 / 3] * 3 + [1 / 2] * 2)


class OnTheStandIn(modes.TorchInterpreted):
    """Either engine, with the lengths on the "device", on the "host", or "moved" from there."""

    def __init__(self, engine, lengths):
        super().__init__(f"{engine}-{lengths}", lengths != "device")
        self.engine, self.kernels, self.lengths = engine, engine == "triton", lengths

    @contextlib.contextmanager
    def active(self):
        from tests.support.counting import moving_lengths

        with super().active(), moving_lengths() if self.lengths == "moved" else contextlib.nullcontext():
            yield


@pytest.mark.parametrize(
    "mode",
    [OnTheStandIn("triton", "moved"), *[OnTheStandIn("portable", lengths) for lengths in ("device", "host", "moved")]],
    ids=repr,
)
@pytest.mark.again
def test_the_catalogue_gives_the_values_and_gradients_of_plain_loops(mode):
    for program in programs.PROGRAMS.values():
        programs.check(mode, program, programs.CAPACITY if mode.lengths == "moved" else None)
        if not mode.kernels:
            for lengths in [(0, 0), ()]:
                programs.check(mode, program, None, programs.batch(lengths))
