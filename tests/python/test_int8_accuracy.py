"""Trained models keep their accuracy in INT8, on photographs that they were not calibrated on."""

import csv

import numpy as np
import pytest

import anybatch
from helpers import cosines
from resnet import resnet


def fp32_and_int8(model, files, calib, **options):
    """The only output for `files` in both precisions, and the share of multiply-adds in INT8."""
    engines = [anybatch.build(model, **options), anybatch.build(model, precision="int8", calib=calib, **options)]
    parts = [files[i : i + 100] for i in range(0, len(files), 100)]
    full, small = (np.concatenate([each.run(part)[each.outputs[0].name] for part in parts]) for each in engines)
    layers = engines[1].report["layers"]
    in_int8 = sum(layer["multiply_adds"] for layer in layers if layer["precision"] == "int8")
    return full, small, in_int8 / sum(layer["multiply_adds"] for layer in layers)


@pytest.mark.full
@pytest.mark.parametrize("depth", [18, 50])
def test_resnet_loses_at_most_a_point(depth, shared, device):
    folder = shared / "data/imagenet"
    rows = list(csv.DictReader((folder / "eval/labels.csv").read_text().splitlines()))
    files = [folder / "eval" / row["file"] for row in rows]
    model = resnet(depth, trained=True)
    full, small, share = fp32_and_int8(model, files, folder / "calib", device=device, preprocess="imagenet")
    before, after = (np.sum(y.argmax(1) == [int(row["class_index"]) for row in rows]) for y in (full, small))
    print(f"ResNet-{depth}: top-1 {before} in FP32 and {after} in INT8, of {len(rows)}; {share:.1%} in INT8")
    assert before - after <= len(rows) / 100
    assert share >= 0.9


@pytest.mark.full
def test_embeddings_keep_their_direction(shared, device):
    folder = shared / "data/imagenet"
    files = sorted((folder / "eval").glob("*.jpg"))
    model = shared / "models/person_reid_0288.onnx"
    full, small, share = fp32_and_int8(model, files, folder / "calib", device=device, preprocess="bgr")
    found = cosines(small, full)
    print(
        f"cosine: mean {found.mean():.4f}, lowest {found.min():.4f}, {sum(found < 0.99)} below 0.99; INT8 {share:.1%}"
    )
    assert found.mean() >= 0.99
    assert share >= 0.9
