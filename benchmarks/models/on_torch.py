"""A Conformer, a TransformerEncoder, a bidirectional LSTM and a beam search on torch."""

import functools

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import rfx
import rfx_torch
from examples import beam_search, conformer

from ..race import Rival
from .lengths import TINY, lengths_of, total_of

HEADS, TOLERANCE = 4, 1e-3


def _conformer(workload, has_total):
    count, width, size, vocab = (4, 200, 64, 30) if workload == TINY else (16, 800, 256, 500)
    layers = conformer.Layers(80, size, vocab)
    batch = conformer.random_batch(lengths_of(workload, count, width).tolist(), 80, vocab)
    totals = (total_of(batch[1]), total_of(batch[3])) if has_total else (None, None)
    losses = {
        "rfx": lambda *batch: conformer.step(layers, *conformer.wrapped(*batch, totals)),
        "hand": functools.partial(conformer.plain_step, layers),
    }
    return layers, batch, losses


def _frames(workload):
    return random_frames(workload, *((4, 50, 64) if workload == TINY else (12, 300, 192)))


def random_frames(workload, count, width, size):
    lengths = torch.from_numpy(lengths_of(workload, count, width))
    return torch.randn(count, width, size).where(_valid(lengths, width)[..., None], torch.nan), lengths


def _valid(lengths, width):
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def loss_by_rfx(module, total, x, lengths):
    y = rfx.cast(rfx_torch.call(module, rfx.from_padded(x, lengths, total=total)), "float32")
    return rfx.reduce_sum(y * y, axis=y.dims).raw_tensor


def encoder_loss(encoder, x, lengths):
    valid = _valid(lengths, x.shape[1])
    return encoder(x.where(valid[..., None], 0), src_key_padding_mask=~valid).where(valid[..., None], 0).square().sum()


def _encoder(workload, has_total):
    x, lengths = _frames(workload)
    layer = nn.TransformerEncoderLayer(x.shape[2], HEADS, 4 * x.shape[2], 0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def jagged(x, lengths):
        """The stock layer takes no jagged tensor in training, so this has its steps."""
        offsets, longest = functional.pad(lengths.cumsum(0), (1, 0)), x.shape[1]
        y = torch.nested.nested_tensor_from_jagged(
            x[_valid(lengths, longest)], offsets, min_seqlen=1, max_seqlen=longest
        )
        for layer in encoder.layers:
            own = layer.self_attn
            normed, weights = layer.norm1(y), zip(own.in_proj_weight.chunk(3), own.in_proj_bias.chunk(3))
            parts = [functional.linear(normed, weight, bias) for weight, bias in weights]
            heads = [part.unflatten(-1, (HEADS, own.head_dim)).transpose(1, 2) for part in parts]
            y = y + own.out_proj(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2))
            y = y + layer.linear2(layer.linear1(layer.norm2(y)).relu())
        return y.values().square().sum()

    losses = {
        "rfx": functools.partial(loss_by_rfx, encoder, total_of(lengths) if has_total else None),
        "hand": functools.partial(encoder_loss, encoder),
    }
    return encoder, (x, lengths), losses if has_total else losses | {"jagged": jagged}


def _lstm(workload, has_total):
    x, lengths = _frames(workload)
    lstm = nn.LSTM(x.shape[2], x.shape[2], batch_first=True, bidirectional=True)

    def packed(x, lengths):
        return lstm(pack_padded_sequence(x, lengths, True, False))[0].data.square().sum()

    return lstm, (x, lengths), {"rfx": functools.partial(loss_by_rfx, lstm, None), "hand": packed}


TRAINED = {"Conformer": _conformer, "TransformerEncoder": _encoder, "BiLSTM": _lstm}
SEARCH = "beam search"


def _saved_bytes(module, loss, batch) -> int:
    """What autograd keeps for the backward pass, but for the weights."""
    kept = {}

    def note(raw):
        own = raw.values() if raw.is_nested and raw.layout is torch.jagged else raw
        kept[own.untyped_storage().data_ptr()] = own
        return raw

    with torch.autograd.graph.saved_tensors_hooks(note, lambda raw: raw):
        loss(*batch)
    weights = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
    return sum(raw.untyped_storage().nbytes() for address, raw in kept.items() if address not in weights)


def _step(module, loss, batch):
    value = loss(*batch)
    return [value.detach().numpy(), torch.autograd.grad(value, list(module.parameters()))[0].numpy()]


def _search(workload):
    count, beam, hidden, vocab = (4, 4, 64, 100) if workload == TINY else (16, 8, 256, 1000)
    model, encoded = beam_search.Decoder(vocab, hidden).requires_grad_(False), torch.randn(count, 100, hidden)
    lengths = torch.from_numpy(lengths_of(workload, count, 100))
    searches = {
        "rfx": lambda: [beam_search.search(model, rfx.from_padded(encoded, lengths), beam, 30)[1].to_raw().numpy()],
        "hand": lambda: [beam_search.plain_search(model, encoded, lengths, beam, 30)[2].numpy()],
    }
    return [Rival(side, side, torch.no_grad()(run), tolerance=TOLERANCE) for side, run in searches.items()]


def rivals(workload: str, job: str, compiled: bool = False) -> list[Rival]:
    """Compiled, each side is a function of raw arrays of one shape, and rfx is given a total."""
    torch.manual_seed(0)
    if job == SEARCH:
        return _search(workload)
    module, batch, losses = TRAINED[job](workload, compiled)
    found = []
    for side, loss in losses.items():
        saved = None if compiled or side == "jagged" else _saved_bytes(module, loss, batch)
        loss = torch.compile(loss, dynamic=False, fullgraph=side == "rfx") if compiled else loss
        found.append(Rival(side, side, functools.partial(_step, module, loss, batch), tolerance=TOLERANCE, saved=saved))
    return found
