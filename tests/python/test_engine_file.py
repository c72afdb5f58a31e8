"""Saving and loading. The layout that these tests rely on is that of docs/engine-format.md."""

import json
import struct
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import anybatch
from helpers import ort_session, parse_model, random_array, relative_error

pytestmark = pytest.mark.filterwarnings("error")
X = random_array(20, 3, 8, 8)
ENGINES = Path(__file__).parent / "engines"


def model():
    return parse_model(
        """g (float[2,3,8,8] x) => (float[2,4,4,4] y) {
            [first] c = Conv(x, w)
            r = Relu(c)
            [second] y = Conv(r, v)
        }""",
        w=random_array(16, 3, 3, 3, seed=1),
        v=random_array(4, 16, 3, 3, seed=2),
    )


@pytest.fixture
def saved(tmp_path):
    anybatch.build(model(), device="cpu").save(tmp_path / "m.engine")
    return (tmp_path / "m.engine").read_bytes()


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16", "layer_precision": {"first": "fp32"}}, {"precision": "int8", "calib": X}],
    ids=["fp32", "fp16", "int8"],
)
@pytest.mark.parametrize("ignore_cached_kernels", [False, True])
def test_a_loaded_engine_is_the_saved_one(options, ignore_cached_kernels, device, tmp_path):
    built = anybatch.build(model(), device=device, preprocess="imagenet size=8", **options)
    built.save(tmp_path / "m.engine")
    loaded = anybatch.load(tmp_path / "m.engine", device=device, ignore_cached_kernels=ignore_cached_kernels)
    np.testing.assert_array_equal(loaded.run(X)["y"], built.run(X)["y"])
    for key in ["precision", "preprocess", "inputs", "outputs", "batching", "calibration"]:
        assert loaded.report[key] == built.report[key]
    assert [path.name for path in tmp_path.iterdir()] == ["m.engine"]


def test_the_file_holds_the_model_as_it_was_given(saved):
    magic, version, _, size, manifest = struct.unpack_from("<8sQQQQ", saved)
    assert (magic, version, size) == (b"ANYBATCH", 5, len(saved))
    offset, length = json.loads(saved[manifest:])["model"]
    assert saved[offset : offset + length] == model().SerializeToString()


def test_external_weights_travel_in_the_file(tmp_path):
    expected = anybatch.build(model(), device="cpu").run(X)["y"]
    onnx.save(model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    anybatch.build(tmp_path / "m.onnx", device="cpu").save(tmp_path / "m.engine")
    (tmp_path / "weights").unlink()
    np.testing.assert_array_equal(anybatch.load(tmp_path / "m.engine", device="cpu").run(X)["y"], expected)


def test_an_engine_for_another_device_is_recompiled_and_says_so(device, tmp_path):
    if device == "cpu":
        pytest.skip("needs a second kind of device")
    for first, second in [("cpu", device), (device, "cpu")]:
        built = anybatch.build(model(), device=first, precision="int8", calib=X)
        built.save(tmp_path / "m.engine")
        with pytest.warns(UserWarning, match="recompiled"):
            loaded = anybatch.load(tmp_path / "m.engine", device=second)
        np.testing.assert_allclose(loaded.run(X)["y"], built.run(X)["y"], atol=1e-3)


def test_the_probe_is_not_repeated(tmp_path):
    mixing = parse_model("g (float[batch,3] x) => (float[batch,3] y) { y = Softmax<axis=0>(x) }")
    with pytest.warns(UserWarning, match="rows"):
        anybatch.build(mixing).save(tmp_path / "m.engine")
    assert (anybatch.load(tmp_path / "m.engine").run(X[:, :, 0, 0])["y"] == 1).all()


def test_any_damage_is_refused(saved):
    for at in [*range(8, 48), *range(48, len(saved), 97)]:
        with pytest.raises(anybatch.Error, match=r"damaged|format version"):
            anybatch.load(saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :])
        with pytest.raises(anybatch.Error, match="cut short"):
            anybatch.load(saved[:at])
    with pytest.raises(anybatch.Error, match="checksum"):
        anybatch.load(saved + b"\n")


def test_a_newer_format_is_refused_by_name(saved):
    with pytest.raises(anybatch.Error, match=r"format version 6.*\n.*upgrade"):
        anybatch.load(saved[:8] + struct.pack("<Q", 6) + saved[16:])


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"calib": X}, {"batch_axis": "new"}])
def test_what_was_settled_by_the_build_is_not_silently_ignored(saved, options):
    with pytest.raises(anybatch.Error, match="build the engine again"):
        anybatch.load(saved, **options)


def test_an_engine_is_not_taken_for_a_model(saved):
    with pytest.raises(anybatch.Error, match="load it"):
        anybatch.build(saved)


def test_a_failed_save_names_the_path(tmp_path):
    with pytest.raises(anybatch.Error, match="missing"):
        anybatch.build(model()).save(tmp_path / "missing" / "m.engine")


def released(version, precision, **options):
    """A file that `write_engines` made when this version of the format was the newest. It is never written again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*recompiled")
        return anybatch.load(ENGINES / f"version-{version}-{precision}.engine", **options)


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.03)])
def test_files_of_every_format_open(version, precision, tolerance, device):
    engine = released(version, precision, device=device)
    assert {layer["precision"] for layer in engine.report["layers"] if layer["multiply_adds"]} == {precision}
    assert relative_error(engine.run(X[:2])["y"], ort_session(model()).run(None, {"x": X[:2]})[0]) < tolerance


@pytest.mark.parametrize(("version", "measure"), [(1, "cosine"), *((v, "centred_cosine") for v in (2, 3, 4, 5))])
def test_files_of_every_format_keep_their_calibration(version, measure):
    engine = released(version, "int8")
    (similarity,) = engine.report["calibration"]["similarity"]
    assert similarity["measure"] == measure
    assert similarity["required"] == 0.995 < similarity["value"] < 1
    with pytest.raises(anybatch.Error, match="calibrated range"):
        engine.run(X * 255)


def test_a_cache_of_scales_alone_opens(device):
    """As release 0.1.0 wrote it, from `model` and `X`."""
    engine = anybatch.build(model(), device=device, precision="int8", calib=ENGINES / "scales-alone.cache")
    assert {layer["precision"] for layer in engine.report["layers"] if layer["multiply_adds"]} == {"int8"}
    assert relative_error(engine.run(X[:2])["y"], ort_session(model()).run(None, {"x": X[:2]})[0]) < 0.03


def write_engines():
    """For a new version of the format: PYTHONPATH=tests:examples python tests/python/test_engine_file.py"""
    for precision, options in {"fp32": {}, "int8": {"calib": X, "preprocess": "imagenet"}}.items():
        anybatch.build(model(), device="cpu", precision=precision, **options).save(ENGINES / "new")
        (version,) = struct.unpack_from("<Q", (ENGINES / "new").read_bytes(), 8)
        (ENGINES / "new").replace(ENGINES / f"version-{version}-{precision}.engine")


if __name__ == "__main__":
    write_engines()
