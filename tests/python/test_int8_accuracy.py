"""Trained models keep their accuracy in INT8, on photographs that they were not calibrated on."""

import csv

import numpy as np
import pytest

import anybatch
from helpers import cosines, trained_resnet


def run(model, files, **options):
    """The only output for `files`, and the share of multiply-adds in INT8."""
    engine = anybatch.build(model, **options)
    parts = [engine.run(files[i : i + 100])[engine.outputs[0].name] for i in range(0, len(files), 100)]
    layers = engine.report["layers"]
    in_int8 = sum(layer["multiply_adds"] for layer in layers if layer["precision"] == "int8")
    return np.concatenate(parts), in_int8 / sum(layer["multiply_adds"] for layer in layers)


@pytest.mark.full
@pytest.mark.parametrize("depth", [18, 50])
def test_resnet_loses_at_most_a_point(depth, shared, device):
    folder = shared / "data/imagenet"
    rows = list(csv.DictReader((folder / "eval/labels.csv").read_text().splitlines()))
    files = [folder / "eval" / row["file"] for row in rows]
    model = trained_resnet(depth)
    options = {"device": device, "preprocess": "imagenet"}
    full, _ = run(model, files, **options)
    half, _ = run(model, files, precision="fp16", **options)
    small, share = run(model, files, precision="int8", calib=folder / "calib", **options)
    before, after = (np.sum(y.argmax(1) == [int(row["class_index"]) for row in rows]) for y in (full, small))
    agreement = np.mean(half.argmax(1) == full.argmax(1))
    print(f"ResNet-{depth}: top-1 {before} in FP32 and {after} in INT8, of {len(rows)}; {share:.1%} in INT8")
    print(f"FP16 has FP32's top-1 on {agreement:.1%}")
    assert agreement >= 0.99
    assert before - after <= len(rows) / 100
    assert share >= 0.9


@pytest.mark.full
def test_embeddings_keep_their_direction(shared, device):
    folder = shared / "data/imagenet"
    files = sorted((folder / "eval").glob("*.jpg"))
    model = shared / "models/person_reid_0288.onnx"
    full, _ = run(model, files, device=device, preprocess="bgr")
    small, share = run(model, files, device=device, preprocess="bgr", precision="int8", calib=folder / "calib")
    found = cosines(small, full)
    print(
        f"cosine: mean {found.mean():.4f}, lowest {found.min():.4f}, {sum(found < 0.99)} below 0.99; INT8 {share:.1%}"
    )
    assert found.mean() >= 0.99
    assert share >= 0.9


def test_a_model_that_brings_its_own_scales_keeps_its_accuracy(shared, device):
    folder = shared / "data/imagenet/eval"
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    model = shared / "models/shufflenet_v2_int8.onnx"
    scores, share = run(model, [folder / row["file"] for row in rows], device=device, preprocess="imagenet")
    right = np.sum(scores.argmax(1) == [int(row["class_index"]) for row in rows])
    assert abs(right - 487) <= 6  # A point either side of ONNX Runtime's, with its sums kept from saturating.
    assert share >= 0.9
