"""Dims and Packings that are made on one stream and read on another, on the stand-in for a device."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rfx
from rfx_torch._backend import TORCH
from tests.support import modes, programs

pytestmark = pytest.mark.triton
ENGINES = pytest.mark.parametrize("kernels", [True, False], ids=["triton", "portable"])
PADDED = [[1.0, 2.0, 3.0], [9.0, 9.0, 9.0], [4.0, 5.0, 9.0]]


@pytest.fixture
def streams():
    from tests.support.streams import Streams

    return Streams()


def prefetched(streams, lengths, options):
    """A batch and its Packing from the side stream. The data is held, as the user is to see to."""

    def make():
        if lengths == "moved":
            x = rfx.from_padded(PADDED, [3, 0, 2]).to("torch")
        else:
            x = rfx.from_padded(torch.tensor(PADDED), torch.tensor([3, 0, 2]) if lengths == "device" else [3, 0, 2])
        packing = rfx.Packing(x.dims, **options(x))
        packing.pack(x)
        return x, packing

    x, packing = streams.on_the_side(make)()
    streams.hold(x.raw_tensor)
    return x, packing


USES = {
    "reduce": lambda x, packing: rfx.reduce_sum(x, axis=x.dims[1]),
    "sizes": lambda x, packing: (x.dims[1].dyn_size_ext, packing.dim.dyn_size_ext),
    "mask": lambda x, packing: rfx.sequence_mask(x.dims, like=x),
    "derive": lambda x, packing: rfx.pad(x, axis=x.dims[1], right=1),
    "to": lambda x, packing: x.to("meta"),
    "pack and pad": lambda x, packing: packing.pad(packing.pack(x)),
    "offsets": lambda x, packing: packing.get_cu_seqlens(like=x),
    "positions": lambda x, packing: packing.get_position_ids(like=x),
    "pickle": lambda x, packing: packing.__reduce__(),
}
PACKINGS = {"plain": lambda x: {}, "with a mask and a capacity": lambda x: {"mask": x > 1, "capacity": 7}}


@ENGINES
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("lengths", ["device", "host", "moved"])
def test_what_another_stream_reads_is_held_for_it(streams, kernels, lengths, packing):
    with streams.prefetching(kernels):
        made = prefetched(streams, lengths, PACKINGS[packing])
        data = set(streams.held)
        for name, use in USES.items():
            streams.held = set(data)
            use(*made)
            assert streams.unheld == [], name


def test_no_op_of_the_catalogue_reads_what_is_not_held(streams):
    with streams.prefetching(kernels=False):
        for program in programs.PROGRAMS.values():
            program.bind(programs.CAPACITY)(*modes.TORCH.arrays(program.inputs()))
    assert streams.unheld == []


@ENGINES
def test_the_stand_in_notices_what_is_not_held(streams, kernels):
    with streams.prefetching(kernels):
        x, packing = prefetched(streams, "device", PACKINGS["plain"])
        with mock.patch.object(streams, "hold"):
            packing.pack(x)
    assert streams.unheld


@ENGINES
def test_the_stream_that_made_them_records_nothing(streams, kernels):
    with streams.prefetching(kernels):
        x, packing = prefetched(streams, "device", PACKINGS["plain"])
        with mock.patch.object(streams, "hold") as hold:
            for name in ("reduce", "pack and pad", "offsets"):
                streams.on_the_side(USES[name])(x, packing)
    assert hold.call_count == 0


def test_an_index_that_one_stream_has_made_on_first_use_serves_no_other(streams):
    """The other has waited for the Packing, but not for that index."""
    with streams.prefetching(kernels=False):
        x, packing = prefetched(streams, "device", PACKINGS["plain"])
        rows, before = packing.pack(x), set(streams.of_the_side)
        streams.on_the_side(packing.pad)(rows)
        for address in streams.of_the_side.keys() - before:
            streams.of_the_side[address].zero_()  # as if it had not been computed yet
        assert packing.pad(rows).to_list() == [[1, 2, 3], [], [4, 5]]


@pytest.mark.parametrize(("is_cuda", "capturing", "count"), [(True, False, 1), (True, True, 0), (False, False, 0)])
def test_on_cuda_to_hold_an_array_is_to_record_the_current_stream(is_cuda, capturing, count):
    raw = SimpleNamespace(is_cuda=is_cuda, device="cuda:1", record_stream=mock.Mock())
    with (
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: capturing),
        mock.patch("torch.cuda.current_stream", lambda device: f"the stream of {device}"),
        mock.patch("rfx_torch._hooks.of_all_batches", lambda raw: raw),
    ):
        TORCH._hold_for_queue(raw)
    assert raw.record_stream.call_args_list == [mock.call("the stream of cuda:1")] * count
