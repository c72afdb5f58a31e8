"""Times single layers on the CPU, in FP32 at batch 1, beside ONNX Runtime and OpenVINO, by the method of bench/cpu.py.

They are those for which a general kernel is many times too slow. A convolution's time includes changing the layout of
its input and its result, which in a network happens once.
"""

import argparse
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from cpu import Inputs, compare


@dataclass
class Layer:
    nodes: str  # From x to y, in ONNX's text form.
    shape: tuple[int, ...]  # Of one sample.
    constants: dict[str, Any] = field(default_factory=dict)  # A tuple is the shape of random weights.
    result: str = "float"


def conv(channels: int, filters: int, side: int, group: int = 1, dilation: int = 1, size: int = 3) -> Layer:
    pads = [dilation * (size // 2)] * 4
    node = f"y = Conv<group = {group}, dilations = {[dilation] * 2}, pads = {pads}>(x, w, b)"
    return Layer(node, (channels, side, side), {"w": (filters, channels // group, size, size), "b": (filters,)})


def recurrent(kind: str, steps: int, hidden: int, direction: str = "forward") -> Layer:
    directions, width = 2 if direction == "bidirectional" else 1, {"LSTM": 4, "GRU": 3}[kind] * hidden
    settings = f'hidden_size = {hidden}, direction = "{direction}"' + ", linear_before_reset = 1" * (kind == "GRU")
    nodes = f"""t = Transpose<perm = [1, 0, 2]>(x)
                h = {kind}<{settings}>(t, w, r, b)
                y = Transpose<perm = [2, 0, 1, 3]>(h)"""
    matrix = (directions, width, hidden)
    return Layer(nodes, (steps, hidden), {"w": matrix, "r": matrix, "b": (directions, 2 * width)})


def norm(node: str, shape: tuple[int, ...], channels: int) -> Layer:
    return Layer(f"y = {node}(x, scale, bias)", shape, {"scale": (channels,), "bias": (channels,)})


LAYERS = {
    "DFT of 4,096 points": Layer("y = DFT<axis = 1>(x)", (4096, 1)),
    "DFT of 4,096 complex points, 64 times": Layer("y = DFT<axis = 2>(x)", (64, 4096, 2)),
    "STFT of 10 s in frames of 512": Layer(
        "y = STFT(x, step, window)", (160000, 1), {"step": np.int64(160), "window": (512,)}
    ),
    "LSTM of 128, 600 steps": recurrent("LSTM", 600, 128),
    "Bidirectional LSTM of 256, 100 steps": recurrent("LSTM", 100, 256, "bidirectional"),
    "GRU of 64, 200 steps": recurrent("GRU", 200, 64),
    "ArgMax of 128 rows of 32,000": Layer("y = ArgMax<axis = 2>(x)", (128, 32000), result="int64"),
    "ArgMax of 21 channels": Layer("y = ArgMax<axis = 1>(x)", (21, 256, 256), result="int64"),
    "Depthwise with a multiplier of 2": conv(64, 128, 56, group=64),
    "Groups of 4": conv(128, 128, 56, group=32),
    "Groups of 8": conv(256, 256, 28, group=32),
    "Dilation of 2": conv(256, 256, 32, dilation=2),
    "Dilation of 24": conv(512, 256, 64, dilation=24),
    "InstanceNorm of 32 x 256 x 256": norm("InstanceNormalization", (32, 256, 256), 32),
    "InstanceNorm of 128 x 24,000": norm("InstanceNormalization", (128, 24000), 128),
    "LayerNorm of 512 x 768": norm("LayerNormalization", (512, 768), 768),
    "Sin": Layer("y = Sin(x)", (64, 4096)),
    "Cos": Layer("y = Cos(x)", (64, 4096)),
    "Pow": Layer("a = Abs(x) y = Pow(a, exponent)", (64, 4096), {"exponent": np.float32(0.3)}),
}


def case(name: str) -> tuple[str, onnx.ModelProto, Inputs]:
    layer, generator = LAYERS[name], np.random.default_rng(0)
    shape = [1, *layer.shape]
    header = f'<ir_version: 8, opset_import: ["": 17]> layer (float{shape} x) => ({layer.result}[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {layer.nodes} }}")
    for constant, value in layer.constants.items():
        values = generator.normal(0, 0.05, value).astype(np.float32) if isinstance(value, tuple) else np.array(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, constant))
    return name, onnx.shape_inference.infer_shapes(model), {"x": generator.standard_normal(shape, np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="time only the layers whose names contain such a text")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    names = [name for name in LAYERS if any(text.lower() in name.lower() for text in arguments.only)]
    compare(map(case, names), arguments.threads, arguments.turns)


if __name__ == "__main__":
    main()
