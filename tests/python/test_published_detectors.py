"""Detectors from their makers' own packages, through `detect`, against those makers' own decoding."""

import json
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

import anybatch
from exporters.ultralytics_models import pictures_in
from helpers import EXPORTS, ROOT, coco_scores, ort_session, run_command

pytestmark = pytest.mark.full

FROM_ULTRALYTICS = [
    *(f"yolo11n{kind}" for kind in ("", "-seg", "-pose", "-obb", "+dynamic", "-pose+nms")),
    *(f"yolo26n{kind}+end2end" for kind in ("", "-seg", "-obb")),
    "rtdetr-l",
]


def from_ultralytics(name, folder):
    if not (EXPORTS / f"{name}.npz").exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [sys.executable, ROOT / "tests/exporters/ultralytics_models.py", EXPORTS, folder, name], check=True
        )
    return EXPORTS / f"{name}.onnx", dict(np.load(EXPORTS / f"{name}.npz"))


def as_ultralytics(found):
    """Corners, or the centre, size and angle of an oriented box; then the score and the class."""
    start, end = np.reshape(found.box, (2, 2))
    box = found.box if found.angle is None else [*(start + end) / 2, *(end - start), found.angle]
    return [*box, found.score, found.class_index]


@pytest.mark.parametrize("name", FROM_ULTRALYTICS)
def test_ultralytics_models_agree_with_its_predictor(name, shared, device):
    folder = shared / "data/coco/val2017"
    model, expected = from_ultralytics(name, folder)
    all_found = anybatch.detect(anybatch.build(model, device=device, tune_batch=[1]), pictures_in(folder))
    distances, overlaps = [], []
    for i, objects in enumerate(all_found):
        rows = expected[f"obb {i}" if "obb" in name else f"boxes {i}"]
        assert len(objects) == len(rows)
        for found in objects:
            apart = np.abs(rows - as_ultralytics(found))
            apart[:, 4:] *= 1000  # The angle, the score and the class.
            twin = apart.max(1).argmin()
            distances.append(apart[twin].max())
            assert found.label.endswith(str(found.class_index))
            if "pose" in name:
                distances.append((np.abs(found.keypoints - expected[f"keypoints {i}"][twin]) * [1, 1, 1000]).max())
            if "seg" in name:
                mask = expected[f"masks {i}"][twin] > 0
                overlaps.append((found.mask & mask).sum() / (found.mask | mask).sum())
    print(f"{name}: {sum(map(len, all_found))} objects within {max(distances):.4f}; IoU {min(overlaps, default=1):.4f}")
    assert len(distances) >= 20
    assert max(distances) < 1
    assert min(overlaps, default=1) >= 0.98


def test_an_ultralytics_classifier_needs_no_options(shared):
    folder = shared / "data/coco/val2017"
    model, expected = from_ultralytics("yolo11n-cls", folder)
    for i, row in enumerate(json.loads(run_command("run", model, *pictures_in(folder), "--top", 1, "--json").stdout)):
        [best], scores = row["top"], expected[f"probs {i}"]
        assert (best["class"], best["score"]) == (scores.argmax(), pytest.approx(scores.max(), rel=1e-3))
        assert best["label"].endswith(str(best["class"]))


def deim_by_the_book(session, image, ids):
    pixels = np.float32(image.resize((320, 320), PIL.Image.BILINEAR)).transpose(2, 0, 1)[None] / 255
    [labels], [boxes], [scores] = session.run(None, {"images": pixels, "orig_target_sizes": np.int64([image.size])})
    return zip(boxes, scores, np.array(ids)[labels], strict=True)


def detr_by_the_book(session, image, _):
    pixels = np.float32(image.resize(session.get_inputs()[0].shape[:1:-1], PIL.Image.BILINEAR)) / 255
    pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    [logits], [boxes] = session.run(None, {"x": pixels.transpose(2, 0, 1)[None]})
    scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]) * np.tile(image.size, 2)
    return zip(corners, scores.max(1), scores.argmax(1), strict=True)


@pytest.mark.parametrize("name", ["deim", "detr"])
def test_trained_transformers_reach_onnx_runtimes_ap(name, shared, device, tmp_path):
    folder, truth = shared / "data/coco/val2017", shared / "data/coco/annotations/instances_val2017.json"
    if name == "deim":
        model, by_the_book = shared / "models/deimv2_hgnetv2_atto_coco.onnx", deim_by_the_book
        options, classes = ["--preprocess", "stretch scale=1/255"], ["--classes", 80]
    else:
        model, by_the_book = EXPORTS / "detr-resnet-50.onnx", detr_by_the_book
        options, classes = ["--preprocess", "imagenet stretch"], []
        if not model.exists():
            EXPORTS.mkdir(parents=True, exist_ok=True)
            script = ROOT / "tests/exporters/trained_models.py"
            subprocess.run([sys.executable, script, "facebook/detr-resnet-50", model], check=True)
    session, ids = ort_session(model), sorted(each["id"] for each in json.loads(truth.read_text())["categories"])
    expected = [
        {"image_id": int(file.stem), "category_id": int(k), "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
        for file in folder.iterdir()
        for box, score, k in by_the_book(session, PIL.Image.open(file).convert("RGB"), ids)
    ]
    options += ["--device", device, "--score-threshold", 0.001]
    run_command("run", model, folder, "--detect", "-o", tmp_path / "o.json", *options, *classes)
    ours, theirs = coco_scores(truth, tmp_path / "o.json"), coco_scores(truth, expected)
    print(f"{name}: AP {ours[0]:.4f}; ONNX Runtime: {theirs[0]:.4f}")
    assert theirs[0] > 0.2
    assert ours[0] == pytest.approx(theirs[0], abs=0.005)
    scored = json.loads(run_command("eval", model, folder, "--truth", truth, "--json", *options).stdout)
    assert (scored["ap"], scored["ap50"]) == pytest.approx(ours, abs=1e-6)
