"""The heads beyond YOLO's boxes: rows, queries and lists; masks, keypoints and angles; and what metadata tells."""

import json
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pycocotools.mask
import pytest

import anybatch
from helpers import constant_detector, parse_model, run_command, with_metadata, yolov8_head

# Letterboxed into 64 x 64, this image is a quarter as large and lies 16 rows down.
WIDE = anybatch.Image(np.zeros((128, 256, 3), np.uint8))
CORNERS = np.float32([[12, 26, 28, 34], [40, 20, 60, 44], [0, 0, 9, 9]])
CENTRES = np.float32([[20, 30, 16, 8], [50, 32, 20, 24], [4.5, 4.5, 9, 9]])
SCORES, CLASSES = np.float32([0.8, 0.7, 0.1]), np.int64([2, 1, 1])
EXPECTED = [((48, 40, 112, 72), 0.8, 2), ((160, 16, 240, 112), 0.7, 1)]
NAMES = {0: "cat", 1: 'the "dog\'s" n°1', 2: "a\\b\xa0c"}


def detect(outputs, metadata=None, **options):
    model = with_metadata(constant_detector(**outputs), **(metadata or {}))
    [objects] = anybatch.detect(anybatch.build(model, preprocess="yolo", device="cpu"), [WIDE], **options)
    return objects


def brief(objects):
    return [(tuple(round(edge, 2) for edge in each.box), round(each.score, 4), each.class_index) for each in objects]


def rows(*extras, boxes=CORNERS, count=10):
    table = np.column_stack([boxes, SCORES, CLASSES, *extras])
    return np.pad(table, ((0, count - 3), (0, 0)))[None].astype(np.float32)


def by_class(others, columns=3):
    """Each box's score in the column of its class."""
    return np.where(np.arange(columns) == CLASSES[:, None], SCORES[:, None], others).astype(np.float32)


SOFTMAX = by_class(1e-9, 4) + np.outer(1 - SCORES, np.float32([0, 0, 0, 1]))
SIGMOID = by_class(1e-4)
HEADS = {
    "rows": ("rows", {"output0": rows()}),
    "detr": ("detr", {"logits": np.log(SOFTMAX)[None] + 5, "pred_boxes": CENTRES[None] / 64}),
    "rtdetr": ("rtdetr", {"dets": CENTRES[None] / 64, "labels": np.log(SIGMOID / (1 - SIGMOID))[None]}),
    "torchvision": ("boxes", {"boxes": CORNERS, "labels": CLASSES, "scores": SCORES}),
    "unnamed": ("boxes", {"a": CORNERS, "b": np.float32(CLASSES), "c": SCORES}),
    "mmdeploy": ("boxes", {"dets": np.column_stack([CORNERS, SCORES])[None], "labels": CLASSES[None]}),
    "yolo-nas": ("boxes", {"a": CORNERS[None], "b": SIGMOID[None]}),
    "tflite": (
        "tensorflow",
        {"a": CORNERS[None, :, [1, 0, 3, 2]] / 64, "b": np.float32([CLASSES]), "c": SCORES[None], "d": np.float32([3])},
    ),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_is_recognised_and_can_be_named(kind):
    head, outputs = HEADS[kind]
    assert brief(detect(outputs)) == brief(detect(outputs, head=head)) == EXPECTED
    assert brief(detect(outputs, max_detections=1)) == brief(detect(outputs, score_threshold=0.75)) == EXPECTED[:1]
    with pytest.raises(anybatch.Error, match="do not fit 'yolox'"):
        detect(outputs, head="yolox")


def test_the_background_of_an_ssd_is_no_object():
    scores = by_class(0) + np.outer(1 - SCORES, np.float32([1, 0, 0]))
    order = [0, 1, 2, 2, 2, 2, 0]  # The last repeats the first, and is suppressed.
    assert brief(detect({"scores": scores[None, order], "boxes": CORNERS[None, order] / 64})) == EXPECTED


@pytest.mark.parametrize("count", [0, 1])
def test_a_list_may_hold_one_box_or_none(count):
    outputs = {name: values[:count] for name, values in HEADS["torchvision"][1].items()}
    outputs |= {"masks": np.ones((count, 1, 64, 64), np.float32), "points": np.ones((count, 2, 3), np.float32)}
    outputs |= {"point_scores": np.ones((count, 2), np.float32)}
    assert brief(detect({name: values[None] for name, values in outputs.items()})) == EXPECTED[:count]


@pytest.mark.parametrize(
    ("outputs", "names"),
    [
        ({"logits": np.log(SOFTMAX)[None, [0, 1, 2, 2]] - 1, "pred_boxes": CENTRES[None, [0, 1, 2, 2]] / 64}, "detr"),
        ({"output0": rows(count=3 * 84)}, "rows"),
        ({"boxes": CORNERS[None] / 64, "scores": SIGMOID[None]}, "relative_boxes"),
    ],
)
def test_a_head_that_could_be_two_things_is_refused_with_both_names(outputs, names):
    other = {"detr": "rtdetr", "rows": "yolov5", "relative_boxes": "tensorflow"}[names]
    with pytest.raises(anybatch.Error, match=f"'{names}' or '{other}'"):
        detect(outputs)
    assert brief(detect(outputs, head=names)) == EXPECTED


def test_rows_of_another_order_are_refused():
    for table in (rows()[..., [5, 4, 0, 1, 2, 3]], rows(boxes=CORNERS / 64), np.insert(rows(), 0, 0, axis=2)):
        with pytest.raises(anybatch.Error, match="no kind that is certain"):
            detect({"output0": np.ascontiguousarray(table)})


@pytest.mark.parametrize("table", [rows(boxes=CENTRES / 64), np.hstack([CENTRES / 64, SIGMOID])[None]])
def test_ultralytics_rtdetr_new_and_old(table):
    found = detect({"output0": table}, {"task": "detect", "description": "Ultralytics rt-detr-l model", "names": NAMES})
    assert brief(found) == EXPECTED
    assert [each.label for each in found] == [NAMES[2], NAMES[1]]


def test_the_inputs_that_follow_from_an_image_are_filled_in(tmp_path):
    model = parse_model(
        """g (int64[N, 2] orig_target_sizes, float[N, 3, 64, 64] images, int64[N, 8, 8] pixel_mask) =>
             (int64[N, 3] labels, float[N, 3, 4] boxes, float[N, 3] scores) {
            size = Cast<to = 1>(orig_target_sizes) twice = Concat<axis = 1>(size, size) each = Unsqueeze(twice, one)
            boxes = Mul(each, corners) ones = ReduceMin<axes = [1, 2], keepdims = 0>(pixel_mask)
            column = Unsqueeze(ones, one) labels = Mul(column, classes) real = Cast<to = 1>(column)
            scores = Mul(real, values) }""",
        one=[1],
        corners=CORNERS / 64,
        classes=CLASSES,
        values=SCORES,
    )
    assert brief(anybatch.detect(anybatch.build(model, preprocess="yolo"), [WIDE])[0]) == EXPECTED
    onnx.save(model, tmp_path / "m.onnx")
    PIL.Image.fromarray(WIDE.pixels).save(tmp_path / "1.png")
    command = ["run", tmp_path / "m.onnx", tmp_path / "1.png", "--preprocess", "yolo", "--json"]
    [row] = json.loads(run_command(*command, "--detect").stdout)
    assert [tuple(each["box"]) for each in row["detections"]] == [box for box, *_ in EXPECTED]
    assert json.loads(run_command(*command).stdout)[0]["outputs"]["boxes"][0] == [48, 52, 112, 68]


def test_the_object_detection_api_has_its_batch_whatever_tf2onnx_calls_it():
    model = parse_model(
        """g (uint8[u1, u2, u3, 3] image_tensor) => (float[u4, u5, 4] detection_boxes, float[u6] num_detections) {
            x = Cast<to = 1>(image_tensor) m = ReduceMean<keepdims = 0>(x) s = Mul(m, scores)
            found = NonMaxSuppression(boxes, s, most, iou, least) kept = Gather<axis = 1>(found, two)
            detection_boxes = Gather<axis = 1>(boxes, kept) count = Shape(kept)
            num_detections = Cast<to = 1>(count) }""",
        boxes=CORNERS[None],
        scores=SCORES[None, None],
        most=[9],
        iou=np.float32([0.5]),
        least=np.float32([0.75]),
        two=np.int64(2),
    )
    outputs = anybatch.build(model).run(np.uint8([1, 9, 2])[:, None, None, None] * np.ones((8, 8, 3), np.uint8))
    assert outputs["num_detections"].tolist() == [1, 3, 2]
    np.testing.assert_array_equal(outputs["detection_boxes"][1], CORNERS)


def rectangle(left, top, right, bottom):
    mask = np.zeros((128, 256), bool)
    mask[top:bottom, left:right] = True
    return mask


def segmenter():
    """One prototype covers all left of 20 in the input, and the other all above 32. A mask is cut to its box."""
    y, x = np.mgrid[:16, :16] * 4 + 2
    return {"output0": rows([1, 0, 0], [0, 1, 0]), "output1": np.float32([[20 - x, 32 - y]])}


SEGMENTS = [rectangle(48, 40, 80, 72), rectangle(160, 16, 240, 64)]


def test_masks_from_prototypes_from_the_whole_input_and_from_each_box():
    y, x = np.mgrid[:64, :64] + 0.5
    lists = HEADS["torchvision"][1]
    pasted = np.float32([0.5 + (20 - x) / 100, 0.5 + (32 - y) / 100, x * 0])[:, None]
    halves = np.float32([x[:8, :8] < 4, y[:8, :8] < 4, x[:8, :8] * 0])[:, None]
    for outputs, expected in [
        (segmenter(), SEGMENTS),
        (lists | {"masks": pasted}, [rectangle(0, 0, 80, 128), rectangle(0, 0, 256, 64)]),
        (lists | {"masks": halves}, SEGMENTS),
    ]:
        np.testing.assert_array_equal([each.mask for each in detect(outputs)], expected)


POINTS = np.float32([[[13, 27, 0.9], [70, 20, 0.2]]] * 3)
POINTS_IN_IMAGE = [[52, 44, 0.9], [256, 16, 0.2]]
POSE = {"task": "pose", "names": NAMES, "kpt_shape": [2, 3], "end2end": True}


def test_keypoints():
    bare = np.concatenate([yolov8_head({3: (20, 30, 16, 8, 0.1, 0.8)}), POINTS[:1].reshape(1, 6, 1).repeat(84, 2)], 1)
    tensorflow = dict(
        zip(["detection_boxes", "detection_classes", "detection_scores"], HEADS["tflite"][1].values(), strict=False),
        detection_keypoints=POINTS[None, :, :, [1, 0]] / 64,
        detection_keypoint_scores=POINTS[None, :, :, 2].copy(),
    )
    for found in [
        detect({"output0": rows(POINTS.reshape(3, 6))}, POSE),
        detect({"output0": bare}, POSE | {"names": ["a", "b"], "end2end": False}),
        detect({"output0": bare}, classes=2),
        detect(HEADS["torchvision"][1] | {"keypoints": POINTS}),
        detect(tensorflow),
    ]:
        assert found[0].box == EXPECTED[0][0]
        np.testing.assert_allclose(found[0].keypoints, POINTS_IN_IMAGE)
        assert (found[0].mask, found[0].angle) == (None, None)


def oriented():
    """A cross of two boxes, whose upright boxes are the same, and a third that lies nearly on the first."""
    table = yolov8_head({1: (32, 32, 30, 4, 0.9, 0.75), 2: (32, 32, 30, 4, 0.8, -0.75), 3: (32, 32, 30, 4, 0.7, 0.78)})
    return {"output0": table}


OBB = {"task": "obb", "names": {0: "ship"}}


def test_oriented_boxes_are_suppressed_as_they_lie():
    for found in (detect(oriented(), OBB), detect(oriented(), classes=1)):
        assert brief(found) == [((68, 56, 188, 72), 0.9, 0), ((68, 56, 188, 72), 0.8, 0)]
        assert [each.angle for each in found] == pytest.approx([0.75, -0.75])
    with pytest.raises(anybatch.Error, match="an angle follow"):
        detect(oriented())


@pytest.fixture
def results(tmp_path, monkeypatch):
    """Gives the first object as --json and as COCO have it, and how bright each pixel of the drawing is."""
    monkeypatch.chdir(tmp_path)
    PIL.Image.fromarray(WIDE.pixels).save("1.png")

    def run(outputs, metadata):
        onnx.save(with_metadata(constant_detector(**outputs), **metadata), "m.onnx")
        [row] = json.loads(
            run_command("run", "m.onnx", "1.png", "--detect", "--json", "-o", "c.json", "--draw", "d").stdout
        )
        drawn = np.asarray(PIL.Image.open("d/1.boxes.jpg")).max(axis=2)
        return row["detections"][0], json.loads(Path("c.json").read_text())[0], drawn

    return run


def test_the_command_gives_masks(results):
    printed, coco, drawn = results(segmenter(), {"task": "segment", "names": NAMES, "end2end": True})
    expected = pycocotools.mask.encode(np.asfortranarray(SEGMENTS[0]))
    assert printed["mask"] == coco["segmentation"] == {"size": [128, 256], "counts": expected["counts"].decode()}
    assert printed["label"] == NAMES[2]
    assert drawn[58:66, 54:76].min() > 50 > drawn[58:66, 86:106].max()


def test_the_command_gives_keypoints(results):
    printed, coco, drawn = results({"output0": rows(np.tile([30, 40, 0.9, 10, 40, 0.2], (3, 1)))}, POSE)
    assert printed["keypoints"] == [[120, 96, 0.9], [40, 96, 0.2]]
    assert coco["keypoints"] == [120, 96, 0.9, 40, 96, 0.2]
    assert drawn[96, 120] > 100 > drawn[96, 40]


def test_the_command_gives_oriented_boxes(results):
    printed, coco, drawn = results({"output0": yolov8_head({1: (32, 32, 25, 5, 0.9, np.arctan2(3, 4))})}, OBB)
    assert printed["box"] == [78, 54, 178, 74]
    assert coco["rbox"] == [128, 64, 100, 20, printed["angle"]]
    assert coco["segmentation"][0] == pytest.approx([94, 26, 174, 86, 162, 102, 82, 42])
    assert coco["bbox"] == pytest.approx([82, 26, 92, 76])
    assert drawn[72, 122] > 100 > drawn[64, 128]


FREE = "g (float[batch, 3, height, width] images) => (float[batch, 3, height, width] y) { y = Relu(images) }"


@pytest.mark.parametrize(
    ("metadata", "given", "meant"),
    [
        ({"task": "detect", "imgsz": [32, 64]}, "", "yolo size=32x64"),
        ({"task": "detect", "imgsz": [32, 64], "head": "RTDETRDecoder"}, "", "stretch linear scale=1/255 size=32x64"),
        ({"task": "classify", "imgsz": [32, 32]}, "", "crop scale=1/255 size=32"),
        ({"imgsz": [32, 32]}, "yolox", "yolox size=32"),
        ({"task": "detect", "imgsz": [32, 32]}, "imagenet size=48", "imagenet size=48"),
        ({"task": "detect"}, "", ""),
        ({"task": "detect", "imgsz": "[32, ", "names": "{0: 'a"}, "", ""),
    ],
)
def test_metadata_fills_in_the_preprocessing(metadata, given, meant, tmp_path):
    anybatch.build(with_metadata(parse_model(FREE), **metadata), preprocess=given).save(tmp_path / "e")
    engine = anybatch.load(tmp_path / "e")
    assert engine.metadata == {key: str(value) for key, value in metadata.items()}
    assert engine.report["preprocess"] == anybatch.build(parse_model(FREE), preprocess=meant).report["preprocess"]


def test_no_two_images_share_an_id_or_a_drawing(results):
    results(oriented(), OBB)
    files = ["p/007.png", "p/7.png", "p/A.png", "p/a.png", "p/q/007.png", "p/q/a.bmp"]
    Path("p/q").mkdir(parents=True)
    for file in files:
        PIL.Image.fromarray(WIDE.pixels).save(file)
    done = run_command("run", "m.onnx", "p", "--detect", "--max-detections", 1, "-o", "c.json", "--draw", "all")
    assert [each["image_id"] for each in json.loads(Path("c.json").read_text())] == [7, files[1], "A", "a", *files[4:]]
    assert "3 of the images have the name of an earlier one" in done.stderr
    assert len({file.name.lower() for file in Path("all").iterdir()}) == len(files)
