"""Weights drawn from a seed for a graph that has no trained ones, so that only the graph need be kept or moved."""

import numpy as np
import onnx
from onnx import numpy_helper


def weighted_layers(graph):
    """Each convolution or product with its constant weights."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in constants:
            yield node, constants[node.input[1]]


def draw_weights(model, input_deviation):
    """He's rule, damped before residual sums, so that a picture's signal neither fades nor saturates the scores."""
    summed = {name for node in model.graph.node if node.op_type == "Add" for name in node.input}
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    for seed, (node, tensor) in enumerate(weighted_layers(model.graph)):
        shape = tuple(tensor.dims)
        terms = np.prod(shape[1:]) if node.op_type == "Conv" else max(shape)
        gain = 1 / input_deviation if seed == 0 else 1 if makers[node.input[0]] in ("Add", "Conv") else 2**0.5
        gain *= 0.6 if node.output[0] in summed else 1
        weights = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(gain / terms**0.5)
        tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return model


def drop_weights(file):
    model = onnx.load(file)
    for _, tensor in weighted_layers(model.graph):
        tensor.ClearField("raw_data")
    return model
