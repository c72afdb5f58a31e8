"""Random graphs of the operators that pictures meet."""

import numpy as np
import onnx

from helpers import ort_session
from onnx_helpers import one_node


class RandomGraph:
    """Grows a graph a node at a time. ONNX Runtime gives each new tensor's value, and so its shape."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.inputs = {"x": self.floats(1, self.choose([1, 3, 8, 16, 24, 64]), *self.rng.integers(2, 15, 2))}
        self.values = dict(self.inputs)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_conv] * 5
        for _ in range(self.rng.integers(3, 20)):
            usable = [name for name, x in self.values.items() if x.dtype == np.float32 and 0 < x.size < 20_000]
            name = usable[-1] if self.rng.random() < 0.7 else self.choose(usable)
            if self.values[name].ndim > 0:
                self.choose(steps)(name, self.values[name])
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [name for name in list(self.values)[1:] if name not in read or self.rng.random() < 0.05]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def floats(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def axis_of(self, x):
        return int(self.rng.integers(x.ndim))

    def node(self, op, *operands, **attributes):
        """An operand is a tensor's name, an array or None."""
        arrays = [self.values[x] if isinstance(x, str) else x for x in operands]
        model, inputs = one_node(op, *arrays, **attributes)
        result = f"t{len(self.nodes)}"
        self.values[result] = ort_session(model).run(None, inputs)[0]
        names = [x if isinstance(x, str) else "" if x is None else f"{result}_{i}" for i, x in enumerate(operands)]
        self.constants |= {name: x for name, x in zip(names, arrays, strict=True) if name and name not in self.values}
        outputs = [result] + [f"{result}_spare"] * (attributes.pop("outputs", 1) - 1)
        self.nodes.append(onnx.helper.make_node(op, names, outputs, **attributes))
        return result

    def partner(self, fits):
        return self.choose([name for name, x in self.values.items() if x.dtype == np.float32 and fits(x.shape)])

    def add_activation(self, name, _):
        self.node(
            self.choose(["Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Gelu", "Abs", "Softplus"]), name
        )

    def add_clip(self, name, _):
        self.node("Clip", name, np.float32(-0.5), np.float32(2))

    def add_arithmetic(self, name, x):
        other = self.partner(
            lambda shape: len(shape) == x.ndim and all(a in (1, b) for a, b in zip(shape, x.shape, strict=True))
        )
        self.node(self.choose(["Add", "Add", "Sub", "Max"]), *self.rng.permutation([name, other]).tolist())

    def add_gate(self, name, x):
        self.node("Mul", name, self.node("Sigmoid", self.partner(lambda shape: shape == x.shape)))

    def add_constant_arithmetic(self, name, x):
        shape = [size if self.rng.random() < 0.4 else 1 for size in x.shape][self.axis_of(x) :]
        self.node(self.choose(["Add", "Mul", "Sub", "PRelu"]), name, self.floats(*shape))

    def add_where(self, name, x):
        self.node("Where", self.node("Less", name, np.float32(0)), self.node("Sin", name), self.node("Neg", name))

    def add_conv(self, name, x):
        if x.ndim not in (3, 4) or x.shape[1] > 128:
            return
        rank, channels = x.ndim - 2, x.shape[1]
        groups = self.choose([1, 1, 1, channels, 2 - channels % 2])
        filters = groups * self.choose([1, 1, 2] if groups == channels > 1 else [1, 5, 8, 16, 32])
        size, dilation = self.choose([(1, 1), (1, 1), (3, 1), (3, 1), (3, 2), (2, 1), (5, 1)])
        reach = (size - 1) * dilation
        weights = self.floats(filters, channels // groups, *[size] * rank)
        bias = self.choose([self.floats(filters), None])
        settings = {"strides": [self.choose([1, 1, 2])] * rank, "dilations": [dilation] * rank, "group": groups}
        pads = [reach // 2] * rank + [reach - reach // 2] * rank
        self.node("Conv", name, weights / np.float32(weights[0].size ** 0.5), bias, pads=pads, **settings)

    def add_conv_transpose(self, name, x):
        if x.ndim == 4:
            size = self.choose([2, 3, 4])
            self.node("ConvTranspose", name, self.floats(x.shape[1], 4, size, size) / x.shape[1], strides=[2, 2])

    def add_batch_norm(self, name, x):
        if x.ndim > 1:
            scale, bias, mean, deviation = self.floats(4, x.shape[1])
            self.node("BatchNormalization", name, scale, bias, mean, deviation**2 + 1)

    def add_pool(self, name, x):
        if x.ndim == 4:
            self.node(
                self.choose(["MaxPool", "AveragePool"]),
                name,
                kernel_shape=[3, 3],
                pads=[1] * 4,
                strides=[self.choose([1, 2])] * 2,
            )

    def add_resize(self, name, x):
        if x.ndim == 4:
            scales = np.float32([1, 1, 2, self.choose([2, 1.5])])
            self.node("Resize", name, None, scales, mode=self.choose(["nearest", "linear"]))

    def add_matmul(self, name, x):
        self.node(
            "MatMul", name, self.floats(x.shape[-1], self.choose([1, 7, 16, 40])) / np.float32(x.shape[-1] ** 0.5)
        )

    def add_attention(self, name, x):
        if x.ndim > 1 and x.shape[-2] < 50:
            keys = self.node("Transpose", self.node("Tanh", name), perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
            scores = self.node("Div", self.node("MatMul", name, keys), np.float32(x.shape[-1]))
            self.node("MatMul", self.node("Softmax", scores), name)

    def add_softmax(self, name, x):
        self.node(self.choose(["Softmax", "LogSoftmax"]), name, axis=self.axis_of(x))

    def add_layer_norm(self, name, x):
        # A mean that dwarfs the deviation magnifies the input's rounding, until ONNX Runtime itself is 1e-4 out.
        if np.any(np.abs(x.mean(-1)) > 100 * np.sqrt(x.var(-1) + 0.1)):
            name = self.node("Tanh", name)
        self.node("LayerNormalization", name, *self.floats(2, x.shape[-1]), epsilon=0.1)

    def add_reduce(self, name, x):
        axes = np.unique([self.axis_of(x), self.axis_of(x)])
        self.node(self.choose(["ReduceMean", "ReduceMax", "ReduceL2"]), name, axes, keepdims=self.choose([1, 1, 0]))

    def add_transpose(self, name, x):
        self.node("Transpose", name, perm=self.rng.permutation(x.ndim).tolist())

    def add_reshape(self, name, x):
        shape = list(x.shape[: self.axis_of(x)])
        rest = x.size // int(np.prod(shape))
        self.node("Reshape", name, np.int64([*shape, self.choose([d for d in range(1, 17) if rest % d == 0]), -1]))

    def add_slice(self, name, x):
        axis = self.axis_of(x)
        step = self.choose([1, 1, 2, -1])
        self.node("Slice", name, *np.int64([[self.rng.integers(x.shape[axis])], [step * 10**6], [axis], [step]]))

    def add_concat(self, name, x):
        axis = self.choose([min(1, x.ndim - 1), self.axis_of(x)])
        others = [
            self.partner(
                lambda shape: len(shape) == x.ndim and np.array_equal(np.delete(shape, axis), np.delete(x.shape, axis))
            )
            for _ in range(self.choose([1, 2]))
        ]
        self.node("Concat", name, *others, axis=axis)

    def add_pad(self, name, x):
        pads = self.rng.integers(0, 2, 2 * x.ndim) * np.tile(np.arange(x.ndim) >= self.axis_of(x), 2)
        self.node(
            "Pad", name, pads, np.float32(self.choose([0, 1.5])), mode=self.choose(["constant", "constant", "edge"])
        )

    def add_gather(self, name, x):
        axis = self.axis_of(x)
        self.node(
            "Gather",
            name,
            np.asarray(self.rng.integers(-x.shape[axis], x.shape[axis], self.choose([(), (5,)]))),
            axis=axis,
        )

    def add_tile(self, name, x):
        self.node("Tile", name, np.int64(np.arange(x.ndim) == self.axis_of(x)) + 1)

    def add_running_sum(self, name, x):
        self.node("CumSum", self.node("Tanh", name), np.int64(self.axis_of(x)), reverse=self.choose([0, 1]))

    def add_top_k(self, name, x):
        axis = self.axis_of(x)
        self.node("TopK", name, np.int64([min(3, x.shape[axis])]), axis=axis, outputs=2)
