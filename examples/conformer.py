"""A training step of a small Conformer with CTC and an attention decoder, in rfx and in plain torch:

python examples/conformer.py

Both steps are safe: NaN in the padding or an empty utterance changes no other loss and no gradient.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

import rfx

BLANK, BOS, EOS = 0, 1, 2
EPSILON, SPAN, BAND = 1e-5, 5, 4  # SpecAugment hides so many frames and features on either side of one


class Attention(nn.Module):
    """Queries ``[B, U, D]`` read the keys ``[B, T, D]`` at which the mask ``[B, T]`` is True, then pass an MLP."""

    def __init__(self, size: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(size)
        self.query, self.key, self.value, self.out = [nn.Linear(size, size) for _ in range(4)]
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.SiLU(), nn.Linear(4 * size, size))

    def forward(self, queries: Tensor, mask: Tensor, keys: Tensor | None = None) -> Tensor:
        keys = queries if keys is None else keys
        parts = self.query(self.norm(queries)), self.key(keys), self.value(keys)
        heads = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts]
        read = functional.scaled_dot_product_attention(*heads, mask[:, None, None])
        queries = queries + self.out(read.transpose(1, 2).flatten(2))
        return queries + self.mlp(queries)


class Layers(nn.Module):
    """Ordinary torch modules, which know nothing of lengths."""

    def __init__(self, features: int, size: int, vocab: int) -> None:
        super().__init__()
        self.subsample = nn.Sequential(nn.Conv1d(features, size, 3, stride=2, padding=1), nn.SiLU())
        self.stacked = nn.Sequential(nn.Flatten(-2), nn.Linear(2 * size, size))
        self.depthwise = nn.Conv1d(size, size, 15, padding=7, groups=size, bias=False)
        self.pointwise = nn.Sequential(nn.SiLU(), nn.Linear(size, size))
        self.encoder, self.decoder, self.embed = Attention(size), Attention(size), nn.Embedding(vocab, size)
        self.ctc, self.output = [nn.Sequential(nn.Linear(size, vocab), nn.LogSoftmax(-1)) for _ in range(2)]
        self.hidden, self.vocab = rfx.Dim(size, name="hidden"), rfx.Dim(vocab, name="vocab")


@torch.library.custom_op("conformer::ctc", mutates_args=())
def ctc_and_gradient(log_probs: Tensor, labels: Tensor, lengths: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
    """torch's ``ctc_loss``. torch.compile cannot trace that, so it gets an op whose shapes do not depend on values."""
    weights = 1 / (words.clamp(min=1) * len(words)).to(log_probs)
    losses, paths = torch.ops.aten._ctc_loss(log_probs, labels, lengths, words, BLANK, True)
    gradient = torch.ops.aten._ctc_loss_backward(weights, log_probs, labels, lengths, words, losses, paths, BLANK, True)
    return losses.nan_to_num(torch.nan, posinf=0).dot(weights), gradient.contiguous()


ctc_and_gradient.register_fake(lambda log_probs, *_: (log_probs.new_empty(()), log_probs.new_empty(log_probs.shape)))
ctc_and_gradient.register_autograd(
    lambda ctx, gradient, _: (gradient * ctx.saved_tensors[0], None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def step(m: Layers, x: rfx.Tensor, labels: rfx.Tensor, span: rfx.Tensor, bands: rfx.Tensor, pad=None) -> Tensor:
    """The loss of ``x [batch, time, feature]``. SpecAugment hides the frames around the share ``span [batch]`` of each
    utterance, and the features at which ``bands [batch, feature]`` is 0.

    Each layer sees each utterance without its padding. A graph cannot cut them, so to compile this, pass ``pad=0``.
    """
    (batch, time, feature), words, hidden = x.dims, labels.dims[1], m.hidden
    mean, variance = rfx.moments(x, axis=time)
    far = abs(rfx.range_over_dim(time, like=x) - span * time.get_size_tensor(like=x)) > SPAN
    x = rfx.where(far, (x - mean) * (rfx.rsqrt(variance + EPSILON) * bands), 0)
    frames = rfx.conv_dim(time, size=3, step=2, padding=1)
    x = rfx.apply(m.subsample, x, in_dims=[feature, time], out_dims=[hidden, frames], pad_value=pad)
    x, time, frame = rfx.window(x.copy_transpose([batch, frames, hidden]), axis=frames, size=2, step=2, ceil_mode=True)
    x = rfx.apply(m.stacked, x, in_dims=[frame, hidden], out_dims=[hidden])
    y = rfx.apply(m.depthwise, x, in_dims=[hidden, time], out_dims=[hidden, time], pad_value=pad)
    mean, variance = rfx.moments(y, axis=[batch, time])
    x = x + rfx.apply(m.pointwise, (y - mean) * rfx.rsqrt(variance + EPSILON), in_dims=[hidden], out_dims=[hidden])
    mask, keys = rfx.sequence_mask(time, like=x), [time, hidden]
    x = rfx.apply(m.encoder, (x, mask), in_dims=(keys, [time]), out_dims=keys, pad_value=pad)
    log_probs = rfx.apply(m.ctc, x, in_dims=[hidden], out_dims=[m.vocab]).to_raw(time, batch, m.vocab)
    lengths = [dim.get_size_tensor().raw_tensor for dim in (time, words)]
    ctc, _ = ctc_and_gradient(log_probs, labels.raw_tensor, *lengths)
    inputs, steps = rfx.pad(labels, axis=words, left=1, value=BOS)
    targets, _ = rfx.pad(labels, axis=words, right=1, value=EOS, out_dim=steps)
    y = rfx.apply(m.embed, inputs, out_dims=[hidden])
    y = rfx.apply(m.decoder, (y, mask, x), in_dims=(y.dims[1:], [time], keys), out_dims=y.dims[1:], pad_value=pad)
    y = rfx.gather(rfx.apply(m.output, y, in_dims=[hidden], out_dims=[m.vocab]), indices=targets, axis=m.vocab)
    return ctc - rfx.reduce_mean(y, axis=[batch, steps]).raw_tensor


def plain_step(m: Layers, x, lengths, labels, words, span, bands) -> Tensor:
    """The same on raw arrays, whose ``lengths`` and numbers of ``words`` come beside them."""
    positions = torch.arange(x.shape[1], device=x.device)
    mask, count = (positions < lengths[:, None])[..., None], lengths.clamp(min=1)[:, None, None]
    x = x.where(mask, 0)
    x = (x - x.sum(1, keepdim=True) / count).where(mask, 0)
    variance = x.square().sum(1, keepdim=True) / count
    far = (positions - (span * lengths)[:, None]).abs() > SPAN
    x = (x * ((variance + EPSILON).rsqrt() * bands[:, None])).where(far[..., None], 0)
    x, lengths = m.subsample(x.transpose(1, 2)).transpose(1, 2), (lengths + 1) // 2
    x = x.where((positions[: x.shape[1]] < lengths[:, None])[..., None], 0)
    x, lengths = m.stacked(functional.pad(x, (0, 0, 0, x.shape[1] % 2)).unflatten(1, (-1, 2))), (lengths + 1) // 2
    mask, count = positions[: x.shape[1]] < lengths[:, None], lengths.sum().clamp(min=1)
    y = m.depthwise(x.where(mask[..., None], 0).transpose(1, 2)).transpose(1, 2).where(mask[..., None], 0)
    y = (y - y.sum((0, 1)) / count).where(mask[..., None], 0)
    x = x + m.pointwise(y * (y.square().sum((0, 1)) / count + EPSILON).rsqrt())
    x = m.encoder(x, mask)
    ctc, _ = ctc_and_gradient(m.ctc(x).transpose(0, 1), labels, lengths, words)
    steps = torch.arange(labels.shape[1] + 1, device=x.device)
    targets = functional.pad(labels, (0, 1)).where(steps < words[:, None], EOS)
    inputs = functional.pad(targets[:, :-1], (1, 0), value=BOS)
    y = m.output(m.decoder(m.embed(inputs), mask, x))
    y = y.gather(2, targets[..., None])[..., 0].where(steps <= words[:, None], 0)
    return ctc - y.sum() / (words + 1).sum().clamp(min=1)


def random_batch(lengths: list[int], features: int, vocab: int) -> tuple[Tensor, ...]:
    """The arguments of ``plain_step``, with NaN and labels that do not exist in the padding."""
    sizes, count, width = torch.tensor(lengths), len(lengths), max(lengths)
    words, first = sizes // 20, torch.randint(features, (count, 1))
    x = torch.randn(count, width, features).where((torch.arange(width) < sizes[:, None])[..., None], torch.nan)
    labels = torch.randint(EOS + 1, vocab, (count, width // 20)).where(torch.arange(width // 20) < words[:, None], -99)
    return x, sizes, labels, words, torch.rand(count), ((torch.arange(features) - first).abs() > BAND).float()


def wrapped(x, lengths, labels, words, span, bands) -> tuple[rfx.Tensor, ...]:
    """The arguments of ``step``. A batch from ``rfx.data.collate`` is wrapped already."""
    x = rfx.from_padded(x, lengths)
    batch, _, feature = x.dims
    labels = rfx.from_padded(labels, words, batch=batch, time_name="words")
    return x, labels, rfx.convert_to_tensor(span, dims=[batch]), rfx.convert_to_tensor(bands, dims=[batch, feature])


def main() -> None:
    torch.manual_seed(0)
    layers, batch = Layers(40, 64, 30), random_batch([200, 0, 77, 131], 40, 30)
    print(f"rfx {step(layers, *wrapped(*batch)).item():.5f}, plain torch {plain_step(layers, *batch).item():.5f}")


if __name__ == "__main__":
    main()
