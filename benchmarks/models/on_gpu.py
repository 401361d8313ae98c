"""The models of ``on_torch`` at sizes that fill a GPU, under autocast to bfloat16. Nothing that is timed reads a value.

On the CPU the same code runs without a CUDA graph, which serves its test.
"""

import copy
import functools

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from examples import conformer
from examples.varlen_transformer import captured

from ..race import Rival
from .lengths import TINY, lengths_of, total_of
from .on_torch import encoder_loss, loss_by_rfx, random_frames

TOLERANCE = 0.1  # of a gradient's largest value: the two sides round to bfloat16 in other places
HEAD = 64


def _conformer(workload, device):
    count, width, size, vocab = (3, 60, 16, 10) if workload == TINY else (32, 1600, 512, 1000)
    layers = conformer.Layers(80, size, vocab).to(device)
    on_the_host = conformer.random_batch(lengths_of(workload, count, width).tolist(), 80, vocab)
    x, _, labels, _, centre, bands = batch = [raw.to(device) for raw in on_the_host]
    mixed = x, on_the_host[1], labels, on_the_host[3], centre, bands
    return layers, {
        "rfx": lambda: conformer.step(layers, *conformer.wrapped(*mixed)),
        "hand": lambda: conformer.plain_step(layers, *batch),
    }


def _frames(workload, device):
    x, lengths = random_frames(workload, *((3, 12, HEAD) if workload == TINY else (32, 1024, 512)))
    return x.to(device), lengths


def _stock_encoder(workload, x):
    size, depth = x.shape[2], 1 if workload == TINY else 6
    layer = nn.TransformerEncoderLayer(size, size // HEAD, 4 * size, 0.0, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False).to(x.device)


def _encoder(workload, device):
    x, lengths = _frames(workload, device)
    encoder = _stock_encoder(workload, x)
    return encoder, {
        "rfx": functools.partial(loss_by_rfx, encoder, None, x, lengths),
        "hand": functools.partial(encoder_loss, encoder, x, lengths.to(device)),
    }


def _lstm(workload, device):
    x, lengths = _frames(workload, device)
    lstm = nn.LSTM(x.shape[2], x.shape[2], batch_first=True, bidirectional=True).to(device)
    return lstm, {
        "rfx": functools.partial(loss_by_rfx, lstm, None, x, lengths),
        "hand": lambda: lstm(pack_padded_sequence(x, lengths, True, False))[0].data.float().square().sum(),
    }


MODELS = {"Conformer": _conformer, "TransformerEncoder": _encoder, "BiLSTM": _lstm}


def _in_bfloat16(device, loss):
    with torch.autocast(torch.device(device).type, torch.bfloat16, cache_enabled=False):  # a graph cannot use a cache
        return loss()


def _rival(side, step):
    def result(raws):
        return [raw.float().numpy(force=True) for raw in raws]

    return Rival(side, side, step, result=result, tolerance=TOLERANCE)


def rivals(workload: str, job: str, device: str) -> list[Rival]:
    """The loss and the gradients, eagerly. rfx has the lengths on the host, as ``collate`` leaves them, and uploads
    them in each step. The other side has them wherever it wants them."""
    torch.manual_seed(0)
    module, losses = MODELS[job](workload, device)
    weights = list(module.parameters())

    def step(loss):
        value = _in_bfloat16(device, loss)
        return value.detach(), torch.autograd.grad(value, weights)[0]

    return [_rival(side, functools.partial(step, loss)) for side, loss in losses.items()]


def _training_step(module, loss):
    """A function of the frames and their lengths that updates the module, and gives the loss before that."""
    device = next(module.parameters()).device
    on_a_gpu = device.type == "cuda"
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=on_a_gpu, capturable=on_a_gpu)

    def step(x, lengths):
        optimizer.zero_grad()
        value = _in_bfloat16(device, lambda: loss(x, lengths))
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def graph_rivals(workload: str, device: str) -> list[Rival]:
    """A whole training step of the TransformerEncoder as one CUDA graph, with the copy of the batch into its inputs.
    The lengths are on the device, and rfx is given a total."""
    torch.manual_seed(0)
    x, lengths = _frames(workload, device)
    ours, batch = _stock_encoder(workload, x), [x, lengths.to(device)]
    padded = copy.deepcopy(ours)
    steps = {
        "rfx": _training_step(ours, functools.partial(loss_by_rfx, ours, total_of(lengths))),
        "hand": _training_step(padded, functools.partial(encoder_loss, padded)),
    }
    steps = {side: captured(step, batch) if x.is_cuda else step for side, step in steps.items()}
    return [_rival(side, lambda step=step: [step(*batch)]) for side, step in steps.items()]
