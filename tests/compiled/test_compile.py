"""What is particular to rfx_torch.compile."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import rfx
import rfx_torch
from tests.compiled.compilers import Compiler, assert_same, encoder

pytestmark = pytest.mark.dynamo


@pytest.fixture
def compiler():
    return Compiler("torch")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)
        self.out = rfx.Dim(2, name="out")

    def forward(self, x, *, shift=0.0):
        y = rfx.apply(self.linear, x, in_dims=[x.feature_dim], out_dims=[self.out]) + shift
        return y * 2 if self.training else y

    @rfx_torch.compile(backend="eager", fullgraph=True)
    def pooled(self, x):
        return rfx.reduce_sum(self(x), axis=x.dim("time"))


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_all_batches_with_an_extent_of_zero_or_one_share_a_second_graph(compiler, first):
    compiled = compiler(encoder)
    batches = [([3, 2], 3), ([3], 4), ([1, 1, 0], 1), ([2, 2, 2], 5), ([1], 1), ([0, 0], 0), ([], 3), ([], 0)]
    for lengths, width in batches[first:]:
        x = compiler.batch(lengths, width)
        assert_same(compiled(x), encoder(x))
    assert compiler.graphs <= 2


@pytest.mark.slow
def test_inductors_graph_for_a_batch_of_one_has_the_right_gradient_on_other_shapes(compiler):
    def loss(x):
        return rfx.reduce_sum(x * x, axis=x.dims)

    compiled = compiler(loss, then="inductor")
    for lengths, width in [([3], 3), ([1, 0], 1)]:
        x = compiler.batch(lengths, width)
        compiled(rfx.from_padded(x.raw_tensor.requires_grad_(), lengths)).raw_tensor.backward()
        assert torch.equal(x.raw_tensor.grad, 2 * x.raw_tensor.nan_to_num())
    assert compiler.graphs == 1


def test_top_k_has_one_graph_for_widths_above_and_below_k(compiler):
    def best(x):
        return rfx.top_k(x, axis=x.dim("time"), k=4)[:2]

    compiled = compiler(best)
    for width in (9, 4, 3):
        x = compiler.batch([width, 1], width)
        assert_same(compiled(x), best(x))
    assert compiler.graphs == 1


def test_a_function_may_branch_on_an_extent(compiler):
    compiled = compiler(lambda x: -x if x.dims[0].get_dim_value() == 1 else x)
    assert [compiled(compiler.batch(lengths)).to_list()[0][0][1] for lengths in ([2], [2, 2], [1])] == [-1, 1, -1]


def test_a_compiled_module_shares_all_state_with_the_original(compiler):
    model, x = Model(), compiler.batch([2, 3])
    compiled = compiler(model)
    assert isinstance(compiled, Model) and list(compiled.state_dict()) == ["linear.weight", "linear.bias"]
    compiled.load_state_dict({"linear.weight": torch.ones(2, 3), "linear.bias": torch.zeros(2)})
    y = compiled(x, shift=1.0)
    assert y.to_list()[0] == [[8, 8], [26, 26]]
    rfx.reduce_sum(y, axis=y.dims).raw_tensor.backward()
    assert model.linear.bias.grad.tolist() == [10, 10]
    assert compiled.eval()(x).to_list()[0] == [[3, 3], [12, 12]] and not model.training
    assert compiler.graphs == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_compiled_module_runs_its_own_weights(compiler, duplicate):
    compiled, x = rfx_torch.compile(Model(), backend="eager"), compiler.batch([2, 2])
    other = duplicate(compiled)
    for parameter in other.parameters():
        torch.nn.init.zeros_(parameter)
    assert not other(x).raw_tensor.any() and compiled(x).raw_tensor.all()


def test_a_decorated_method_uses_each_instances_weights(compiler):
    x = compiler.batch([2, 3])
    for model in (Model(), Model()):
        torch.testing.assert_close(model.pooled(x).raw_tensor, rfx.reduce_sum(model(x), axis=x.dims[1]).raw_tensor)


def test_many_functions_do_not_share_torchs_limit_on_graphs(compiler):
    x = rfx.convert_to_tensor(torch.tensor(1))
    count = torch._dynamo.config.recompile_limit + 2
    assert [int(compiler(lambda x, n=n: x + n)(x)) for n in range(count)] == list(range(1, count + 1))
    assert compiler.graphs == count


def test_packing_does_not_break_the_graph_without_fullgraph(compiler):
    x = compiler.batch([2, 3])
    assert_same(compiler(encoder, fullgraph=False)(x), encoder(x))
    assert compiler.graphs == 1


def test_a_graph_break_is_refused_with_fullgraph_and_takes_no_wrong_branch_without(compiler):
    def broken(a, b):
        torch._dynamo.graph_break()
        return a * (1 if a.dims[1] == b.dims[1] else 2)

    x = compiler.batch([2, 3], features=1)
    y = compiler.batch([2, 3], features=1, batch=x.dims[0])
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        compiler(broken)(x, y)
    compiled = compiler(broken, fullgraph=False)
    results = [compiled(x, other) for other in (y, x, y, x)]
    assert [result.to_list()[0][1] for result in results] == [[2.0], [1.0], [2.0], [1.0]]
    assert results[0].dims == x.dims


def test_operators_that_torch_cannot_trace_break_the_graph_and_stay_right(compiler):
    x, half = compiler.batch([2, 1], features=1), torch.tensor(0.5)
    assert compiler(lambda x: ~(x > 0), fullgraph=False)(x).to_list() == [[[True], [False]], [[False]]]
    assert compiler(lambda x: x + half, fullgraph=False)(x).to_list() == [[[0.5], [1.5]], [[2.5]]]


def test_cumsum_along_a_packed_dim_has_a_gradient(compiler):
    def running(x):
        packed, frames = rfx.pack_padded(x, dims=x.dims)
        return rfx.cumsum(packed, spatial_dim=frames)

    raw = torch.ones(2, 3, requires_grad=True)
    compiler(running, then="aot_eager")(rfx.from_padded(raw, [3, 1])).raw_tensor.sum().backward()
    assert raw.grad.tolist() == [[4, 3, 2], [1, 0, 0]]


def test_a_change_in_what_the_function_captures_is_noticed(compiler):
    table, settings = np.array([1.0, 2.0, 3.0]), {"sign": 1}
    compiled = compiler(lambda x: x * rfx.convert_to_tensor(table, dims=[x.dims[2]]) * settings["sign"])
    x = compiler.batch([1, 0], 2)
    assert compiled(x).to_list() == [[[0, 2, 6]], []]
    table[2], settings["sign"] = 5, -1
    assert compiled(x).to_list() == [[[0, -2, -10]], []]


def test_an_extent_that_depends_on_data_is_a_number(compiler):
    def fn(x):
        packed, frames = rfx.pack_padded(x, dims=x.dims[:2])
        return packed / frames.get_dim_value(), rfx.range_over_dim(frames) - rfx.Packing(x.dims[:2]).max_seqlen

    x = compiler.batch([3, 1])
    assert_same(compiler(fn)(x), fn(x))


def test_a_call_leaves_no_mark_on_its_arguments_or_on_torchs_settings(compiler):
    def settings():
        return torch._dynamo.config.get_config_copy(), torch.fx.experimental._config.get_config_copy()

    x, before = compiler.batch([2]), settings()
    compiler(encoder)(x)
    assert not [name for name in vars(x.raw_tensor) if "dynamic" in name] and settings() == before


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="expected a function or a module, got int"):
        rfx_torch.compile(3)
    with pytest.raises(TypeError, match="full_graph"):
        rfx_torch.compile(encoder, full_graph=True)


@pytest.mark.slow
def test_the_first_call_of_a_fresh_process_may_be_compiled():
    script = """if True:
        import sys, torch, rfx

        @torch.compile(fullgraph=True, backend="eager")
        def total(raw, lengths):
            x = rfx.from_padded(raw, lengths)
            return rfx.pack_padded(x, dims=x.dims)[0].raw_tensor.sum()

        assert "rfx_torch" not in sys.modules
        print(int(total(torch.ones(2, 3), torch.tensor([3, 1]))))
    """
    assert subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout.split() == [b"4"]
