"""Models of 512 MiB or more, whose files are mapped. Most of each file here is a hole, which takes no room."""

import os

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, parse_model, random_array

X = random_array(3, 5, 8)
WEIGHTS = {"w": random_array(8, 200, seed=1), "v": random_array(200, 8, seed=2)}
EXPECTED = (X @ WEIGHTS["w"] * 2) @ WEIGHTS["v"]


@pytest.fixture
def path(tmp_path):
    text = """m (float[batch, length, 8] x) => (float[batch, length, 8] y) <float two = {2}> {
        a = MatMul(x, w)
        b = Mul(a, two)
        y = MatMul(b, v)
    }"""
    onnx.save(parse_model(text, **WEIGHTS), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    os.truncate(tmp_path / "weights", 512 << 20)
    return tmp_path / "m.onnx"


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
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    os.truncate(tmp_path / "weights", 512 << 20)
    engine = anybatch.build(tmp_path / "m.onnx", device=device)
    np.testing.assert_allclose(engine.run(x)["y"], np.einsum("kc,nchw->nkhw", w, x) @ (codes * 0.01), atol=1e-3)
    assert engine.report["weight_bytes"] == w.nbytes + codes.nbytes + 40 * 4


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
