"""Writes FILE: the layers of YOLOv5s6 with random weights, fixed at [4, 3, 1280, 1280], ending in EfficientNMS_TRT."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch_models import enliven, images

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from gpu_models import Yolo


class EfficientNms(torch.autograd.Function):
    @staticmethod
    def forward(context, boxes, scores):
        count = len(boxes)
        return (
            torch.zeros(count, 1).int(),
            torch.zeros(count, 100, 4),
            torch.zeros(count, 100),
            torch.zeros(count, 100).int(),
        )

    @staticmethod
    def symbolic(graph, boxes, scores):
        settings = {"background_class_i": -1, "box_coding_i": 1, "max_output_boxes_i": 100, "score_activation_i": 0}
        return graph.op(
            "TRT::EfficientNMS_TRT", boxes, scores, iou_threshold_f=0.45, score_threshold_f=0.25, outputs=4, **settings
        )


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = Yolo(widths=(64, 128, 256, 384, 512), depths=(1, 2, 3, 1, 1))
        grids = []
        for stride in (8, 16, 32, 64):
            y, x = torch.meshgrid(*[torch.arange(1280 // stride)] * 2, indexing="ij")
            grids.append(torch.stack([x, y, torch.full_like(x, stride)], -1).reshape(-1, 3).repeat(3, 1))
        self.cells, self.strides = torch.cat(grids).float().split(2, -1)

    def forward(self, x):
        centres, sizes, presence, classes = self.network(x).split([2, 2, 1, 80], -1)
        boxes = torch.cat([(2 * centres - 0.5 + self.cells) * self.strides, (2 * sizes) ** 2 * 4 * self.strides], -1)
        return EfficientNms.apply(boxes, presence * classes)


if __name__ == "__main__":
    torch.manual_seed(0)
    detector = Detector().eval()
    enliven(detector.network, [torch.from_numpy(images(256)["images"])])
    names = {"input_names": ["images"], "output_names": ["num_dets", "det_boxes", "det_scores", "det_classes"]}
    with torch.no_grad():
        torch.onnx.export(
            detector, (torch.zeros(4, 3, 1280, 1280),), sys.argv[1], opset_version=17, dynamo=False, **names
        )
