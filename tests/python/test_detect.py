"""Boxes in an image's own pixels, from each kind of head."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import PIL.Image
import pytest

import anybatch
from helpers import ROOT, coco_scores, constant_detector, ort_session, run_command, yolov8_head

# Letterboxed into 64 x 64, this image is a quarter as large and lies 16 rows down.
WIDE = anybatch.Image(np.zeros((128, 256, 3), np.uint8))
CELLS = 8 * 8 + 4 * 4 + 2 * 2
# Centre, size and class scores in the model's pixels: two boxes of one class that overlap, one of another class in the
# same place, one that is too faint, and one that reaches into the padding.
OBJECTS = {
    3: (20, 30, 16, 8, 0.1, 0.8),
    11: (21, 30, 16, 8, 0.1, 0.7),
    12: (20, 30, 16, 8, 0.6, 0.1),
    40: (50, 30, 4, 4, 0.2, 0.1),
    70: (56, 44, 8, 16, 0.9, 0.0),
}
EXPECTED = [((208, 80, 240, 128), 0.9, 0, 70), ((48, 40, 112, 72), 0.8, 1, 3), ((48, 40, 112, 72), 0.6, 0, 12)]


def yolov5_head(anchors=3 * CELLS):
    table = np.zeros((1, anchors, 7), np.float32)
    for anchor, (*box, first, second) in OBJECTS.items():
        table[0, anchor] = [*box, 0.95, first / 0.95, second / 0.95]
    return table


def yolox_head():
    table = yolov5_head(CELLS)
    cells = [(x, y, stride) for stride in (8, 16, 32) for y in range(64 // stride) for x in range(64 // stride)]
    for anchor in OBJECTS:
        *cell, stride = cells[anchor]
        table[0, anchor, :2] = table[0, anchor, :2] / stride - cell
        table[0, anchor, 2:4] = np.log(table[0, anchor, 2:4] / stride)
    return table


def detect(outputs, **options):
    engine = anybatch.build(constant_detector(**outputs), preprocess="yolo", device="cpu")
    first, second = anybatch.detect(engine, [WIDE, WIDE], **options)
    assert first == second
    return [(tuple(round(edge, 2) for edge in box), round(score, 4), *rest) for box, score, *rest in first]


@pytest.mark.parametrize(
    ("head", "table"), [("yolov5", yolov5_head()), ("yolov8", yolov8_head(OBJECTS)), ("yolox", yolox_head())]
)
def test_a_bare_head_is_recognised_decoded_and_suppressed(head, table):
    assert detect({"head": table}) == detect({"head": table}, head=head) == EXPECTED
    assert detect({"head": table}, max_detections=1) == detect({"head": table}, score_threshold=0.85) == EXPECTED[:1]
    assert [anchor for *_, anchor in detect({"head": table}, iou_threshold=0.9)] == [70, 3, 11, 12]


def test_mask_weights_and_keypoints_are_not_taken_for_scores():
    table = np.concatenate([yolov8_head(OBJECTS), np.full((1, 3, CELLS), 9, np.float32)], axis=1)
    assert detect({"head": table, "masks": np.zeros((1, 3, 16, 16), np.float32)}) == EXPECTED
    assert detect({"head": table}, classes=2) == EXPECTED
    with pytest.raises(anybatch.Error, match="no probability"):
        detect({"head": table})


def test_a_head_that_could_be_two_kinds_must_be_named():
    decoded = {"head": yolov5_head(CELLS)}
    with pytest.raises(anybatch.Error, match=r"'yolov5' or 'yolov8'[^$]*name the kind of head"):
        detect(decoded)
    assert detect(decoded, head="yolov5") == EXPECTED


def test_finished_boxes_of_plugins_and_tensorflow():
    boxes = np.float32([[[12, 26, 28, 34], [0, 0, 9, 9]]])
    scores, classes = np.float32([[0.8, 0.7]]), np.float32([[17, 2]])
    expected = [((48, 40, 112, 72), 0.8, 17, 0)]
    plugin = {"count": np.int32([[1]]), "boxes": boxes, "scores": scores, "kinds": classes}
    assert detect(plugin) == expected
    assert detect(plugin | {"boxes": boxes / 64}, head="relative_boxes") == expected
    with pytest.raises(anybatch.Error, match="x or y comes first"):
        detect(plugin | {"boxes": boxes / 64})
    named = {"detection_boxes": boxes[..., [1, 0, 3, 2]] / 64, "detection_classes": classes, "detection_scores": scores}
    assert detect({"raw_detection_boxes": boxes, **named, "num_detections": np.float32([1])}) == expected


def test_the_command_prints_writes_and_draws(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(constant_detector(head=yolov8_head(OBJECTS)), "m.onnx")
    files = ["a/007.png", "b/007.png"]
    for file in files:
        Path(file).parent.mkdir()
        PIL.Image.fromarray(WIDE.pixels).save(file)
    Path("labels.txt").write_text("cat\ndog\n")
    command = ["run", "m.onnx", "--preprocess", "yolo", "--labels", "labels.txt", "--detect", *files]
    assert run_command(*command).stdout.splitlines()[2].split() == ["0.900", "208.0", "80.0", "240.0", "128.0", "cat"]
    rows = json.loads(run_command(*command, "--json", "--draw", "drawn", "-o", "coco.json").stdout)
    assert [row["file"] for row in rows] == files
    assert rows[0]["detections"][1] == {"box": [48, 40, 112, 72], "score": 0.8, "class": 1, "anchor": 3, "label": "dog"}
    assert json.loads(Path("coco.json").read_text())[1] == {
        "image_id": 7,
        "category_id": 1,
        "bbox": [48, 40, 64, 32],
        "score": 0.8,
    }
    for name in ("007.boxes.jpg", "007.boxes2.jpg"):
        brightness = np.asarray(PIL.Image.open(Path("drawn", name))).max(axis=2)
        assert brightness[71, 50:110].min() > 100
        assert brightness[60:66, 56:104].max() < 30


def yolox_by_the_book(session, file):
    """YOLOX's own recipe, in OpenCV, NumPy and ONNX Runtime: each object's corners, score and class."""
    image = PIL.Image.open(file).convert("RGB")
    ratio = 416 / max(image.size)
    size = (int(image.width * ratio), int(image.height * ratio))
    canvas = np.full((1, 3, 416, 416), 114, np.float32)
    canvas[0, ::-1, : size[1], : size[0]] = cv2.resize(np.asarray(image), size).transpose(2, 0, 1)
    [[head]] = session.run(None, {"images": canvas})
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)])
    centres, sizes = (head[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(head[:, 2:4]) * cells[:, 2:]
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) / ratio
    scores, classes = head[:, 4] * head[:, 5:].max(1), head[:, 5:].argmax(1)
    left = np.argsort(-scores)[: np.count_nonzero(scores >= 0.01)]
    while len(left):
        best, left = left[0], left[1:]
        yield boxes[best].clip(0, image.size * 2), scores[best], classes[best]
        shared = (
            (np.minimum(boxes[left, 2:], boxes[best, 2:]) - np.maximum(boxes[left, :2], boxes[best, :2]))
            .clip(0)
            .prod(1)
        )
        union = (sizes[left].prod(1) + sizes[best].prod()) / ratio**2 - shared
        left = left[(classes[left] != classes[best]) | (shared <= 0.45 * union)]


@pytest.mark.full
@pytest.mark.parametrize(("precision", "margin"), [("fp32", 0.005), ("fp16", 0.01), ("int8", 0.03)])
def test_yolox_reaches_onnx_runtimes_ap50_on_coco(shared, tmp_path, device, precision, margin):
    folder, model = shared / "data" / "coco", shared / "models" / "yolox_nano.onnx"
    truth = folder / "annotations" / "instances_val2017.json"
    session, ids = ort_session(model), sorted(each["id"] for each in json.loads(truth.read_text())["categories"])
    expected = [
        {"image_id": int(file.stem), "category_id": ids[k], "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
        for file in (folder / "val2017").iterdir()
        for box, score, k in yolox_by_the_book(session, file)
    ]
    options = ["--preprocess", "yolox", "--precision", precision, "--device", device, "--batch", 16]
    options += ["--calib", folder / "train2017"] if precision == "int8" else []
    run_command(
        "run", model, folder / "val2017", "--detect", "--score-threshold", 0.01, "-o", tmp_path / "o.json", *options
    )
    ours, theirs = coco_scores(truth, tmp_path / "o.json")[1], coco_scores(truth, expected)[1]
    print(f"AP50 in {precision}: {ours:.4f}; ONNX Runtime: {theirs:.4f}")
    assert ours > theirs - margin > 0.4


def test_both_examples_find_the_same_objects_in_four_images(shared, cpp_example):
    files = sorted((shared / "data" / "coco" / "val2017").iterdir())[:4]
    arguments = [shared / "models" / "yolox_nano.onnx", "yolox", *files]
    lines = subprocess.check_output([cpp_example, *arguments], text=True).splitlines()
    script = ROOT / "examples" / "detect.py"
    assert subprocess.check_output([sys.executable, script, *arguments], text=True).splitlines() == lines
    session = ort_session(arguments[0])
    for file in files:
        for _, score, class_index in yolox_by_the_book(session, file):
            assert score < 0.4 or any(line.startswith(f"{file}: class {class_index},") for line in lines)
