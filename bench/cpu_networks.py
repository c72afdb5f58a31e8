"""Times 15 of the zoo's networks on the CPU, in FP32 at batch 1, beside ONNX Runtime and OpenVINO.

The method is that of bench/cpu.py, and each result is first checked against ONNX Runtime's. Exporting needs PyTorch,
torchvision, timm and transformers, so the models are kept in a folder, each with its input.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import onnx

from cpu import Inputs, compare

STUDIED = [
    *("resnext50", "mobilenet_v3", "swin_t", "deeplab_v3", "retinanet"),
    *("style_transfer", "r3d_18", "text_recogniser", "wav2vec2", "deberta_v3"),
]
SET_ASIDE = ["shufflenet_v2", "mobilevit_s", "segformer_b0", "r2plus1d_18", "t5_encoder"]  # Never profiled.


def export(name: str, path: Path) -> None:
    import torch

    from network_zoo import NETWORKS

    with torch.no_grad():
        model, x = NETWORKS[name].model(), NETWORKS[name].inputs(1)
        torch.onnx.export(model, (x,), path, input_names=["x"], opset_version=17, dynamo=False)
    np.save(path.with_suffix(".npy"), x.numpy())


def case(name: str, folder: Path) -> tuple[str, onnx.ModelProto, Inputs]:
    path = folder / f"{name}.onnx"
    if not path.with_suffix(".npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(name, path)
    return name, onnx.load(path), {"x": np.load(path.with_suffix(".npy"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=STUDIED + SET_ASIDE, help="any of bench/network_zoo.py")
    parser.add_argument("--folder", type=Path, default=Path("build/networks"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    ratios = compare((case(name, arguments.folder) for name in arguments.names), arguments.threads, arguments.turns)
    for title, names in {"All": arguments.names, "Studied": STUDIED, "Set aside": SET_ASIDE}.items():
        if column := [ratios[name] for name in names if name in ratios]:
            print(f"{title}: {statistics.geometric_mean(column):.2f}x, {min(column):.2f} to {max(column):.2f}")


if __name__ == "__main__":
    main()
