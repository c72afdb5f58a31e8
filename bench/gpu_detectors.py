"""Times torchvision's Faster R-CNN in FP16 on a GPU, beside PyTorch with autocast. Prints a Markdown table.

The weights are random, and the pictures have 800 x 1066 pixels and lie on the GPU. Each timed picture is new, so the
sizes that depend on the data are new too. The figures are medians.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "exporters"))
import torch_models

OUTPUTS = ["boxes", "scores", "labels"]
TURNS = 12


def pictures(count: int, seed: int) -> torch.Tensor:
    blocks = np.random.default_rng(seed).random((count, 3, 25, 34), np.float32)
    return torch.from_numpy(blocks.repeat(32, 2).repeat(32, 3)[..., :1066].copy())


def first_detections(network: Any, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    found = network([x[0]])[0]
    return tuple(found[output] for output in OUTPUTS)


def export(folder: Path) -> None:
    """Leaves the model and its weights, with the classifier scaled so that a few hundred boxes pass the threshold."""
    torch.manual_seed(0)
    network = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None)
    torch.nn.init.normal_(network.roi_heads.box_predictor.cls_score.weight, std=0.02)
    torch_models.enliven(network.eval(), [pictures(1, 0)])
    logits = []
    hook = network.roi_heads.box_predictor.cls_score.register_forward_hook(lambda *call: logits.append(call[2]))
    with torch.no_grad():
        network(pictures(1, 0))
        bias = network.roi_heads.box_predictor.cls_score.bias
        scales = 2 ** torch.linspace(-4, 6, 101)
        passing = torch.stack([((logits[0] * scale).softmax(1)[:, 1:] > 0.05).sum() for scale in scales])
        scale = scales[(passing >= 300).int().argmax()]
        network.roi_heads.box_predictor.cls_score.weight *= scale
        bias *= scale
    hook.remove()
    inputs, free = {"images": pictures(1, 0).numpy()}, {output: {0: "detections"} for output in OUTPUTS}
    torch_models.export(
        network, first_detections, inputs, OUTPUTS, "torchscript", folder / "frcnn.onnx", dynamic_axes=free
    )
    torch.save(network.state_dict(), folder / "frcnn.pt")


def milliseconds(detect: Callable[[torch.Tensor], Any], count: int) -> float:
    times = []
    for seed in range(TURNS):
        x = pictures(count, 100 * count + seed).cuda()
        torch.cuda.synchronize()
        start = time.perf_counter()
        detect(x)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=Path, default=Path("build"), help="keeps the exported model")
    folder = parser.parse_args().exports
    if not (folder / "frcnn.pt").exists():
        export(folder)
    network = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None).eval().cuda()
    network.load_state_dict(torch.load(folder / "frcnn.pt"))
    engine = anybatch.build(folder / "frcnn.onnx", device="cuda", precision="fp16", tune_batch=[1, 8])

    x = pictures(1, 1).cuda()
    best = np.asarray(engine.run(x)["scores"])[0, :3], network(x)[0]["scores"][:3].cpu().numpy()
    print(f"{torch.cuda.get_device_name()}; the best scores are {best[0]}, and PyTorch's in FP32 {best[1]}\n")
    print("| Pictures | anybatch, ms | PyTorch, ms | Ratio |\n| ---: | ---: | ---: | ---: |")
    for count in (1, 8):
        ours, theirs = milliseconds(engine.run, count), milliseconds(torch.autocast("cuda")(network), count)
        print(f"| {count} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
