"""Trained models keep their accuracy in INT8, on photographs that they were not calibrated on."""

import csv
from pydoc_data.topics import topics

import numpy as np
import PIL.Image
import pytest

import anybatch
from helpers import cosines, trained_resnet


def share_in_int8(engine):
    layers = engine.report["layers"]
    in_int8 = sum(layer["multiply_adds"] for layer in layers if layer["precision"] == "int8")
    return in_int8 / sum(layer["multiply_adds"] for layer in layers)


def run(model, files, **options):
    """The only output for `files`, and the share of multiply-adds in INT8."""
    engine = anybatch.build(model, **options)
    parts = [engine.run(files[i : i + 100])[engine.outputs[0].name] for i in range(0, len(files), 100)]
    return np.concatenate(parts), share_in_int8(engine)


def exported(name, folder):
    pytest.importorskip("torch")
    pytest.importorskip("exporters.trained_models").export(name, folder / "model.onnx")
    return folder / "model.onnx"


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
    print(f"FP16 has FP32's top-1 on {agreement:.1%}, and INT8 on {np.mean(small.argmax(1) == full.argmax(1)):.1%}")
    assert agreement >= 0.99
    assert before - after <= len(rows) / 100
    assert share >= 0.9


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["mobilenetv4_conv_small.e2400_r224_in1k", "mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k"]
)
def test_a_depthwise_network_keeps_its_labels(name, shared, device, tmp_path):
    folder = shared / "data/imagenet"
    files = sorted((folder / "eval").glob("*.jpg"))
    model = exported(f"timm/{name}", tmp_path)
    full, _ = run(model, files, device=device, preprocess="imagenet")
    small, share = run(model, files, device=device, preprocess="imagenet", precision="int8", calib=folder / "calib")
    same = np.sum(small.argmax(1) == full.argmax(1))
    print(f"{name}: {same} of {len(files)} labels are FP32's; {share:.1%} in INT8")
    assert same >= 0.97 * len(files)


def average_precision(engine, folder):
    """Of DETR, whose last class is "no object" and whose boxes are a centre and a size, from 0 to 1."""
    truth = pytest.importorskip("pycocotools.coco").COCO(folder / "annotations/instances_val2017.json")
    detections = []
    for image in truth.imgs.values():
        file = folder / "val2017" / image["file_name"]
        outputs = engine.run([file])
        odds = np.exp(outputs["logits"][0].astype(np.float64))
        scores = (odds / odds.sum(1, keepdims=True))[:, :-1]
        boxes = outputs["pred_boxes"][0] * np.tile(PIL.Image.open(file).size, 2)
        boxes[:, :2] -= boxes[:, 2:] / 2
        detections += [
            {"image_id": image["id"], "category_id": int(row.argmax()), "score": row.max(), "bbox": box.tolist()}
            for row, box in zip(scores, boxes, strict=True)
        ]
    scorer = pytest.importorskip("pycocotools.cocoeval").COCOeval(truth, truth.loadRes(detections), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[0]


@pytest.mark.full
def test_detr_keeps_its_average_precision(shared, device, tmp_path):
    folder = shared / "data/coco"
    model = exported("facebook/detr-resnet-50", tmp_path)
    options = {"device": device, "preprocess": "imagenet stretch"}
    before = average_precision(anybatch.build(model, **options), folder)
    engine = anybatch.build(model, precision="int8", calib=folder / "train2017", **options)
    after = average_precision(engine, folder)
    print(f"DETR: AP {before:.4f} in FP32 and {after:.4f} in INT8; {share_in_int8(engine):.1%} in INT8")
    assert before > 0.25
    assert after >= before - 0.01


def perplexity(engine, texts):
    losses = []
    for tokens in texts:
        logits = engine.run(tokens[None])["logits"][0, :-1].astype(np.float64)
        losses += [np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]]
    return np.exp(np.mean(losses))


@pytest.mark.full
def test_a_language_model_keeps_its_perplexity(device, tmp_path):
    name = "distilbert/distilgpt2"
    model = exported(name, tmp_path)
    full = anybatch.build(model, device=device)
    length = full.inputs[0].shape[1]
    manual = " ".join(word for topic in sorted(set(topics.values())) for word in topic.split())
    tokens = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)(manual)["input_ids"]
    texts = np.random.default_rng(0).permutation(np.reshape(tokens[: len(tokens) // length * length], (-1, length)))
    engine = anybatch.build(model, device=device, precision="int8", calib=texts[:32])
    before, after = (perplexity(each, texts[32:96]) for each in (full, engine))
    print(f"{name}: perplexity {before:.2f} in FP32 and {after:.2f} in INT8; {share_in_int8(engine):.1%} in INT8")
    assert after <= 1.03 * before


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
    assert found.mean() >= 0.999
    assert found.min() >= 0.99
    assert share >= 0.75


def test_a_model_that_brings_its_own_scales_keeps_its_accuracy(shared, device):
    folder = shared / "data/imagenet/eval"
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    model = shared / "models/shufflenet_v2_int8.onnx"
    scores, share = run(model, [folder / row["file"] for row in rows], device=device, preprocess="imagenet")
    right = np.sum(scores.argmax(1) == [int(row["class_index"]) for row in rows])
    assert abs(right - 487) <= 6  # A point either side of ONNX Runtime's, with its sums kept from saturating.
    assert share >= 0.9
