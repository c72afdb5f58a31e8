"""Random graphs whose first axis may or may not be a batch. With no option, each gives ONNX's answer or is refused."""

import numpy as np
import onnx
import onnx.parser
import pytest

import anybatch
from helpers import ort_session

END = 2**62


class RowGraph:
    """A chain of steps over a tensor [rows, a, b], of which one may mix the rows. No step depends on their number."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.fixed = self.choose([None, None, None, 2, 3, 4, 6])
        self.rows = self.fixed or self.choose([2, 3, 5, 8, 12])
        self.a, self.b = self.first_sizes = self.choose([2, 3, 4, 7]), self.choose([2, 3, 4, 6])
        self.lines, self.weights, self.steps = [], {}, []
        self.mixes = self.rng.random() < 0.4
        steps = [self.choose(self.named("keep_")) for _ in range(self.rng.integers(1, 6))]
        if self.mixes:
            steps.insert(self.rng.integers(len(steps) + 1), self.choose(self.named("mix_")))
        x = "x"
        for step in steps:
            self.steps.append(step)
            x = getattr(self, step)(x)
        self.lines.append(f"y = Transpose <perm = {self.choose([[0, 1, 2]] * 4 + [[1, 0, 2], [2, 1, 0]])}> ({x})")

    def model(self):
        shape = f"{self.fixed or '?'}, {self.first_sizes[0]}, {self.first_sizes[1]}"
        text = f'<ir_version: 9, opset_import: ["": 18]> g (float[{shape}] x) => (float[?, ?, ?] y)'
        model = onnx.parser.parse_model(f"{text} {{ {' '.join(self.lines)} }}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in self.weights.items())
        return onnx.shape_inference.infer_shapes(model) if self.fixed else model

    def named(self, prefix):
        return [name for name in dir(self) if name.startswith(prefix)]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        return name

    def op(self, kind, *operands, outputs=1, **attributes):
        names = [f"t{len(self.lines)}_{i}" for i in range(outputs)]
        settings = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        settings = f"<{settings}>" if settings else ""
        self.lines.append(f"{', '.join(names)} = {kind} {settings} ({', '.join(map(self.name_of, operands))})")
        return names[0] if outputs == 1 else names

    def count(self, x):
        return self.op("Shape", x, end=1)

    def reshape(self, x, like, *sizes):
        return self.op("Reshape", x, self.op("Concat", self.count(like), list(sizes), axis=0))

    def positions(self, x):
        return self.op("Range", 0, self.op("Squeeze", self.count(x)), 1)

    def column(self, x):
        return self.op("Reshape", self.op("Cast", x, to=1), [-1, 1, 1])

    def attend(self, x, perm):
        return self.op("MatMul", self.op("Softmax", self.op("MatMul", x, self.op("Transpose", x, perm=perm))), x)

    def lstm(self, steps):
        weights = self.floats(2, 1, 4 * self.b, self.b)
        return self.op("Squeeze", self.op("LSTM", steps, *weights, hidden_size=self.b), [1])

    def keep_activation(self, x):
        return self.op(self.choose(["Tanh", "Sigmoid", "LeakyRelu", "Erf", "Softplus", "Sin"]), x)

    def keep_bias(self, x):
        return self.op(self.choose(["Add", "Mul", "Sub"]), x, self.floats(self.choose([1, self.a]), self.b))

    def keep_linear(self, x):
        weights = self.floats(self.b, self.choose([2, 4, 6]))
        self.b = weights.shape[1]
        return self.op("MatMul", x, weights / 2)

    def keep_softmax(self, x):
        return self.op(self.choose(["Softmax", "LogSoftmax"]), x, axis=self.choose([1, 2]))

    def keep_norm(self, x):
        return self.op("LayerNormalization", x, *self.floats(2, self.b), epsilon=0.1)

    def keep_centre(self, x):
        return self.op("Sub", x, self.op(self.choose(["ReduceMean", "ReduceL2"]), x, self.choose([[1], [1, 2]])))

    def keep_attention(self, x):
        return self.attend(x, [0, 2, 1])

    def keep_folded_heads(self, x):
        heads = self.op("Reshape", x, [-1, self.b, 1])
        return self.reshape(self.attend(heads, [0, 2, 1]), x, self.a, self.b)

    def keep_folded_inside(self, x):
        flat = self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2]), [-1, self.b])
        back = self.op("Reshape", self.op("Gemm", flat, self.floats(self.b, self.b) / 2), [self.a, -1, self.b])
        return self.op("Transpose", back, perm=[1, 0, 2])

    def keep_shuffle(self, x):
        self.a, self.b = self.b, self.a
        return self.op("Transpose", self.op("Reshape", x, [0, self.b, self.a]), perm=[0, 2, 1])

    def keep_conv(self, x):
        return self.op("Conv", x, self.floats(self.a, self.a, 3) / 3, pads=[1, 1])

    def keep_pool(self, x):
        return self.op(self.choose(["MaxPool", "AveragePool"]), x, kernel_shape=[3], pads=[1, 1])

    def keep_resize(self, x):
        self.b = self.choose([3, 5])
        sizes = self.op("Concat", self.count(x), [self.a, self.b], axis=0)
        return self.op("Resize", x, '""', '""', sizes, mode='"linear"')

    def keep_class_token(self, x):
        token = self.op("Expand", self.floats(1, 1, self.b), self.op("Concat", self.count(x), [1, 1], axis=0))
        self.a += 1
        return self.op("Concat", token, x, axis=1)

    def keep_pad_and_slice(self, x):
        padded = self.op("Pad", x, [0, 1, 0, 0, 1, 0], mode=self.choose(['"constant"', '"edge"']))
        return self.op("Slice", padded, [-2], [0], [1], [-1])

    def keep_running_sum(self, x):
        return self.op("CumSum", x, self.choose([1, 2]))

    def keep_sort(self, x):
        _, order = self.op("TopK", x, [self.a], axis=1, outputs=2)
        return self.op("GatherElements", self.op("Neg", x), order, axis=1)

    def keep_flat_gather(self, x):
        offsets = self.op("Unsqueeze", self.op("Mul", self.positions(x), self.a), [1])
        return self.op("Gather", self.op("Reshape", x, [-1, self.b]), self.op("Add", offsets, np.arange(self.a)[::-1]))

    def keep_scatter(self, x):
        first = self.op("Slice", x, [0], [1], [2])
        places = self.op("Expand", [self.b - 1], self.op("Shape", first))
        return self.op("ScatterElements", x, places, first, axis=2, reduction='"add"')

    def keep_grid_sample(self, x):
        grid = self.op("Tanh", self.op("MatMul", self.op("Unsqueeze", x, [3]), self.floats(1, 2)))
        return self.op("Squeeze", self.op("GridSample", self.op("Unsqueeze", x, [1]), grid), [1])

    def keep_lstm(self, x):
        return self.op("Transpose", self.lstm(self.op("Transpose", x, perm=[1, 0, 2])), perm=[1, 0, 2])

    def keep_einsum(self, x):
        return self.op("Einsum", x, self.floats(self.a, self.a) / 2, equation='"nab,ac->ncb"')

    def keep_twins(self, x):
        both = self.op("Tanh", self.op("Concat", x, self.op("Sigmoid", x), axis=0))
        return self.op("Sub", *self.op("Split", both, num_outputs=2, outputs=2))

    def keep_map_loop(self, x):
        n = len(self.lines)
        body = f"""b (int64 i{n}, bool go{n}) => (bool on{n}, float[{self.a}, {self.b}] out{n}) {{
            on{n} = Identity(go{n}) row{n} = Gather({x}, i{n}) out{n} = Softmax <axis = 0> (row{n}) }}"""
        return self.op("Loop", self.op("Squeeze", self.count(x)), np.bool_(True), body=body)

    def keep_host_step(self, x):
        square = self.op("MatMul", x, self.op("Transpose", x, perm=[0, 2, 1]))
        corner = self.op("Slice", self.op("Tanh", square), [0, 0], [2, 2], [1, 2])
        return self.op("Add", x, self.column(self.op("Det", corner)))

    def mix_statistic(self, x):
        kind = self.choose(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"])
        return self.op("Sub", x, self.op(kind, x, self.choose([[0], [0, 1, 2]])))

    def mix_softmax(self, x):
        return self.op("Softmax", x, axis=0)

    def mix_attention(self, x):
        return self.reshape(self.attend(self.op("Flatten", x), [1, 0]), x, self.a, self.b)

    def mix_running_sum(self, x):
        return self.op("CumSum", x, 0, reverse=self.choose([0, 1]))

    def mix_reverse(self, x):
        return self.op("Slice", x, [-1], [-END], [0], [-1])

    def mix_roll(self, x):
        by = self.choose([1, 2, 9])
        return self.op("Concat", self.op("Slice", x, [by], [END]), self.op("Slice", x, [0], [by]), axis=0)

    def mix_first_rows(self, x):
        return self.op("Slice", x, [0], [self.choose([1, 4, 10])])

    def mix_delay(self, x):
        by = self.choose([1, 3, 9])
        return self.op("Add", x, self.op("Slice", self.op("Pad", x, [by, 0, 0, 0, 0, 0]), [0], [-by]))

    def mix_conv(self, x):
        along = self.op("Conv", self.op("Transpose", x, perm=[2, 1, 0]), self.floats(self.a, self.a, 3), pads=[1, 1])
        return self.op("Transpose", along, perm=[2, 1, 0])

    def mix_lstm(self, x):
        return self.lstm(x)

    def mix_position(self, x):
        return self.op("Add", x, self.column(self.positions(x)))

    def mix_position_table(self, x):
        return self.op("Add", x, self.op("Slice", self.floats(16, 1, self.b), [0], self.count(x)))

    def mix_count(self, x):
        return self.op("Div", x, self.column(self.count(x)))

    def mix_count_from_ten_on(self, x):
        return self.op("Div", x, self.column(self.op("Max", self.count(x), [10])))

    def mix_sort(self, x):
        return self.op("TopK", x, self.count(x), axis=0, outputs=2)[0]

    def mix_reshape(self, x):
        return self.op("Transpose", self.op("Reshape", x, [self.a, -1, self.b]), perm=[1, 0, 2])

    def mix_rarely(self, x):
        return self.op("Where", self.op("Greater", self.op("ReduceMax", x), 2.0), self.op("Neg", x), x)

    def mix_branch(self, x):
        n, shape = len(self.lines), f"float[?, {self.a}, {self.b}]"
        return self.op(
            "If",
            self.op("Greater", self.op("ReduceMean", x, keepdims=0), 0.1),
            then_branch=f"p () => ({shape} yes{n}) {{ yes{n} = Neg({x}) }}",
            else_branch=f"q () => ({shape} no{n}) {{ no{n} = Tanh({x}) }}",
        )

    def mix_pick(self, x):
        best = self.op("ArgMax", self.op("Flatten", x), axis=1, keepdims=0)
        return self.op("Gather", x, self.op("Mod", best, self.count(x)))


def runs_as_a_batch(graph):
    """Fails unless the graph gives ONNX Runtime's answer or a refusal that names the option."""
    model, x = graph.model(), 2 * graph.floats(graph.rows, *graph.first_sizes)
    (expected,) = ort_session(model).run(None, {"x": x})
    try:
        engine = anybatch.build(model, device="cpu")
        got = engine.run(x)["y"]
    except anybatch.Error as refusal:
        if "batch_axis" not in str(refusal):
            raise
        return False
    np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max() + 1e-5, strict=True)
    return engine.inputs[0].batch_axis == 0


@pytest.mark.parametrize("block", [0, *(pytest.param(i, marks=pytest.mark.full) for i in range(1, 20))])
def test_random_graphs_give_onnx_runtimes_answer_or_a_refusal(block):
    batched = []
    for seed in range(block * 200, block * 200 + 200):
        graph = RowGraph(seed)
        try:
            is_batch = runs_as_a_batch(graph)
        except (AssertionError, anybatch.Error) as failure:
            pytest.fail(f"seed {seed}, {graph.steps}: {failure}")
        if not graph.mixes:
            batched.append(is_batch)
    assert np.mean(batched) >= 0.95
