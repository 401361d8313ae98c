"""A training step of a small Conformer with CTC and an attention decoder, in rfx and in plain torch:

python examples/conformer.py

Both steps are safe: NaN in the padding or an empty utterance changes no other loss and no gradient.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

import rfx
import rfx_torch
from rfx_torch import call

BOS, EOS = 1, 2  # the blank is 0
EPSILON, SPAN, BAND = 1e-5, 5, 4  # SpecAugment hides so many frames and features on either side of one
HEADS = 4


class Layers(nn.Module):
    """Stock torch modules, which know nothing of lengths."""

    def __init__(self, features: int, size: int, vocab: int) -> None:
        super().__init__()
        halving = [nn.Conv1d(inputs, size, 3, stride=2, padding=1) for inputs in (features, size)]
        self.subsample = nn.Sequential(halving[0], nn.SiLU(), halving[1])
        depthwise = nn.Conv1d(size, size, 15, padding=7, groups=size, bias=False)
        norm = nn.BatchNorm1d(size, EPSILON, affine=False, track_running_stats=False)
        self.convolution = nn.Sequential(depthwise, norm, nn.SiLU(), nn.Linear(size, size))
        options = {"dropout": 0.0, "activation": nn.SiLU(), "batch_first": True, "norm_first": True}
        self.encoder = nn.TransformerEncoderLayer(size, HEADS, 4 * size, **options)
        self.embed, self.query = nn.Embedding(vocab, size), nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size))
        self.key, self.value, self.out = [nn.Linear(size, size) for _ in range(3)]
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.SiLU(), nn.Linear(4 * size, size))
        self.ctc, self.output = [nn.Sequential(nn.Linear(size, vocab), nn.LogSoftmax(-1)) for _ in range(2)]
        self.heads = [rfx.Dim(HEADS, name="head"), rfx.Dim(size // HEADS, name="size")]


def step(m: Layers, x: rfx.Tensor, labels: rfx.Tensor, centre: rfx.Tensor, bands: rfx.Tensor) -> Tensor:
    """The loss of ``x [batch, time, feature]``. SpecAugment hides the frames around ``centre [batch]``, and the
    features at which ``bands [batch, feature]`` is 0."""
    (batch, time, _), words = x.dims, labels.dims[1]
    mean, variance = rfx.moments(x, axis=time)
    far = abs(rfx.range_over_dim(time, like=x) - centre) > SPAN
    x = call(m.subsample, rfx.where(far, (x - mean) * (rfx.rsqrt(variance + EPSILON) * bands), 0))
    x = call(m.encoder, x + call(m.convolution, x))
    ctc = rfx_torch.ctc_loss(call(m.ctc, x), labels, zero_infinity=True)
    inputs, steps = rfx.pad(labels, axis=words, left=1, value=BOS)
    targets, _ = rfx.pad(labels, axis=words, right=1, value=EOS, out_dim=steps)
    rows = rfx.Packing([batch, steps], capacity=steps.total)  # the decoder stays packed
    y = call(m.embed, rows.pack(inputs))
    parts = call(m.query, y), call(m.key, x), call(m.value, x)
    q, k, v = [rfx.split_dims(part, axis=part.feature_dim, dims=m.heads) for part in parts]
    read, both = rfx.merge_dims(rfx.attention(q, k, v, axis=rows, kv_axis=x.dims[1], feature=m.heads[1]), dims=m.heads)
    y = y + call(m.out, rfx.replace_dim(read, in_dim=both, out_dim=y.feature_dim)[0])
    y = call(m.output, y + call(m.mlp, y))
    y = rfx.gather(y, indices=rows.pack(targets), axis=y.feature_dim)
    return (rfx.reduce_mean(ctc, axis=batch) - rfx.reduce_mean(y, axis=rows.dim)).raw_tensor


def plain_step(m: Layers, x, lengths, labels, words, centre, bands) -> Tensor:
    """The same on raw arrays, whose ``lengths`` and numbers of ``words`` come beside them."""
    positions = torch.arange(x.shape[1], device=x.device)
    mask, count = (positions < lengths[:, None])[..., None], lengths.clamp(min=1)[:, None, None]
    x = x.where(mask, 0)
    x = (x - x.sum(1, keepdim=True) / count).where(mask, 0)
    variance = x.square().sum(1, keepdim=True) / count
    far = (positions - centre[:, None]).abs() > SPAN
    x = (x * ((variance + EPSILON).rsqrt() * bands[:, None])).where(far[..., None], 0)
    x, lengths = m.subsample[:2](x.transpose(1, 2)), (lengths + 1) // 2
    x, lengths = m.subsample[2](x.where(positions[: x.shape[2]] < lengths[:, None, None], 0)), (lengths + 1) // 2
    mask, count = positions[: x.shape[2]] < lengths[:, None], lengths.sum().clamp(min=1)
    y = m.convolution[0](x.where(mask[:, None], 0)).transpose(1, 2).where(mask[..., None], 0)
    y = (y - y.sum((0, 1)) / count).where(mask[..., None], 0)
    x = x.transpose(1, 2) + m.convolution[2:](y * (y.square().sum((0, 1)) / count + EPSILON).rsqrt())
    x = m.encoder(x, src_key_padding_mask=~mask)
    ctc = functional.ctc_loss(m.ctc(x).transpose(0, 1), labels, lengths, words, reduction="none", zero_infinity=True)
    steps = torch.arange(labels.shape[1] + 1, device=x.device)
    targets = functional.pad(labels, (0, 1)).where(steps < words[:, None], EOS)
    y = m.embed(functional.pad(targets[:, :-1], (1, 0), value=BOS))
    heads = [part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in (m.query(y), m.key(x), m.value(x))]
    y = y + m.out(functional.scaled_dot_product_attention(*heads, mask[:, None, None]).transpose(1, 2).flatten(2))
    y = m.output(y + m.mlp(y))
    y = y.gather(2, targets[..., None])[..., 0].where(steps <= words[:, None], 0)
    return ctc.mean() - y.sum() / (words + 1).sum().clamp(min=1)


def random_batch(lengths: list[int], features: int, vocab: int) -> tuple[Tensor, ...]:
    """The arguments of ``plain_step``, with NaN and labels that do not exist in the padding."""
    sizes, count, width = torch.tensor(lengths), len(lengths), max(lengths)
    words, first = sizes // 20, torch.randint(features, (count, 1))
    x = torch.randn(count, width, features).where((torch.arange(width) < sizes[:, None])[..., None], torch.nan)
    labels = torch.randint(EOS + 1, vocab, (count, width // 20)).where(torch.arange(width // 20) < words[:, None], -99)
    centre, bands = (torch.rand(count) * sizes).long(), ((torch.arange(features) - first).abs() > BAND).float()
    return x, sizes, labels, words, centre, bands


def wrapped(x, lengths, labels, words, centre, bands, totals=(None, None)) -> tuple[rfx.Tensor, ...]:
    """The arguments of ``step``. Given the ``totals`` of frames and words, it skips padding when compiled too."""
    x = rfx.from_padded(x, lengths, total=totals[0])
    batch, _, feature = x.dims
    labels = rfx.from_padded(labels, words, batch=batch, time_name="words", total=totals[1])
    return x, labels, rfx.convert_to_tensor(centre, dims=[batch]), rfx.convert_to_tensor(bands, dims=[batch, feature])


def main() -> None:
    torch.manual_seed(0)
    layers, batch = Layers(40, 64, 30), random_batch([200, 0, 77, 131], 40, 30)
    print(f"rfx {step(layers, *wrapped(*batch)).item():.5f}, plain torch {plain_step(layers, *batch).item():.5f}")


if __name__ == "__main__":
    main()
