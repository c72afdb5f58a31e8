"""The models that bench/gpu.py times, with random weights, and the work that their products must do."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

Inputs = Callable[[int], torch.Tensor]
Model = tuple[nn.Module, Inputs]


def on_images(make: Callable[[], nn.Module], size: int = 224) -> Model:
    """Its batch norms are fitted to the inputs: zeros or infinities in a network would change the GPU's power draw."""

    def images(batch: int) -> torch.Tensor:
        return torch.randn(batch, 3, size, size)

    model = make()
    if norms := [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1
        with torch.no_grad():
            model.train()(images(4 if size <= 224 else 1))
    return model.eval(), images


def conv(channels: int, filters: int, size: int = 1, stride: int = 1) -> nn.Module:
    padded = nn.Conv2d(channels, filters, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(padded, nn.BatchNorm2d(filters), nn.SiLU())


class SplitStage(nn.Module):
    """Half of the filters go through bottlenecks and half go round them."""

    def __init__(self, channels: int, filters: int, depth: int = 1, *, residual: bool = False) -> None:
        super().__init__()
        half = filters // 2
        self.through, self.around, self.join = conv(channels, half), conv(channels, half), conv(filters, filters)
        self.bottlenecks = nn.ModuleList(nn.Sequential(conv(half, half), conv(half, half, 3)) for _ in range(depth))
        self.residual = residual

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.through(x)
        for bottleneck in self.bottlenecks:
            y = y + bottleneck(y) if self.residual else bottleneck(y)
        return self.join(torch.cat([y, self.around(x)], 1))


class Yolo(nn.Module):
    """The layers of YOLOv5s, up to the sigmoids of its 25,200 x 85 table. Each further width adds a level."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512), depths: tuple[int, ...] = (1, 2, 3, 1)) -> None:
        super().__init__()
        self.stem = conv(3, 32, 6, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(conv(before, width, 3, 2), SplitStage(width, width, depth, residual=True))
            for (before, width), depth in zip(pairwise((32, *widths)), depths, strict=True)
        )
        top, steps = widths[-1], list(pairwise(widths[1:]))
        self.before_pools, self.after_pools, self.pool = conv(top, top // 2), conv(2 * top, top), nn.MaxPool2d(5, 1, 2)
        self.narrow = nn.ModuleList(conv(wide, narrow) for narrow, wide in reversed(steps))
        self.up = nn.ModuleList(SplitStage(2 * narrow, narrow) for narrow, _ in reversed(steps))
        self.shrink = nn.ModuleList(conv(narrow, narrow, 3, 2) for narrow, _ in steps)
        self.down = nn.ModuleList(SplitStage(2 * narrow, wide) for narrow, wide in steps)
        self.heads = nn.ModuleList(nn.Conv2d(width, 255, 1) for width in widths[1:])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        features = [x := stage(x) for stage in self.stages]
        pooled = [x := self.before_pools(x), *[x := self.pool(x) for _ in range(3)]]
        x, narrowed = self.after_pools(torch.cat(pooled, 1)), []
        for narrow, up, finer in zip(self.narrow, self.up, features[-2:0:-1]):  # noqa: B905
            narrowed.append(narrow(x))
            x = up(torch.cat([nn.functional.interpolate(narrowed[-1], scale_factor=2.0), finer], 1))
        levels = [x]
        for shrink, down in zip(self.shrink, self.down):  # noqa: B905
            levels.append(down(torch.cat([shrink(levels[-1]), narrowed.pop()], 1)))
        tables = [head(levels[i]).reshape(x.shape[0], 3, 85, -1).transpose(2, 3) for i, head in enumerate(self.heads)]
        return torch.cat([table.reshape(x.shape[0], -1, 85).sigmoid() for table in tables], 1)


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(), add_pooling_layer=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens).last_hidden_state


MODELS: dict[str, Callable[[], Model]] = {
    **{
        name: partial(on_images, partial(torchvision.models.get_model, name))
        for name in ("resnet50", "mobilenet_v2", "efficientnet_b0", "vit_b_16")
    },
    "yolov5s": partial(on_images, Yolo, 640),
    "bert_base": lambda: (Bert().eval(), lambda batch: torch.randint(30000, (batch, 128))),
}


@dataclass
class Product:
    """A convolution or a linear layer, for one sample."""

    multiply_adds: int
    activations: int  # Read and written.
    weights: int


def products_of(model: nn.Module, sample: torch.Tensor) -> list[Product]:
    products = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **(kwargs or {}))
            if op.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.addmm, torch.ops.aten.mm):
                x, weights = args[:2] if result.ndim == 4 else args[-2:]
                depth = weights.numel() // result.shape[1]
                products.append(Product(result.numel() * depth, x.numel() + result.numel(), weights.numel()))
            return result

    with Watcher():
        model(sample)
    return products
