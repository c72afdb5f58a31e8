"""Finds the objects in any number of images, of any sizes, in one batch.

python detect.py yolov5s.onnx yolo a.jpg b.jpg c.jpg d.jpg
"""

import sys

import anybatch

model, preprocess, *files = sys.argv[1:]
engine = anybatch.load(model, preprocess=preprocess)

# An array from OpenCV needs no copy: anybatch.Image(array, "bgr").
images = [anybatch.Image.read(file) for file in files]

for file, objects in zip(files, anybatch.detect(engine, images), strict=True):
    for found in objects:
        box = " ".join(f"{edge:.0f}" for edge in found.box)
        print(f"{file}: class {found.class_index}, score {found.score:.2f}, box {box}")
