"""Exports the ultralytics package's models with random weights, and keeps what its own predictor finds with them.

As a script, FOLDER PICTURES NAME... writes NAME.onnx and NAME.npz. A name is a yaml file's, and then the options of the
export: yolo11n-seg, yolo11n+nms, yolo26n-pose+end2end, yolo11n+dynamic.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

SIZE = (256, 320)
THRESHOLD = 0.25
OPTIONS = {"nms": {"nms": True, "conf": 0.25, "iou": 0.45}, "end2end": {"nms": False}, "dynamic": {"dynamic": True}}


def pictures_in(folder):
    return sorted(Path(folder).iterdir())[:4]


def enliven(network, files, size, stretches):
    """Fresh weights give every picture the same faint scores. These give each a few dozen objects of its own."""
    import cv2
    import torch
    from ultralytics.data.augment import LetterBox

    fit = LetterBox(size, scale_fill=stretches)
    x = torch.tensor(np.stack([fit(image=cv2.imread(str(file)))[..., ::-1] for file in files]))
    x = x.permute(0, 3, 1, 2) / 255
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1
            layer.weight.fill_(0.5)
    head = network.model[-1]
    scorers = [level[-1] for name in ("cv3", "one2one_cv3") for level in getattr(head, name, None) or []]
    scorers += getattr(head, "dec_score_head", [])[-1:]

    def let_a_few_pass(layer, _, logits):
        best = (logits.transpose(1, -1) if logits.ndim == 4 else logits).sub(layer.bias).amax(-1)
        gain = 4 / (best.max() - best.quantile(0.95))  # Scores that rounded to 1 would tie.
        layer.weight.mul_(gain)
        layer.bias.fill_(-1.1 - gain * best.quantile(0.95))

    hooks = [layer.register_forward_hook(let_a_few_pass) for layer in scorers]
    network(x)
    for hook in hooks:
        hook.remove()
    network.eval()


def export(name, folder, files):
    import torch
    import ultralytics

    kind, *options = name.split("+")
    family = ultralytics.RTDETR if kind.startswith("rtdetr") else ultralytics.YOLO
    torch.manual_seed(0)
    model = family(f"{kind}.yaml")
    size = (max(SIZE),) * 2 if kind.endswith("cls") or kind.startswith("rtdetr") else SIZE
    with torch.no_grad():
        enliven(model.model.eval(), files, size, kind.startswith("rtdetr"))
    model.model.names = {i: f"thing's {i}" if i % 2 else f"chose n°{i}" for i in model.model.names}
    settings = {key: value for option in options for key, value in OPTIONS[option].items()}
    file = shutil.move(model.export(format="onnx", imgsz=size, **settings), folder / f"{name}.onnx")

    found, predictor = {}, family(file)
    for i, picture in enumerate(files):
        [result] = predictor.predict(picture, imgsz=size, conf=THRESHOLD, iou=0.45, rect=False, retina_masks=True)
        if kind.startswith("rtdetr"):
            result.update(boxes=result.boxes.data.clone())  # Which clips them to the picture, as for the other models.
        for part in ("boxes", "obb", "masks", "keypoints", "probs"):
            if getattr(result, part) is not None:
                found[f"{part} {i}"] = getattr(result, part).data.numpy()
    np.savez_compressed(folder / f"{name}.npz", **found)


if __name__ == "__main__":
    folder, files = Path(sys.argv[1]).resolve(), pictures_in(Path(sys.argv[2]).resolve())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": scratch}
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        os.chdir(scratch)
        for name in sys.argv[3:]:
            export(name, folder, files)
