"""The models that bench/gpu.py times, and the fastest ways that PyTorch has to run them in FP16."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import nn
from torch.nn import functional

Forward = Callable[[torch.Tensor], torch.Tensor]
Model = tuple[nn.Module, Callable[[int], torch.Tensor]]


def images(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, 224, 224)


def vision_model(name: str) -> Model:
    """Its batch norms are fitted to the inputs: zeros or infinities in a network would change the GPU's power draw."""
    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    model.train()(images(8))
    return model.eval(), images


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(), add_pooling_layer=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens).last_hidden_state


MODELS: dict[str, Callable[[], Model]] = {
    **{name: partial(vision_model, name) for name in ("resnet50", "mobilenet_v2", "efficientnet_b0", "vit_b_16")},
    "bert_base": lambda: (Bert().eval(), lambda batch: torch.randint(30000, (batch, 128))),
}


def cudnn_calls(model: nn.Module) -> Forward | None:
    """A ResNet as cuDNN's fused calls: convolution, bias, residual and ReLU in one kernel, channels last."""
    if not isinstance(model, torchvision.models.ResNet):
        return None

    def folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
        return nn.utils.fuse_conv_bn_eval(conv, norm).to("cuda", torch.half, memory_format=torch.channels_last)

    def geometry(conv: nn.Conv2d) -> tuple[object, ...]:
        return conv.stride, conv.padding, conv.dilation, conv.groups

    def with_relu(conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *geometry(conv))

    stem, head, blocks = folded(model.conv1, model.bn1), copy.deepcopy(model.fc).cuda().half(), []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        last = folded(block.conv3, block.bn3)
        shortcut = folded(*block.downsample) if block.downsample else None
        if shortcut:  # Its bias joins the last convolution's, which spares a kernel.
            last.bias += shortcut.bias
            shortcut.bias = None
        blocks.append((folded(block.conv1, block.bn1), folded(block.conv2, block.bn2), last, shortcut))

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(with_relu(stem, x), 3, 2, 1)
        for first, middle, last, shortcut in blocks:
            branch, residual = with_relu(middle, with_relu(first, x)), shortcut(x) if shortcut else x
            x = torch.cudnn_convolution_add_relu(branch, last.weight, residual, 1.0, last.bias, *geometry(last))
        return head(x.mean((2, 3)))

    return forward


def compiled(model: nn.Module) -> Forward:
    torch.compiler.reset()
    half = copy.deepcopy(model).to("cuda", torch.half, memory_format=torch.channels_last)
    return torch.compile(half, dynamic=False, options={"freezing": True})


PEERS: dict[str, Callable[[nn.Module], Forward | None]] = {"cuDNN": cudnn_calls, "torch.compile": compiled}
