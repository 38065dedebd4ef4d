"""Modules for TorchScript, whose compiler needs their source."""

import math
from typing import Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.Hardswish(inplace=True), nn.Dropout())
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3), nn.GELU())

    def forward(self, x: Tensor):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y).softmax(-1), y.view(y.size(0), y.size(1) // 2, -1).max(2)[1]


class Resizing(nn.Module):
    def forward(self, x: Tensor):
        return [
            F.interpolate(x, scale_factor=1.7),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=False),
            F.interpolate(x, scale_factor=[0.7, 2.3], mode="bilinear"),
            F.interpolate(x, size=[5, 9], mode="bicubic", align_corners=True),
            F.interpolate(x, size=3, mode="area"),
            F.interpolate(x, size=3, mode="bilinear", antialias=True),
            F.interpolate(x[0], size=11, mode="linear"),
            F.pad(x, [1, 2, 0, 1], mode="reflect"),
            F.normalize(x),
        ]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)
        self.gru, self.out = nn.GRU(8, 5), nn.Linear(5, 2)

    def forward(self, x: Tensor):
        y, (h, c) = self.lstm(x)
        z, last = self.gru(y)
        return self.out(z[:, -1]), h, c, last


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 3, 2, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor):
        y, (h, c) = self.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True, padding_value=-1.0, total_length=7), h, c


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.fast, self.slow = nn.MultiheadAttention(8, 2, batch_first=True), nn.MultiheadAttention(8, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True)

    def forward(self, x: Tensor, lengths: Tensor):
        padding = torch.arange(x.size(1)) >= lengths.unsqueeze(1)
        causal = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        return (
            self.fast(x, x, x, key_padding_mask=padding),
            self.slow(x, x * 2, x),
            self.encoder(x),
            self.encoder(x, src_key_padding_mask=padding),
            self.layer(x, causal),
        )


class Aliasing(nn.Module):
    def forward(self, x: Tensor):
        y = x.clone()
        row, column, (left, right) = y[0], y.t()[1], y.chunk(2, 1)
        row.add_(1)
        if bool(column.sum() > -100):  # the views outlive the segment that made them
            column.mul_(2)
        right[1:] = left[:-1]
        y[y > 1] = 0.5
        y.view(-1)[3] = 7
        z = torch.zeros(2, 6)
        z.reshape(3, 4)[1].fill_(2)
        z.unsqueeze_(0)
        w = y.t().contiguous()
        w.relu_()
        return y, row, column, right, z, w, y.nonzero(), y[y > 0].size(0), torch.equal(y, w), y.sort()


class Scalars(nn.Module):
    def __init__(self):
        super().__init__()
        self.vocabulary = {"a": 1, "bc": 2}

    def forward(self, x: Tensor, n: int, gain: float, text: str, extra: Optional[Tensor] = None):  # noqa: UP045
        ids = [self.vocabulary.get(word, 0) for word in text.lower().split(" ")]
        ids.insert(1, n)
        ids.sort(reverse=True)
        tally = n
        either: Union[int, str] = text  # noqa: UP007
        if n > 0:
            either = n
        for index in range(7, -2, -3):
            tally += index % -4 + index // -2
        values: list[float] = x[0].double().tolist()
        numbers = n / 4, n**2, gain // 0.4, gain % -0.4, math.sqrt(abs(gain)), math.floor(gain), max(n, 2), round(gain)
        words = (
            f"{n} {gain} {ids} {gain * 4}",
            text[1:].strip(),
            text.find("c"),
            text.endswith("c"),
            len(text),
            text.upper(),
            text.split(),
            x.device == torch.device("cpu"),
            math.log(8, 2),
        )
        pair = ids.pop(), "-".join(list(self.vocabulary.keys()))
        tensors = torch.tensor(ids), torch.tensor([[gain]]), x * x.max().item(), x.clamp(max=gain), x.to(torch.int32)
        return (
            ids[-2:],
            tally,
            isinstance(either, int),
            values,
            numbers,
            words,
            pair,
            tensors,
            sorted(x[0].unbind()),
            {"extra": extra},
        )


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(6, 6), nn.GRUCell(6, 6)

    def forward(self, token: int, limit: int):
        state, tokens = torch.zeros(1, 6), [token]
        while len(tokens) < limit:
            state = self.cell(self.embedding(torch.tensor([tokens[-1]])), state)
            tokens.append(int(state.argmax()))
            if tokens[-1] == token:
                break
        return tokens, state


class Remembering(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.history, self.norm = [], nn.BatchNorm1d(4)
        self.register_buffer("cache", torch.zeros(3, 4))

    def forward(self, x: Tensor):
        self.cache[len(self.history)] = x[0]
        self.history.append(self.norm(x))
        return self.cache * 1, torch.cat(self.history), self.norm.running_mean * 1


class Restoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.name = torch.randn(4, 4), "saved"

    @torch.jit.export
    def __getstate__(self):
        return self.weight, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, bool]):
        self.weight, self.name, self.training = (state[0] * 2).t(), "restored", state[1]

    def forward(self, x: Tensor):
        return x @ self.weight, self.name


class Quantizable(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        self.conv, self.relu, self.up = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(3, 2, 2, 2)
        self.layers = nn.ModuleList(
            [nn.BatchNorm2d(3), nn.Hardswish(), nn.LayerNorm(8), nn.LeakyReLU(), nn.ELU(), nn.GroupNorm(1, 3)]
        )
        self.line, self.linear = nn.Conv1d(3, 2, 3, stride=2), nn.Linear(8, 3)
        self.add, self.mul, self.cat = (torch.ao.nn.quantized.FloatFunctional() for _ in range(3))

    def forward(self, x: Tensor):
        x = self.quantize(x)
        results = [layer(x) for layer in self.layers]
        results += [self.relu(self.conv(x)), self.up(x), self.line(x.flatten(2)), self.linear(x)]
        results += [self.add.add_relu(x, x.transpose(2, 3)), self.mul.mul(x, x), self.cat.cat([x, x[:, :1]], 1)]
        results += [self.add.add_scalar(x, 5.0), self.mul.mul_scalar(x, -0.5), F.relu6(x.clone(), inplace=True)]
        results += [x.sigmoid(), x.tanh(), F.hardsigmoid(x), F.max_pool2d(x, 2), F.avg_pool2d(x, 3), x.mean([2, 3])]
        results += [F.adaptive_avg_pool2d(x, 1), F.interpolate(x, scale_factor=2.0)]
        return [self.dequantize(y) for y in results], [y.q_scale() if y.is_quantized else 0.0 for y in results]


class Upgraded(nn.Module):
    """PyTorch's upgraders need every argument to be given, as it is in files that old."""

    def forward(self, x: Tensor):
        n = x.size(0)
        line = torch.linspace(0, 1, n, dtype=x.dtype, layout=torch.strided, device=x.device, pin_memory=False)
        curve = torch.logspace(0, 1, n, 2.0, dtype=x.dtype, layout=torch.strided, device=x.device, pin_memory=False)
        return F.gelu(x), line, curve
