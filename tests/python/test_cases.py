"""The regression cases and the trained models of the shared folder, against ONNX Runtime and the batch rule."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import anybatch
from helpers import assert_batch_rule, cosines, ort_per_sample, photographs, relative_error

SHARED = Path(os.environ.get("ANYBATCH_SHARED", Path(__file__).parents[3] / "shared"))
CASE_FILES = [*SHARED.glob("cases/*/case.json"), *SHARED.glob("cases-operators/*/case.json")]
CASE_NAMES = sorted(str(path.parent.relative_to(SHARED)) for path in CASE_FILES) or ["(none)"]
ROWS_MIX = {"cases/dynamic-quantization-scale", "cases/window-attention-false-dynamic"}


@pytest.mark.parametrize("name", CASE_NAMES)
def test_case(name, shared, device):
    folder = shared / name
    case = json.loads((folder / "case.json").read_text())
    options = {"device": device, "precision": case["precision"], "batch_axis": case.get("batch_axis")}
    if (folder / "calib.npz").exists():
        options["calib"] = folder / "calib.npz"
    if case["expect"] == "refuse":
        with pytest.raises(anybatch.Error) as refusal:
            anybatch.build(folder / "model.onnx", **options)
        assert all(word in str(refusal.value) for word in case["message_names"])
        return

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        engine = anybatch.build(folder / "model.onnx", **options)
    assert ["rows of a batch change each other" in str(each.message) for each in heard] == [True] * (name in ROWS_MIX)
    inputs = dict(np.load(folder / "inputs.npz"))
    expected = dict(np.load(folder / "expected.npz"))
    outputs = engine.run(inputs)
    assert outputs.keys() == expected.keys()
    for key, want in expected.items():
        assert (outputs[key].shape, outputs[key].dtype) == (want.shape, want.dtype)
        if "min_cosine" in case:
            assert cosines(outputs[key], want).min() >= case["min_cosine"][key]
        elif want.dtype.kind == "f":
            np.testing.assert_allclose(outputs[key], want, rtol=case["rtol"], atol=case["atol"])
        else:
            np.testing.assert_array_equal(outputs[key], want)
    assert_batch_rule(engine, inputs)


@pytest.mark.parametrize("name", ["fixed-layer-count-taken-for-batch", "state-of-higher-rank-unnamed-batch"])
def test_case_whose_axes_are_found(name, shared, device):
    folder = shared / "cases-axes" / name
    outputs = anybatch.build(folder / "model.onnx", device=device).run(dict(np.load(folder / "inputs.npz")))
    for key, want in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(outputs[key], want, rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("name", "is_refused"),
    [
        ("fixed-pair-standardised", False),
        ("graph-network-scatter-sum", False),
        ("lstm-over-free-first-axis", True),
        ("nms-over-free-first-axis", True),
    ],
)
def test_case_whose_first_axis_is_no_batch(name, is_refused, shared, device):
    folder = shared / "cases-axes" / name
    axes = json.loads((folder / "case.json").read_text())["batch_axis"]
    inputs, expected = dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "expected.npz"))

    def first_sample(tensors):
        return {key: x[0] if axes[key] == "new" else x.take([0], axes[key]) for key, x in tensors.items()}

    engine = anybatch.build(folder / "model.onnx", device=device)
    if is_refused:
        with pytest.raises(anybatch.Error, match="batch_axis"):
            engine.run(first_sample(inputs))
        engine = anybatch.build(folder / "model.onnx", device=device, batch_axis=axes)
    outputs = engine.run(first_sample(inputs))
    for key, want in first_sample(expected).items():
        np.testing.assert_allclose(outputs[key], want, rtol=1e-3, atol=1e-4, strict=True)


# The width and height that a model takes, and what its pixels are shifted and then divided by.
MODELS = {
    "yolox_nano": ((416, 416), 0, 1),
    "person_reid_0288": ((128, 256), 0, 1),
    "ultraface_rfb_320": ((320, 240), 127, 128),
    "ppocr_mobile_v2_cls": ((192, 48), 127.5, 127.5),
}


def model_input(shared, name, count):
    size, mean, std = MODELS[name]
    pixels = (photographs(shared / "data/imagenet/eval", count, size) - mean) / std
    return pixels if name == "person_reid_0288" else np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
@pytest.mark.parametrize("name", MODELS)
def test_trained_model(name, precision, tolerance, shared, device):
    model = shared / "models" / f"{name}.onnx"
    x = model_input(shared, name, 7)
    engine = anybatch.build(model, device=device, precision=precision)
    outputs = engine.run(x)
    expected = ort_per_sample(model, x)
    assert outputs.keys() == expected.keys()
    for key, want in expected.items():
        assert relative_error(outputs[key], want) < tolerance
    assert_batch_rule(engine, x, batches=(2, 3, 16))


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_trained_model_keeps_the_batch_rule_in_large_batches(name, shared, device):
    assert_batch_rule(anybatch.build(shared / "models" / f"{name}.onnx", device=device), model_input(shared, name, 16))


def test_detection_transformer_with_two_inputs(shared, device):
    model = shared / "models/deimv2_hgnetv2_atto_coco.onnx"
    inputs = {
        "images": photographs(shared / "data/coco/val2017", 3, (320, 320)).transpose(0, 3, 1, 2) / 255,
        "orig_target_sizes": np.array([[640, 480], [320, 320], [500, 375]]),
    }
    engine = anybatch.build(model, device=device)
    outputs = engine.run(inputs)
    expected = ort_per_sample(model, inputs)
    np.testing.assert_allclose(outputs["scores"], expected["scores"], atol=1e-4)
    best = np.s_[:, :10]  # Further down, near ties may swap detections.
    np.testing.assert_array_equal(outputs["labels"][best], expected["labels"][best])
    np.testing.assert_allclose(outputs["boxes"][best], expected["boxes"][best], atol=0.05)
    assert_batch_rule(engine, inputs, batches=(2, 7))
