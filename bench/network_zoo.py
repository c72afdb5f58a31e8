"""The networks of bench/networks.py, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn import functional


@dataclass
class Network:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of one sample. A sample of one axis is a text, unless it is a sound.
    large_batch: int
    is_sound: bool = False
    needs_dynamo: bool = False  # The older exporter, which is faster, fails on it.

    def inputs(self, batch: int) -> torch.Tensor:
        is_text = len(self.shape) == 1 and not self.is_sound
        return torch.randint(1000, (batch, *self.shape)) if is_text else torch.randn(batch, *self.shape)

    def model(self) -> nn.Module:
        """Its batch norms are fitted to the inputs, so that no layer gives zeros or infinities."""
        torch.manual_seed(0)
        model = self.make().eval()
        if norms := [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]:
            for norm in norms:
                nn.init.constant_(norm.weight, 0.5)  # Some begin with 0, which would hide their branch.
                nn.init.constant_(
                    norm.bias, 0.5
                )  # If a ReLU cuts half its inputs, rounding errors grow with each layer.
                norm.train().momentum = 1
            with torch.no_grad():
                model(self.inputs(2))
            for norm in norms:
                norm.running_var += norm.running_mean**2 / 100  # After a global pool, two samples hardly differ.
        return model.eval()


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return next(iter(self.model(x).values()))


class DenseHead(nn.Module):
    """A one-stage detector of torchvision, up to its table of boxes and scores."""

    def __init__(self, name: str) -> None:
        super().__init__()
        detector = torchvision.models.get_model(name, weights_backbone=None)
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(list(self.head(list(self.backbone(x).values())).values()), 2)


def vision(name: str) -> Callable[[], nn.Module]:
    return partial(torchvision.models.get_model, name)


def segmenter(name: str) -> Callable[[], nn.Module]:
    return lambda: FirstOutput(torchvision.models.get_model(name, weights_backbone=None))


def from_timm(name: str, **options: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name, **options)

    return make


def from_transformers(kind: str, head: str = "Model", part: str = "", **sizes: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import transformers

        config = getattr(transformers, f"{kind}Config")(use_cache=False, **sizes)
        return FirstOutput(getattr(transformers, kind + head)(config).get_submodule(part))

    return make


def normed(channels: int, filters: int, size: int = 3, stride: int = 1, padding: str = "zeros") -> nn.Module:
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, padding_mode=padding)
    return nn.Sequential(conv, nn.InstanceNorm2d(filters, affine=True), nn.LeakyReLU())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.down = nn.ModuleList(nn.Sequential(normed(a, b), normed(b, b)) for a, b in [(3, widths[0]), *steps])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in reversed(steps))
        self.up = nn.ModuleList(nn.Sequential(normed(2 * a, a), normed(a, a)) for a, _ in reversed(steps))
        self.classes = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [x := down(functional.max_pool2d(x, 2) if i else x) for i, down in enumerate(self.down)]
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1]):  # noqa: B905
            x = up(torch.cat([grow(x), skip], 1))
        return self.classes(x).softmax(1)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def style_transfer() -> nn.Module:
    layer = partial(normed, padding="reflect")
    return nn.Sequential(
        *(layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2)),
        *(Residual(layer(128, 128), layer(128, 128)) for _ in range(5)),
        *(nn.ConvTranspose2d(128, 64, 3, 2, 1, 1), nn.ReLU(), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(layer(64, 32), nn.Conv2d(32, 3, 9, padding=4, padding_mode="reflect")),
    )


def image_decoder() -> nn.Module:
    def layer(channels: int, filters: int) -> nn.Module:
        return nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, filters, 3, padding=1))

    layers: list[nn.Module] = [nn.Conv2d(4, 512, 3, padding=1)]
    for wide, narrow in pairwise((512, 512, 256, 128)):
        layers += [Residual(layer(wide, wide), layer(wide, wide)), nn.Upsample(scale_factor=2), layer(wide, narrow)]
    return nn.Sequential(*layers, layer(128, 3))


def super_resolution() -> nn.Module:
    conv = partial(nn.Conv2d, kernel_size=3, padding=1)
    body = Residual(*(Residual(conv(64, 64), nn.ReLU(), conv(64, 64)) for _ in range(16)))
    return nn.Sequential(conv(3, 64), body, conv(64, 256), nn.PixelShuffle(2), conv(64, 3))


class TextRecogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for (a, b), pool in zip(pairwise((1, 64, 128, 256, 512)), (2, 2, (2, 1), (4, 1)), strict=True):
            self.features.extend([nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(pool)])
        self.lstm, self.letters = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.letters(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0]).transpose(0, 1)


PICTURE, CLIP = (3, 224, 224), (3, 16, 112, 112)
BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}

STUDIED = {
    "resnext50": Network(vision("resnext50_32x4d"), PICTURE, 64),
    "regnet_y_800mf": Network(vision("regnet_y_800mf"), PICTURE, 64),
    "densenet121": Network(vision("densenet121"), PICTURE, 64),
    "convnext_tiny": Network(vision("convnext_tiny"), PICTURE, 64),
    "mobilenet_v3": Network(vision("mobilenet_v3_large"), PICTURE, 128),
    "swin_t": Network(vision("swin_t"), PICTURE, 64),
    "inception_v3": Network(from_timm("inception_v3"), (3, 299, 299), 64),
    "dinov2_b": Network(from_timm("vit_base_patch14_dinov2"), (3, 518, 518), 8),
    "deeplab_v3": Network(segmenter("deeplabv3_resnet50"), (3, 512, 512), 8),
    "unet": Network(UNet, (3, 512, 512), 8),
    "retinanet": Network(partial(DenseHead, "retinanet_resnet50_fpn"), (3, 640, 640), 8),
    "image_decoder": Network(image_decoder, (4, 64, 64), 4),
    "style_transfer": Network(style_transfer, (3, 512, 512), 8),
    "r3d_18": Network(vision("r3d_18"), CLIP, 16),
    "text_recogniser": Network(TextRecogniser, (1, 32, 320), 64),
    "whisper_encoder": Network(
        from_transformers("Whisper", part="encoder", d_model=512, encoder_attention_heads=8, decoder_attention_heads=8),
        (80, 3000),
        16,
    ),
    "wav2vec2": Network(from_transformers("Wav2Vec2"), (80000,), 16, is_sound=True),
    "deberta_v3": Network(from_transformers("DebertaV2", **BASE, **RELATIVE, vocab_size=1000), (256,), 32),
    "gpt2": Network(from_transformers("GPT2"), (1024,), 8, needs_dynamo=True),
    "llama": Network(from_transformers("Llama", **BASE, num_key_value_heads=4), (1024,), 8, needs_dynamo=True),
}

# Never profiled, so that they show what the general rules do for a network that nobody has looked at.
SET_ASIDE = {
    "efficientnet_v2_s": Network(vision("efficientnet_v2_s"), (3, 384, 384), 32),
    "shufflenet_v2": Network(vision("shufflenet_v2_x1_0"), PICTURE, 128),
    "res2next50": Network(from_timm("res2next50"), PICTURE, 64),
    "mobilevit_s": Network(from_timm("mobilevit_s"), (3, 256, 256), 64),
    "poolformer_s12": Network(from_timm("poolformer_s12"), PICTURE, 64),
    "segformer_b0": Network(from_transformers("Segformer", "ForSemanticSegmentation"), (3, 512, 512), 16),
    "fcos": Network(partial(DenseHead, "fcos_resnet50_fpn"), (3, 640, 640), 8),
    "super_resolution": Network(super_resolution, (3, 256, 256), 8),
    "r2plus1d_18": Network(vision("r2plus1d_18"), CLIP, 16),
    "conformer": Network(from_transformers("Wav2Vec2Conformer"), (80000,), 16, is_sound=True),
    "t5_encoder": Network(from_transformers("T5", "EncoderModel"), (512,), 32),
}

NETWORKS = STUDIED | SET_ASIDE
