"""Loops whose bodies run on the device, for all the samples that are still in them."""

import os
import signal
import threading

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, ort_session, parse_model, random_array, relative_error, run_command
from onnx_helpers import assert_same, rows_of

CONSTANTS = {
    "yes": np.bool_(True),
    "zero": np.int64(0),
    "one": np.int64(1),
    "first": np.int64([0]),
    "many": np.int64(60),
    "half": np.float32(0.5),
    "bar": np.float32(20),
    "w": random_array(8, 8, seed=1) / 3,
}


def model_of(text, **constants):
    model = parse_model(text, **constants)
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split()) - set(constants)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in CONSTANTS.items() if name in words
    )
    return model


def samples(*shape):
    """From quiet to loud, so that they take unlike numbers of trips."""
    return [random_array(*shape, seed=i) * np.float32(gain) for i, gain in enumerate([1, 0.2, 3, 0.5, 8, 1.1, 0.3])]


def build(model, device, **options):
    return anybatch.build(model, device=device, batch_axis="new", tune_batch=[1], **{"precision": "fp32"} | options)


def steps(engine, kernel):
    return {layer["nodes"][0]: layer["operation"] for layer in engine.report["layers"] if layer["kernel"] == kernel}


def check(model, xs, device, nested=("loop",), engine=None):
    """Each row of one batch is ONNX Runtime's, and has the bits of its sample alone. Gives ONNX Runtime's."""
    engine, session = engine or build(model, device), ort_session(model)
    names, expected = [output.name for output in model.graph.output], [session.run(None, {"x": x}) for x in xs]

    def rows(some):
        outputs = engine.run({"x": some})
        return list(zip(*(rows_of(outputs, name) for name in names), strict=True))

    for i, row in enumerate(rows(xs)):
        assert_same(row, expected[i], 1e-4, f"sample {i}")
        assert [y.tobytes() for y in row] == [y.tobytes() for y in rows(xs[i : i + 1])[0]]
    assert set(steps(engine, "nested")) == set(nested), steps(engine, "host")
    return expected


def until_full(step, outputs="", results="", signature="", start="x", rows="1"):
    """A loop that adds up its input's size until that passes a bar. `step` makes `next` from `h`."""
    return f"""g (float[{rows}, 8] x) => (float[a, b] y, float total{signature}) {{
      size = ReduceL2 <keepdims = 0> (x)
      starts = Less(size, bar)
      [loop] y, total{results} = Loop (many, starts, {start}, size) <
        body = b (int64 i, bool go, float[c, d] h, float before) =>
                 (bool more, float[e, f] next, float after{outputs}) {{
          {step}
          after = Add(before, size)
          more = Less(after, bar)
      }}>
    }}"""


LAYER = "[layer] product = MatMul(h, w) sum = Add(product, x) next = Tanh(sum)"
RECURRENT = model_of(until_full(LAYER + " seen = Neg(next)", ", float[1, 8] seen", ", all", ", float[n, 1, 8] all"))


def test_samples_leave_the_loop_at_unlike_trips(device):
    engine = build(RECURRENT, device)
    assert any("layer" in layer["nodes"] and "nested" in layer["operation"] for layer in engine.report["layers"])
    compiled = engine.report["plans_compiled"]
    trips = [len(seen) for _, _, seen in check(RECURRENT, samples(1, 8), device, engine=engine)]
    assert min(trips) == 0
    assert max(trips) > 32
    assert len(set(trips)) >= 5
    assert not steps(engine, "host")
    assert_batch_rule(engine, np.stack(samples(1, 8)), batches=(33, 1100))
    assert engine.report["plans_compiled"] == compiled


def test_one_plan_serves_a_state_that_grows(device):
    step = """across = Transpose(h) scores = MatMul(x, across) shares = Softmax(scores) mixed = MatMul(shares, h)
              product = MatMul(mixed, w) new = Tanh(product) next = Concat <axis = 0> (h, new)"""
    model = model_of(until_full(step))
    engine = build(model, device)
    assert max(len(y) for y, _ in check(model, samples(1, 8), device, engine=engine)) > 32
    assert engine.report["plans_compiled"] <= 5


def test_state_that_grows_by_what_the_data_selects(device):
    step = """product = MatMul(x, w) flat = Squeeze(product, first) turned = Mul(flat, before) waves = Sin(turned)
              kept = Greater(waves, half) new = Compress <axis = 1> (product, kept) next = Concat <axis = 1> (h, new)"""
    assert len({y.shape[1] for y, _ in check(model_of(until_full(step)), samples(1, 8), device)}) > 4


def test_trip_number_indexes_and_slices(device):
    step = """at = Mod(i, five) row = Gather(x, at) start = Unsqueeze(at, first) end = Add(start, one)
              same = Slice(x, start, end, first) some = Slice(x, first, end, first)
              mean = ReduceMean <axes = [0]> (some) sum = Sum(h, row, same, mean)
              product = MatMul(sum, w) next = Tanh(product)"""
    check(model_of(until_full(step, rows=5), five=np.int64(5)), [x / 2 for x in samples(5, 8)], device)


def test_branch_with_a_product_in_the_body(device):
    step = """top = ReduceSum <keepdims = 0> (h) high = Greater(top, half)
              chosen = If (high) <then_branch = t () => (float[1, 8] p) { p = MatMul(h, w) },
                                  else_branch = e () => (float[1, 8] s) { s = Add(h, x) }>
              next = Tanh(chosen)"""
    model = model_of(until_full(step))
    engine = build(model, device)
    check(model, samples(1, 8), device, engine=engine)
    assert not steps(engine, "host")


def test_index_out_of_range_fails_only_where_its_branch_is_taken(device):
    step = """past = Less(i, three)
              row = If (past) <then_branch = t () => (float[8] p) { p = Gather(x, i) },
                               else_branch = e () => (float[8] s) { s = Gather(x, zero) }>
              sum = Add(h, row) product = MatMul(sum, w) next = Tanh(product)"""
    xs = [x / 2 for x in samples(3, 8)]
    check(model_of(until_full(step, rows=3), three=np.int64(3)), xs, device)
    with pytest.raises(anybatch.Error, match=r"sample 1\b"):
        build(model_of(until_full(step, rows=3), three=np.int64(4)), device).run({"x": [xs[4], xs[1]]})


def test_loop_within_a_loop(device):
    step = """[inner] settled = Loop ("", yes, h) <
              body = c (int64 k, bool on, float[1, 8] v) => (bool still, float[1, 8] u) {
                product = MatMul(v, w) u = Mul(product, half) left = ReduceL2 <keepdims = 0> (u)
                still = Greater(left, tiny)
              }>
              next = Add(settled, x)"""
    check(model_of(until_full(step), tiny=np.float32(0.1)), samples(1, 8), device, nested=("loop", "inner"))


def test_loop_within_a_branch(device):
    model = model_of(
        """g (float[1, 8] x) => (float[1, 8] y) {
          top = ReduceSum <keepdims = 0> (x) high = Greater(top, half)
          [branch] y = If (high) <else_branch = e () => (float[1, 8] s) { s = Neg(x) },
            then_branch = t () => (float[1, 8] p) {
              [loop] p = Loop (many, "", x) <body = b (int64 i, bool go, float[1, 8] h) => (bool on, float[1, 8] next) {
                on = Identity(go) product = MatMul(h, w) shrunk = Mul(product, half) next = Add(shrunk, x)
              }>
            }>
        }"""
    )
    xs = [np.abs(x) * sign for x, sign in zip(samples(1, 8), [1, -1, 1, 1, -1, 1, -1], strict=True)]
    check(model, xs, device, nested=("branch", "loop"))


def test_samples_take_unlike_exits_of_a_cascade(device):
    model = model_of(
        """g (float[1, 8] x) => (float[1, n] y) {
          a = MatMul(x, w) top = ReduceL2 <keepdims = 0> (a) is_sure = Greater(top, sure)
          [exit] y = If (is_sure) <then_branch = t () => (float[1, 8] early) { early = Softmax(a) },
            else_branch = e () => (float[1, m] late) {
              b = MatMul(a, w) most = ReduceL2 <keepdims = 0> (b) is_clear = Greater(most, clear)
              late = If (is_clear) <then_branch = u () => (float[1, 8] p) { p = Tanh(b) },
                                    else_branch = f () => (float[1, 3] q) { q = MatMul(b, narrow) }>
            }>
        }""",
        sure=np.float32(4),
        clear=np.float32(1),
        narrow=random_array(8, 3),
    )
    ys = [y for (y,) in check(model, samples(1, 8), device, nested=("exit",))]
    assert {(y.size, bool(np.isclose(y.sum(), 1))) for y in ys} == {(8, True), (8, False), (3, False)}


def test_list_that_only_a_branch_appends_to(device):
    model = model_of(
        """g (float[1, 8] x) => (float[n, 8] y) {
          start = SequenceConstruct(x)
          [loop] last, all = Loop (many, yes, x, start) <
            body = b (int64 i, bool go, float[1, 8] h, seq(float) some) =>
                     (bool on, float[1, 8] next, seq(float) more) {
              on = Identity(go) product = MatMul(x, w) sum = Add(product, h) next = Identity(sum) waves = Sin(next)
              top = ReduceSum <keepdims = 0> (waves) high = Greater(top, half)
              more = If (high) <then_branch = t () => (seq(float) p) { p = SequenceInsert(some, next) },
                                else_branch = e () => (seq(float) s) { s = Identity(some) }>
          }>
          y = ConcatFromSequence <axis = 0> (all)
        }"""
    )
    assert len({len(y) for (y,) in check(model, samples(1, 8), device)}) > 2


def test_loops_before_and_after_a_later_stage(device):
    """The first reads rows that the host selected. The second waits, with its operands, for the heavy product."""
    model = model_of(
        """g (float[40, 8] x) => (float[1, 8] y) {
          column = Gather <axis = 1> (x, zero) kept = Greater(column, half) rows = Compress <axis = 0> (x, kept)
          start = ReduceMean <axes = [0]> (x) soft = Tanh(x)
          [loop] mixed = Loop (many, yes, start) <
            body = b (int64 i, bool go, float[1, 8] h) => (bool on, float[1, 8] next) {
            on = Identity(go) scores = Gemm <transB = 1> (h, rows) shares = Softmax(scores) next = MatMul(shares, rows)
          }>
          tall = Add(x, mixed) wide = MatMul(tall, up) narrow = MatMul(wide, down)
          again = ReduceMean <axes = [0]> (narrow)
          [second] y = Loop (many, yes, again) <body = c (int64 k, bool og, float[1, 8] v) => (bool no, float[1, 8] u) {
            no = Identity(og) at = Mod(k, forty) row = Gather(soft, at) shrunk = Mul(v, half) u = Add(shrunk, row)
          }>
        }""",
        up=random_array(8, 8192) / 90,
        down=random_array(8192, 8, seed=1) / 3,
        forty=np.int64(40),
    )
    check(model, [random_array(40, 8, seed=i) for i in range(4)], device, nested=("loop", "second"))


def test_trips_that_give_unlike_shapes_are_an_error():
    step = "product = MatMul(x, w) next = Concat <axis = 0> (h, product) seen = Neg(next)"
    model = model_of(until_full(step, ", float[k, 8] seen", ", all", ", float[n, k, 8] all"))
    with pytest.raises(anybatch.Error, match="node 'loop'"):
        build(model, "cpu").run({"x": samples(1, 8)})


FREE_LENGTHS = {
    "Scan": """[loop] last, y = Scan (start, x, x) <num_scan_inputs = 2, scan_input_directions = [0, 1],
                                                    scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[8] h, float[8] row, float[8] mirrored) => (float[8] next, float[8] seen) {
          product = MatMul(h, w) shrunk = Mul(product, half) sum = Add(shrunk, row) next = Tanh(sum)
          seen = Add(next, mirrored)
        }>""",
    # As tf2onnx writes it: the weights and the input are handed from trip to trip.
    "Loop": """shape = Shape(x) length = Gather(shape, zero)
        [loop] last, same, kept, all = Loop (length, yes, start, w, x) <
          body = b (int64 i, bool go, float[8] h, float[8, 8] v, float[n, 8] rows) =>
                   (bool on, float[8] next, float[8, 8] v2, float[n, 8] rows2, float[8] seen) {
            on = Identity(go) v2 = Identity(v) rows2 = Identity(rows) again = Reshape(rows, shape)
            row = Gather(again, i)
            product = MatMul(h, v) shrunk = Mul(product, half) sum = Add(shrunk, row) next = Tanh(sum) seen = Neg(next)
        }>
        y = Add(all, kept)""",
    "list": """rows = SplitToSequence <keepdims = 0> (x, one) length = SequenceLength(rows)
        none = SequenceEmpty <dtype = 1> ()
        [loop] last, all = Loop (length, yes, start, none) <
          body = b (int64 i, bool go, float[8] h, seq(float) some) => (bool on, float[8] next, seq(float) more) {
            on = Identity(go) row = SequenceAt(rows, i) product = MatMul(h, w) shrunk = Mul(product, half)
            sum = Add(shrunk, row) next = Tanh(sum) more = SequenceInsert(some, next)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)""",
}


@pytest.mark.parametrize("form", FREE_LENGTHS)
def test_one_plan_serves_every_length(device, form):
    text = f"g (float[length, 8] x) => (float[a, b] y, float[8] last) {{ {FREE_LENGTHS[form]} }}"
    model = model_of(text, start=random_array(8))
    engine = build(model, device)
    compiled = engine.report["plans_compiled"]
    check(model, [random_array(rows, 8, seed=i) for i, rows in enumerate([70, 3, 12, 33, 3, 2])], device, engine=engine)
    assert engine.report["plans_compiled"] == compiled


ON_THE_HOST = {
    "node 'odd' needs a value": "[odd] each = Unique(h) most = ReduceMax(each) next = Add(x, most)",
    "its sizes change from trip to trip": """pairs = SplitToSequence(h, two)
        same = ConcatFromSequence <axis = 0> (pairs)
        product = MatMul(x, w) next = Concat <axis = 0> (same, product)""",
}


@pytest.mark.parametrize("reason", ON_THE_HOST)
def test_inspect_says_why_the_host_runs_a_loop(reason, device, tmp_path):
    if device != "cpu" and "sizes" in reason:
        pytest.skip("it takes a GPU many plans to find that")
    model = model_of(until_full(ON_THE_HOST[reason]), two=np.int64(2))
    check(model, samples(1, 8), device, nested=())
    onnx.save(model, tmp_path / "model.onnx")
    assert reason in run_command("inspect", tmp_path / "model.onnx", "--device", "cpu", "--batch-axis", "new").stdout


def test_trip_that_overflows_fp16_runs_again_in_fp32(device):
    step = "[up] big = MatMul(h, up) [down] small = MatMul(big, down) sum = Add(small, x) next = Mul(sum, half)"
    model = model_of(until_full(step), up=CONSTANTS["w"] * 30000, down=CONSTANTS["w"] / 30000 * 2)
    xs, engine = np.stack(samples(1, 8)), build(model, device, precision="fp16")
    with pytest.warns(UserWarning, match="overflowed FP16"):
        got = engine.run(xs)["y"]
    assert relative_error(got, np.stack([ort_session(model).run(["y"], {"x": x})[0] for x in xs])) < 0.02
    with pytest.warns(UserWarning, match="overflowed FP16"):
        assert_batch_rule(engine, xs, batches=(5,))


@pytest.mark.parametrize("pin", ["loop", "layer"])
def test_layer_in_a_body_can_be_pinned(pin):
    def precisions(**options):
        layers = build(RECURRENT, "cpu", precision="fp16", **options).report["layers"]
        return {layer["precision"] for layer in layers if layer["multiply_adds"]}

    assert precisions() == {"fp16"}
    assert precisions(layer_precision={pin: "fp32"}) == {"fp32"}


def test_body_is_calibrated_and_stored(device, tmp_path):
    text = until_full(LAYER).replace("1, 8]", "1, 64]")
    model, xs = model_of(text, w=random_array(64, 64) / 16, bar=np.float32(200)), random_array(40, 1, 64)
    engine = build(model, device, precision="int8", calib=xs, save_calib_cache=tmp_path / "ranges.cache")
    assert {layer["precision"] for layer in engine.report["layers"] if layer["multiply_adds"]} == {"int8"}
    got = engine.run(xs)["y"]
    assert relative_error(got, np.stack([ort_session(model).run(["y"], {"x": x})[0] for x in xs])) < 0.03
    cached = build(model, device, precision="int8", calib=tmp_path / "ranges.cache")
    np.testing.assert_array_equal(cached.run(xs)["y"], got)
    engine.save(tmp_path / "model.engine")
    np.testing.assert_array_equal(anybatch.load(tmp_path / "model.engine", device=device).run(xs)["y"], got)


def test_endless_loop_names_its_sample():
    model = model_of(until_full(LAYER), many=np.int64(2**62))
    with pytest.raises(anybatch.Error, match=r"sample 1: node 'loop'.*limit of 100000 trips"):
        build(model, "cpu").run(np.float32([[[1] * 8], [[0] * 8]]))


def test_long_loop_can_be_interrupted():
    text = until_full(LAYER).replace("1, 8]", "1, 1024]")
    engine = build(model_of(text, w=random_array(1024, 1024), many=np.int64(2**62)), "cpu")
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1])
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            engine.run(np.zeros((32, 1, 1024), np.float32))  # It would take minutes to reach the limit.
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.full
@pytest.mark.parametrize("name", ["GRU decoder", "Cached decoder", "LSTM", "Fixed point"])
def test_scripted_networks(name, device):
    pytest.importorskip("torch")
    loops = pytest.importorskip("exporters.scripted_loops")
    model = loops.exported(name, 64)
    xs = [x[:rows] for x, rows in zip(loops.samples(6, 40, 64), [40, 7, 40, 12, 2, 7], strict=True)]
    check(model, xs, device, nested=[node.name for node in model.graph.node if node.op_type == "Loop"])
