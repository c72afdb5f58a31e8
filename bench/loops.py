"""Times networks with loops beside ONNX Runtime, which takes one sample at a time. Prints a Markdown table.

They are scripted and exported by PyTorch, with random weights and a width of 256. The runtimes take turns, in FP32 and
from NumPy arrays to NumPy arrays. The figures are medians, and for one thread of the CPU they are CPU time.
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this when it is imported.

import numpy as np
import onnxruntime

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "exporters"))
import scripted_loops

WIDTH, ROWS, SAMPLES, TURNS = 256, 48, 32, 5


def compare(name: str, device: str, threads: int) -> None:
    model, x = scripted_loops.exported(name, WIDTH), scripted_loops.samples(SAMPLES, ROWS, WIDTH)
    engine = anybatch.build(model, device=device, threads=threads, precision="fp32", batch_axis="new")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    runs = [
        lambda: [session.run(None, {"x": sample}) for sample in x],
        lambda: [engine.run(sample[None]) for sample in x],
        lambda: [engine.run(x)],
    ]
    clock = time.process_time if device == "cpu" and threads == 1 else time.perf_counter
    seconds = np.zeros((TURNS + 1, len(runs)))
    for turn, side in np.ndindex(seconds.shape):
        start = clock()
        runs[side]()
        seconds[turn, side] = clock() - start
    theirs, *ours = 1000 * np.median(seconds[1:], axis=0) / SAMPLES
    print(f"| {name} | {theirs:.2f} |", *(f"{ms:.2f} | {theirs / ms:.2f}x |" for ms in ours), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print(f"| ms a sample | ONNX Runtime | Alone | Ratio | {SAMPLES} together | Ratio |\n| --- |{' ---: |' * 5}")
    for network in scripted_loops.NETWORKS:
        compare(network, arguments.device, arguments.threads)
