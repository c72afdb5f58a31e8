"""Each kind of NMS against a plain reference, on boxes and scores from coarse grids so that ties are common."""

import itertools

import numpy as np
import pytest

import anybatch
from onnx_helpers import assert_matches_ort, assert_same, one_node, run_once

SEEDS = range(12)


def random_boxes(rng, *shape):
    corners = rng.integers(-1, 6, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + rng.integers(0, 5, (*shape, 2))], -1))


def random_scores(rng, *shape):
    return np.float32(rng.integers(0, 16, shape) / 16)


def iou(a, b, area_margin=0, overlap_margin=0):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    both = np.prod(sides + overlap_margin) if sides.min() >= 0 else 0
    either = np.prod(a[2:] - a[:2] + area_margin) + np.prod(b[2:] - b[:2] + area_margin) - both
    return both / either if both > 0 else 0


def ranked(scores, passes):
    """(score, box, class), best first."""
    pairs = [(scores[box, label], box, label) for box, label in np.ndindex(scores.shape)]
    return sorted((pair for pair in pairs if passes(pair[0], pair[2])), key=lambda pair: -pair[0])


def greedy(candidates, suppresses):
    kept = []
    for candidate in candidates:
        if not any(suppresses(better, candidate) for better in kept):
            kept.append(candidate)
    return kept


def padded(detections, boxes, limit, unused_label):
    rows = [(boxes[box, label], score, label) for score, box, label in detections[:limit]]
    filled = rows + [(np.zeros(4), 0, unused_label)] * (limit - len(rows))
    return len(rows), *zip(*filled, strict=True)


def assert_detections(got, images, count_shape, label_type):
    counts, boxes, scores, labels = zip(*images, strict=True)
    assert_same(got, [np.int32(counts).reshape(count_shape), np.float32(boxes), np.float32(scores), label_type(labels)])


@pytest.mark.parametrize("seed", SEEDS)
def test_onnx_nms(device, seed):
    rng = np.random.default_rng(seed)
    operands = [np.abs(random_boxes(rng, 2, 40)), random_scores(rng, 2, 3, 40), np.int64([rng.choice([0, 3, 99])])]
    operands += [np.float32([rng.choice([0, 0.25, 0.5])]), np.float32([0.5]) if seed % 3 else None]
    assert_matches_ort(*one_node("NonMaxSuppression", *operands, varying=(0, 1), center_point_box=seed % 2), device)


def efficient_nms(boxes, scores, background, agnostic):
    def suppresses(a, b):
        return (agnostic or a[2] == b[2]) and iou(boxes[a[1:]], boxes[b[1:]]) >= 0.25

    return padded(
        greedy(ranked(scores, lambda score, label: score >= 0.5 and label != background), suppresses), boxes, 25, 0
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_efficient_nms(device, seed):
    rng = np.random.default_rng(seed)
    own_boxes, centred, logits, agnostic, anchored = rng.integers(2, size=5).tolist()
    background = int(rng.integers(-1, 2))
    boxes, scores = random_boxes(rng, 2, 30, 3 if own_boxes else 1), random_scores(rng, 2, 30, 3) * 0.9 + 0.05
    scores[1] *= seed % 2  # An image with nothing in it.
    coded = (
        np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)
        if centred
        else boxes
    )
    with np.errstate(divide="ignore"):
        operands = [coded, np.log(scores / (1 - scores)) if logits else scores]
    if anchored and not centred:
        anchors = random_boxes(rng, 1, 30)
        operands = [coded - anchors[:, :, None], operands[1], anchors]
    settings = {"score_threshold": 0.5, "iou_threshold": 0.25, "max_output_boxes": 25, "background_class": background}
    settings |= {"box_coding": centred, "score_activation": logits, "class_agnostic": agnostic, "plugin_version": "1"}
    got = run_once(
        *one_node("EfficientNMS_TRT", *operands, varying=(0, 1), outputs=4, domain="TRT", **settings), device
    )
    each = zip(np.broadcast_to(boxes, (2, 30, 3, 4)), scores, strict=True)
    assert_detections(got, [efficient_nms(b, s, background, agnostic) for b, s in each], (2, 1), np.int32)


def test_efficient_nms_decodes_centres_against_anchors(device):
    deltas, anchors = np.float32([[[0.5, -0.25, np.log(2), 0]]]), np.float32([[[10, 20, 4, 8]]])
    settings = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_output_boxes": 1, "background_class": [-1]}
    model = one_node("EfficientNMS_TRT", deltas, np.float32([[[0.9]]]), anchors, outputs=4, box_coding=1, **settings)
    np.testing.assert_allclose(run_once(*model, device)[1], [[[8, 14, 16, 22]]], rtol=1e-6)


def test_efficient_nms_looks_at_the_best_5000_and_has_outputs_of_one_size(device):
    boxes = np.tile(np.float32([0, 0, 1, 1]), (1, 5001, 1))
    boxes[0, -2:] += np.float32([[5], [9]])
    scores = np.linspace(0.9, 0.5, 5001, dtype=np.float32).reshape(1, -1, 1)
    settings = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_output_boxes": 4}
    model, inputs = one_node("EfficientNMS_TRT", boxes, scores, varying=(0, 1), outputs=4, **settings)
    outputs = anybatch.build(model, device=device).run(inputs)
    assert list(outputs) == ["out0", "out1", "out2", "out3"]
    assert outputs["out0"].tolist() == [[2]]


def batched_nms(boxes, scores, background, margins, clips):
    candidates = ranked(scores, lambda score, label: score > 0.5 and label != background)
    kept = []
    for label in range(3):
        best = [candidate for candidate in candidates if candidate[2] == label][:12]
        kept += greedy(best, lambda a, b: iou(boxes[a[1:]], boxes[b[1:]], *margins) > 0.25)
    return padded(
        [candidate for candidate in candidates if candidate in kept], boxes.clip(0, 1) if clips else boxes, 12, -1
    )


@pytest.mark.parametrize("op", ["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
@pytest.mark.parametrize("seed", SEEDS[:6])
def test_batched_nms(device, op, seed):
    rng = np.random.default_rng(seed)
    shared, normalized, caffe, clips = rng.integers(2, size=4).tolist()
    background = int(rng.integers(-1, 2))
    boxes, scores = random_boxes(rng, 2, 40, 1 if shared else 3), random_scores(rng, 2, 40, 3)
    scores[1, 4:] = 0  # Too few to fill the rows.
    settings = {"numClasses": 3, "topK": 12, "keepTopK": 12, "scoreThreshold": 0.5, "iouThreshold": 0.25}
    settings |= {"shareLocation": shared, "isNormalized": normalized, "caffeSemantics": caffe, "clipBoxes": clips}
    got = run_once(
        *one_node(op, boxes, scores, varying=(0, 1), outputs=4, backgroundLabelId=background, **settings), device
    )
    margins = (1 - normalized, (1 - normalized) * caffe)
    each = zip(np.broadcast_to(boxes, (2, 40, 3, 4)), scores, strict=True)
    images = [batched_nms(b, s, background, margins, clips) for b, s in each]
    assert_detections(got, images, (2, 1) if "Dynamic" in op else (2,), np.float32)


def crop(image, box, size):
    def weights(start, end, count, length):
        points = np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])
        hats = np.maximum(1 - np.abs(points[:, None] * (length - 1) - np.arange(length)), 0)
        return hats * ((points >= 0) & (points <= 1))[:, None]

    return weights(box[0], box[2], size[0], image.shape[1]) @ image @ weights(box[1], box[3], size[1], image.shape[2]).T


@pytest.mark.parametrize(
    ("op", "size"), list(itertools.product(["CropAndResize", "CropAndResizeDynamic"], [(3, 4), (1, 2)]))
)
def test_crop_and_resize(device, op, size):
    rng = np.random.default_rng(0)
    images, boxes = np.float32(rng.standard_normal((2, 3, 6, 7))), np.float32(rng.uniform(-0.2, 1.2, (2, 9, 4, 1)))
    got = run_once(*one_node(op, images, boxes, varying=(0, 1), crop_height=size[0], crop_width=size[1]), device)
    assert_same(got, [np.float32([[crop(images[i], box, size) for box in boxes[i, ..., 0]] for i in range(2)])])
