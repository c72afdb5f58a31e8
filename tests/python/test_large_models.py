"""Models of 512 MiB or more, whose files are mapped. Most of each file here is a hole, which takes no room."""

import os

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, parse_model, random_array, relative_error

X = random_array(3, 5, 8)
WEIGHTS = {"w": random_array(8, 200, seed=1), "v": random_array(200, 8, seed=2)}
EXPECTED = (X @ WEIGHTS["w"] * 2) @ WEIGHTS["v"]


def saved_as_large(model, folder):
    """The hole has filters that nothing reads, so many that the model's others get no room to be transformed in."""
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights")
    unread = model.graph.initializer.add(name="unread", dims=[2048, 1024, 3, 3], data_type=onnx.TensorProto.FLOAT)
    unread.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights", "offset": 1 << 20, "length": 4 * np.prod(unread.dims)}.items():
        unread.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    os.truncate(folder / "weights", 512 << 20)
    return folder / "m.onnx"


@pytest.fixture
def path(tmp_path):
    text = """m (float[batch, length, 8] x) => (float[batch, length, 8] y) <float two = {2}> {
        a = MatMul(x, w)
        b = Mul(a, two)
        y = MatMul(b, v)
    }"""
    return saved_as_large(parse_model(text, **WEIGHTS), tmp_path)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.3)])
def test_mapped_weights_give_the_right_values(path, precision, tolerance, device):
    engine = anybatch.build(path, device=device, precision=precision)
    for length in (5, 2):
        np.testing.assert_allclose(engine.run(X[:, :length])["y"], EXPECTED[:, :length], atol=tolerance)
    assert_batch_rule(engine, X, batches=(2, 7))


def test_mapped_pointwise_filters_and_8_bit_weights(device, tmp_path):
    text = """m (float[batch, 8, 5, 64] x) => (float[batch, 200, 5, 40] y) <float scale = {0.01}> {
        a = Conv(x, w)
        v = DequantizeLinear(codes, scale)
        y = MatMul(a, v)
    }"""
    x, w, codes = random_array(3, 8, 5, 64), WEIGHTS["w"].T, np.int8(random_array(64, 40, seed=3) * 20)
    model = parse_model(text, w=w[..., None, None], codes=codes)
    engine = anybatch.build(saved_as_large(model, tmp_path), device=device)
    np.testing.assert_allclose(engine.run(x)["y"], np.einsum("kc,nchw->nkhw", w, x) @ (codes * 0.01), atol=1e-3)
    assert engine.report["weight_bytes"] == w.nbytes + codes.nbytes + 40 * 4


LAYERS = {
    "3x3": ("Conv<pads = [1, 1, 1, 1]>(x, w)", (43, 40, 3, 3)),
    "dilated": ("Conv<dilations = [2, 2], pads = [2, 2, 2, 2]>(x, w)", (32, 40, 3, 3)),
    "strided": ("Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(x, w)", (24, 40, 5, 5)),
    "grouped": ("Conv<group = 2>(x, w)", (22, 20, 3, 3)),
    "depthwise": ("Conv<group = 40, pads = [3, 3, 3, 3]>(x, w)", (40, 1, 7, 7)),
    "transposed": ("ConvTranspose<strides = [2, 2]>(x, w)", (40, 9, 4, 4)),
    "matrix": ("Transpose<perm = [0, 2, 3, 1]>(x) v = Transpose(w) z = MatMul(y, v)", (300, 40)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("stored", [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_layers_of_any_stored_type_at_any_size(layer, stored, device, tmp_path):
    nodes, shape = LAYERS[layer]
    result = "z" if layer == "matrix" else "y"
    text = f"m (float[batch, 40, h, l] x) => (float[batch, a, b, c] {result}) {{ w = Cast<to = 1>(s) y = {nodes} }}"
    weights = random_array(*shape, seed=1).astype(onnx.helper.tensor_dtype_to_np_dtype(stored))
    engine = anybatch.build(saved_as_large(parse_model(text, s=weights), tmp_path), device=device, precision="fp32")
    for size in ((3, 3), (6, 6), (9, 9), (21, 38)):  # Winograd's method has a tile for each but the first.
        x = random_array(3, 40, *size)
        expected = ort_per_sample(parse_model(text, s=np.float32(weights)), x)[result]
        assert relative_error(engine.run(x)[result], expected) < 1e-5
        assert_batch_rule(engine, x, batches=(2, 7))


@pytest.mark.filterwarnings("ignore:bf16 is imitated")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 2e-3), ("bf16", 1e-2)])
def test_16_bit_weights_stay_so_on_the_cpu(precision, tolerance, tmp_path):
    text = """m (float16[batch, 64, 16, 16] x) => (float16[batch, 500] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = GlobalMaxPool(a)
        c = Flatten(b)
        y = MatMul(c, v)
    }"""
    x, w, v = (random_array(*shape, dtype=np.float16) / 8 for shape in [(3, 64, 16, 16), (96, 64, 3, 3), (96, 500)])
    path = saved_as_large(parse_model(text, w=w, v=v), tmp_path)
    room = (w.nbytes + v.nbytes) * 5 // 4 + anybatch.build(path, device="cpu").report["bytes_per_sample"]
    engine = anybatch.build(path, device="cpu", precision=precision, max_memory=room)
    in_f32 = parse_model(text.replace("float16", "float"), w=np.float32(w), v=np.float32(v))
    assert relative_error(engine.run(x)["y"], ort_per_sample(in_f32, np.float32(x))["y"]) < tolerance
    assert engine.report["weight_bytes"] == w.nbytes + v.nbytes
    assert_batch_rule(engine, x, batches=(2, 7))


@pytest.mark.parametrize("depth", [600, 601])
@pytest.mark.parametrize(("dtype", "low", "high"), [(np.int8, -128, 128), (np.int8, -64, 64), (np.uint8, 0, 256)])
def test_products_of_integers_are_exact(dtype, low, high, depth, device, tmp_path):
    text = f"""m (uint8[batch, length, {depth}] x) => (int32[batch, length, 43] y) {{
        y = MatMulInteger(x, w, x_zero, w_zero)
    }}"""
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (3, 9, depth), np.uint8), rng.integers(low, high, (depth, 43), dtype)
    path = saved_as_large(parse_model(text, w=w, x_zero=np.uint8(100), w_zero=dtype(3)), tmp_path)
    engine = anybatch.build(path, device=device)
    for rows in (x, x[:1, :1]):
        np.testing.assert_array_equal(engine.run(rows)["y"], (np.int32(rows) - 100) @ (np.int32(w) - 3))


@pytest.mark.parametrize(("dtype", "weight"), [(np.float32, -1e6), (np.float16, 3e-5)])
def test_a_layer_whose_weights_do_not_suit_fp16_stays_in_fp32(dtype, weight, device, tmp_path):
    text = "m (float[batch, 8] x) => (float[batch, 200] y) { w = Cast<to = 1>(stored) y = MatMul(x, w) }"
    stored = dtype(WEIGHTS["w"] * 1e-6)
    stored[3, 7] = weight
    engine = anybatch.build(saved_as_large(parse_model(text, stored=stored), tmp_path), device=device, precision="fp16")
    assert relative_error(engine.run(X[0])["y"], X[0] @ np.float32(stored)) < 1e-5


def test_a_mapped_engine_can_be_saved_over_itself(path):
    file = path.with_suffix(".engine")
    anybatch.build(path).save(file)
    engine = anybatch.load(file)
    engine.save(file)
    for each in (engine, anybatch.load(file)):
        np.testing.assert_allclose(each.run(X)["y"], EXPECTED, atol=1e-3)
    file.unlink()


def test_weights_that_were_written_over_are_refused(path):
    engine = anybatch.build(path)
    engine.run(X)
    path.with_name("weights").write_bytes(b"")
    for use in (lambda: engine.run(X), lambda: engine.run(X[:, :1]), lambda: engine.save(path.with_suffix(".engine"))):
        with pytest.raises(anybatch.Error, match=r"weights' has changed.*\n.*again"):
            use()
