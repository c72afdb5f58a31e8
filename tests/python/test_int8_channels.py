"""Channels of unlike sizes keep their bits in INT8, with no layer raised."""

import json

import numpy as np
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, parse_model, random_array, relative_error, run_command

SIZES = np.float32(2) ** -np.arange(0, 8, 0.5, dtype=np.float32)[:, None, None, None]
OUTLIER = np.float32(np.where(np.arange(32) == 5, 100, 1))


def convolutions(between, filters, **attributes):
    """The first gives channels of very unlike sizes, and the filters of the next undo that."""
    settings = "".join(f", {name} = {value}" for name, value in attributes.items())
    return parse_model(
        f"""g (float[1, 4, 8, 8] x) => (float[1, C, 8, 8] y) {{
            a = Conv(x, first, bias) {between} y = Conv<pads = [1, 1, 1, 1]{settings}>(b, second) }}""",
        first=random_array(16, 4, 1, 1, seed=1) * SIZES,
        bias=np.abs(random_array(16, seed=2)) * SIZES.ravel(),
        second=filters,
        gains=random_array(16, 1, 1, 1, seed=5),
        low=np.float32(0),
        high=np.float32(6),
    )


def depthwise(*sizes):
    sizes = np.concatenate(sizes)
    return random_array(len(sizes), 1, 3, 3, seed=3) / sizes


MODELS = {
    "relu6": (convolutions("b = Clip(a, low, high)", depthwise(SIZES), group=16), (4, 8, 8)),
    "swish": (convolutions("s = Sigmoid(a) b = Mul(a, s)", depthwise(SIZES.repeat(2, 0)), group=16), (4, 8, 8)),
    "concat": (convolutions("r = Relu(a) b = Concat<axis = 1>(r, a)", depthwise(SIZES, SIZES), group=32), (4, 8, 8)),
    "residual": (
        convolutions("r = Relu(a) c = Conv<group = 16>(r, gains) b = Add(r, c)", depthwise(SIZES), group=16),
        (4, 8, 8),
    ),
    "outlier": (
        parse_model(
            """g (float[1, 24, 32] x) => (float[1, 24, 32] y) {
                n = LayerNormalization(x, gain) y = MatMul(n, weights) }""",
            gain=OUTLIER,
            weights=random_array(32, 32, seed=4) / OUTLIER[:, None],
        ),
        (24, 32),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_unlike_channels(name, device, tmp_path):
    model, shape = MODELS[name]
    calib, x = random_array(64, *shape), random_array(8, *shape, seed=9)
    options = {"precision": "int8", "device": device}
    engine = anybatch.build(model, calib=calib, min_similarity=0, save_calib_cache=tmp_path / "c", **options)
    y, expected = engine.run(x)["y"], ort_per_sample(model, x)["y"]
    assert {layer["precision"] for layer in engine.report["layers"] if layer["multiply_adds"]} == {"int8"}
    assert relative_error(y, expected) < 0.05
    assert_batch_rule(engine, x, batches=(3,))

    engine.save(tmp_path / "e")
    np.testing.assert_array_equal(anybatch.load(tmp_path / "e", device=device).run(x)["y"], y)
    np.testing.assert_array_equal(anybatch.build(model, calib=tmp_path / "c", **options).run(x)["y"], y)
    np.save(tmp_path / "x.npy", x)
    verified = json.loads(
        run_command("verify", tmp_path / "e", tmp_path / "x.npy", "--json", "--device", device).stdout
    )
    assert min(layer["mean"] for layer in verified["layers"]) > 0.995

    # A cache from before the shares has one scale for all channels, which shows that this model needs them.
    lines = (tmp_path / "c").read_text().splitlines(keepends=True)
    (tmp_path / "c").write_text("".join(line for line in lines if "~anybatch/share" not in line))
    assert relative_error(anybatch.build(model, calib=tmp_path / "c", **options).run(x)["y"], expected) > 0.1


@pytest.mark.parametrize("smooth", [True, False])
def test_the_errors_of_neighbouring_taps_cancel_on_a_smooth_picture(smooth, device, tmp_path):
    """The pixels are codes already, so all the error is the weights'. On noise, the nearest weights are best."""
    w = random_array(32, 4, 5, 5)
    steps = np.abs(w).max((1, 2, 3), keepdims=True) / 127
    model, nearest = (
        parse_model("g (float[1, 4, 16, 16] x) => (float[1, 32, 12, 12] y) { y = Conv(x, w) }", w=own)
        for own in (w, np.round(w / steps) * steps)
    )
    x = random_array(64, 4, 16, 16, seed=1) + smooth * 4 * random_array(64, 4, 1, 1, seed=2)
    x = np.round(x / np.abs(x).max() * 127)
    expected = ort_per_sample(model, x)["y"]
    options = {"precision": "int8", "device": device}
    engine = anybatch.build(model, calib=x, calib_method="minmax", save_calib_cache=tmp_path / "c", **options)
    y = engine.run(x)["y"]
    gain = relative_error(y, expected) / relative_error(ort_per_sample(nearest, x)["y"], expected)
    assert gain < (0.5 if smooth else 1.02)
    engine.save(tmp_path / "e")
    for again in (anybatch.load(tmp_path / "e", device=device), anybatch.build(model, calib=tmp_path / "c", **options)):
        np.testing.assert_array_equal(again.run(x)["y"], y)


@pytest.mark.parametrize("pads", [0, 1])
def test_a_tensor_that_dips_below_zero_gets_a_zero_point(pads, device, tmp_path):
    """Its 255 steps then span what it holds. A padded filter needs the code 0 to mean 0, and does without."""
    model = parse_model(
        f"""g (float[1, 16, 8, 8] x) => (float[1, 16, H, W] y) {{
            s = Sigmoid(x) a = Mul(x, s) y = Conv<pads = {[pads] * 4}>(a, w) }}""",
        w=np.eye(16, dtype=np.float32)[:, :, None, None],
    )
    x = np.clip(random_array(40, 16, 8, 8) * 2, -4, 4)
    swish = x / (1 + np.exp(-x))
    options = {"precision": "int8", "device": device}
    engine = anybatch.build(model, calib=x, calib_method="minmax", save_calib_cache=tmp_path / "c", **options)
    y = engine.run(x)["y"]
    step = swish.max() / 127 if pads else np.ptp(swish) / 255
    assert np.abs(y - np.pad(swish, [(0, 0), (0, 0), (pads, pads), (pads, pads)])).max() == pytest.approx(
        step / 2, 0.02
    )
    engine.save(tmp_path / "e")
    for again in (anybatch.load(tmp_path / "e", device=device), anybatch.build(model, calib=tmp_path / "c", **options)):
        np.testing.assert_array_equal(again.run(x)["y"], y)
