"""Trained ResNets classify real photographs from the command line."""

import csv

import numpy as np
import onnx
import PIL.Image
import pytest

from helpers import ort_per_sample, relative_error, run_command, trained_resnet


def central_crop(file):
    """The photographs already have a short side of 256."""
    pixels = np.asarray(PIL.Image.open(file))
    top, left = (round((side - 224) / 2) for side in pixels.shape[:2])
    crop = pixels[top : top + 224, left : left + 224] / 255
    return ((crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1).astype(np.float32)


@pytest.mark.full
@pytest.mark.parametrize("depth", [18, 50])
def test_resnet_agrees_with_onnx_runtime(depth, shared, tmp_path, device):
    folder, model = shared / "data" / "imagenet" / "eval", tmp_path / "resnet.onnx"
    onnx.save(trained_resnet(depth), model)
    files = sorted(folder.glob("*.jpg"))
    expected = ort_per_sample(model, np.stack([central_crop(file) for file in files]))["logits"]

    def logits(precision):
        options = ["--preprocess", "imagenet", "--precision", precision, "--device", device]
        run_command("run", model, folder, *options, "-o", tmp_path / "result.npz")
        with np.load(tmp_path / "result.npz") as result:
            assert result["files"].tolist() == [str(file) for file in files]
            return result["logits"]

    labels = dict(csv.reader((folder / "labels.csv").read_text().splitlines()))
    full, half = logits("fp32"), logits("fp16")
    error = max(map(relative_error, full, expected))
    agreement = np.mean(half.argmax(1) == expected.argmax(1))
    top1 = np.mean(full.argmax(1) == [int(labels[file.name]) for file in files])
    print(f"FP32: worst relative error {error:.2g}, top-1 {top1:.1%}. FP16: the same top-1 on {agreement:.1%}")
    assert error < 1e-4
    assert agreement >= 0.99
    assert top1 > 0.75
