"""Random models of sequences, written with the arithmetic on shapes that exporters use."""

import numpy as np
import onnx
from onnx import TensorProto, helper

VOCABULARY = 50
LONGEST = 1200


class RandomEncoder:
    """Takes `ids` and `mask` [batch, length], and gives `tokens` [batch, length, width] and `pooled` [batch, width].

    Nothing under a mask of 0 reaches `pooled`, or a token whose mask is 1.
    """

    def __init__(self, seed, layers=None):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.heads = self.choose([1, 2, 4])
        self.width = self.heads * self.choose([3, 8, 20])
        self.length = self.node("Gather", self.node("Shape", "ids"), np.int64(1))
        self.positions = self.node("Range", np.int64(0), self.length, np.int64(1))
        self.mask = self.node("Unsqueeze", self.node("Cast", "mask", to=TensorProto.FLOAT), np.int64([2]))

        x = self.node("Add", self.node("Gather", self.floats(VOCABULARY, self.width), "ids"), self.position_table())
        kinds = [name for name in dir(self) if name.startswith("add_")]
        for kind in layers or [self.choose(kinds) for _ in range(self.rng.integers(1, 5))]:
            x = self.node("Add", x, getattr(self, kind)(x))
            x = self.node("LayerNormalization", x, *self.floats(2, self.width), epsilon=0.1)
        self.nodes.append(helper.make_node("Identity", [x], ["tokens"]))
        self.nodes.append(helper.make_node("Squeeze", [self.mean(x), self.name_of(np.int64([1]))], ["pooled"]))

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]) for name in ("ids", "mask")
        ]
        outputs = [
            helper.make_tensor_value_info("tokens", TensorProto.FLOAT, ["batch", "length", self.width]),
            helper.make_tensor_value_info("pooled", TensorProto.FLOAT, ["batch", self.width]),
        ]
        weights = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in self.constants.items()]
        graph = helper.make_graph(self.nodes, "encoder", inputs, outputs, weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def texts(self, lengths):
        ids = [self.rng.integers(VOCABULARY, size=length) for length in lengths]
        return {"ids": ids, "mask": [np.ones_like(text) for text in ids]}

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"c{len(self.constants)}"
        self.constants[name] = operand
        return name

    def node(self, op, *operands, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, [self.name_of(x) for x in operands], names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def shape(self, *sizes):
        parts = [self.node("Unsqueeze", n, np.int64([0])) if isinstance(n, str) else np.int64([n]) for n in sizes]
        return self.node("Concat", *parts, axis=0)

    def linear(self, x, inputs, outputs):
        product = self.node("MatMul", x, self.floats(inputs, outputs) / np.float32(inputs**0.5))
        return self.node("Add", product, self.floats(outputs))

    def mean(self, x):
        total = self.node("ReduceSum", self.node("Mul", x, self.mask), np.int64([1]))
        return self.node("Div", total, self.node("ReduceSum", self.mask, np.int64([1])))

    def position_table(self):
        table = self.floats(LONGEST, self.width)
        if self.choose([True, False]):
            return self.node("Gather", table, self.positions)
        return self.node("Slice", table, np.int64([0]), self.shape(self.length), np.int64([0]))

    def causal_bias(self):
        if self.choose([True, False]):
            lowest = onnx.numpy_helper.from_array(np.float32([-np.inf]))
            square = self.node("ConstantOfShape", self.shape(self.length, self.length), value=lowest)
            return self.node("Trilu", square, np.int64(1))
        is_later = self.node("Less", self.node("Unsqueeze", self.positions, np.int64([1])), self.positions)
        return self.node("Where", is_later, np.float32(-np.inf), np.float32(0))

    def add_attention(self, x):
        def heads(*order):
            shape = self.shape(0, self.length, self.heads, self.choose([-1, self.width // self.heads]))
            return self.node(
                "Transpose", self.node("Reshape", self.linear(x, self.width, self.width), shape), perm=order
            )

        scores = self.node("Div", self.node("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), np.float32(self.width))
        hidden = self.node("Reshape", self.node("Sub", np.float32(1), self.mask), np.int64([0, 1, 1, -1]))
        if self.choose([True, False]):
            hidden = self.node("Expand", hidden, self.shape(1, 1, self.length, self.length))
        scores = self.node("Add", scores, self.node("Mul", hidden, np.float32(-3e38)))
        if self.choose([True, False]):
            scores = self.node("Add", scores, self.causal_bias())
        mixed = self.node("MatMul", self.node("Softmax", scores), heads(0, 2, 1, 3))
        return self.node("Reshape", self.node("Transpose", mixed, perm=[0, 2, 1, 3]), self.shape(0, self.length, -1))

    def add_feed_forward(self, x):
        wide = self.choose([5, 64, 300])
        activated = self.node(self.choose(["Gelu", "Relu", "Tanh"]), self.linear(x, self.width, wide))
        return self.linear(activated, wide, self.width)

    def add_convolution(self, x):
        taps, groups = self.choose([1, 3, 4]), self.choose([1, self.width])
        weights = self.floats(self.width, self.width // groups, taps) / np.float32(self.width // groups)
        channels = self.node("Transpose", self.node("Mul", x, self.mask), perm=[0, 2, 1])
        before = self.choose([taps // 2, taps - 1])
        convolved = self.node("Conv", channels, weights, group=groups, pads=[before, taps - 1 - before])
        return self.node("Transpose", convolved, perm=[0, 2, 1])

    def add_context(self, x):
        return self.node("Mul", x, self.node("Sigmoid", self.linear(self.mean(x), self.width, self.width)))

    def add_running_sum(self, x):
        count = self.node("Cast", self.node("Add", self.positions, np.int64(1)), to=TensorProto.FLOAT)
        return self.node("Div", self.node("CumSum", x, np.int64(1)), self.node("Unsqueeze", count, np.int64([1])))

    def add_rotation(self, x):
        first, rest = self.node("Split", x, np.int64([1, self.width - 1]), axis=2, outputs=2)
        angles = self.node("Unsqueeze", self.node("Cast", self.positions, to=TensorProto.FLOAT), np.int64([1]))
        return self.node("Mul", self.node("Concat", rest, first, axis=2), self.node("Cos", angles))

    def quantized(self, x):
        """As ONNX Runtime's dynamic quantizer writes a linear layer."""
        codes, scale, zero = self.node("DynamicQuantizeLinear", self.node("Mul", x, self.mask), outputs=3)
        weights = self.rng.integers(-64, 65, (self.width, self.width)).astype(np.int8)
        sums = self.node("Cast", self.node("MatMulInteger", codes, weights, zero, np.int8(0)), to=TensorProto.FLOAT)
        return self.node("Mul", sums, self.node("Mul", scale, np.float32(0.002)))
