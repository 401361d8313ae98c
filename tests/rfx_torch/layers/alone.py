"""What ``call`` means: stock modules on each sequence alone, and random modules to hold it to that."""

import copy
import itertools
import random

import torch
from torch import nn

import rfx
import rfx_torch

CHANNELS_FIRST = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.GroupNorm, nn.MaxPool1d, nn.AvgPool1d, nn.LPPool1d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d, nn.InstanceNorm1d),
)


class TooShort(Exception):
    """torch has no result for a sequence that is not empty, though it is as long as the kernel needs."""


def alone(module, sequences, causal=False):
    """Each is ``[T, F]``, or ``[T, static, F]``. An empty result is None."""
    if isinstance(module, nn.Sequential):
        for part in module:
            sequences = alone(part, sequences, causal)
        return sequences
    present = [x for x in sequences if x is not None]
    if isinstance(module, nn.BatchNorm1d):
        if sum(map(len, present)) < 2:
            raise TooShort
        parts = iter(module(torch.cat(present)).split([len(x) for x in present]))
        return [None if x is None else next(parts) for x in sequences]
    if isinstance(module, (nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d)):
        if not present:
            raise TooShort
        sequences = [present[0].new_zeros(1, present[0].shape[1]) if x is None else x for x in sequences]
    return [None if x is None else _one(module, x, causal) for x in sequences]


def _one(module, x, causal):
    if isinstance(module, (*CHANNELS_FIRST, nn.Conv2d)):
        try:
            return module(x.movedim(-1, 0)[None])[0].movedim(0, -1)
        except (RuntimeError, ValueError) as error:
            if any(words in str(error) for words in ("Kernel size can't", "too small", "Invalid computed output")):
                return None
            raise TooShort from error
    if isinstance(module, nn.RNNBase):
        return module(x)[0]
    later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1) if causal else None
    if isinstance(module, nn.MultiheadAttention):
        return module(x, x, x, attn_mask=later)[0]
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerEncoder)):
        return module(x, later)
    if isinstance(module, nn.PReLU):
        return module(x.movedim(-1, 1)).movedim(1, -1)
    return module(x)


def padded(sequences, width=None, fill=torch.nan):
    width = max(map(len, sequences)) + 1 if width is None else width
    return torch.stack([torch.cat([x, x.new_full((width - len(x), *x.shape[1:]), fill)]) for x in sequences])


def assert_as_alone(module, sequences, *, run=None, causal=False, total=None, order=None, tolerance=1e-8):
    """Values, the gradients of inputs and weights, and the buffers, with NaN in the padding and in its gradient."""
    twin, lengths = copy.deepcopy(module), [len(x) for x in sequences]
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in sequences]
    wanted = alone(twin, [x.clone() if len(x) else None for x in leaves], causal)
    raw = padded(sequences, fill=torch.nan if sequences[0].is_floating_point() else -7)
    x = rfx.from_padded(raw.requires_grad_(raw.is_floating_point()), torch.tensor(lengths), total=total)
    before = raw.detach().clone()
    given = x if order is None else x.copy_transpose([x.dims[axis] for axis in order])
    y = (run or rfx_torch.call)(module, given, causal=causal)
    torch.testing.assert_close(raw.detach(), before, equal_nan=True, rtol=0, atol=0)
    close = {"rtol": tolerance, "atol": tolerance}
    assert y.dims[0] is x.dims[0] and [len(one) for one in y.to_list()] == [0 if w is None else len(w) for w in wanted]
    upstream, loss = torch.full_like(y.raw_tensor, torch.nan), torch.zeros((), requires_grad=True)
    for number, one in enumerate(wanted):
        if one is not None:
            torch.testing.assert_close(y.raw_tensor[number, : len(one)], one, **close)
            upstream[number, : len(one)] = weights = torch.randn_like(one)
            loss = loss + (one * weights).sum()
    loss.backward()
    y.raw_tensor.backward(upstream)
    if raw.requires_grad:
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        torch.testing.assert_close(raw.grad, padded(grads, fill=0), **close)
    for (name, own), other in zip(module.named_parameters(), twin.parameters()):
        expected = torch.zeros_like(other) if other.grad is None else other.grad
        torch.testing.assert_close(own.grad, expected, **close, msg=lambda text, name=name: f"{name}: {text}")
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), **close)
    return x, y


def random_layer(draw: random.Random, size: int):
    """A module for ``size`` features, and how many it gives."""
    out, flip, number = draw.choice([2, 4, 6]), lambda: draw.random() < 0.5, draw.randint
    kernel, stride, dilation = number(1, 4), number(1, 3), number(1, 2)
    pool = {"stride": draw.choice([None, stride]), "ceil_mode": flip()}
    half, mode = number(0, kernel // 2), draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    padding = draw.choice([0, 1, 2, 3, "valid", *["same"] * (stride == 1) * 3])
    groups = draw.choice([1, 2]) if size % 2 == 0 else 1
    recurrent = {"num_layers": number(1, 2), "bias": flip(), "batch_first": flip(), "bidirectional": flip()}
    sides = 1 + recurrent["bidirectional"]
    activation = draw.choice(["relu", "gelu", nn.SiLU(), nn.functional.silu])
    encoder = {"batch_first": flip(), "norm_first": flip(), "bias": flip(), "activation": activation}

    def encoder_layer():
        return nn.TransformerEncoderLayer(size, groups, 5, 0.0, **encoder)

    def growing():
        return nn.RNN(size, out, nonlinearity="relu", **recurrent)

    return draw.choice(
        [
            lambda: (nn.Linear(size, out, flip()), out),
            lambda: (draw.choice([nn.LayerNorm, nn.RMSNorm])(size, 0.1, flip()), size),
            lambda: (draw.choice([nn.ELU, nn.SiLU, nn.Mish, nn.SELU])(inplace=flip()), size),
            lambda: (draw.choice([nn.Softplus(), nn.PReLU(size), nn.LogSoftmax(-1), nn.Identity()]), size),
            lambda: (nn.Sequential(nn.Linear(size, 2 * out), nn.GLU()), out),
            lambda: (nn.Conv1d(size, out, kernel, stride, padding, dilation, groups, flip(), mode), out),
            lambda: (nn.Conv1d(size, out, kernel, stride, padding, dilation, groups, flip(), mode), out),
            lambda: (nn.Conv1d(size, out, 1), out),
            lambda: (nn.ConvTranspose1d(size, out, kernel, stride, half, stride // 2, groups, flip(), dilation), out),
            lambda: (nn.MaxPool1d(kernel, padding=half, **pool), size),
            lambda: (nn.MaxPool1d(kernel, dilation=dilation, **pool), size),
            lambda: (nn.AvgPool1d(kernel, padding=half, count_include_pad=flip(), **pool), size),
            lambda: (nn.Sequential(nn.Softplus(), nn.LPPool1d(draw.choice([1, 2, 3.5]), kernel, **pool)), size),
            lambda: (draw.choice([nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d])(kernel), size),
            lambda: (nn.BatchNorm1d(size, 0.1, draw.choice([0.1, None]), flip(), flip()), size),
            lambda: (nn.InstanceNorm1d(size, 0.1, affine=flip()), size),
            lambda: (nn.GroupNorm(groups, size, 0.1, flip()), size),
            lambda: (draw.choice([nn.RNN, nn.GRU, nn.LSTM])(size, out, **recurrent), out * sides),
            lambda: (nn.Sequential(growing(), nn.RMSNorm(out * sides, 0.1)), out * sides),
            lambda: (nn.LSTM(size, out + 1, proj_size=out, **recurrent), out * sides),
            lambda: (nn.MultiheadAttention(size, groups, bias=flip(), batch_first=flip()), size),
            lambda: (encoder_layer(), size),
            lambda: (nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(size, 0.1), False), size),
        ]
    )()


def random_case(seed):
    """A Sequential in float64, a batch for it, and whether to be causal."""
    draw, size, layers = random.Random(seed), 4, []
    torch.manual_seed(seed)
    for _ in range(draw.randint(1, 3)):
        layer, size = random_layer(draw, size)
        layers.append(layer)
    module = nn.Sequential(*layers).double().train(draw.random() < 0.7)
    with torch.no_grad():
        for values in itertools.chain(module.parameters(), [b for b in module.buffers() if b.is_floating_point()]):
            values.add_(torch.rand_like(values) / 2)
    lengths = [draw.choice([0, 1, 2, 3, 5, 8, 9, 13]) for _ in range(draw.randint(1, 4))]
    causal = any(isinstance(part, nn.MultiheadAttention) for part in module.modules()) and draw.random() < 0.5
    return module, [torch.randn(n, 4, dtype=torch.float64) for n in lengths], causal
