"""Writes ResNet-18 or ResNet-50 as ONNX, with its batch fixed at 1 as an exporter leaves it. It needs no PyTorch.

python examples/resnet.py 50 resnet50.onnx            # trained, from Hugging Face
python examples/resnet.py 50 resnet50.onnx --random   # seeded weights, no download
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}

# Gives the weight that has this name in timm and torchvision, and this shape.
Weights = Callable[[str, tuple[int, ...]], NDArray[np.float32]]


def trained_weights(depth: int) -> Weights:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    arrays = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    return lambda name, shape: arrays[name].reshape(shape)


def random_weights(depth: int, seed: int = 0) -> Weights:
    """Keeps activations near 1 in every layer: He's scale for filters, and a damped end of each residual branch."""
    generator = np.random.default_rng(seed)
    branch_end = ".bn2.weight" if depth == 18 else ".bn3.weight"

    def draw(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if len(shape) > 1:
            values = generator.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        elif name.endswith(("bias", "running_mean")):
            values = generator.normal(0, 0.1, shape)
        else:
            values = generator.uniform(0.7, 1.1, shape) * (0.25 if name.endswith(branch_end) else 1)
        return values.astype(np.float32)

    return draw


class _Graph:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def weight(self, name: str, *shape: int) -> str:
        self.initializers.append(onnx.numpy_helper.from_array(self.weights(name, shape), name))
        return name

    def node(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv_norm(self, conv: str, norm: str, x: str, channels: tuple[int, int], size: int, stride: int) -> str:
        before, after = channels
        filters = self.weight(f"{conv}.weight", after, before, size, size)
        x = self.node("Conv", conv, x, filters, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        parts = [self.weight(f"{norm}.{part}", after) for part in ("weight", "bias", "running_mean", "running_var")]
        return self.node("BatchNormalization", norm, x, *parts)

    def block(self, name: str, x: str, channels: int, layers: list[tuple[int, int, int]]) -> str:
        """`layers` are the branch's convolutions, each as its width, filter size and stride."""
        branch, width = x, channels
        for i, (after, size, stride) in enumerate(layers, 1):
            branch = self.conv_norm(f"{name}.conv{i}", f"{name}.bn{i}", branch, (width, after), size, stride)
            branch = self.node("Relu", f"{name}.act{i}", branch) if i < len(layers) else branch
            width = after
        if width != channels:
            stride = max(stride for _, _, stride in layers)
            x = self.conv_norm(f"{name}.downsample.0", f"{name}.downsample.1", x, (channels, width), 1, stride)
        return self.node("Relu", name, self.node("Add", f"{name}.add", branch, x))


def resnet(depth: int, *, trained: bool = False, batch: int | str = 1) -> onnx.ModelProto:
    """Takes `images` [batch, 3, 224, 224] and gives `logits` [batch, 1000]. A name for `batch` makes it symbolic."""
    graph = _Graph(trained_weights(depth) if trained else random_weights(depth))
    x = graph.node("Relu", "act1", graph.conv_norm("conv1", "bn1", "images", (3, 64), 7, 2))
    x = graph.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, count in enumerate(BLOCKS_PER_STAGE[depth]):
        for index in range(count):
            width = 64 << stage
            stride = 2 if stage > 0 and index == 0 else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            layers = basic if depth == 18 else bottleneck
            x = graph.block(f"layer{stage + 1}.{index}", x, channels, layers)
            channels = layers[-1][0]
    x = graph.node("Flatten", "features", graph.node("GlobalAveragePool", "pool", x))
    graph.node("Gemm", "logits", x, graph.weight("fc.weight", 1000, channels), graph.weight("fc.bias", 1000), transB=1)

    images = onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [batch, 3, 224, 224])
    logits = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [batch, 1000])
    body = onnx.helper.make_graph(graph.nodes, f"resnet{depth}", [images], [logits], graph.initializers)
    return onnx.helper.make_model(body, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("depth", type=int, choices=BLOCKS_PER_STAGE)
    parser.add_argument("file")
    parser.add_argument("--random", action="store_true")
    arguments = parser.parse_args()
    onnx.save(resnet(arguments.depth, trained=not arguments.random), arguments.file)
