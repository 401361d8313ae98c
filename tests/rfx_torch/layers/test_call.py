import copy
import functools
import random
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import rfx
import rfx_torch
from rfx_torch import call
from tests.rfx_torch.layers.alone import TooShort, alone, assert_as_alone, padded, random_case

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")


def sequences_of(*lengths, row=(4,), dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(n, *row, dtype=dtype) for n in lengths]


def batch_of(*lengths, **options):
    return rfx.from_padded(padded(sequences_of(*lengths, dtype=torch.float32, **options)), list(lengths))


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, **{"dropout": 0.0, **options})


def rows_unknown(module, x, **options):
    """As with the lengths on a device."""
    with mock.patch("rfx._interop.flow.rows_are_known", lambda dims: False):
        with mock.patch("rfx._ops.attention.op.runs_that_gain", lambda *_: None):
            return call(module, x, **options)


def on_packed_rows(module, x, **options):
    """With holes between the frames, and room to spare."""
    spread, time = rfx.repeat(x, axis=x.dim("time"), repeats=2)
    dims, mask = [x.dim("batch"), time], rfx.range_over_dim(time) % 2 == 1
    packing = rfx.Packing(dims, mask=mask, capacity=70)
    y = call(module, packing.pack(spread, pad_value=-7 if "int" in x.dtype else torch.nan), axis=packing, **options)
    return rfx.pad_packed(y, in_dim=packing.dim, dims=[dims[0], x.dim("time")]) if packing.dim in y.dims else y


def on_one_line(module, x, **options):
    with mock.patch("rfx_torch._layers.convolutions._gains_from_one_line", lambda flow, *_: flow.packing()):
        return (rows_unknown if x.dim("time").total else call)(module, x, **options)


def checkpointed(module, x, **options):
    statistics = copy.deepcopy(dict(module.named_buffers()))
    y = checkpoint(functools.partial(call, module, **options), x, use_reentrant=False)
    if statistics and module.training:  # a checkpoint would update them twice
        raise TooShort
    return y


WAYS = {
    "eager": {},
    "any order": {"order": (2, 1, 0)},
    "padded rows": {"run": rows_unknown},
    "total": {"run": rows_unknown, "total": 60},
    "packed": {"run": on_packed_rows},
    "checkpoint": {"run": checkpointed},
    "one line": {"run": on_one_line},
    "one line, total": {"run": on_one_line, "total": 60},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "start",
    [
        pytest.param(0, marks=pytest.mark.again),
        *[pytest.param(start, marks=pytest.mark.slow) for start in (1000, 2000)],
    ],
)
def test_random_modules_give_what_each_sequence_gets_alone(way, start):
    first, compared = start + 100 * list(WAYS).index(way), 0
    for seed in range(first, first + 100):
        module, sequences, causal = random_case(seed)
        try:
            assert_as_alone(module, sequences, causal=causal, **WAYS[way])
            compared += 1
        except TooShort:
            pass
        except Exception as error:
            error.add_note(f"seed {seed}: {module} on {[len(x) for x in sequences]}, causal={causal}")
            raise
    assert compared > 60


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("way", ["eager", "total", "packed", "one line"])
def test_conv2d_runs_over_time_and_one_static_dim(mode, way):
    first, second = nn.Conv2d(2, 3, (3, 2), (2, 1), (2, 1), padding_mode=mode), nn.Conv2d(3, 4, (1, 3))
    module = nn.Sequential(first, nn.PReLU(3), second, nn.LayerNorm((4, 4)), nn.Linear(4, 5)).double()
    x, y = assert_as_alone(module, sequences_of(7, 0, 3, 10, row=(5, 2)), **WAYS[way])
    assert [(dim.name, dim.dimension) for dim in y.dims[2:]] == [("feature1", 4), ("feature2", 5)]


def test_conv2d_finds_its_channels_in_any_axis_order():
    conv, x = nn.Conv2d(1, 3, 3, padding=1), batch_of(5, 2)
    image = rfx.stack([x], name="channel")[0]
    y = call(conv, image)
    assert [dim.name for dim in y.dims] == ["batch", "time", "feature", "channel"]
    torch.testing.assert_close(y.raw_tensor[1, :2], conv(x.raw_tensor[None, 1, :2]).movedim(0, -1))
    with pytest.raises(ValueError, match="needs a static Dim and one of channels"):
        call(conv, x)
    with pytest.raises(ValueError, match="LazyConv2d with no in_channels yet"):
        call(nn.LazyConv2d(3, 3, padding=1), image)
    after_a_linear = nn.Sequential(nn.Linear(3, 4), nn.Conv2d(4, 2, 1))
    assert call(after_a_linear, batch_of(5, 2, row=(4, 3))).shape == (2, 6, 4, 2)


def test_neither_the_batch_nor_packed_rows_are_taken_for_features():
    x = rfx.from_list([torch.ones(3), torch.ones(2)])
    with pytest.raises(ValueError, match="needs a Dim of features"):
        call(nn.Softmax(-1), rfx.pack_padded(x, dims=x.dims)[0])
    dims = [rfx.Dim(3, name="batch"), rfx.Dim(5, name="time"), rfx.Dim(1, name="feature")]
    static = rfx.convert_to_tensor(torch.randn(3, 5, 1), dims=dims)
    for module in (nn.Conv2d(1, 2, 3, padding=1), nn.LayerNorm((3, 1))):
        with pytest.raises(ValueError, match="none for the batch"):
            call(module, static, axis=dims[1])
    conv, one = nn.Conv1d(1, 2, 3), static.unbind(dims[0])[0]
    torch.testing.assert_close(call(conv, one, axis=dims[1]).raw_tensor, conv(one.raw_tensor.T).T)


def test_a_dropped_window_of_a_power_pool_spoils_no_gradient():
    sequences = [torch.tensor(values).double()[:, None] for values in ([1, 2, 3, 4], [1, 2, -1])]
    assert_as_alone(nn.LPPool1d(3, 2), sequences)


@pytest.mark.parametrize("way", ["eager", "padded rows", "total", "packed"])
def test_an_embedding_never_looks_up_the_padding(way):
    module = nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), nn.Conv1d(4, 2, 2)).double()
    x, y = assert_as_alone(
        module, [torch.tensor(ids, dtype=torch.int64) for ids in ([3, 4, 3], [], [8, 1])], **WAYS[way]
    )
    assert y.feature_dim == rfx.Dim(2, name="feature")


@pytest.mark.parametrize("training", [True, False])
def test_instance_norm_tracks_the_mean_over_the_sequences(training):
    module = nn.InstanceNorm1d(4, affine=True, track_running_stats=True).double().train(training)
    sequences, each = sequences_of(5, 0, 3), []
    twins = [copy.deepcopy(module) for _ in range(2)]
    for twin, x in zip(twins, sequences[::2]):
        each.append(twin(x.T[None])[0].T)
    y = call(module, rfx.from_padded(padded(sequences), [5, 0, 3]))
    torch.testing.assert_close([entry.raw_tensor for entry in y.unbind(y.dims[0])][::2], each)
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(module, name), sum(getattr(twin, name) for twin in twins) / 2)


def test_long_sequences_attend_one_by_one_and_give_the_same():
    torch.manual_seed(0)
    module = nn.TransformerEncoderLayer(32, 2, 8, 0.0).double()
    with mock.patch("rfx._ops.attention.op.on_padded", side_effect=AssertionError):
        assert_as_alone(module, sequences_of(150, 0, 20, 20, 3, row=(32,)), causal=True)


def test_dims_stay_where_their_sizes_do_so_residuals_add():
    x = batch_of(7, 0, 3)
    same = [
        nn.Conv1d(4, 4, 5, padding="same"),
        nn.Sequential(nn.Linear(4, 9), nn.Conv1d(9, 9, 4, padding=2), nn.Conv1d(9, 4, 4, padding=1)),
        nn.Sequential(nn.ConvTranspose1d(4, 4, 2, 2), nn.AvgPool1d(2)),
        nn.LSTM(4, 2, bidirectional=True),
        encoder_layer(),
    ]
    for module in same:
        assert all(a is b for a, b in zip(call(module, x).dims, x.dims, strict=True))
    y = call(nn.Sequential(nn.Conv1d(4, 4, 4), nn.Conv1d(4, 6, 4, padding=3)), x)  # the shorter one is gone
    assert repr(y.dims) == "(Dim(batch=3), Dim(time=[7,0,0]), Dim(feature=6))"


def test_other_dims_are_a_batch():
    conv, x = nn.Conv1d(4, 2, 2), batch_of(5, 3, row=(3, 4))
    y = call(conv, x)
    assert [dim.name for dim in y.dims] == ["batch", "time", "feature1", "feature2"]
    torch.testing.assert_close(y.raw_tensor[1, :2, 2], conv(x.raw_tensor[1, :3, 2].T).T)
    nested = rfx.from_list([[[[1.0], [2.0], [4.0]], [[8.0]]], [[[16.0], [32.0]]]]).to("torch")
    with pytest.raises(ValueError, match="several Dims have lengths"):
        call(nn.AvgPool1d(2), nested)
    assert call(nn.AvgPool1d(2), nested, axis=nested.dim("time2")).to_list() == [[[[1.5]], []], [[[24.0]]]]
    with pytest.raises(ValueError, match="vary along the axis"):
        call(nn.AvgPool1d(2), nested, axis=nested.dim("time"))


def test_packed_rows_without_their_packing_serve_only_layers_on_features():
    x = batch_of(5, 3)
    rows, linear = rfx.pack_padded(x, dims=x.dims[:2])[0], nn.Linear(4, 2)
    torch.testing.assert_close(call(linear, rows).raw_tensor, linear(rows.raw_tensor))
    for module in (nn.Conv1d(4, 4, 2), nn.GRU(4, 4), encoder_layer(), nn.GroupNorm(1, 4)):
        with pytest.raises(ValueError, match="or for packed rows their Packing"):
            call(module, rows)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.parametrize("width", [0, 3])
def test_a_batch_without_frames_gives_gradients_of_zero(lengths, width):
    layers = [nn.Conv1d(4, 4, 5, 2), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1), nn.GRU(4, 2, bidirectional=True)]
    module = nn.Sequential(*layers, encoder_layer(), nn.GroupNorm(2, 4), nn.MaxPool1d(2), nn.ConvTranspose1d(4, 4, 2))
    y = call(module, rfx.from_padded(torch.full((len(lengths), width, 4), torch.nan), lengths))
    rfx.reduce_sum(y, axis=y.dims).raw_tensor.backward()
    assert y.to_list() == [[]] * len(lengths) and not any(p.grad.any() for p in module.parameters())
    assert module[1].running_var.tolist() == [1] * 4


def test_a_sequence_that_torch_cannot_reflect_is_an_error():
    with pytest.raises(ValueError, match="too short for the reflect padding of Conv1d at batch 1"):
        call(nn.Conv1d(4, 4, 5, padding=2, padding_mode="reflect"), batch_of(5, 2, 0))


def test_dropout_works_in_training_alone():
    torch.manual_seed(0)
    x = batch_of(40, 20)
    for module in (nn.Dropout(), nn.Dropout1d(), nn.MultiheadAttention(4, 2, 0.5), encoder_layer(dropout=0.5)):
        assert call(module.train(), x).to_list() != call(module, x).to_list()
        assert call(module.eval(), x).to_list() == call(module, x).to_list()
    kept = call(nn.Dropout1d(), x).raw_tensor[0, :40] != 0
    assert (kept == kept[0]).all()


@pytest.mark.parametrize("way", ["eager", "total"])
def test_under_autocast_the_dtype_and_values_are_those_of_each_sequence_alone(way):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv1d(4, 4, 3, 2), nn.BatchNorm1d(4), nn.GroupNorm(1, 4), encoder_layer(), nn.Linear(4, 3)
    )
    sequences = sequences_of(19, 0, 12, dtype=torch.float32)
    x = rfx.from_padded(padded(sequences), [19, 0, 12], total=WAYS[way].get("total"))
    with torch.autocast("cpu", torch.bfloat16):
        y, wanted = WAYS[way].get("run", call)(module, x), alone(module, [sequences[0], None, sequences[2]])
    torch.testing.assert_close([e.raw_tensor for e in y.unbind(y.dims[0])][::2], wanted[::2], rtol=0.1, atol=0.1)


def test_weight_norm_and_lazy_layers_are_stock_layers():
    module = nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(4, 4, 3)), parametrizations.orthogonal(nn.Linear(4, 4))
    )
    assert_as_alone(module.double(), sequences_of(6, 2, 4))
    assert call(nn.Sequential(nn.LazyConv1d(5, 2), nn.LazyLinear(3)), batch_of(4, 2)).shape == (2, 4, 3)


def _doubled(module, arguments, result):
    return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result


@pytest.mark.parametrize("way", ["eager", "padded rows"])
def test_the_hooks_of_every_module_run_once_and_take_effect(way):
    encoder = nn.TransformerEncoder(encoder_layer(), 1, enable_nested_tensor=False)
    inner = nn.Sequential(
        nn.Conv1d(4, 4, 3, padding=1),
        nn.AvgPool1d(2, ceil_mode=True),
        nn.GRU(4, 4),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4),
        nn.AdaptiveAvgPool1d(3),
    )
    module, met = nn.Sequential(encoder, inner).double(), []
    hooked = [part for part in module.modules() if not isinstance(part, nn.ModuleList)]
    hooked.remove(encoder.layers[0].self_attn.out_proj)  # torch does not call it either
    for part in hooked:
        part.register_forward_pre_hook(lambda _, arguments: (arguments[0] + 1, *arguments[1:]))
        part.register_forward_hook(_doubled)
        part.register_forward_pre_hook(lambda part, arguments, options: met.append(part), with_kwargs=True)
    sequences = sequences_of(5, 3)
    y = WAYS[way].get("run", call)(module, rfx.from_padded(padded(sequences), [5, 3]))
    assert sorted(map(id, met)) == sorted(map(id, hooked))
    encoded = [x + 1 for x in alone(encoder, [x + 1 for x in sequences])]
    torch.testing.assert_close(y.raw_tensor, 4 * torch.stack(alone(inner, encoded)))


@pytest.mark.parametrize(
    ("module", "before", "hook", "named"),
    [
        (nn.Conv1d(4, 4, 3), True, lambda _, given: nn.functional.pad(given[0], (2, 0)), "changes the shape"),
        (nn.Conv1d(4, 4, 3), False, lambda _, given, y: y[..., :-2], "changes the shape"),
        (nn.GRU(4, 4), False, lambda _, given, y: (y[0][1:], y[1]), "changes the shape"),
        (nn.GRU(4, 4), True, lambda _, given: (*given, torch.ones(1, 2, 4)), "adds or removes arguments"),
        (nn.MultiheadAttention(4, 2), True, lambda _, given: (*given, None, True), "adds or removes arguments"),
        (nn.MultiheadAttention(4, 2), "keywords", lambda _, given, more: more.update(is_causal=True), "adds or"),
    ],
)
def test_a_hook_that_cannot_be_followed_is_refused(module, before, hook, named):
    if before:
        module.register_forward_pre_hook(hook, with_kwargs=before == "keywords")
    else:
        module.register_forward_hook(hook)
    with pytest.raises(ValueError, match=named):
        call(module, batch_of(5, 3))


def test_backward_hooks_run():
    module, met = nn.Sequential(nn.Conv1d(4, 4, 2), encoder_layer()), []
    for part in (module, *module):
        part.register_full_backward_hook(lambda part, *_: met.append(part))
    y = call(module, rfx.from_padded(torch.ones(2, 3, 4, requires_grad=True), [3, 2]))
    y.raw_tensor.sum().backward()
    assert met == [module[1], module[0], module]


def test_a_hook_sees_the_last_state_of_each_sequence_and_relu_does_not_overflow_in_the_padding():
    lstm, states, sequences = nn.LSTM(4, 3).double(), [], sequences_of(5, 2)
    wanted = torch.stack([lstm(x)[1][1] for x in sequences], 1)
    lstm.register_forward_hook(lambda _, arguments, result: states.append(result[1][1]))
    call(lstm, rfx.from_padded(padded(sequences), [5, 2]))
    torch.testing.assert_close(states, [wanted])
    growing = nn.RNN(4, 2, nonlinearity="relu")
    nn.init.constant_(growing.weight_hh_l0, 9), nn.init.constant_(growing.bias_hh_l0, 9)
    y = call(growing, rfx.from_padded(torch.zeros(1, 99, 4), [2]))
    rfx.reduce_sum(y, axis=y.dims).raw_tensor.backward()
    assert growing.weight_hh_l0.grad.isfinite().all()


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


class OwnBlock(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return x.cumsum(0)


class OwnCall(nn.GroupNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def _replaced(module, **parts):
    for name, part in parts.items():
        setattr(module, name, part)
    return module


@pytest.mark.parametrize(
    ("module", "error", "named"),
    [
        (Residual(4, 4), TypeError, "Residual has a forward of its own. Use rfx.apply"),
        (OwnBlock(4, 2), TypeError, "OwnBlock has a _ff_block of its own. Use rfx.apply"),
        (OwnCall(2, 4), TypeError, "OwnCall has a __call__ of its own. Use rfx.apply"),
        (nn.LPPool1d(torch.inf, 2), ValueError, "norm_type=inf"),
        (_replaced(nn.ReLU(), forward=abs), TypeError, "has been given another forward. Use rfx.apply"),
        (nn.Upsample(3), TypeError, "Upsample is not among the layers that it knows. Use rfx.apply"),
        (_replaced(encoder_layer(), norm1=nn.BatchNorm1d(4)), TypeError, "holds a BatchNorm1d"),
        (nn.GLU(1), ValueError, "GLU with dim=1 could mean time"),
        (nn.Softmax(), ValueError, "dim=None could mean time"),
        (nn.LayerNorm((2, 3, 4)), ValueError, "normalized_shape"),
        (nn.LayerNorm((6, 4)), ValueError, "needs a static Dim"),
        (nn.MaxPool1d(2, return_indices=True), ValueError, "return_indices"),
        (nn.MultiheadAttention(4, 2, add_bias_kv=True), ValueError, "add_bias_kv"),
        (nn.MultiheadAttention(4, 2, add_zero_attn=True), ValueError, "add_zero_attn"),
        (nn.MultiheadAttention(4, 2, kdim=3), ValueError, "kdim"),
        (encoder_layer(activation=lambda x: x.softmax(1)), ValueError, "activation <lambda>"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value) if isinstance(value, str) else "",
)
def test_what_it_cannot_get_right_is_refused_by_name_before_anything_has_run(module, error, named):
    first = nn.BatchNorm1d(4)
    with pytest.raises(error, match=re.escape(named)):
        call(nn.Sequential(first, module), batch_of(5, 3))
    assert first.num_batches_tracked == 0


def test_other_mistakes_are_named():
    x = batch_of(5, 3)
    for error, named, wrong in [
        (TypeError, "expected a torch.nn.Module, got function. Use rfx.apply", lambda: call(lambda x: x, x)),
        (TypeError, "got torch.Tensor. Use rfx.from_padded", lambda: call(nn.ReLU(), x.raw_tensor)),
        (TypeError, "got one on numpy", lambda: call(nn.ReLU(), x.to("numpy"))),
        (ValueError, "causal is for attention layers", lambda: call(nn.Conv1d(4, 4, 3), x, causal=True)),
        (ValueError, "Pass integers", lambda: call(nn.Embedding(4, 4), x)),
        (ValueError, "integers as its input", lambda: call(nn.Linear(4, 4), rfx.from_list([torch.tensor([1])]))),
        (ValueError, "3 channels is given 4", lambda: call(nn.GroupNorm(1, 3, affine=False), x)),
    ]:
        with pytest.raises(error, match=re.escape(named)):
            wrong()


def test_a_layer_or_function_that_is_given_a_tensor_names_call_and_apply():
    x, draw = batch_of(5, 3), random.Random(0)
    layers = [random_case(draw.randrange(10**6))[0][0] for _ in range(150)]
    for function in [
        *layers,
        nn.Flatten(),
        nn.Unflatten(2, (2, 2)),
        torch.relu,
        lambda x: torch.cat([x, x]),
        lambda x: nn.functional.softmax(x, -1),
    ]:
        if not isinstance(function, nn.Identity):
            with pytest.raises(TypeError, match=r"rfx_torch\.call.*rfx\.apply"):
                function(x, x, x) if isinstance(function, nn.MultiheadAttention) else function(x)
    assert (torch.tensor(2.0) * x).to_list() == (x + x).to_list() and (torch.tensor(1.0) - x).dims == x.dims


def _speech_model():
    torch.manual_seed(0)
    front = [
        nn.Conv1d(4, 4, 3, 2, 1, padding_mode="replicate"),
        nn.SiLU(),
        nn.BatchNorm1d(4),
        nn.Conv1d(4, 8, 1),
        nn.GLU(),
    ]
    pools = [nn.AvgPool1d(2, ceil_mode=True), nn.GroupNorm(2, 4), nn.ConvTranspose1d(4, 4, 2, 2), nn.MaxPool1d(3, 1, 1)]
    return nn.Sequential(*front, encoder_layer(), *pools, parametrizations.weight_norm(nn.Linear(4, 3))).double()


@pytest.mark.dynamo
def test_it_compiles_to_one_graph_for_all_batches():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    module, counter = _speech_model(), CompileCounterWithBackend("aot_eager")
    compiled = rfx_torch.compile(call, fullgraph=True, backend=counter)
    for lengths in ([17, 0, 9, 1], [12, 22, 10]):
        module.zero_grad()
        assert_as_alone(module, sequences_of(*lengths), run=compiled, total=48)
    assert counter.frame_count == 1


@pytest.mark.dynamo
def test_compiled_layers_get_as_many_rows_as_the_total_and_a_larger_batch_is_an_error():
    def rows(module, raw, lengths):
        seen = []
        handle = module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].shape[0]))
        y = torch.compile(
            lambda r, n: call(module, rfx.from_padded(r, n, total=9)).raw_tensor, backend="eager", fullgraph=True
        )(raw, lengths)
        handle.remove()
        return seen, y

    assert rows(nn.Linear(4, 2), torch.ones(3, 6, 4), torch.tensor([6, 1, 1]))[0] == [9]
    with pytest.raises(RuntimeError, match="add up to more than its total"):
        rows(nn.Linear(4, 2), torch.ones(3, 6, 4), torch.tensor([6, 3, 1]))


@pytest.mark.dynamo
def test_a_recurrent_layer_runs_eagerly_inside_a_compiled_function():
    module, compiled = nn.LSTM(4, 3, bidirectional=True).double(), rfx_torch.compile(call, backend="eager")
    assert_as_alone(module, sequences_of(5, 0, 3), run=compiled)
