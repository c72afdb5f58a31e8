"""The options `outputs`, `operators` and `seed`."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule

X = np.random.default_rng(0).standard_normal((5, 4)).astype(np.float32)


def parse(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "my": 1, "ai.onnx.ml": 3]>' + text)


MODEL = parse("""
    m (float[batch, 4] x, float[batch, 4] other) => (float[batch, 4] y) {
        hidden = Relu(x)
        stretched = my.Stretch<factor = 3.0>(hidden)
        y = Add(stretched, other)
    }""")
INPUTS = {"x": X, "other": X[::-1]}
EXPECTED = np.maximum(X, 0) * 3 + X[::-1]
STRETCH = onnx.parser.parse_function("""
    <domain: "my", opset_import: ["": 21]>
    Stretch <factor> (x) => (y) {
        by = Constant<value_float: float = @factor>()
        y = Mul(x, by)
    }""")


def stretch(x, factor):
    return x * np.float32(factor)


def test_the_refusal_of_an_unknown_operator_shows_the_ways_round_it():
    with pytest.raises(anybatch.Error) as refusal:
        anybatch.build(MODEL)
    for way in ("setting outputs to 'hidden'", "Stretch <factor> (x0) => (y0)", '"Stretch": lambda x0, factor'):
        assert way in refusal.value.hint


def test_outputs_cut_off_a_tail_and_its_inputs(device, tmp_path):
    anybatch.build(MODEL, device=device, outputs="hidden").save(tmp_path / "m.engine")
    engine = anybatch.load(tmp_path / "m.engine", device=device)
    assert [info.name for info in engine.inputs + engine.outputs] == ["x", "hidden"]
    np.testing.assert_array_equal(engine.run(X)["hidden"], np.maximum(X, 0), strict=True)
    with pytest.raises(anybatch.Error, match="build the engine again"):
        anybatch.load(tmp_path / "m.engine", outputs="y")


@pytest.mark.parametrize("operators", [STRETCH, {"Stretch": stretch}], ids=["function", "callable"])
def test_outputs_come_in_the_order_asked_for(device, operators):
    outputs = anybatch.build(MODEL, device=device, operators=operators, outputs=["y", "x", "stretched"]).run(INPUTS)
    assert [name for name in outputs if not name.endswith(".shape")] == ["y", "x", "stretched"]
    for name, expected in {"y": EXPECTED, "x": X, "stretched": np.maximum(X, 0) * 3}.items():
        np.testing.assert_array_equal(outputs[name], expected, strict=True)


def test_an_output_that_is_no_tensor_gets_the_nearest_names():
    with pytest.raises(anybatch.Error, match=r"no tensor named 'hid'.*\n.*'hidden'"):
        anybatch.build(MODEL, outputs="hid")


@pytest.mark.parametrize(
    ("declared", "tail", "named"),
    [
        ("float[batch, 4] y", 'y = ai.onnx.ml.Normalizer<norm = "L1">(hidden)', "Normalizer"),
        ("string[batch, 4] y", "y = Cast<to = 8>(hidden)", "string"),
    ],
)
def test_a_tail_that_stays_refused_can_be_cut_off(declared, tail, named):
    model = parse(f"m (float[batch, 4] x) => ({declared}) {{ hidden = Relu(x) {tail} }}")
    with pytest.raises(anybatch.Error, match=rf"(?s){named}.*\n.*outputs"):
        anybatch.build(model)
    np.testing.assert_array_equal(anybatch.build(model, outputs="hidden").run(X)["hidden"], np.maximum(X, 0))


def test_a_function_is_saved_in_the_engine(device, tmp_path):
    library = parse("empty () => () {}")
    library.functions.append(STRETCH)
    onnx.save(library, tmp_path / "library.onnx")
    for operators in (STRETCH, [STRETCH.SerializeToString()], tmp_path / "library.onnx"):
        anybatch.build(MODEL, device=device, operators=operators).save(tmp_path / "m.engine")
        engine = anybatch.load(tmp_path / "m.engine", device=device)
        np.testing.assert_array_equal(engine.run(INPUTS)["y"], EXPECTED)


def test_the_command_takes_functions_and_outputs(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    (tmp_path / "stretch.onnx").write_bytes(STRETCH.SerializeToString())
    np.save(tmp_path / "x.npy", X)
    words = ["run", "m.onnx", "x.npy", "--operators", "stretch.onnx", "--outputs", "stretched", "-o", "out.npz"]
    subprocess.run([sys.executable, "-m", "anybatch", *words], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["stretched"], np.maximum(X, 0) * 3)


def test_a_file_without_functions_is_refused(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    with pytest.raises(anybatch.Error, match=r"m\.onnx.*neither an ONNX function"):
        anybatch.build(MODEL, operators=tmp_path / "m.onnx")


def test_a_callable_sees_one_sample_and_is_given_again_on_loading(device, tmp_path):
    shapes = []

    def watched(x, factor):
        shapes.append(x.shape)
        return stretch(x, factor)

    engine = anybatch.build(MODEL, device=device, operators={"my:Stretch": watched})
    shapes.clear()
    np.testing.assert_array_equal(engine.run(INPUTS)["y"], EXPECTED)
    assert shapes == [(1, 4)] * len(X)
    assert_batch_rule(engine, INPUTS, batches=(2, 33))
    engine.save(tmp_path / "m.engine")
    with pytest.raises(anybatch.Error, match=r"my:Stretch.*\n.*give it again"):
        anybatch.load(tmp_path / "m.engine")
    loaded = anybatch.load(tmp_path / "m.engine", device=device, operators={"my:Stretch": stretch})
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded)).run(INPUTS)["y"], EXPECTED)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, factor: 1 / 0, "ZeroDivisionError"),
        (lambda x, factor: (x, x), "gave 2 outputs"),
        (lambda x, factor: "text", "no array"),
    ],
)
def test_a_failing_callable_is_named(function, cause):
    with pytest.raises(anybatch.Error, match=f"Stretch.*{cause}"):
        anybatch.build(MODEL, operators={"Stretch": function}).run(INPUTS)


def noise(body, result="float[batch, 4000] y", batch="batch", **options):
    graph = f"""m (float[batch, 4] x) => ({result}) <int64[2] times = {{1, 1000}}> {{ wide = Tile(x, times) {body} }}"""
    return anybatch.build(parse(graph.replace("batch", batch)), **options)


@pytest.mark.parametrize("batch", ["batch", "N", "1"])
def test_noise_follows_from_the_seed_and_the_sample(device, batch, tmp_path):
    body = "a = RandomNormalLike<mean = 1.0, scale = 2.0>(wide) b = RandomNormalLike(wide) y = Add(a, b)"
    engine = noise(body, batch=batch, device=device, seed=7)
    y = engine.run(X)["y"]
    assert (y.mean(), y.var()) == pytest.approx((1, 5), rel=0.05)
    assert np.abs(np.corrcoef(y) - np.eye(len(X))).max() < 0.06
    assert_batch_rule(engine, X, batches=(2, 7))
    engine.save(tmp_path / "m.engine")
    np.testing.assert_array_equal(anybatch.load(tmp_path / "m.engine", device=device).run(X)["y"], y)
    other = anybatch.load(tmp_path / "m.engine", device=device, seed=8).run(X)["y"]
    assert abs(np.corrcoef(y.ravel(), other.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("body", "shares"),
    [
        ("u = RandomUniformLike<low = -1.0, high = 3.0>(wide) y = Floor(u)", {-1: 0.25, 0: 0.25, 1: 0.25, 2: 0.25}),
        (
            "u = RandomUniform<shape = [1, 4000], high = 2.0>() f = Floor(u) s = Shape(wide) y = Expand(f, s)",
            {0: 0.5, 1: 0.5},
        ),
        ("s = Shape(wide) p = ConstantOfShape<value = float[1] {0.2}>(s) y = Bernoulli(p)", {0: 0.8, 1: 0.2}),
        (
            "s = Shape(wide) p = ConstantOfShape<value = float[1] {3}>(s) r = Constant<value_float = 0.25>()"
            "on = Constant<value = bool {1}>() y = Dropout(p, r, on)",
            {0: 0.25, 4: 0.75},
        ),
        (
            "p = Constant<value = float[1, 4] {1, 2, 3, 4}>() l = Log(p) s = Shape(x) rows = Expand(l, s)"
            "c = Multinomial<sample_size = 4000>(rows) y = Cast<to = 1>(c)",
            {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4},
        ),
    ],
    ids=["uniform like", "uniform", "bernoulli", "dropout", "multinomial"],
)
def test_distributions(device, body, shares):
    y = noise(body, device=device).run(X)["y"]
    values, counts = np.unique(y, return_counts=True)
    assert dict(zip(values.tolist(), counts / y.size, strict=True)) == pytest.approx(shares, abs=0.015)
    assert (y[0] != y[1]).any()


def test_each_trip_of_a_loop_draws_anew(device):
    body = """
        trips = Constant<value_int = 40>()
        zero = Sub(wide, wide)
        y = Loop<body = trip (int64 i, bool go, float[1, 4000] before) => (bool on, float[1, 4000] after) {
            on = Identity(go)
            draw = RandomNormalLike(before)
            after = Add(before, draw)
        }>(trips, "", zero)"""
    assert noise(body, batch="1", device=device).run(X[:2])["y"].var() == pytest.approx(40, rel=0.1)
