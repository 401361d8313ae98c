"""split_batch, and joining its parts again."""

import pickle

import numpy as np
import pytest

import rfx
from rfx.data import Batcher, collate
from tests.support import modes, oracle
from tests.support.oracle import check
from tests.support.strategies import in_every_mode


@in_every_mode
def test_joining_the_parts_gives_the_batch_with_its_gradient(mode, draw):
    axes = draw.axes(low=2, high=3)
    batch = draw.one_of([axis for axis in axes if not axis.deps and any(axis in other.deps for other in axes)])
    x, budget = draw.ref(draw.order(axes), draw.dtype()), {draw.one_of(["batch_size", "packed_batch_size"]): 4}

    def run(d, x):
        parts = rfx.split_batch(x, axis=d(batch), **budget)
        y = parts.join(parts)
        assert y.dims == x.dims
        return y.copy_masked(0)

    if mode.traced:
        with pytest.raises(ValueError, match="split_batch: the lengths of .* not known"):
            check(mode, run, lambda x: x, x)
    else:
        check(mode, run, lambda x: oracle.ref(x.axes, x.dtype, x, 0), x)


@pytest.mark.parametrize("budgets", [{"batch_size": 40}, {"packed_batch_size": 30}, {"batch_size": {"y": 25}}, {}])
def test_the_parts_are_those_of_a_batcher_on_the_sorted_samples(backend, budgets):
    random = np.random.default_rng(0)
    samples = [{"x": [i] * x, "y": [i] * y, "name": str(i)} for i, (x, y) in enumerate(random.integers(0, 35, (30, 2)))]
    batch = collate(samples, pad_to_multiple=8).to(backend)
    parts = rfx.split_batch(batch, axis=batch["x"].dims[0], **budgets)
    expected = list(Batcher(sorted(samples, key=lambda sample: -len(sample["x"]) - len(sample["y"])), **budgets))
    assert len(parts) == len(expected)
    for part, own in zip(parts, expected):
        assert part.meta["name"] == [sample["name"] for sample in own]
        for key in "xy":
            assert part[key].to_list() == [sample[key] for sample in own]
            assert part[key].shape == (len(own), max(len(sample[key]) for sample in own))
            assert type(part[key].dims[1].get_size_tensor().raw_tensor) is type(batch[key].raw_tensor)
    whole = parts.join(parts)
    assert whole["y"].dims == batch["y"].dims and whole["y"].to_list() == batch["y"].to_list()
    assert whole.meta == batch.meta


def test_results_may_have_fewer_dims_and_new_ones(eager):
    x = rfx.from_list([eager.array(row) for row in ([1], [2, 3, 4, 5], [6, 7], [8, 9, 9])])
    parts = rfx.split_batch(x, axis=x.dims[0], batch_size=6)

    def step(part):
        tail, _ = rfx.slice(part, axis=part.dims[1], start=1)
        return {"sum": rfx.reduce_sum(part, axis=part.dims[1]), "tail": tail, "twice": tail * 2, "same": part}

    y = parts.join(map(step, parts))
    assert y["sum"].dims == x.dims[:1] and y["sum"].to_list() == [1, 14, 13, 26]
    assert (y["twice"] - y["tail"]).to_list() == [[], [3, 4, 5], [7], [9, 9]]
    assert (y["same"] - x).to_list() == [[0], [0] * 4, [0] * 2, [0] * 3]


def test_all_completions_of_a_prompt_count_and_stay_together():
    prompt, group = rfx.Dim(3, name="prompt"), rfx.Dim(2, name="group")
    time = rfx.Dim(rfx.convert_to_tensor([[1, 2], [5, 1], [2, 2]], dims=[prompt, group]), name="time")
    parts = rfx.split_batch(rfx.range_over_dim(time), axis=prompt, batch_size=10)
    assert [part.shape for part in parts] == [(1, 2, 5), (2, 2, 2)]
    assert all(part.sparse_dim is part.dims[2] for part in parts)


def test_meta_and_entries_without_the_batch_dim_are_passed_on(backend):
    x, scale = rfx.from_list([[1], [2, 3]]), rfx.convert_to_tensor(3)
    meta = {"epoch": 2, "ids": modes.BY_BACKEND[backend].array([[7], [8]])}
    parts = rfx.split_batch(rfx.TensorDict({"x": x, "scale": scale}, meta=meta), axis=x.dims[0], batch_size=2)
    assert [(part["scale"] is scale, part.meta["epoch"], int(part.meta["ids"][0, 0])) for part in parts] == [
        (True, 2, 8),
        (True, 2, 7),
    ]
    whole = parts.join(rfx.TensorDict(part, meta={**part.meta, "text": [text]}) for part, text in zip(parts, "ba"))
    assert (
        whole["scale"] is scale and np.array_equal(whole.meta["ids"], [[7], [8]]) and whole.meta["text"] == ["a", "b"]
    )
    with pytest.raises(ValueError, match="meta..loss.. cannot be joined"):
        parts.join(rfx.TensorDict(part, meta={"loss": 1.0}) for part in parts)


def test_parts_that_were_moved_are_joined_over_the_dims_of_the_batch(backend):
    x = rfx.from_list([[1, 9], [2, 3, 4], [6, 5]])
    parts = rfx.split_batch(x, axis=x.dims[0], batch_size=3)
    moved = [part.to("torch").to(backend) for part in parts]
    y = parts.join(moved)
    assert y.dims == x.dims and y.to_list() == x.to_list() and type(y.raw_tensor) is type(moved[0].raw_tensor)
    best = parts.join(rfx.reduce_argmax(part, axis=part.dims[1]) for part in moved)
    assert rfx.gather(x, indices=best).to_list() == [9, 4, 6]
    with pytest.raises(ValueError, match="Keep the order"):
        parts.join([moved[0], moved[2], moved[1]])


def test_what_was_written_into_the_parts_is_joined_or_refused():
    x = rfx.from_list([[1], [2, 3]])
    parts = rfx.split_batch(rfx.TensorDict(x=x, meta={"text": ["a", "b"], "id": (7, 8)}), axis=x.dims[0], batch_size=2)
    parts[0].meta["text"][0] = "changed"
    assert parts[0].meta["id"] == (8,) and parts.join(parts).meta == {"text": ["a", "changed"], "id": (7, 8)}
    parts = rfx.split_batch({"x": x}, axis=x.dims[0], batch_size=2)
    for part in parts:
        part["total"] = rfx.reduce_sum(part["x"], axis=part["x"].dims)
    with pytest.raises(ValueError, match="the entry 'total' of result 0 .* added with sum"):
        parts.join(parts)
    with pytest.raises(ValueError, match="Parts.join: the results do not fit together"):
        parts.join(rfx.convert_to_tensor([[1]], dims=[part["x"].dims[0], rfx.Dim(1)]) for part in parts)


@pytest.mark.jax
def test_with_lengths_on_the_host_it_works_inside_jit():
    import jax

    dims = rfx.from_list([[0], [0] * 3, [0] * 2]).dims

    def step(raw):
        parts = rfx.split_batch(rfx.convert_to_tensor(raw, dims=dims), axis=dims[0], batch_size=4)
        return parts.join(rfx.cumsum(part, axis=part.dims[1]) for part in parts).copy_masked(0).raw_tensor

    assert jax.jit(step)(np.ones((3, 3))).tolist() == [[1, 0, 0], [1, 2, 3], [1, 2, 0]]


def test_a_batch_of_0_has_one_empty_part(array):
    x = rfx.from_padded(array(np.zeros((0, 3))), [])
    parts = rfx.split_batch(x, axis=x.dims[0], batch_size=4)
    assert [part.shape for part in parts] == [(0, 0)] and parts.join(parts).dims == x.dims


def test_bad_input_is_refused():
    x = rfx.from_list([[1], [2, 3], [4]])
    batch, time = x.dims
    for options, message in [
        ({"axis": time}, "no batch Dim"),
        ({"axis": batch, "batch_size": 0}, "batch_size must be at least 1"),
        ({"axis": batch, "packed_batch_size": {"y": 3}}, "packed_batch_size names 'y'"),
    ]:
        with pytest.raises(ValueError, match=message):
            rfx.split_batch({"x": x}, **options)
    with pytest.raises(ValueError, match="no lengths vary"):
        rfx.split_batch(rfx.last(x, axis=time), axis=batch, batch_size=2)
    parts = rfx.split_batch(x, axis=batch, batch_size=1)
    for results, message in [(parts[:2], "3 parts, but 2 results"), (parts[::-1], "Keep the order of the parts")]:
        with pytest.raises(ValueError, match=message):
            parts.join(results)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(parts)


def test_nothing_that_holds_the_sequences_goes_whole_into_each_part():
    x = rfx.from_list([[1], [2, 3], [4]])
    batch, time = x.dims
    for other, message in [
        (rfx.from_list([[5], [6], [7, 8]]), "the entry 'y' has the Dims .* another Dim of that name"),
        (rfx.convert_to_tensor([5, 6, 7], dims=[rfx.Dim(3, name="batch")]), "another Dim of that name"),
        (rfx.pack_padded(x, dims=x.dims)[0], "the entry 'y' has the batch's packed rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            rfx.split_batch({"x": x, "y": other}, axis=batch, batch_size=2)
    with pytest.raises(ValueError, match=r"meta\['y'\] is a Tensor over the batch"):
        rfx.split_batch(rfx.TensorDict(x=x, meta={"y": rfx.last(x, axis=time)}), axis=batch, batch_size=2)


def test_a_limit_may_be_a_scalar_of_any_backend_but_no_bool_or_complex_one(array):
    x = rfx.from_list([[1], [2, 3, 4, 5], [6, 7]])
    assert len(rfx.split_batch(x, axis=x.dims[0], batch_size=array(4))) == 2
    for limit in (np.True_, np.complex64(4), array(True)):
        with pytest.raises(TypeError, match="batch_size must be a number or None"):
            rfx.split_batch(x, axis=x.dims[0], batch_size=limit)
