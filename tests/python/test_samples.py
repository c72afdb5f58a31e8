"""What a sample is when no option says so: free and fixed axes, states, and outputs' axes and sizes."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import anybatch
from helpers import ort_session, parse_model, random_array, run_command

pytestmark = pytest.mark.filterwarnings("error")


def ints(*values):
    return np.array(values, np.int64)


def readings(engine):
    return {info.name: info.batch_axis for info in engine.inputs + engine.outputs}


def assert_as_onnx(engine, model, inputs):
    session, outputs = ort_session(model), engine.run(inputs)
    for output, expected in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(outputs[output.name], expected, rtol=1e-4, atol=1e-5, strict=True)
    return outputs


def assert_refused(engine, inputs):
    with pytest.raises(anybatch.Error, match=r"(?s)batch_axis.*new.*none.*each row alone"):
        engine.run(inputs)


def centred(axis):
    return parse_model(f"g (float[{axis},3] x) => (float[{axis},3] y) {{ m = ReduceMax(x) y = Sub(x, m) }}")


@pytest.mark.parametrize("name", ["batch", "BatchSize", "batch_dim", "bs", "B"])
def test_an_axis_that_the_model_calls_its_batch_holds_samples(name):
    with pytest.warns(UserWarning, match="output 'y'.*batch_axis"):
        engine = anybatch.build(centred(name))
    x = random_array(5, 3)
    np.testing.assert_array_equal(engine.run(x)["y"], x - x.max(1, keepdims=True))


@pytest.mark.parametrize("name", ["N", "boxes", "?"])
def test_any_other_free_axis_that_mixes_runs_one_row_and_each_reading_on_request(name, tmp_path):
    model, x = centred(name), random_array(5, 3)
    anybatch.build(model).save(tmp_path / "m.engine")
    engine = anybatch.load(tmp_path / "m.engine")
    assert_as_onnx(engine, model, {"x": x[:1]})
    assert_refused(engine, x)
    for reading, expected in [("new", x - x.max()), ("none", x - x.max()), (0, x - x.max(1, keepdims=True))]:
        np.testing.assert_array_equal(anybatch.build(model, batch_axis=reading).run(x)["y"], expected)


def test_a_free_axis_whose_model_takes_only_one_row_holds_samples():
    model = parse_model("g (float[N,2,3] x) => (float[N,6] y) { r = Reshape(x, to) y = Softmax(r) }", to=ints(1, 6))
    x = random_array(5, 2, 3)
    np.testing.assert_allclose(
        anybatch.build(model).run(x)["y"].ravel(), (np.exp(x).T / np.exp(x).sum((1, 2))).T.ravel(), 1e-5
    )


def test_a_state_whose_layers_are_free_too_never_gives_a_wrong_answer():
    body = "=> (float[?,?,4] next) { next = Add(h, x) }"
    inputs = {"x": random_array(3, 4), "h": random_array(3, 3, 4, seed=1)}
    model = parse_model(f"g (float[?,4] x, float[?,?,4] h) {body}")
    assert_as_onnx(anybatch.build(model), model, inputs)
    assert_refused(anybatch.build(parse_model(f"g (float[?,?,4] h, float[?,4] x) {body}")), inputs)


def test_a_table_with_a_row_for_each_position_is_not_broadcast_over_samples():
    text = "g (float[T,4] x) => (float[4,5] y) { s = Add(x, table) y = Transpose(s) }"
    assert_refused(anybatch.build(parse_model(text, table=random_array(5, 4))), random_array(5, 4))
    model = parse_model("g (float[N,4] x, float[M] gains) => (float[N,4] y) { y = Mul(x, gains) }")
    assert_refused(anybatch.build(model), {"x": random_array(4, 4), "gains": random_array(4)})


def test_a_model_that_cannot_take_one_row_names_the_option():
    model = parse_model("g (float[T] x) => (float[F,4] y) { y = Reshape(x, frames) }", frames=ints(-1, 4))
    with pytest.raises(anybatch.Error, match="batch_axis"):
        anybatch.build(model)


@pytest.mark.parametrize("tail", ["y = Identity(z)", "d = Det(z) y = Unsqueeze(d, axes)"])
def test_each_sample_keeps_its_own_quantization_scale(tail):
    model = parse_model(
        f"""g (float[N,2,2] x) => (float[?,?,?] y) {{
            q, scale, zero = DynamicQuantizeLinear(x) z = DequantizeLinear(q, scale, zero) {tail} }}""",
        axes=ints(1, 2),
    )
    with pytest.warns(UserWarning, match="quantization scale"):
        engine = anybatch.build(model)
    x = random_array(4, 2, 2) * np.float32([1, 10, 100, 1000])[:, None, None]
    expected = np.concatenate([ort_session(model).run(None, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(engine.run(x)["y"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMax<axes=[1], keepdims=0>(x) c = Greater(m, half) y = Compress<axis=0>(x, c)",
        "y = Unique<axis=0, sorted=0>(x)",
        "at = NonZero(x) y = Cast<to=1>(at)",
        "y = Concat<axis=0>(x, x)",
    ],
)
def test_rows_that_are_picked_numbered_or_interleaved_are_not_samples(body):
    model = parse_model(f"g (float[N,3] x) => (float[?,?] y) {{ {body} }}", half=np.float32(0.5))
    assert_refused(anybatch.build(model), random_array(5, 3))


NMS = {"most": ints(10), "iou": np.float32([0.5]), "first": ints(0), "both": ints(0, 1), "second": ints(1)}


def test_the_boxes_of_one_picture_are_not_samples():
    model = parse_model(
        """g (float[n,4] boxes, float[n] scores) => (int64[k,3] kept) {
            b = Unsqueeze(boxes, first) s = Unsqueeze(scores, both) kept = NonMaxSuppression(b, s, most, iou) }""",
        **NMS,
    )
    inputs = {"boxes": np.float32([[0, 0, 9, 9], [0, 0, 9, 8]]), "scores": np.float32([0.9, 0.8])}
    assert_refused(anybatch.build(model), inputs)


def test_pictures_whose_detections_share_a_list_are_samples_unless_it_numbers_them():
    def detector(output, tail):
        text = f"""g (float[N,6,4] boxes, float[N,6] scores) => ({output}) {{
            s = Unsqueeze(scores, second) list = NonMaxSuppression(boxes, s, most, iou) {tail} }}"""
        return parse_model(text, last=np.int64(2), **NMS)

    inputs = {"boxes": random_array(3, 6, 4), "scores": random_array(3, 6)}
    numbered = detector("int64[k,3] list", "")
    assert_refused(anybatch.build(numbered), inputs)
    (expected,) = ort_session(numbered).run(None, inputs)
    outputs = anybatch.build(detector("int64[k] kept", "kept = Gather<axis=1>(list, last)")).run(inputs)
    for i, (count,) in enumerate(outputs["kept.shape"]):
        assert outputs["kept"][i, :count].tolist() == expected[expected[:, 0] == i, 2].tolist()


def test_an_output_after_a_host_step_is_joined_whatever_its_symbols():
    model = parse_model(
        """g (float[unk__1,5] x) => (float[unk__2,unk__3] y) {
            top = ReduceMax<axes=[1], keepdims=0>(x) any = Cast<to=9>(top) all = Compress(top, any)
            count = Shape(all) wide = Concat<axis=0>(count, five) y = Reshape(x, wide) }""",
        five=ints(5),
    )
    x = random_array(3, 5)
    np.testing.assert_array_equal(anybatch.build(model).run(x)["y"], x, strict=True)


def test_a_fixed_axis_that_mixes_only_for_rare_values_is_no_batch():
    model = parse_model(
        "g (float[4,3] x) => (float[4,3] y) { m = ReduceMax(x) c = Greater(m, far) n = Neg(x) y = Where(c, n, x) }",
        far=np.float32(1e9),
    )
    assert readings(anybatch.build(model)) == {"x": "new", "y": "new"}


def test_a_branch_that_all_rows_choose_together_mixes_them():
    model = parse_model(
        """g (float[N,3] x) => (float[N,3] y) { m = ReduceMax<keepdims=0>(x) c = Greater(m, far)
            y = If(c) <then_branch = a () => (float[N,3] t) { t = Neg(x) },
                       else_branch = b () => (float[N,3] u) { u = Relu(x) }> }""",
        far=np.float32(1e9),
    )
    assert_refused(anybatch.build(model), random_array(5, 3))


def voice_detector(batch, samples):
    """With the interface of Silero VAD, where the sampling rate picks a branch."""

    def branch(name):
        return f"""{name} () => (float[?,1] {name}_out, float[2,?,8] {name}_next) {{
            {name}_u = Unsqueeze(input, second) {name}_c = Conv<strides=[16]>({name}_u, {name}_filters)
            {name}_m = ReduceMean<axes=[2]>({name}_c) {name}_t = Transpose<perm=[2,0,1]>({name}_m)
            {name}_h0, {name}_c0 = Split(state)
            {name}_y, {name}_h, {name}_cell = LSTM<hidden_size=8>({name}_t, w, r, "", "", {name}_h0, {name}_c0)
            {name}_next = Concat<axis=0>({name}_h, {name}_cell)
            {name}_s = Squeeze({name}_h, first) {name}_p = MatMul({name}_s, head) {name}_out = Sigmoid({name}_p) }}"""

    return parse_model(
        f"""g (float[{batch},?] input, float[2,{batch},8] state, int64 sr)
            => (float[?,1] output, float[2,?,8] stateN) {{
            wide = Equal(sr, rate)
            output, stateN = If(wide) <then_branch = {branch("high")}, else_branch = {branch("low")}> }}""",
        high_filters=random_array(6, 1, samples, seed=1) / 8,
        low_filters=random_array(6, 1, samples // 2, seed=2) / 8,
        w=random_array(1, 32, 6, seed=3),
        r=random_array(1, 32, 8, seed=4),
        head=random_array(8, 1, seed=5),
        rate=np.int64(16000),
        first=ints(0),
        second=ints(1),
    )


@pytest.mark.parametrize(("batch", "samples"), [("?", 64), ("N", 64), ("batch", 64), ("?", 2048)])
@pytest.mark.parametrize("streams", [1, 3])
def test_a_voice_detector_feeds_its_state_back(batch, samples, streams, device):
    model = voice_detector(batch, samples)
    engine, state = anybatch.build(model, device=device), np.zeros((2, streams, 8), np.float32)
    for step, rate in enumerate([16000, 16000, 8000]):
        inputs = {"input": random_array(streams, 2 * samples, seed=step), "state": state, "sr": np.array(rate)}
        state = assert_as_onnx(engine, model, inputs)["stateN"]
    assert readings(engine) == {"input": 0, "state": 1, "sr": "none", "output": 0, "stateN": 1}


@pytest.mark.parametrize("order", ["{x}, {h}", "{h}, {x}"])
@pytest.mark.parametrize(("batch", "layers"), [(1, 2), ("?", 2), ("?", 1), (3, 2)])
def test_a_state_has_the_axis_that_meets_the_batch(order, batch, layers):
    inputs = order.format(x=f"float[{batch},4] x", h=f"float[{layers},{batch},4] h")
    model = parse_model(
        f"g ({inputs}) => (float[{batch},4] y, float[{layers},{batch},4] next) {{ y = Relu(x) next = Add(h, x) }}"
    )
    engine = anybatch.build(model)
    assert readings(engine) == {"x": 0, "h": 1, "y": 0, "next": 1}
    x, h = random_array(5, 4), random_array(layers, 5, 4, seed=1)
    np.testing.assert_array_equal(engine.run({"x": x, "h": h})["next"], h + x, strict=True)


@pytest.mark.parametrize(("batch", "table"), [("N", "3,M"), ("N", "3,1"), (1, "3,1"), ("N", "2,3,4")])
def test_an_input_that_does_not_meet_the_batch_is_shared(batch, table):
    model = parse_model(f"g (float[{batch},3] x, float[{table}] table) => (y) {{ y = MatMul(x, table) }}")
    model.graph.output[0].type.tensor_type.elem_type = 1
    x, weights = random_array(5, 3), random_array(*map(int, table.replace("M", "6").split(",")), seed=1)
    np.testing.assert_allclose(anybatch.build(model).run({"x": x, "table": weights})["y"], x @ weights, 1e-5, 1e-6)


def test_an_input_fixed_at_one_row_broadcasts_over_a_free_batch():
    model = parse_model("g (float[N,3] x, float[1,3] bias) => (float[N,3] y) { y = Add(x, bias) }")
    engine, x = anybatch.build(model), random_array(5, 3)
    assert_as_onnx(engine, model, {"x": x, "bias": x[:1]})
    np.testing.assert_array_equal(engine.run({"x": x, "bias": x[::-1]})["y"], x + x[::-1])


def test_each_value_that_steers_the_model_is_judged():
    model = parse_model("g (float[N,3,2] x, int64 axis) => (float[N,3,2] y) { y = CumSum(x, axis) }")
    engine, x = anybatch.build(model), random_array(5, 3, 2)
    assert_as_onnx(engine, model, {"x": x, "axis": np.array(1)})
    assert_refused(engine, {"x": x, "axis": np.array(0)})


@pytest.mark.parametrize("rows", ["N", 2])
@pytest.mark.parametrize("mixes", [False, True])
def test_a_model_that_takes_no_usual_size_is_judged_at_its_first_run(rows, mixes):
    model = parse_model(
        f"""g (float[{rows},T] x) => (float[?,?,?] y) {{
            u = Unsqueeze(x, second) c = Conv<strides=[64]>(u, w) y = Softmax<axis={0 if mixes else 1}>(c) }}""",
        second=ints(1),
        w=random_array(3, 1, 1024) / 32,
    )
    engine, x = anybatch.build(model), random_array(2, 2048)
    if mixes and rows == "N":
        assert_refused(engine, x)
    else:
        assert_as_onnx(engine, model, {"x": x})
    assert readings(engine)["x"] == ("new" if mixes and rows == 2 else 0)


@pytest.mark.parametrize(
    ("body", "follows"),
    [
        ("y = Conv<strides=[1000]>(x, w)", True),
        ("y = Slice(x, first, twenty, third)", True),
        ("s = Shape(x) least = Min(s, twenty) y = ConstantOfShape(least)", True),
        ("y = Slice(x, first, second, third)", False),
        ("y = GlobalAveragePool(x)", False),
        ('s = Shape<end=2>(x) to = Concat<axis=0>(s, twenty) y = Resize(x, "", "", to)', False),
    ],
)
def test_whether_a_size_follows_a_free_one_is_derived(body, follows):
    numbers = {"first": ints(0), "second": ints(1), "third": ints(2), "twenty": ints(20)}
    text = f"g (float[batch,2,T] x) => (float[?,?,?] y) {{ {body} }}"
    engine = anybatch.build(parse_model(text, w=random_array(2, 2, 3), **numbers))
    assert ("y.shape" in engine.run([random_array(2, 9)])) == follows


def test_the_command_runs_rows_as_one_sample_once_the_first_run_shows_it(tmp_path):
    text = "g (float[2,T] x) => (float[1,1,U] y) { u = Unsqueeze(x, first) y = Conv<strides=[512]>(u, w) }"
    model, x = parse_model(text, first=ints(0), w=random_array(1, 2, 1024)), random_array(2, 2048)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    run_command("run", tmp_path / "m.onnx", tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--json")
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), ort_session(model).run(None, {"x": x})[0], 1e-4, strict=True
    )


@pytest.mark.filterwarnings("ignore:.*recompiled")
def test_a_file_without_a_verdict_is_judged_on_loading():
    """Release 0.1.0 wrote it from `centred("N")`, and took the rows for samples."""
    engine = anybatch.load(Path(__file__).parent / "engines" / "version-1-rows-mix.engine", device="cpu")
    assert_refused(engine, random_array(5, 3))


def test_a_branch_may_give_an_empty_cache():
    model = parse_model(
        """g (float[batch,2,4] x, bool[1] cached) => (float[batch,2,4] present) {
            present = If(cached) <then_branch = a () => (float[0,2,4] t) { t = Identity(empty) },
                                  else_branch = b () => (float[batch,2,4] u) { u = Relu(x) }> }""",
        empty=np.zeros((0, 2, 4), np.float32),
    )
    engine, x = anybatch.build(model), random_array(2, 2, 4)
    assert engine.run({"x": x, "cached": np.array([True])})["present"].size == 0
    outputs = engine.run({"x": x, "cached": np.array([True, False])})
    assert outputs["present.shape"].tolist() == [[0, 4], [2, 4]]
    np.testing.assert_array_equal(outputs["present"][1], np.maximum(x[1], 0))
