"""Calibration, the accuracy guard and `anybatch verify`."""

import json
import struct

import numpy as np
import onnx
import PIL.Image
import pytest

import anybatch
from helpers import (
    assert_batch_rule,
    cosines,
    ort_per_sample,
    ort_session,
    parse_model,
    random_array,
    relative_error,
    run_command,
)

pytestmark = pytest.mark.filterwarnings("error")
CALIB = random_array(53, 3, 16, 16, seed=10)
X = random_array(9, 3, 16, 16, seed=11)


def weights(*shape, seed):
    return random_array(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def network(batch=1):
    """A stem, a max pool, both kinds of residual block, a concatenation, a depthwise layer and a head."""
    return parse_model(
        f"""g (float[{batch},3,16,16] x) => (float[{batch},10] y) {{
            [stem] c0 = Conv<pads=[1,1,1,1]>(x, w0, b0)
            r0 = Relu(c0)
            p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r0)
            [down] c1 = Conv<pads=[1,1,1,1]>(p, w1)
            r1 = Relu(c1)
            [wide] c2 = Conv(r1, w2)
            [shortcut] c3 = Conv(p, w3)
            s1 = Add(c2, c3)
            r2 = Relu(s1)
            [same] c4 = Conv<pads=[1,1,1,1]>(r2, w4)
            s2 = Add(c4, r2)
            r3 = Relu(s2)
            both = Concat<axis=1>(r3, r1)
            [depthwise] c5 = Conv<group=48>(both, w5)
            mean = ReduceMean<axes=[2,3], keepdims=0>(c5)
            [head] y = Gemm<transB=1>(mean, w6, b6)
        }}""",
        w0=weights(16, 3, 3, 3, seed=0),
        b0=random_array(16, seed=1) / 4,
        w1=weights(16, 16, 3, 3, seed=2),
        w2=weights(32, 16, 1, 1, seed=3),
        w3=weights(32, 16, 1, 1, seed=4),
        w4=weights(32, 32, 3, 3, seed=5),
        w5=weights(48, 1, 3, 3, seed=6),
        w6=weights(10, 48, seed=7),
        b6=random_array(10, seed=8) / 4,
    )


def int8(calib=CALIB, model=None, **options):
    return anybatch.build(model or network(), precision="int8", calib=calib, **options)


def precisions(engine):
    """Of the products, which alone have names of their own here. A layer may hold two that are joined."""
    products = [layer for layer in engine.report["layers"] if layer["multiply_adds"]]
    return {node: layer["precision"] for layer in products for node in layer["nodes"] if node.islower()}


def read_cache(path):
    """The scales of tensors."""
    entries = (line.rsplit(": ", 1) for line in path.read_text().splitlines()[1:] if not line.startswith("~"))
    return {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in entries}


@pytest.mark.parametrize("method", ["auto", "entropy", "minmax", "percentile", "mse"])
def test_every_layer_runs_in_int8_and_stays_accurate(method, device):
    engine = int8(device=device, calib_method=method)
    assert precisions(engine) == dict.fromkeys(
        ["stem", "down", "wide", "shortcut", "same", "depthwise", "head"], "int8"
    )
    assert relative_error(engine.run(X)["y"], ort_per_sample(network(), X)["y"]) < 0.03
    calibration = engine.report["calibration"]
    assert calibration["samples"] == len(CALIB)
    assert calibration["method"] == method or method == "auto"
    assert_batch_rule(engine, X)


@pytest.mark.parametrize("batch", [1, 5])
def test_scales_do_not_depend_on_batches_order_or_source(batch, device, tmp_path):
    np.save(tmp_path / "c.npy", CALIB)
    np.savez_compressed(tmp_path / "c.npz", x=CALIB[::-1])
    CALIB.tofile(tmp_path / "raw.cache")
    shuffled = np.random.default_rng(0).permutation(CALIB)
    sources = [
        CALIB,
        (shuffled[i : i + 3] for i in range(0, len(CALIB), 3)),
        [{"x": part.astype(np.float64)} for part in np.split(shuffled, [1, 1, 30])],
        *sorted(tmp_path.iterdir()),
    ]
    results = set()
    for source in sources:
        engine = int8(source, network(batch), device=device, save_calib_cache=tmp_path / "scales")
        results.add(((tmp_path / "scales").read_text(), engine.run(X)["y"].tobytes()))
    assert len(results) == 1


def test_minmax_scales_are_the_largest_magnitudes_over_127(device, tmp_path):
    calib = CALIB.copy()
    calib[-1, 0, 0, 0] = -40  # In the last, partial batch.
    int8(calib, device=device, calib_method="minmax", min_similarity=0, save_calib_cache=tmp_path / "scales")
    assert (tmp_path / "scales").read_text().startswith("TRT-8602-MinMaxCalibration\n")
    scales = read_cache(tmp_path / "scales")
    assert scales.keys() == {"x", "r0", "r1", "r2", "r3", "mean"} | (scales.keys() & {"c2", "c3"})
    tapped = network()
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in scales if name != "x")
    tensors = ort_per_sample(tapped, calib) | {"x": calib}
    assert scales == pytest.approx({name: np.abs(tensors[name]).max() / 127 for name in scales}, rel=1e-5)


@pytest.mark.parametrize("method", ["entropy", "percentile"])
def test_a_lone_outlier_is_clipped(method, tmp_path):
    calib = random_array(200, 3, 16, 16)
    calib[7, 0, 0, 0] = 60
    int8(calib, calib_method=method, min_similarity=0, save_calib_cache=tmp_path / "scales")
    assert 3 < read_cache(tmp_path / "scales")["x"] * 127 < 10


def test_a_folder_of_images_is_preprocessed_as_for_a_run(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8)
    for i, image in enumerate(pixels):
        PIL.Image.fromarray(image).save(tmp_path / f"{i}.png")
    (tmp_path / "labels.csv").write_text("file,class\n")
    from_files = int8(tmp_path, preprocess="mean=128 std=64")
    from_arrays = int8((pixels.transpose(0, 3, 1, 2).astype(np.float32) - 128) / 64)
    np.testing.assert_array_equal(from_files.run(X)["y"], from_arrays.run(X)["y"])


def test_a_tensorrt_cache_as_people_have_it(device, tmp_path):
    int8(device=device, save_calib_cache=tmp_path / "scales")
    lines = [line for line in (tmp_path / "scales").read_text().splitlines() if not line.startswith("~")]
    lines += ["", "(Unnamed Layer* 4) [Convolution]_output: 3c010a14"]
    (tmp_path / "data.npy").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    engine = int8(tmp_path / "data.npy", device=device)
    assert set(precisions(engine).values()) == {"int8"}
    assert relative_error(engine.run(X)["y"], ort_per_sample(network(), X)["y"]) < 0.03

    (tmp_path / "partial").write_text("\n".join(line for line in lines if not line.startswith("mean")))
    with pytest.warns(UserWarning, match="no scale for 'mean'"):
        assert precisions(int8(tmp_path / "partial", device=device))["head"] == "fp16"


def test_layers_are_pinned_by_node_or_output_name(device):
    engine = int8(device=device, layer_precision={"s*": "fp16", "s*t*m": "fp32", "y": "fp16"})
    raised = {name: precision for name, precision in precisions(engine).items() if precision != "int8"}
    assert raised == {"stem": "fp32", "shortcut": "fp16", "same": "fp16", "head": "fp16"}
    assert relative_error(engine.run(X)["y"], ort_per_sample(network(), X)["y"]) < 0.03


def with_loud_channel(loudness, ending="y = Identity(z)", output="float[1,8,14,14] y"):
    """One channel between `second` and `third` is far louder than those that matter."""
    second, third = weights(8, 8, 1, 1, seed=1), weights(8, 8, 1, 1, seed=2)
    second[0] *= loudness
    third[:, 0] /= loudness
    return parse_model(
        f"""g (float[1,3,16,16] x) => ({output}) {{
            [first] a = Conv(x, w1)
            [second] b = Conv(a, w2)
            [third] z = Conv(b, w3)
            {ending}
        }}""",
        w1=weights(8, 3, 3, 3, seed=0),
        w2=second,
        w3=third,
    )


def test_the_guard_raises_just_the_sensitive_layer(device):
    model = with_loud_channel(300)
    expected = ort_per_sample(model, X)["y"]
    assert cosines(int8(model=model, device=device, min_similarity=0).run(X)["y"], expected).max() < 0.95
    engine = int8(model=model, device=device)
    assert precisions(engine) == {"first": "int8", "second": "int8", "third": "fp16"}
    assert engine.report["calibration"]["raised_layers"] == ["third"]
    assert cosines(engine.run(X)["y"], expected).min() > 0.99


def deep(gains):
    """Sixty rotations. The first channel that layer i reads is gains[i] times as large, and its weights undo that."""
    rng, filters = np.random.default_rng(0), {}
    for i in range(60):
        w = np.linalg.qr(rng.normal(size=(32, 32)))[0]
        w[0] /= gains.get(i, 1)
        w[:, 0] *= gains.get(i + 1, 1)
        filters[f"w{i}"] = np.float32(w)
    nodes = " ".join(f"[layer{i}] x{i + 1} = MatMul(x{i}, w{i})" for i in range(60))
    return parse_model(f"g (float[1,4,32] x0) => (float[1,4,32] x60) {{ {nodes} }}", **filters)


def test_the_guard_finds_a_few_layers_among_many():
    engine = int8(random_array(40, 4, 32), deep({7: 500, 8: 500, 41: 500}), device="cpu", min_similarity=0.98)
    assert sorted(engine.report["calibration"]["raised_layers"]) == ["layer41", "layer7", "layer8"]


def test_the_guard_finds_the_layer_that_one_sample_overflows():
    for loud in range(3):
        calib = random_array(60, 4, 32)
        calib[loud] *= 300
        engine = anybatch.build(deep({23: 1000}), device="cpu", precision="fp16", calib=calib)
        assert engine.report["calibration"]["raised_layers"] == ["layer23"]


def test_the_guard_measures_before_an_argmax():
    engine = int8(model=with_loud_channel(300, "y = ArgMax<axis=1>(z)", "int64[1,1,14,14] y"))
    assert [each["tensor"] for each in engine.report["calibration"]["similarity"]] == ["z"]
    assert precisions(engine)["third"] == "fp16"


def test_the_guard_sees_errors_in_a_single_number():
    ending = "top = ReduceMax(z) y = Exp(top)"
    assert precisions(int8(model=with_loud_channel(300, ending, "float[1,1,1,1] y")))["third"] == "fp16"


def test_the_guard_says_when_it_cannot_succeed():
    with pytest.warns(UserWarning, match="could not reach min_similarity"):
        int8(model=with_loud_channel(300), layer_precision={"third": "int8"})


def test_unlike_ranges_never_share_a_scale(device):
    model = parse_model(
        """g (float[1,3,16,16] x) => (float[1,4,16,16] y) {
            a = Conv(x, large)
            b = Conv(x, small)
            both = Concat<axis=1>(a, b)
            [mixer] y = Conv(both, w)
        }""",
        large=weights(4, 3, 1, 1, seed=0) * 640,
        small=weights(4, 3, 1, 1, seed=1),
        w=weights(4, 8, 1, 1, seed=2) / np.float32([640] * 4 + [1] * 4)[:, None, None],
    )
    engine = int8(model=model, device=device, min_similarity=0)
    assert precisions(engine)["mixer"] == "fp16"
    assert relative_error(engine.run(X)["y"], ort_per_sample(model, X)["y"]) < 0.03


def test_bias_correction_removes_the_shift_of_rounded_weights(device):
    w = np.full((1, 64, 1, 1), 0.003, np.float32)  # All but the first round to zero.
    w[0, 0] = 1
    model = parse_model("g (float[1,64,2,2] x) => (float[1,1,2,2] y) { y = Conv(x, w) }", w=w)
    x = np.random.default_rng(0).random((50, 64, 2, 2), np.float32)
    error = int8(x, model, device=device, min_similarity=0).run(x)["y"] - ort_per_sample(model, x)["y"]
    assert abs(error.mean()) < 0.002 < 63 * 0.003 * x.mean() / 10


def overflowing():
    """`b` passes the range of FP16, though no constant does."""
    return parse_model(
        """g (float[1,3,16,16] x) => (float[1,8,16,16] y) {
            [first] a = Conv(x, w1)
            [second] b = Conv(a, w2)
            [third] y = Conv(b, w3)
        }""",
        w1=weights(8, 3, 1, 1, seed=0) * 1000,
        w2=weights(8, 8, 1, 1, seed=1) * 1000,
        w3=weights(8, 8, 1, 1, seed=2) / 100,
    )


def test_calib_raises_the_layers_that_overflow_fp16(device):
    engine = anybatch.build(overflowing(), device=device, precision="fp16", calib=CALIB)
    assert precisions(engine)["first"] == "fp16"
    assert relative_error(engine.run(X)["y"], ort_per_sample(overflowing(), X)["y"]) < 0.01


def test_what_cannot_give_a_good_engine_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "raw").write_bytes(CALIB.tobytes()[:5000])
    (tmp_path / "other").write_text("TRT-7103-EntropyCalibration2\nx: 3c010a14\nconv:0: 3c010a14\nrelu:0: 3c010a14\n")
    (tmp_path / "broken").write_text("TRT-7103-EntropyCalibration2\nx: 0.0078\n")
    with_nan = CALIB.copy()
    with_nan[31, 1, 2, 3] = np.nan
    refusals = [
        ({"calib": None}, r"needs calibration data.*\n.*give calib"),
        ({"calib": CALIB, "precision": "fp32"}, r"calib would be ignored.*\n.*int8"),
        ({"calib": tmp_path / "empty", "preprocess": "imagenet size=16"}, "is empty"),
        ({"calib": CALIB[:0]}, "no samples"),
        ({"calib": tmp_path / "raw"}, r"(?s)5000.*3072"),
        ({"calib": with_nan}, "sample 31 of input 'x' holds NaN"),
        ({"calib": CALIB[:, :2]}, r"calib: input 'x': got the shape"),
        ({"calib": tmp_path / "other"}, r"do not match the model.*'conv:0'.*'r0'"),
        ({"calib": tmp_path / "broken"}, "line 2"),
    ]
    for options, message in refusals:
        with pytest.raises(anybatch.Error, match=message):
            anybatch.build(network(), **{"precision": "int8"} | options)


@pytest.mark.parametrize(
    ("calib", "message"),
    [(CALIB[:3], "only 3 samples"), (np.zeros_like(CALIB), "constant"), (CALIB[[0] * 20], "all the same")],
)
def test_poor_samples_get_a_warning(calib, message):
    with pytest.warns(UserWarning, match=message):
        assert np.isfinite(int8(calib).run(X)["y"]).all()


def test_verify_reports_outputs_layers_and_expected_results(device, tmp_path):
    engine = int8(device=device)
    engine.save(tmp_path / "m.engine")
    expected = ort_per_sample(network(), X)
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "right.npz", **expected)
    np.savez(tmp_path / "wrong.npz", y=-expected["y"])
    command = ["verify", tmp_path / "m.engine", tmp_path / "x.npy", "--device", device]

    found = json.loads(run_command(*command, "--json", "--expect", tmp_path / "right.npz").stdout)
    assert (found["passed"], found["batch_rule"], found["samples"]) == (True, True, len(X))
    y = engine.run(X)["y"]
    for (output,) in [found["outputs"], found["expected"]]:
        assert output["relative_error"] == pytest.approx(relative_error(y, expected["y"]), rel=1e-2)
        assert output["lowest"] == pytest.approx(cosines(y, expected["y"]).min(), abs=1e-6)
    layers = {layer["tensor"]: layer["mean"] for layer in found["layers"]}
    assert {"r0", "r2", "c5", "y"} <= layers.keys()
    assert all(0.99 < cosine < 1 for cosine in layers.values())

    assert "differs from the expected" in run_command(*command, "--expect", tmp_path / "wrong.npz", status=1).stderr


def test_verify_names_the_layer_that_overflows(device, tmp_path):
    onnx.save(overflowing(), tmp_path / "m.onnx")
    done = run_command("verify", tmp_path / "m.onnx", "--device", device, "--precision", "fp16")
    assert "batch rule: holds" in done.stdout
    assert done.stderr.count("overflowed FP16 at 'third'") == 1


def test_several_inputs_and_free_sizes(device):
    model = parse_model(
        """g (float[N,1,H,W] grey, float[N,4] style, float gain) => (float[N,8,H,W] y) {
            [image] a = Conv<pads=[1,1,1,1]>(grey, w)
            [vector] b = MatMul(style, m)
            column = Unsqueeze(b, axes)
            sum = Add(a, column)
            y = Mul(sum, gain)
        }""",
        w=weights(8, 1, 3, 3, seed=0),
        m=weights(4, 8, seed=1),
        axes=np.array([2, 3]),
    )

    def batch(size, seed):
        grey, style = random_array(10, 1, size, size, seed=seed), random_array(10, 4, seed=seed + 1)
        return {"grey": grey, "style": style, "gain": np.array(seed, np.float32)}

    engine = int8([batch(8, 1), batch(12, 3)], model, device=device)
    assert precisions(engine) == {"image": "int8", "vector": "int8"}
    inputs = batch(10, 5)
    assert cosines(engine.run(inputs)["y"], ort_session(model).run(None, inputs)[0]).min() > 0.99


def test_layers_after_a_host_step_are_calibrated(device):
    model = parse_model(
        """g (float[1,6,16] x, bool[1,6] keep) => (float[n,32] y) {
            rows = Reshape(x, six)
            mask = Reshape(keep, flat)
            kept = Compress<axis=0>(rows, mask)
            y = MatMul(kept, w)
        }""",
        six=np.array([6, 16]),
        flat=np.array([6]),
        w=weights(16, 32, seed=0),
    )
    inputs = {"x": random_array(20, 6, 16), "keep": random_array(20, 6, seed=1) > -0.5}
    engine = int8(inputs, model, device=device)
    got = engine.run(inputs)["y"]
    for x, keep, y in zip(inputs["x"], inputs["keep"], got, strict=True):
        assert relative_error(y[: keep.sum()], x[keep] @ weights(16, 32, seed=0)) < 0.03
    assert_batch_rule(engine, inputs, batches=(7,))
