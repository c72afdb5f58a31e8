"""Objects in images."""

from collections.abc import Iterable
from typing import NamedTuple

from anybatch import _core
from anybatch._arrays import Path, is_path, to_images
from anybatch._engine import Engine
from anybatch._image import Image
from anybatch._messages import Error


class Detection(NamedTuple):
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the pixels of the image as it was given."""
    score: float
    class_index: int
    anchor: int
    """Which row of the model's output it came from, for reading masks or keypoints there."""


def detect(
    engine: Engine,
    images: Iterable[Image | Path],
    *,
    head: str = "auto",
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    classes: int = 0,
) -> list[list[Detection]]:
    """Runs a detector, whose engine has the `preprocess` option, and gives each image's objects, the best first.

    `head` is auto, yolov5, yolov8, yolo11, yolox, boxes, relative_boxes or tensorflow.
    """
    listed = [images] if isinstance(images, Image) or is_path(images) else list(images)
    if not all(isinstance(image, Image) or is_path(image) for image in listed):
        raise Error("detect takes a list of images or of their files", "wrap an array of pixels in anybatch.Image")
    found = _core.detect(engine._core, to_images(listed), head, score_threshold, iou_threshold, max_detections, classes)
    return [[Detection(one.box, one.score, one.class_index, one.anchor) for one in objects] for objects in found]
