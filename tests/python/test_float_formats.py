"""BF16 and FP8 round as ml_dtypes does, on every device."""

import json
import subprocess
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, cosines, ort_per_sample, parse_model, random_array, relative_error, run_command
from test_int8 import CALIB, X, network, overflowing, precisions, weights, with_loud_channel

pytestmark = pytest.mark.filterwarnings("error", "ignore:.* is imitated")
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
W = weights(24, 64, seed=1).T.copy()


def rounded(x, dtype):
    return x.astype(dtype).astype(np.float64)


def sum_tolerance(device):
    """FP8's tensor cores cut each term off 13 bits below the largest."""
    return 2**-11 if multiplies_fp8(device) else 1e-4


def linear(w=W):
    return parse_model(f"g (float[N,5,{len(w)}] x) => (float[N,5,{w.shape[1]}] y) {{ y = MatMul(x, w) }}", w=w)


def test_bf16_rounds_both_operands_and_adds_in_fp32(device):
    x = random_array(7, 5, 64)
    y = anybatch.build(linear(), device=device, precision="bf16").run(x)["y"]
    assert relative_error(y, rounded(x, BF16) @ rounded(W, BF16)) < 1e-5 < 1e-3 < relative_error(y, x @ W)


@pytest.mark.parametrize(
    ("channels", "taps", "settings"),
    [
        (3, 3, {"pads": [1] * 4}),
        (2, 3, {"pads": [1, 0, 2, 1], "strides": [2, 2]}),
        (18, 3, {"dilations": [2, 2]}),
        (36, 1, {"group": 2}),
        (6, 3, {"group": 2}),
        (44, 3, {"pads": [1] * 4, "group": 2}),
        (130, 3, {"pads": [1] * 4}),
        (700, 5, {"pads": [2] * 4}),
    ],
)
def test_a_convolution_in_bf16(channels, taps, settings, device):
    """The last sample is NaN, which must not reach its neighbour."""
    attributes = ", ".join(f"{name} = {value}" for name, value in settings.items())
    text = f"g (float[1,{channels},9,11] x) => (float[1,70,H,W] y) {{ c = Conv<{attributes}>(x, w, b) y = Relu(c) }}"
    w, b = weights(70, channels // settings.get("group", 1), taps, taps, seed=1), random_array(70, seed=2)
    x = random_array(5, channels, 9, 11)
    expected = ort_per_sample(parse_model(text, w=np.float32(rounded(w, BF16)), b=b), np.float32(rounded(x, BF16)))["y"]
    engine = anybatch.build(parse_model(text, w=w, b=b), device=device, precision="bf16")
    assert relative_error(engine.run(np.concatenate([x, x[:1] * np.nan]))["y"][:-1], expected) < 2e-5
    assert_batch_rule(engine, x, batches=(3,))


def test_a_product_of_two_tensors_in_bf16_at_free_sizes(device):
    model = parse_model(
        """g (float[N,T,64] x) => (float[N,T,T] scores, float[N,T,24] y) {
            t = Transpose<perm=[0,2,1]>(x) scores = MatMul(x, t) y = MatMul(x, w) }""",
        w=W,
    )
    engine = anybatch.build(model, device=device, precision="bf16")
    for length in (5, 19):
        x = random_array(3, length, 64)
        outputs, short = engine.run(x), rounded(x, BF16)
        assert relative_error(outputs["scores"], short @ short.transpose(0, 2, 1)) < 1e-5
        assert relative_error(outputs["y"], short @ rounded(W, BF16)) < 1e-5


def test_a_network_in_bf16(device, tmp_path):
    engine = anybatch.build(network(), device=device, precision="bf16")
    found = precisions(engine)
    assert found == dict.fromkeys(found, "bf16") | {"depthwise": "fp32"}
    y = engine.run(X)["y"]
    assert relative_error(y, ort_per_sample(network(), X)["y"]) < 0.01
    assert_batch_rule(engine, X)
    engine.save(tmp_path / "e")
    np.testing.assert_array_equal(anybatch.load(tmp_path / "e", device=device).run(X)["y"], y)


def test_bf16_holds_what_overflows_fp16(device):
    engine = anybatch.build(overflowing(), device=device, precision="bf16")
    assert set(precisions(engine).values()) == {"bf16"}
    assert relative_error(engine.run(X)["y"], ort_per_sample(overflowing(), X)["y"]) < 0.01


def test_weights_that_bf16_would_make_infinite_stay_in_fp32(device):
    w = np.diag(np.full(8, np.finfo(np.float32).min))
    x = np.float32(random_array(2, 5, 8) > 0)
    np.testing.assert_array_equal(anybatch.build(linear(w), device=device, precision="bf16").run(x)["y"], x @ w)


def test_all_precisions_in_one_network(device):
    pins = {"stem": "fp32", "down": "bf16", "wide": "fp8", "shortcut": "fp16", "same": "int8", "depthwise": "fp16"}
    engine = anybatch.build(
        network(), device=device, precision="int8", calib=CALIB, layer_precision=pins, min_similarity=0
    )
    assert precisions(engine) == pins | {"head": "int8"}
    assert relative_error(engine.run(X)["y"], ort_per_sample(network(), X)["y"]) < 0.04


def test_the_guard_raises_what_bf16_spoils(device):
    """The second layer takes away a large offset, which 8 bits of precision cannot carry."""
    model = parse_model(
        """g (float[N,5,64] x) => (float[N,5,24] y) {
            [first] a = MatMul(x, v) b = Add(a, offset) [second] c = MatMul(b, w) y = Sub(c, all) }""",
        v=weights(64, 64, seed=2),
        offset=np.float32(200),
        w=W,
        all=200 * W.sum(0),
    )
    engine = anybatch.build(model, device=device, precision="bf16", calib=random_array(20, 5, 64))
    assert precisions(engine) == {"first": "bf16", "second": "fp32"}


def test_fp8_gives_each_e4m3_number_and_saturates(device):
    """A largest magnitude of 224 makes the scale 1. Halfway between two numbers, the even one is taken."""
    numbers = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    halfway = (numbers[1:] + numbers[:-1]) / 2
    sizes = np.concatenate([numbers, halfway, np.nextafter(halfway, 0), np.nextafter(halfway, 500), [460, 470, 3000]])
    x = np.resize(np.float32([sizes, -sizes]), (13, 5, 16))
    calib = np.clip(random_array(10, 5, 16) * 200, -224, 224)
    engine = anybatch.build(
        linear(np.eye(16, dtype=np.float32)), device=device, precision="fp8", calib=calib, min_similarity=0
    )
    np.testing.assert_allclose(engine.run(x)["y"], rounded(np.clip(x, -448, 448), E4M3), rtol=1e-6, atol=1e-5)


def best_scales(w):
    """For each column, the one that rounds it best of 16 that span an octave."""
    scales = np.abs(w).max(0) / np.arange(448, 224, -14, dtype=np.float32)[:, None, None]
    errors = np.square(rounded(w / scales, E4M3) * scales - w).sum(1)
    return scales[errors.argmin(0), 0, np.arange(w.shape[1])]


def test_fp8_scales_each_filter_and_corrects_its_bias(device):
    w = W * np.float32(10) ** np.linspace(-6, 6, 24, dtype=np.float32)
    calib, x = random_array(30, 5, 64) + 1, random_array(7, 5, 64, seed=1) + 1
    step, scales = 2 * np.abs(calib).max() / 448, best_scales(w)
    codes = rounded(w / scales, E4M3)
    expected = rounded(x / step, E4M3) @ codes * step + calib.mean((0, 1)) @ (w / scales - codes)
    engine = anybatch.build(linear(w), device=device, precision="fp8", calib=calib, min_similarity=0)
    assert relative_error(engine.run(x)["y"] / scales, expected) < sum_tolerance(device)


def test_fp8_scales_by_the_sample_where_calibration_saw_only_zeros(device):
    model = parse_model("g (float[N,5,64] x) => (float[N,5,24] y) { r = Relu(x) y = MatMul(r, w) }", w=W)
    engine = anybatch.build(model, device=device, precision="fp8", calib=-np.abs(random_array(20, 5, 64)))
    x = random_array(4, 5, 64, seed=1) * np.float32([1, 1e-4, 0, 3])[:, None, None]
    r, scales = np.maximum(x, 0), best_scales(W)
    step = np.maximum(r.max((1, 2), keepdims=True) / 448, 1e-30)
    expected = rounded(r / step, E4M3) @ rounded(W / scales, E4M3)
    assert relative_error(engine.run(x)["y"] / step / scales, expected) < 1e-4


@pytest.mark.parametrize("pads", [0, 1])
def test_fp8_rounds_a_picture_less_its_channels_means(pads, device, tmp_path):
    """Half of the channels vary little about a large mean. Padding needs the code 0 to mean 0, and does without."""
    model = parse_model(
        f"""g (float[1,16,8,8] x) => (float[1,16,H,W] y) {{
            [first] a = Conv(x, w) r = Relu(a) y = Conv<pads = {[pads] * 4}>(r, w) }}""",
        w=np.eye(16, dtype=np.float32)[:, :, None, None],
    )
    x = random_array(40, 16, 8, 8) + np.float32([0, 50] * 8)[:, None, None]
    expected = ort_per_sample(model, x)["y"]
    options = {"device": device, "precision": "fp8", "layer_precision": {"first": "fp32"}}
    engine = anybatch.build(model, calib=x, min_similarity=0, save_calib_cache=tmp_path / "c", **options)
    y = engine.run(x)["y"]
    assert np.abs(y[expected == 0]).max() < 1e-4
    error = np.sqrt(np.mean(np.square(y - expected)))
    assert 0.3 < error < 1 if pads else error < 0.05
    assert_batch_rule(engine, x, batches=(3,))
    np.testing.assert_array_equal(anybatch.build(model, calib=tmp_path / "c", **options).run(x)["y"], y)


@pytest.mark.parametrize(("spread", "stem"), [("even", "int8"), ("wide", "fp8")])
def test_a_first_layer_takes_int8_where_fp8_would_blur_its_pixels(spread, stem, device, tmp_path):
    """The filters find edges, which are faint beside the brightness. Values of all magnitudes suit FP8 better."""
    edges = weights(16, 3, 3, 3, seed=1)
    model = parse_model(
        "g (float[1,3,16,16] x) => (float[1,32,14,14] y) { [stem] a = Conv(x, edges) [next] y = Conv(a, w) }",
        edges=edges - edges.mean((2, 3), keepdims=True),
        w=weights(32, 16, 1, 1, seed=2),
    )
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(0, 200, (40, 1, 1, 1)) + rng.integers(0, 56, (40, 3, 16, 16)))
    if spread == "wide":
        x = random_array(40, 3, 16, 16) / np.float32(2 ** (np.arange(40) % 9))[:, None, None, None]
    options = {"device": device, "precision": "fp8"}
    engine = anybatch.build(model, calib=x, save_calib_cache=tmp_path / "c", **options)
    assert precisions(engine) == {"stem": stem, "next": "fp8"}
    y = engine.run(x)["y"]
    assert cosines(y, ort_per_sample(model, x)["y"]).min() > 0.995
    np.testing.assert_array_equal(anybatch.build(model, calib=tmp_path / "c", **options).run(x)["y"], y)


OWN_SCALES = [("fp32", "float"), ("tf32", "float"), ("bf16", "float"), ("fp16", "float16")]


def with_own_scales(dtype):
    """A long linear layer, and its weights. They are positive, and no filter fills its scale."""
    real = np.float16 if dtype == "float16" else np.float32
    codes, scales = (np.abs(weights(24, 16384, seed=1).T) * 2000).astype(E4M3), real(np.linspace(1e-3, 5e-3, 24))
    text = f"""g ({dtype}[N,5,16384] x) => ({dtype}[N,5,24] y) {{
        q = QuantizeLinear<output_dtype = 17>(x, step) d = DequantizeLinear(q, step)
        w = DequantizeLinear(codes, scales) [layer] y = MatMul(d, w) }}"""
    return parse_model(text, 21, step=real(1 / 64), codes=codes, scales=scales), np.float64(codes) * scales


@pytest.mark.parametrize(("precision", "dtype"), OWN_SCALES)
def test_a_models_own_scales_take_fp8_kernels_unless_it_is_fp32(precision, dtype, tmp_path):
    onnx.save(with_own_scales(dtype)[0], tmp_path / "m.onnx")
    for target in ("sm_86", "sm_89", "sm_90"):
        flags = "--plan", "--json", "--precision", precision, "--target", target
        plan = json.loads(run_command("inspect", tmp_path / "m.onnx", *flags).stdout)["plan"]
        assert (", fp8, of layer" in plan) == (precision != "fp32" and target != "sm_86")


@pytest.mark.parametrize(("precision", "dtype"), OWN_SCALES)
def test_a_long_sum_of_positive_fp8_terms_does_not_drift(precision, dtype, device):
    """If it were never promoted to FP32, it would lose several percent on the tensor cores."""
    model, w = with_own_scales(dtype)
    x = np.abs(random_array(3, 5, 16384, dtype=np.float16 if dtype == "float16" else np.float32))
    engine = anybatch.build(model, device=device, precision=precision)
    assert (precisions(engine)["layer"] == "fp8") == (multiplies_fp8(device) and precision != "fp32")
    error = relative_error(engine.run(x)["y"], rounded(x * 64, E4M3) / 64 @ w)
    assert error < (1e-5 if precision == "fp32" else 5e-3)
    assert_batch_rule(engine, x, batches=(2,))


def test_a_network_in_fp8(device, tmp_path):
    options = {"device": device, "precision": "fp8"}
    engine = anybatch.build(network(), calib=CALIB, min_similarity=0, save_calib_cache=tmp_path / "c", **options)
    assert {name for name, precision in precisions(engine).items() if precision != "fp8"} == {"depthwise"}
    y = engine.run(X)["y"]
    assert relative_error(y, ort_per_sample(network(), X)["y"]) < 0.08
    assert_batch_rule(engine, X, batches=(2, 33))
    engine.save(tmp_path / "e")
    for again in (
        anybatch.load(tmp_path / "e", device=device),
        anybatch.build(network(), calib=tmp_path / "c", **options),
    ):
        np.testing.assert_array_equal(again.run(X)["y"], y)
    with pytest.raises(anybatch.Error, match="calibrated range"):
        engine.run(X * 255)
    with pytest.raises(anybatch.Error, match="fp8 needs calibration data"):
        anybatch.build(network(), **options)


def test_fp8_takes_a_loud_channel_but_the_guard_raises_a_deafening_one(device):
    for loudness, third in [(300, "fp8"), (300_000, "fp32")]:
        model = with_loud_channel(loudness)
        engine = anybatch.build(model, device=device, precision="fp8", calib=CALIB, min_similarity=0.95)
        assert (precisions(engine)["first"], precisions(engine)["third"]) == ("fp8", third)
        assert cosines(engine.run(X)["y"], ort_per_sample(model, X)["y"]).min() > 0.99


def compute_capability():
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return float(subprocess.run(query, check=True, capture_output=True).stdout)


def multiplies_bf16(device):
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text() if device == "cpu" else compute_capability() >= 8


def multiplies_fp8(device):
    return device != "cpu" and compute_capability() >= 8.9


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "fp8", "calib": CALIB}], ids=["bf16", "fp8"])
def test_an_imitation_says_so(options, device, tmp_path):
    is_real = multiplies_bf16(device) if options["precision"] == "bf16" else multiplies_fp8(device)
    for make in (
        lambda: anybatch.build(network(), device=device, **options),
        lambda: anybatch.load(tmp_path / "e", device=device),
    ):
        with nullcontext() if is_real else pytest.warns(UserWarning, match="is imitated.*will not be faster"):
            engine = make()
        engine.save(tmp_path / "e")
    assert device != "cpu" or is_real == any(layer["kernel"].endswith("bf16") for layer in engine.report["layers"])
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "y.npz", **ort_per_sample(network(), X))
    done = run_command(
        "verify", tmp_path / "e", tmp_path / "x.npy", "--expect", tmp_path / "y.npz", "--json", "--device", device
    )
    assert min(layer["mean"] for layer in json.loads(done.stdout)["layers"]) > 0.99


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_trtexec_takes_them(precision, device, tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    np.save(tmp_path / "c.npy", CALIB)
    flags = [
        f"--{precision}",
        "--precisionConstraints=obey",
        "--layerPrecisions=stem:fp16,head:bf16",
        "--skipInference",
    ]
    flags += [f"--calib={tmp_path}/c.npy", "--min-similarity=0"] if precision == "fp8" else []
    run_command("trtexec", f"--onnx={tmp_path}/m.onnx", f"--saveEngine={tmp_path}/e", f"--device={device}", *flags)
    found = precisions(anybatch.load(tmp_path / "e", device=device))
    assert (found["stem"], found["same"], found["head"]) == ("fp16", precision, "bf16")
