"""Networks with loops, as TorchScript exports them. Each takes one sample at a time."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn
from torch.jit._script import script  # Recent releases have dropped its public name.


class GruDecoder(nn.Module):
    """Greedy, with attention over the encoder's rows. It appends to a list, and breaks at any of a few tokens."""

    def __init__(self, width: int):
        super().__init__()
        self.encoder, self.embedding = nn.Linear(width, width), nn.Embedding(4 * width, width)
        self.gates, self.head = nn.Linear(3 * width, 2 * width), nn.Linear(width, 4 * width)

    def forward(self, x):
        memory = torch.tanh(self.encoder(x))
        h, token = memory[:1], torch.zeros(1, dtype=torch.int64)
        tokens: list[torch.Tensor] = []
        for _ in range(100):
            context = torch.softmax(h @ memory.t(), -1) @ memory
            gate, new = self.gates(torch.cat([self.embedding(token), h, context], 1)).chunk(2, 1)
            h = h + torch.sigmoid(gate) * (torch.tanh(new) - h)
            token = self.head(h).argmax(-1)
            tokens.append(token)
            if bool(token[0] % 40 == 1):
                break
        return torch.cat(tokens)


class CachedDecoder(nn.Module):
    """A layer of a transformer, whose keys, values and tokens grow by one on each trip."""

    def __init__(self, width: int):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(4 * width, width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
        self.head = nn.Linear(width, 4 * width)

    def forward(self, x):
        keys, values, tokens = x, x, torch.zeros(1, dtype=torch.int64)
        goes_on, count = True, 1
        while goes_on:
            q, k, v = self.qkv(self.embedding(tokens[-1:])).chunk(3, 1)
            keys, values = torch.cat([keys, k]), torch.cat([values, v])
            h = torch.softmax(q @ keys.t(), -1) @ values
            token = self.head(h + self.mlp(h)).argmax(-1)
            tokens = torch.cat([tokens, token])
            count += 1
            goes_on = bool(token[0] % 40 != 1) and count < 100
        return tokens


class Lstm(nn.Module):
    """A cell that is written out, over the rows of an input of any length."""

    def __init__(self, width: int):
        super().__init__()
        self.gates = nn.Linear(2 * width, 4 * width)

    def forward(self, x):
        h, c = torch.zeros_like(x[:1]), torch.zeros_like(x[:1])
        outputs: list[torch.Tensor] = []
        for t in range(x.size(0)):
            i, f, g, o = self.gates(torch.cat([x[t].unsqueeze(0), h], 1)).chunk(4, 1)
            c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
            outputs.append(h)
        return torch.cat(outputs)


class FixedPoint(nn.Module):
    """Repeats a layer until its result stands still."""

    def __init__(self, width: int):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        z, change = torch.zeros_like(x), x.abs().max()
        while bool(change > 0.01):
            step = 0.1 * (torch.tanh(self.layer(z) + x) - z)
            z, change = z + step, step.abs().max()
        return z


NETWORKS = {"GRU decoder": GruDecoder, "Cached decoder": CachedDecoder, "LSTM": Lstm, "Fixed point": FixedPoint}


def exported(name: str, width: int) -> onnx.ModelProto:
    """Its input `x` has any number of rows of `width`."""
    torch.manual_seed(0)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        network = script(NETWORKS[name](width).eval())
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows"}, "y": {0: "length"}}}
        torch.onnx.export(network, (torch.randn(5, width),), file, dynamo=False, opset_version=17, **names)
    return onnx.load_from_string(file.getvalue())


def samples(count: int, rows: int, width: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    return np.float32(generator.standard_normal((count, rows, width)) * generator.uniform(0.2, 1, (count, 1, 1)))
