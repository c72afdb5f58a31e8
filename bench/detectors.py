"""Times detectors on the CPU, beside ONNX Runtime: python bench/detectors.py MODEL.onnx...

`./dev test --full` leaves such models in build/exports. The runtimes take turns of a few pictures. Each picture is new,
so sizes that depend on the data are new too. The figures are medians; the last is of each turn's first picture.
On one core, as under `taskset`, they are CPU time, which other programs do not disturb.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx

from cpu import Inputs, start_anybatch, start_peers

TURNS = 4
PICTURES_A_TURN = 5


def picture(info: onnx.ValueInfoProto, seed: int) -> Inputs:
    x = np.float32(np.kron(np.random.default_rng(seed).random((1, 3, 9, 12)), np.ones((32, 32))))
    takes_bytes = info.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    return {info.name: np.uint8(255 * x).transpose(0, 2, 3, 1).copy() if takes_bytes else x}


def compare(file: Path) -> None:
    model, threads = onnx.load(file), len(os.sched_getaffinity(0))
    runs = [start_anybatch(model), start_peers(model, threads, openvino=False)["ONNX Runtime"]]
    clock = time.process_time if threads == 1 else time.perf_counter
    seconds = np.zeros((TURNS, len(runs), PICTURES_A_TURN))
    for turn, side, i in np.ndindex(seconds.shape):
        inputs = picture(model.graph.input[0], turn * PICTURES_A_TURN + i)
        start = clock()
        runs[side](inputs)
        seconds[turn, side, i] = clock() - start
    ours, theirs = 1000 * np.median(seconds[1:], axis=(0, 2))
    our_first, their_first = np.median(seconds[1:, :, 0], axis=0)
    cells = f"{ours:.0f} | {theirs:.0f} | {theirs / ours:.2f}x | {their_first / our_first:.2f}x"
    print(f"| {file.stem} | {cells} |", flush=True)


if __name__ == "__main__":
    print("| ms an image | anybatch | ONNX Runtime | Ratio | After a pause |\n| --- | ---: | ---: | ---: | ---: |")
    for name in sys.argv[1:]:
        compare(Path(name))
