"""Times calibrating and building ResNet-50 in INT8: python bench/calibration.py FOLDER [DEVICE]

The weights are random, so the accuracy guard measures but raises nothing, as it does for the trained model.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet import resnet


def main(folder: str, device: str = "auto") -> None:
    command = Path(anybatch.__file__).parent / "bin" / "anybatch"
    options = ["--precision", "int8", "--calib", folder, "--preprocess", "imagenet", "--min-similarity", "0"]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "resnet50.onnx"
        onnx.save(resnet(50), model)
        start = time.perf_counter()
        subprocess.run([command, "build", model, "--device", device, *options], check=True)
        print(f"calibrated and built in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
