"""Times detectors that have host steps on the CPU, beside ONNX Runtime: python bench/detectors.py MODEL.onnx...

`./dev test --full` leaves such models in build/exports. Each turn has a new picture, so sizes that depend on the data
are new too. The figure is the median.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx

from cpu import start_anybatch, start_peers

TURNS = 6


def compare(file: Path) -> None:
    model, threads = onnx.load(file), len(os.sched_getaffinity(0))
    runs = [start_anybatch(model), start_peers(model, threads, openvino=False)["ONNX Runtime"]]
    info, seconds = model.graph.input[0], np.zeros((TURNS, 2))
    for turn in range(TURNS):
        x = np.float32(np.kron(np.random.default_rng(turn).random((1, 3, 9, 12)), np.ones((32, 32))))
        takes_bytes = info.type.tensor_type.elem_type == onnx.TensorProto.UINT8
        inputs = {info.name: np.uint8(255 * x).transpose(0, 2, 3, 1).copy() if takes_bytes else x}
        for side, run in enumerate(runs):
            start = time.perf_counter()
            run(inputs)
            seconds[turn, side] = time.perf_counter() - start
    ours, theirs = (1000 * statistics.median(column[1:]) for column in seconds.T)
    print(f"| {file.stem} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    print("| ms an image | anybatch | ONNX Runtime | Ratio |\n| --- | ---: | ---: | ---: |")
    for name in sys.argv[1:]:
        compare(Path(name))
