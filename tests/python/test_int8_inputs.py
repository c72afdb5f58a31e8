"""An INT8 engine takes only inputs like those that it was calibrated on, and its cache holds all that it knows."""

import re

import numpy as np
import pytest

import anybatch
from helpers import ort_per_sample, parse_model, random_array, relative_error, run_command, write_photographs

pytestmark = pytest.mark.filterwarnings("error")
FRACTIONS = np.random.default_rng(0).random((40, 3, 40, 40), np.float32)


def network(kind="float"):
    """Its pixels are never negative, its weights leave a bias to correct, and `third` is spoiled by a loud channel."""
    loud = np.float32([300] + [1] * 7)
    return parse_model(
        f"""g ({kind}[N,3,H,W] x) => (float[N,8,H,W] features) {{
            f = Cast<to=1>(x)
            [first] a = Conv(f, u)
            [second] b = Conv(a, v)
            [third] features = Conv(b, w)
        }}""",
        u=random_array(8, 3, 1, 1, seed=1),
        v=random_array(8, 8, 1, 1, seed=2) * loud[:, None, None, None],
        w=random_array(8, 8, 1, 1, seed=3) / loud[:, None, None],
    )


def int8(calib=FRACTIONS, model=None, **options):
    return anybatch.build(model or network(), precision="int8", calib=calib, **options)


@pytest.mark.parametrize("pins", [None, {"second": "fp32"}])
def test_a_saved_cache_gives_the_same_engine(pins, device, tmp_path):
    calib = FRACTIONS * np.float32([1, 1, 0.5])[:, None, None]
    saver = int8(calib, device=device, layer_precision=pins, save_calib_cache=tmp_path / "a")
    assert "third" in saver.report["calibration"]["raised_layers"]
    engine = int8(tmp_path / "a", device=device, save_calib_cache=tmp_path / "b")
    assert engine.run(FRACTIONS)["features"].tobytes() == saver.run(FRACTIONS)["features"].tobytes()
    assert "third" in engine.report["calibration"]["raised_layers"]
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()
    header, *lines = (tmp_path / "a").read_text().splitlines()
    assert header == "TRT-8602-EntropyCalibration2"
    assert all(re.fullmatch(r"\S+: [0-7][0-9a-f]{7}", line) for line in lines)


def test_pins_come_before_a_cache(tmp_path):
    int8(save_calib_cache=tmp_path / "a")
    layers = int8(tmp_path / "a", layer_precision={"*": "int8"}, shapes="x:1x3x8x8").report["layers"]
    assert {layer["precision"] for layer in layers if layer["multiply_adds"]} == {"int8"}


def test_a_cache_that_lost_a_line_of_its_means_is_refused(tmp_path):
    int8(save_calib_cache=tmp_path / "a")
    (tmp_path / "a").write_text(re.sub(r"~anybatch/mean.1/first.*\n", "", (tmp_path / "a").read_text()))
    with pytest.raises(anybatch.Error, match="damaged"):
        int8(tmp_path / "a")


@pytest.mark.parametrize("source", ["engine", "cache"])
def test_only_the_geometry_of_preprocess_may_change(source, tmp_path):
    files = write_photographs(tmp_path / "photos", 12)
    plain = "scale=1/255 mean=0.5 std=0.5"
    int8(tmp_path / "photos", preprocess=f"size=16 {plain}", save_calib_cache=tmp_path / "c").save(tmp_path / "m")

    def with_preprocess(text):
        return (
            anybatch.load(tmp_path / "m", preprocess=text)
            if source == "engine"
            else int8(tmp_path / "c", preprocess=text)
        )

    for text in [f"letterbox size=24 pad=0 bicubic {plain}", "crop size=24 rgb mean=127.5 std=127.5"]:
        expected = anybatch.build(network(), preprocess=text).run(files)["features"]
        assert relative_error(with_preprocess(text).run(files)["features"], expected) < 0.05
    for text in ["size=16", "imagenet size=16", f"size=16 bgr {plain}"]:
        with pytest.raises(anybatch.Error, match=r"preprocess is.*calibrated with.*\n.*calib"):
            with_preprocess(text)


def test_an_engine_calibrated_without_preprocess_takes_one(tmp_path):
    int8().save(tmp_path / "m")
    assert "scale=1/255" in anybatch.load(tmp_path / "m", preprocess="scale=1/255").report["preprocess"]


@pytest.fixture(params=["samples", "file", "cache", "TensorRT's cache"])
def engine(request, tmp_path):
    engine = int8(save_calib_cache=tmp_path / "cache")
    engine.save(tmp_path / "m")
    if request.param == "TensorRT's cache":
        (tmp_path / "cache").write_text(re.sub(r"~.*\n", "", (tmp_path / "cache").read_text()))
    if "cache" in request.param:
        return int8(tmp_path / "cache")
    return anybatch.load(tmp_path / "m") if request.param == "file" else engine


def test_bytes_for_fractions_are_refused(engine):
    x = FRACTIONS.copy()
    x[[21, 35]] *= 255
    for given, sample in [(x, 21), (list(x[30:]), 5), (x[35:36], 0)]:
        with pytest.raises(anybatch.Error, match=rf"input 'x': sample {sample} .*calibrated range.*\n.*calib"):
            engine.run(given)


def test_ordinary_outliers_run(engine):
    x = FRACTIONS[:5].copy()
    x[0] *= 4
    x[1, 0, 0, 0] = 1000
    x[2] -= 0.2
    x[3] = np.inf
    assert engine.run(x)["features"][4].tobytes() == engine.run(x[4:])["features"].tobytes()


def test_centred_pixels_for_fractions_are_refused():
    with pytest.raises(anybatch.Error, match="calibrated range of 0 to 1"):
        int8().run((FRACTIONS - 0.45) / 0.225)


def test_halves_are_checked():
    halves = FRACTIONS.astype(np.float16)
    with pytest.raises(anybatch.Error, match="sample 0"):
        int8(halves, network("float16")).run(halves * 255)


def test_samples_are_found_on_any_axis_and_only_what_feeds_int8_is_checked():
    model = parse_model(
        "g (float[5,batch,8] x, float[5,batch,1] gain) => (float[5,batch,32] y) { z = MatMul(x, w) y = Mul(z, gain) }",
        w=random_array(8, 32),
    )
    x, gain = random_array(5, 20, 8, seed=1), random_array(5, 20, 1, seed=2)
    engine = int8({"x": x, "gain": gain}, model)
    assert relative_error(engine.run({"x": x, "gain": 1000 * gain})["y"], x @ random_array(8, 32) * 1000 * gain) < 0.03
    x[4, 17] *= 1000
    with pytest.raises(anybatch.Error, match="sample 17"):
        engine.run({"x": x, "gain": gain})


def test_an_input_that_only_floats_read_is_not_checked():
    engine = int8(layer_precision={"*": "fp32"})
    x = FRACTIONS[:3] * 255
    assert relative_error(engine.run(x)["features"], ort_per_sample(network(), x)["features"]) < 1e-4


def test_made_up_samples_fit_a_narrow_range(tmp_path):
    int8(FRACTIONS / 1000).save(tmp_path / "m")
    assert "samples/s" in run_command("bench", tmp_path / "m", "--batch", "1", "--seconds", "0.01").stdout
