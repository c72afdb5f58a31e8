"""How tensors are read as batches, and what is refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, ort_session, parse_model, random_array

pytestmark = pytest.mark.filterwarnings("error")


def ints(*values):
    return np.array(values, np.int64)


def readings(infos):
    return {info.name: info.batch_axis for info in infos}


def classifier(batch="1"):
    return parse_model(
        f"""g (float[{batch},3,8,6] x) => (float[{batch},4] y) {{
            c = Conv(x, w)
            r = Relu(c)
            f = Flatten(r)
            y = MatMul(f, m)
        }}""",
        w=random_array(5, 3, 3, 3, seed=1),
        m=random_array(120, 4, seed=2),
    )


@pytest.mark.parametrize("declared", ["1", "N", "4"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_any_batch_whatever_the_model_declares(declared, precision, device):
    engine = anybatch.build(classifier(declared), device=device, precision=precision)
    x = random_array(129, 3, 8, 6)
    expected = ort_per_sample(classifier(), x)["y"]
    np.testing.assert_allclose(engine.run(x)["y"], expected, atol=1e-3 if precision == "fp32" else 0.3)
    assert_batch_rule(engine, x)
    assert ("groups of 4" in engine.report["batching"]) == (declared == "4")
    assert engine.run(x[:0])["y"].shape == engine.run([])["y"].shape == (0, 4)


def test_threads_and_memory_change_no_bits(device):
    x = random_array(129, 3, 8, 6)
    usual = anybatch.build(classifier(), device=device).run(x)["y"]
    for options in [{"threads": 1}, {"max_memory": "64K" if device == "cpu" else "8M"}]:
        np.testing.assert_array_equal(anybatch.build(classifier(), device=device, **options).run(x)["y"], usual)


def test_the_axis_named_batch_is_the_batch(device):
    model = parse_model("g (float[5,Batch,3] x) => (float[5,Batch,3] y) { y = Softmax<axis=0>(x) }")
    engine = anybatch.build(model, device=device)
    assert readings(engine.inputs + engine.outputs) == {"x": 1, "y": 1}
    x = random_array(5, 7, 3)
    np.testing.assert_allclose(engine.run(x)["y"], np.exp(x) / np.exp(x).sum(0), rtol=1e-5)
    assert_batch_rule(engine, x)


def test_scalars_and_inputs_of_another_size_are_shared(device):
    model = parse_model("g (float[1,3] x, float[3] b, float s) => (float[1,3] y) { t = Add(x, b) y = Mul(t, s) }")
    engine = anybatch.build(model, device=device)
    assert readings(engine.inputs) == {"x": 0, "b": "none", "s": "none"}
    x, b, s = random_array(40, 3), random_array(3, seed=1), np.float32(1.5)
    np.testing.assert_array_equal(engine.run({"x": x, "b": b, "s": s})["y"], (x + b) * s)
    with pytest.raises(anybatch.Error, match=r"input 'b'.*\n.*batch_axis to b:new"):
        engine.run({"x": x, "b": x, "s": s})
    each = anybatch.build(model, device=device, batch_axis={"b": "new"})
    np.testing.assert_array_equal(each.run({"x": x, "b": x[::-1], "s": s})["y"], (x + x[::-1]) * s)


def test_an_image_without_a_batch_axis_is_read_as_new(device):
    model = parse_model("g (float[3,4,5] x) => (float[3,4,5] y) { y = Softmax<axis=0>(x) }")
    engine = anybatch.build(model, device=device)
    assert readings(engine.inputs + engine.outputs) == {"x": "new", "y": "new"}
    x = random_array(3, 3, 4, 5)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(engine.run(x)["y"], expected, rtol=1e-5)
    np.testing.assert_allclose(engine.run(x[1])["y"], expected[1], rtol=1e-5, strict=True)
    np.testing.assert_allclose(engine.run([x[1]])["y"], expected[1:2], rtol=1e-5, strict=True)


def test_rows_that_only_hear_earlier_rows_are_not_grouped(device):
    model = parse_model("g (float[4,3] x) => (float[4,3] y) { y = CumSum(x, axis) }", axis=np.int64(0))
    assert readings(anybatch.build(model, device=device).inputs) == {"x": "new"}
    with pytest.warns(UserWarning, match="does not keep its 4 rows apart"):
        forced = anybatch.build(model, device=device, batch_axis=0)
    assert_batch_rule(forced, random_array(9, 3))


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[N,3] x) => (float[N,N] y) { t = Transpose(x) y = MatMul(x, t) }",
        "g (float[N,3] x) => (float[1,3] y) { y = ReduceMax<axes=[0]>(x) }",
    ],
)
def test_shapes_that_do_not_fit_two_samples_need_a_batch_axis(graph, device):
    model, x = parse_model(graph), random_array(5, 3)
    engine = anybatch.build(model, device=device)
    np.testing.assert_allclose(engine.run(x[:1])["y"], ort_per_sample(model, x[:1])["y"], rtol=1e-5)
    with pytest.raises(anybatch.Error, match="batch_axis"):
        engine.run(x)
    once = anybatch.build(model, device=device, batch_axis="none").run(x)["y"]
    np.testing.assert_allclose(once, ort_session(model).run(None, {"x": x})[0], rtol=1e-5, atol=1e-6)
    each = anybatch.build(model, device=device, batch_axis=0).run(x)["y"]
    np.testing.assert_allclose(each, ort_per_sample(model, x)["y"], rtol=1e-5)


def test_an_output_of_data_dependent_size_is_padded_and_comes_with_its_shapes(device):
    model = parse_model("g (float[1,4] x) => (int64[2,n] at) { at = NonZero(x) }")
    engine = anybatch.build(model, device=device)
    x = np.float32([[0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]])
    outputs = engine.run(x)
    assert outputs["at"].tolist() == [[[0, 0], [1, 3]], [[0, 0], [0, 0]], [[0, 0], [2, 0]]]
    assert outputs["at.shape"].tolist() == [[2, 2], [2, 0], [2, 1]]
    assert engine.run(x[2:])["at.shape"].tolist() == [[2, 1]]
    assert engine.run(x[:0])["at.shape"].shape == (0, 2)
    assert_batch_rule(engine, x)


def sequence_model():
    return parse_model(
        """g (float[batch,T,3] x) => (float[batch,T,3] each, float[batch,3] pooled, float[T,3] bare) {
            each = Softmax<axis=1>(x)
            pooled = ReduceMax<axes=[1], keepdims=0>(x)
            bare = ReduceMax<axes=[0], keepdims=0>(x)
        }"""
    )


def test_samples_of_different_sizes_are_never_padded_on_the_way_in(device):
    engine = anybatch.build(sequence_model(), device=device, batch_axis={"x": 0}, shapes={"x": (1, 1, 3)})
    assert readings(engine.outputs) == {"each": 0, "pooled": 0, "bare": "new"}
    samples = [random_array(length, 3, seed=i) for i, length in enumerate([2, 5, 1, 2, 5])]
    outputs = engine.run(samples)
    assert list(outputs) == ["each", "each.shape", "pooled", "bare", "bare.shape"]
    for i, x in enumerate(samples):
        assert outputs["each.shape"][i].tolist() == list(x.shape)
        np.testing.assert_allclose(outputs["each"][i, : len(x)], np.exp(x) / np.exp(x).sum(0), rtol=1e-5)
        assert not outputs["each"][i, len(x) :].any()
        np.testing.assert_array_equal(outputs["pooled"][i], x.max(0))
    assert engine.run(samples[2][None])["bare"].shape == (1, 1, 3)


def test_a_shared_value_that_decides_a_shape_picks_the_plan(device):
    model = parse_model("g (float[1,6] x, int64[2] to) => (float[a,b] y) { y = Reshape(x, to) }")
    engine, x = anybatch.build(model, device=device), random_array(4, 6)
    for shape in [(2, 3), (6, 1), (2, 3)]:
        np.testing.assert_array_equal(engine.run({"x": x, "to": ints(*shape)})["y"], x.reshape(4, *shape))


def test_many_threads_and_more_sizes_than_plans_are_kept():
    engine = anybatch.build(sequence_model(), device="cpu", batch_axis=0)

    def check(seed):
        x = random_array(1 + seed % 5, 1 + seed % 80, 3, seed=seed)
        np.testing.assert_array_equal(engine.run(x)["pooled"], x.max(1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(400)))


def test_many_threads_get_the_bits_of_one(device):
    engine, x = anybatch.build(classifier(), device=device), random_array(64, 3, 8, 6)
    expected = engine.run(x)["y"]

    def check(seed):
        picks = np.random.default_rng(seed).permutation(64)[: 1 + seed % 64]
        np.testing.assert_array_equal(engine.run(x[picks])["y"], expected[picks])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(200)))


def test_an_index_out_of_range_names_its_node_and_sample(device):
    model = parse_model("g (int64[1] i) => (float[1,2] y) { [lookup] y = Gather(table, i) }", table=random_array(5, 2))
    engine = anybatch.build(model, device=device)
    with pytest.raises(anybatch.Error, match=r"(?s)(?=.*lookup)(?=.*sample 70)"):
        engine.run(ints(*[0] * 70, 5, 0))
    np.testing.assert_array_equal(engine.run(ints(4, -5))["y"], random_array(5, 2)[[4, 0]])


def test_outputs_never_share_memory_with_inputs(device):
    engine = anybatch.build(parse_model("g (float[1,3] x) => (float[1,3] y) { y = Identity(x) }"), device=device)
    x = random_array(2, 3)
    assert not np.shares_memory(engine.run(x)["y"], x)


X = random_array(2, 3, 8, 6)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X[:, :2], "z": X}, r"input 'x': got the shape \[2, 2, 8, 6\], but the model takes \[batch, 3, 8, 6\]"),
        ({"x": X.transpose(0, 2, 3, 1), "z": X}, "NHWC"),
        ({"x": X[0], "z": X}, "this is one sample"),
        ({"x": [X[0], X[1, :2]], "z": X}, "input 'x': sample 1"),
        ({"x": X.astype(np.uint8), "z": X}, "got uint8, but the model takes float32"),
        ({"x": X}, "input 'z' is missing"),
        ({"x": X, "z": X, "Z": X}, r"no input 'Z'\n.*'x', 'z'"),
        ({"x": X, "z": X[:1]}, r"'x' has 2 samples, but 'z' has 1\n.*batch_axis"),
        (X, "each must be given by name"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, message):
    engine = anybatch.build(
        parse_model("g (float[1,3,8,6] x, float[1,3,8,6] z) => (float[1,3,8,6] y) { y = Add(x, z) }")
    )
    with pytest.raises(anybatch.Error, match=message):
        engine.run(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp4"}, r"cannot read 'fp4'\n.*fp32\|tf32\|fp16\|bf16\|int8\|fp8"),
        ({"device": "gpu"}, "cuda:N"),
        ({"device": "cuda:99"}, "(?i)cuda|gpu"),
        ({"max_memory": "lots"}, "max_memory"),
        ({"tune_batch": [0]}, "tune_batch"),
        ({"batch_size": 4}, "no option 'batch_size'"),
        ({"batch_axis": {"input": 0}}, r"names 'input'.*\n.*'x', 'y'"),
        ({"batch_axis": {"x": 4}}, "no axis 4"),
        ({"batch_axis": {"y": 1}}, "axis 1 does not have size 1"),
        ({"shapes": {"x": (1, 3, 9, 9)}}, r"the model takes \[batch, 3, 8, 6\]"),
        ({"layer_precision": {"head*": "fp32"}}, "matches no convolution"),
    ],
)
def test_options_that_mean_nothing_are_refused(options, message):
    with pytest.raises(anybatch.Error, match=message):
        anybatch.build(classifier(), **options)


def test_rows_that_differ_only_now_and_then_do_not_share_a_call():
    model = parse_model("g (int8[3] x) => (int8[3] y) { y = Min(x, ceilings) }", ceilings=np.int8([1, 4, 4]))
    engine = anybatch.build(model, device="cpu")
    assert engine.run(np.int8([[9, 9, 9], [0, 2, 7]]))["y"].tolist() == [[1, 4, 4], [0, 2, 4]]
