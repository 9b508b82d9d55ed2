"""Ops and small blocks of PyTorch from vision, detection, audio, speech, text and recommenders, with seeded shapes.

Each entry takes a `Draw`, and gives a function or a module, and then its inputs.
"""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F
from turns import log_uniform

ELEMENTS = {"small": (2**11, 2**14), "large": (2**18, 2**21)}  # Of a typical input.


class Free(int):
    """A size that a dynamic build leaves open."""

    def __new__(cls, value, name):
        size = super().__new__(cls, max(round(value), 2))
        size.name = name
        return size


class Draw:
    """Channels and widths follow from the seed alone, and the free sizes from the scale too."""

    def __init__(self, seed, scale):
        rng = random.Random(seed)
        self.c, self.c2 = (log_uniform(rng, 16, 128, 8) for _ in range(2))
        self.width = log_uniform(rng, 64, 768, 32)
        self.odd = log_uniform(rng, 20, 400)
        self._aspect = rng.uniform(0.6, 1.6)
        self.elements = log_uniform(random.Random(f"{seed} {scale}"), *ELEMENTS[scale])
        self.free_axes = {}  # By the id of an input.
        torch.manual_seed(rng.getrandbits(32))

    def _noted(self, tensor, shape):
        self.free_axes[id(tensor)] = {n: size.name for n, size in enumerate(shape) if isinstance(size, Free)}
        return tensor

    def normal(self, *shape):
        return self._noted(torch.randn(shape), shape)

    def ids(self, limit, *shape):
        return self._noted(torch.randint(limit, shape), shape)

    def count(self, each=1, least=2, name="n"):
        """How many items of `each` elements an input has."""
        return Free(max(self.elements / each, least), name)

    def sides(self, channels, multiple=2, least=8):
        side = math.sqrt(self.elements / channels)
        lengths = (max(side * stretch, least) // multiple * multiple for stretch in (1 / self._aspect, self._aspect))
        return [Free(length, name) for length, name in zip(lengths, "hw", strict=True)]

    def image(self, channels=None, **options):
        return self.normal(1, channels or self.c, *self.sides(max(self.c, 16), **options))

    def picture(self, channels=3):
        return self.normal(1, channels, *self.sides(8, least=16))

    def signal(self, channels=None, least=32):
        return self.normal(1, channels or self.c, self.count(self.c, least))

    def samples(self):
        return self.normal(1, self.count(4, 1024))

    def rows(self, width=None):
        return self.normal(self.count(width or self.width), width or self.width)

    def row(self):
        return self.normal(1, self.count(8, 300))

    def tokens(self, width=None):
        return self.normal(1, self.count(8 * self.width, 4), width or self.width)


class Block(nn.Module):
    """A function of some layers or constants, and then of the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def conv(inputs, outputs, size, stride=1, **options):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2 * options.get("dilation", 1), **options)


def depthwise(channels, size, stride=1, **options):
    return conv(channels, channels, size, stride, groups=channels, **options)


def between(d, layer, channels=None):
    """Between two pointwise convolutions, as in a model."""
    return nn.Sequential(conv(d.c2, d.c, 1), nn.ReLU(), layer, conv(channels or d.c, d.c2, 1)), d.image(d.c2)


def resize(mode, factor):
    return lambda x: F.interpolate(x, scale_factor=factor, mode=mode)


def first(layer, x):
    return layer(x)[0]


def squeeze_and_excite(down, up, x):
    return x * up(down(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


def pyramid(mix, x):
    pools = [x]
    for _ in range(3):
        pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
    return mix(torch.cat(pools, 1))


def dense(a, b, c, x):
    for layer in (a, b, c):
        x = torch.cat([x, layer(x.relu())], 1)
    return x


def split_stage(a, b, mix, x):
    left, right = F.silu(a(x)).chunk(2, 1)
    return mix(torch.cat([left, right, right + F.silu(b(right))], 1))


def shuffled(x):
    return x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)


def decoded_boxes(deltas, anchors):
    centres = anchors[:, :2] + deltas[:, :2] * anchors[:, 2:]
    sides = anchors[:, 2:] * deltas[:, 2:].exp()
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def overlaps(boxes):
    corner = torch.maximum(boxes[:, None, :2], boxes[:, :2])
    common = (torch.minimum(boxes[:, None, 2:], boxes[:, 2:]) - corner).clamp(min=0).prod(-1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1).abs()
    return common / (areas[:, None] + areas + 1)


def spectrum(x):
    return torch.view_as_real(torch.fft.rfft(x))


def power(window, x):
    return torch.view_as_real(torch.stft(x, len(window), 160, window=window, return_complex=True)).square().sum(-1)


def gated(a, b, x):
    return x + a(x).tanh() * b(x).sigmoid()


def rotary(x, angles):
    a, b = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()


def interactions(x):
    rows, columns = torch.triu_indices(27, 27, 1)
    return torch.bmm(x, x.transpose(1, 2))[:, rows, columns]


def fields(*tables_and_ids):
    *tables, ids = tables_and_ids
    return torch.cat([table(ids[:, n]) for n, table in enumerate(tables)], 1)


def attention(d, heads, depth, **options):
    length = Free(math.sqrt(d.elements) / 2, "n")
    inputs = (d.normal(1, heads, length, depth) for _ in range(3))
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), *inputs


def recurrent(d, kind, batch, **options):
    steps = Free(math.sqrt(d.elements) / 8, "n")
    return Block(first, kind(d.c, 2 * d.c2, **options)), d.normal(steps, batch, d.c)


VISION = {
    "conv 1x1": lambda d: (conv(d.c, d.c2, 1), d.image()),
    "conv 3x3": lambda d: (conv(d.c, d.c2, 3), d.image()),
    "conv 3x3 stride 2": lambda d: (conv(d.c, d.c2, 3, 2), d.image()),
    "conv 5x5": lambda d: (conv(d.c, 16, 5), d.image()),
    "conv 1x7": lambda d: (nn.Conv2d(d.c, d.c2, (1, 7), padding=(0, 3)), d.image()),
    "conv dilated": lambda d: (conv(d.c, d.c2, 3, dilation=4), d.image()),
    "conv grouped": lambda d: (conv(d.c, d.c, 3, groups=d.c // 8), d.image()),
    "conv stem 7x7": lambda d: (conv(3, d.c, 7, 2), d.picture()),
    "conv stem 3x3": lambda d: (conv(3, d.c, 3, 2), d.picture()),
    "conv patches": lambda d: (nn.Conv2d(3, d.width, 8, 8), d.picture()),
    "conv from one channel": lambda d: (conv(1, d.c, 3), d.image(1)),
    "conv to one channel": lambda d: (conv(d.c, 1, 3), d.image()),
    "conv to three channels": lambda d: between(d, conv(d.c, 3, 3), 3),
    "conv blur": lambda d: (conv(1, 1, 5), d.picture(1)),
    "conv 3d": lambda d: (nn.Conv3d(16, d.c, 3, padding=1), d.normal(1, 16, 6, *d.sides(256))),
    "conv transposed 2x2": lambda d: (nn.ConvTranspose2d(d.c, d.c2, 2, 2), d.image()),
    "conv transposed 3x3": lambda d: (nn.ConvTranspose2d(d.c, 16, 3, 2, 1, 1), d.image()),
    "conv transposed 4x4": lambda d: between(d, nn.ConvTranspose2d(d.c, 16, 4, 2, 1), 16),
    "conv transposed to one channel": lambda d: (nn.ConvTranspose2d(d.c, 1, 2, 2), d.image()),
    "depthwise 3x3": lambda d: (depthwise(d.c, 3), d.image()),
    "depthwise 5x5": lambda d: (depthwise(d.c, 5), d.image()),
    "depthwise 7x7": lambda d: (depthwise(d.c, 7), d.image()),
    "depthwise 3x3 stride 2": lambda d: (depthwise(d.c, 3, 2), d.image()),
    "depthwise dilated": lambda d: (depthwise(d.c, 3, dilation=2), d.image()),
    "depthwise 3x3 in a block": lambda d: between(d, depthwise(d.c, 3)),
    "depthwise 5x5 stride 2 in a block": lambda d: between(d, depthwise(d.c, 5, 2)),
    "depthwise 7x7 in a block": lambda d: between(d, depthwise(d.c, 7)),
    "max pool 2x2": lambda d: (nn.MaxPool2d(2), d.image()),
    "max pool 3x3 stride 2": lambda d: (nn.MaxPool2d(3, 2, 1), d.image()),
    "max pool 5x5": lambda d: (nn.MaxPool2d(5, 1, 2), d.image()),
    "max pool in a block": lambda d: between(d, nn.MaxPool2d(3, 2, 1)),
    "max pool pyramid": lambda d: (Block(pyramid, conv(4 * d.c, d.c2, 1)), d.image()),
    "average pool 2x2": lambda d: (nn.AvgPool2d(2), d.image()),
    "average pool 3x3": lambda d: (nn.AvgPool2d(3, 1, 1, count_include_pad=False), d.image()),
    "global pool": lambda d: (nn.AdaptiveAvgPool2d(1), d.image()),
    "resize nearest": lambda d: (resize("nearest", 2), d.image()),
    "resize nearest by 1.5": lambda d: (resize("nearest", 1.5), d.image()),
    "resize nearest in a block": lambda d: between(d, nn.Upsample(scale_factor=2)),
    "resize bilinear": lambda d: (resize("bilinear", 2), d.image()),
    "resize bilinear down": lambda d: (resize("bilinear", 0.4), d.picture()),
    "resize bilinear in a block": lambda d: between(d, nn.Upsample(scale_factor=2, mode="bilinear")),
    "resize bicubic": lambda d: (resize("bicubic", 2), d.picture()),
    "grid sample": lambda d: (F.grid_sample, d.image(), d.normal(1, *d.sides(max(d.c, 16)), 2)),
    "pad constant": lambda d: (nn.ZeroPad2d(2), d.image()),
    "pad reflect": lambda d: (nn.ReflectionPad2d(3), d.image()),
    "pad replicate": lambda d: (nn.ReplicationPad2d(1), d.image()),
    "pad reflect and conv": lambda d: (conv(d.c, d.c2, 3, padding_mode="reflect"), d.image()),
    "pixel shuffle": lambda d: (nn.PixelShuffle(2), d.image()),
    "pixel unshuffle": lambda d: (nn.PixelUnshuffle(2), d.image()),
    "channel shuffle": lambda d: (shuffled, d.image()),
    "to channels last": lambda d: (lambda x: x.permute(0, 2, 3, 1).contiguous(), d.image()),
    "normalise a photo": lambda d: (lambda x: x.permute(0, 3, 1, 2) / 255 - 0.5, d.normal(1, *d.sides(3), 3)),
    "flip": lambda d: (lambda x: x.flip(3), d.image()),
    "roll": lambda d: (lambda x: x.roll((3, 3), (2, 3)), d.image()),
    "unfold": lambda d: (nn.Unfold(3, padding=1), d.image(8)),
    "batch norm": lambda d: (nn.Sequential(nn.BatchNorm2d(d.c), nn.PReLU(d.c)), d.image()),
    "group norm": lambda d: (nn.Sequential(nn.GroupNorm(8, d.c), nn.SiLU()), d.image()),
    "instance norm in a block": lambda d: between(d, nn.InstanceNorm2d(d.c)),
    "softmax over channels": lambda d: (nn.Softmax(1), d.image()),
    "argmax over channels": lambda d: (lambda x: x.argmax(1), d.image()),
    "squeeze and excite": lambda d: (Block(squeeze_and_excite, conv(d.c, 8, 1), conv(8, d.c, 1)), d.image()),
    "concat channels": lambda d: (lambda *xs: torch.cat(xs, 1), d.image(), d.image(d.c2), d.image(8)),
    "concat dense block": lambda d: (Block(dense, *(conv(d.c + 16 * n, 16, 3) for n in range(3))), d.image()),
    "concat split stage": lambda d: (
        Block(split_stage, conv(d.c, 2 * d.c2, 1), conv(d.c2, d.c2, 3), conv(3 * d.c2, d.c, 1)),
        d.image(),
    ),
}
DETECTION = {
    "decode boxes": lambda d: (decoded_boxes, d.normal(d.count(16), 4), d.normal(d.count(16), 4)),
    "box overlaps": lambda d: (overlaps, d.normal(Free(math.sqrt(d.elements), "n"), 4)),
    "best class": lambda d: (lambda x: x.sigmoid().max(1), d.rows(80)),
    "distribution focal": lambda d: (
        Block(lambda bins, x: (x.softmax(1) * bins).sum(1), torch.arange(16.0)[:, None]),
        d.normal(4, 16, d.count(64)),
    ),
    "threshold": lambda d: (lambda x: x[x[:, 4] > 1], d.rows(6)),
    "heat map peaks": lambda d: (lambda x: x * (F.max_pool2d(x, 3, 1, 1) == x), d.image()),
    "top 5 of rows": lambda d: (lambda x: x.topk(5), d.rows(1000)),
    "top 100 of a row": lambda d: (lambda x: x.topk(100), d.row()),
    "top 300 of a row": lambda d: (lambda x: x.topk(300), d.row()),
    "argsort a row": lambda d: (lambda x: x.argsort(), d.row()),
    "sort rows": lambda d: (lambda x: x.sort(), d.rows(d.odd)),
    "nonzero": lambda d: (lambda x: (x > 1).nonzero(), d.rows()),
    "concat levels": lambda d: (
        lambda *xs: torch.cat([x.flatten(2) for x in xs], 2).transpose(1, 2).sigmoid(),
        *(d.image() for _ in range(3)),
    ),
}
AUDIO = {
    "fft of frames": lambda d: (spectrum, d.rows(512)),
    "fft of 400": lambda d: (spectrum, d.rows(400)),
    "fft of a signal": lambda d: (spectrum, d.normal(1, Free(2 ** int(math.log2(d.elements / 4)), "n"))),
    "fft of any length": lambda d: (spectrum, d.samples()),
    "fft convolution": lambda d: (lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2), d.rows(1024)),
    "fft 2d": lambda d: (lambda x: torch.fft.fft2(x).abs(), d.normal(d.count(4096), 64, 64)),
    "spectrogram": lambda d: (Block(power, torch.hann_window(400)), d.samples()),
    "conv 1d": lambda d: (nn.Conv1d(d.c, d.c2, 3, padding=1), d.signal()),
    "conv 1d dilated": lambda d: (nn.Conv1d(d.c, d.c, 7, padding=9, dilation=3), d.signal()),
    "conv 1d filter bank": lambda d: (nn.Conv1d(1, 258, 256, 128), d.normal(1, 1, d.count(4, 1024))),
    "conv 1d from a waveform": lambda d: (nn.Conv1d(1, d.c, 10, 5), d.normal(1, 1, d.count(16))),
    "conv 1d to a waveform": lambda d: (nn.Conv1d(d.c, 1, 7, padding=3), d.signal()),
    "conv 1d long filter": lambda d: (nn.Conv1d(1, 1, 127, padding=63), d.normal(1, 1, d.count(8))),
    "conv 1d decimation": lambda d: (nn.Conv1d(1, 1, 41, 3), d.normal(1, 1, d.count(4))),
    "conv 1d depthwise": lambda d: (nn.Conv1d(d.c, d.c, 31, padding=15, groups=d.c), d.signal()),
    "conv 1d transposed": lambda d: (nn.ConvTranspose1d(d.c, 16, 16, 8, 4), d.signal()),
    "conv 1d gated": lambda d: (Block(gated, *(nn.Conv1d(d.c, d.c, 5, padding=2) for _ in range(2))), d.signal()),
    "max pool 1d": lambda d: (nn.MaxPool1d(3), d.signal()),
    "resample linear": lambda d: (resize("linear", 4), d.signal(2)),
    "snake": lambda d: (lambda x: x + x.sin().square(), d.signal()),
    "phase": lambda d: (lambda x: x.abs().cumsum(-1), d.samples()),
    "decibels": lambda d: (lambda x: (y := x.square().clamp(min=1e-10).log10()).maximum(y.max() - 8), d.signal()),
    "mean and deviation": lambda d: (lambda x: torch.cat([x.mean(2), x.std(2)], 1), d.signal()),
    "lstm": lambda d: recurrent(d, nn.LSTM, 1),
    "lstm both ways": lambda d: recurrent(d, nn.LSTM, 8, bidirectional=True),
    "gru": lambda d: recurrent(d, nn.GRU, 1),
}
TEXT = {
    "linear": lambda d: (nn.Linear(d.width, d.odd), d.tokens()),
    "mlp": lambda d: (nn.Sequential(nn.Linear(d.width, 1024), nn.GELU(), nn.Linear(1024, d.width)), d.tokens()),
    "attention": lambda d: attention(d, 4, 64),
    "attention small heads": lambda d: attention(d, 8, 16),
    "attention causal": lambda d: attention(d, 4, 64, is_causal=True),
    "layer norm": lambda d: (nn.LayerNorm(d.width), d.rows()),
    "rms norm": lambda d: (lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), d.rows()),
    "log softmax": lambda d: (nn.LogSoftmax(-1), d.rows(d.odd)),
    "rotary": lambda d: (rotary, d.normal(8, d.count(512), 64), d.normal(d.count(512), 64)),
    "glu": lambda d: (nn.GLU(), d.rows()),
    "mish": lambda d: (nn.Mish(), d.rows()),
    "argmax of rows": lambda d: (lambda x: x.argmax(-1), d.rows(d.odd)),
    "transpose": lambda d: (lambda x: x.t().contiguous(), d.rows(d.odd)),
    "cumulative sum": lambda d: (lambda x: x.cumsum(0), d.rows()),
}
RECOMMENDERS = {
    "embedding": lambda d: (nn.Embedding(20000, d.c), d.ids(20000, d.count(d.c))),
    "embedding bag": lambda d: (
        Block(lambda t, i: t(i).sum(1), nn.Embedding(20000, d.c)),
        d.ids(20000, d.count(640), 20),
    ),
    "embedding fields": lambda d: (
        Block(fields, *(nn.Embedding(999, 16) for _ in range(26))),
        d.ids(999, d.count(416), 26),
    ),
    "interactions": lambda d: (interactions, d.normal(d.count(2048), 27, 16)),
    "factorisation machine": lambda d: (
        lambda x: x.sum(1).square() - x.square().sum(1),
        d.normal(d.count(390), 39, 10),
    ),
    "concat 40 columns": lambda d: (
        lambda *xs: torch.cat(xs, 1),
        *(d.normal(d.count(200), 1 + n % 9) for n in range(40)),
    ),
    "concat and linear": lambda d: (
        Block(lambda layer, *xs: layer(torch.cat(xs, 1)), nn.Linear(12 * 24, d.c)),
        *(d.normal(d.count(288), 24) for _ in range(12)),
    ),
    "stack": lambda d: (lambda *xs: torch.stack(xs, -1), *(d.normal(d.count(3)) for _ in range(3))),
    "gather along rows": lambda d: (lambda x, i: x.gather(1, i), d.rows(), d.ids(d.width, d.count(d.width), d.odd)),
    "select columns": lambda d: (lambda x, i: x.index_select(1, i), d.rows(), d.ids(d.width, d.odd)),
    "scatter add rows": lambda d: (
        lambda x, i: torch.zeros(500, x.shape[1]).scatter_add(0, i[:, None].expand_as(x), x),
        d.rows(d.c),
        d.ids(500, d.count(d.c)),
    ),
    "one hot": lambda d: (lambda i: F.one_hot(i, d.odd).float(), d.ids(d.odd, d.count(d.odd))),
    "unique": lambda d: (lambda i: i.unique(return_inverse=True), d.ids(1000, d.count(8))),
    "cosine similarity": lambda d: (F.cosine_similarity, d.rows(d.c), d.rows(d.c)),
    "nearest neighbours": lambda d: (lambda x, q: (q @ x.t()).topk(10), d.rows(32), d.normal(4, 32)),
    "distances": lambda d: (
        lambda x, y: (x[:, None] - y).square().sum(-1),
        d.normal(d.count(256), 3),
        d.normal(d.odd, 3),
    ),
    "column means": lambda d: (lambda x: x - x.mean(0), d.rows(13)),
}
BLOCKS = VISION | DETECTION | AUDIO | TEXT | RECOMMENDERS
