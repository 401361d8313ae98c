"""Each private name of torch's that rfx relies on still means what it did."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from rfx_torch import _hooks


def seen_under(transform, hook):
    seen = []
    transform(lambda x: seen.append(hook(x)) or x.sum())(torch.ones(2))
    return seen[0]


def test_storage_views_and_lazy_zeros_are_told_apart():
    x = torch.ones(2)
    assert _hooks.has_storage(x) and not _hooks.has_storage(x.to_sparse())
    assert _hooks.is_view(x[1:]) and not _hooks.is_view(x)
    assert _hooks.is_zero(torch._efficientzerotensor(2)) and not _hooks.is_zero(torch.zeros(2))


@pytest.mark.filterwarnings("ignore")
def test_each_mode_is_seen_only_while_it_runs():
    def jit(function):
        return lambda x: torch.jit.trace(function, x, check_trace=False)

    for transform, hook in [
        (jit, _hooks.jit_tracing),
        (torch.func.grad, _hooks.transformed),
        (make_fx, _hooks.recording_graph),
    ]:
        assert seen_under(transform, lambda x, hook=hook: hook()) and not hook()
    with torch._subclasses.FakeTensorMode() as mode:
        assert _hooks.fake_mode() is mode
    with forward_ad.dual_level():
        assert _hooks.forward_mode()
    with FlopCounterMode(display=False):
        assert _hooks.dispatch_modes() == 1 and not _hooks.recording_graph()
    assert not _hooks.forward_mode() and _hooks.dispatch_modes() == 0


def test_every_wrapper_but_that_of_vmap_comes_off():
    assert seen_under(
        torch.func.grad, lambda x: _hooks.unwrapped(x) is not x and _hooks.has_storage(_hooks.unwrapped(x))
    )
    assert seen_under(torch.vmap, _hooks.unwrapped) is None
    assert seen_under(lambda fn: torch.vmap(torch.func.grad(fn)), _hooks.of_all_batches).tolist() == [1, 1]


def test_checks_raise_only_on_what_is_false():
    _hooks.check(True)
    _hooks.assert_async(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError):
        _hooks.check(False)
    with pytest.raises(RuntimeError, match="wrong"):
        _hooks.assert_async(torch.tensor(False), "wrong")


def test_a_masked_index_fills_its_holes():
    rows, index = torch.tensor([[1.0], [2.0]]), torch.tensor([1, -1, 0])
    assert _hooks.masked_index(rows, index[:, None] >= 0, [index, None], 0).tolist() == [[2], [0], [1]]


def test_plain_apply_records_the_functions_gradient():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 3 * gradient)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(_hooks.plain_apply(Triple)(x), x)[0] == 3


def test_the_marks_are_those_that_torch_sets():
    x, y = torch.ones(2, 3), torch.ones(2, 3)
    torch._dynamo.maybe_mark_dynamic(x, 1)
    torch._dynamo.decorators.mark_unbacked(y, 1)
    assert x.__dict__[_hooks.DYNAMIC] == y.__dict__[_hooks.UNSEEN] == {1}


def test_the_compilers_errors_and_settings_exist():
    errors = _hooks.dynamo_errors()
    assert issubclass(errors.Unsupported, errors.TorchDynamoException)
    assert issubclass(errors.UserError, Exception) and issubclass(errors.FailOnRecompileLimitHit, Exception)
    with _hooks.capturing_sizes(), _hooks.compiling_backward_at_once():
        assert torch._dynamo.config.capture_scalar_outputs and torch._dynamo.config.capture_dynamic_output_shape_ops
        assert torch._functorch.config.force_non_lazy_backward_lowering
    assert _hooks.mode_options("reduce-overhead", None) == {"triton.cudagraphs": True}


def test_a_marked_function_is_traced_but_runs_whole_after_a_break():
    def inner(raw):
        raw = raw + 1
        torch._dynamo.graph_break()
        return raw + 2

    graphs = []
    _hooks.run_whole_after_a_break(inner)
    compiled = torch.compile(lambda raw: inner(raw * 2) * 3, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(1)).tolist() == [15] and len(graphs) == 2


def test_the_worker_info_can_be_set():
    _hooks.set_worker_info(_hooks.WorkerInfo(id=1, num_workers=2, seed=3, dataset=None))
    try:
        assert torch.utils.data.get_worker_info().id == 1
    finally:
        _hooks.set_worker_info(None)


def test_pinning_a_nest_calls_the_method_of_each_leaf():
    leaf = type("Leaf", (), {"pin_memory": lambda self: "pinned"})()
    assert _hooks.pin_nest({"a": [leaf]}) == {"a": ["pinned"]}


def test_values_can_be_read_inside_a_transformation():
    def read(raw):
        with _hooks.outside_transforms():
            assert _hooks.unwrapped(raw).detach().numpy().tolist() == [2]
        return raw.sum()

    torch.func.grad(lambda raw: read(raw))(torch.tensor([2.0]))
