"""The memory that ResNet-50 takes for 1,000 images under max_memory=300M: python bench/memory.py [DEVICE]

On the CPU it is the growth of the process's peak resident size, and on a GPU that of the device's memory in use, from
before the engine is loaded. The inputs are not counted. A GPU needs PyTorch, to ask.
"""

import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet import resnet


def build(file: Path, device: str) -> None:
    anybatch.build(resnet(50), device=device, max_memory="300M", tune_batch=[]).save(file)


def mebibytes_used(device: str) -> float:
    if device == "cpu":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
    import torch

    return -torch.cuda.mem_get_info()[0] / 2**20


def main(device: str = "cpu") -> None:
    images = np.random.default_rng(0).standard_normal((1000, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "resnet50.engine"
        builder = multiprocessing.get_context("spawn").Process(target=build, args=(file, device))
        builder.start()
        builder.join()
        before = mebibytes_used(device)
        engine = anybatch.load(file, device=device)
    print(f"loading: {mebibytes_used(device) - before:.0f} MiB")
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to the present size.
    engine.run(images)
    print(f"running: {mebibytes_used(device) - before:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
