"""torch.compile without fullgraph, and without rfx's wrapper."""

import pytest
import torch

import rfx
from tests.compiled import table
from tests.support import modes, programs

pytestmark = pytest.mark.dynamo


def graphs_of(fn, *raws):
    graphs = []
    torch.compiler.reset()
    results = torch.compile(fn, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)(*raws)
    torch.testing.assert_close(results, fn(*raws))
    return len(graphs)


def test_with_a_capacity_nothing_breaks_the_graph():
    names = ["pack_sorted", "select_sequences", "packed_reductions", "slice_and_concat"]
    joint = table.Joint([(programs.PROGRAMS[name], programs.CAPACITY) for name in names])
    assert graphs_of(joint.function(), *modes.TORCH.arrays(joint.inputs(programs.batch()))) == 1


def packing(raw, lengths):
    x = rfx.from_padded(raw * 2, lengths)
    packed, frames = rfx.pack_padded(x, dims=x.dims)
    return torch.relu(rfx.pad_packed(packed * 3, in_dim=frames, dims=x.dims).raw_tensor)


def a_packing(raw, lengths):
    x = rfx.from_padded(raw * 2, lengths)
    plan = rfx.Packing(x.dims)
    packed = plan.pack(x) * 3
    return torch.relu(plan.pad(packed).raw_tensor), plan.reduce(packed).raw_tensor, plan.cu_seqlens + 1


def a_dim(raw, lengths):
    time = rfx.Dim(rfx.convert_to_tensor(lengths + 1, dims=[rfx.Dim(2, name="batch")]), name="time")
    return torch.relu(rfx.range_over_dim(time).raw_tensor)


def three_extents(raw, lengths):
    x = rfx.from_padded(raw * 2, lengths)
    x, time = rfx.masked_select(x, mask=x > 0, dims=x.dims[1:])
    y, shorter = rfx.slice(x * 3, axis=time, start=1)
    return torch.relu(rfx.concat((x, time), (y * 4, shorter))[0].raw_tensor)


@pytest.mark.parametrize(("fn", "extents"), [(packing, 1), (a_packing, 1), (a_dim, 1), (three_extents, 3)])
def test_each_extent_that_depends_on_values_breaks_it_once(fn, extents):
    assert graphs_of(fn, torch.arange(6.0).reshape(2, 3), torch.tensor([3, 2])) == extents + 1
