"""Times anybatch beside its peers on one GPU, and prints the table of docs/performance.md.

Every side replays a CUDA graph on inputs that are already on the device; the figure is the median. The models have
random weights and are exported at batch 1. Needs PyTorch and torchvision (and transformers for bert_base).
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from gpu_peers import MODELS, PEERS, Forward

import anybatch

REPLAYS = 51
CALIBRATION_SAMPLES = 64


def peer_milliseconds(forward: Forward, x: torch.Tensor) -> float:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward(x)
    stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(x)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def own_milliseconds(engine: Path, batches: list[int], *, profile: bool) -> list[float]:
    command = [sys.executable, "-m", "anybatch", "bench", str(engine), "--batch", ",".join(map(str, batches)), "--json"]
    output = subprocess.run(command + ["--profile"] * profile, check=True, stdout=subprocess.PIPE).stdout
    results = json.loads(output)["batches"]
    for result in results:
        for layer in result["layers"]:
            print(result["batch"], f"{1e3 * layer['ms']:8.1f} us", layer["operation"], layer["kernel"], file=sys.stderr)
    return [result["on_device"]["median_ms"] for result in results]


def build(onnx: Path, precision: str, batches: list[int], inputs: Callable[[int], torch.Tensor]) -> Path:
    options = {}
    if precision == "int8":
        # Random weights have no accuracy to guard, so every layer is left in INT8.
        options = {"calib": np.asarray(inputs(CALIBRATION_SAMPLES)), "min_similarity": 0}
    start = time.perf_counter()
    engine = anybatch.build(onnx, device="cuda", precision=precision, tune_batch=batches, **options)
    print(f"built {onnx.stem} in {precision} in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    engine.save(onnx.with_suffix(".engine"))
    return onnx.with_suffix(".engine")


@torch.no_grad()
def compare(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    model, inputs = MODELS[name]()
    onnx = folder / f"{name}.onnx"
    with torch.enable_grad():  # Without, attention takes a path that cannot be exported.
        torch.onnx.export(model, (inputs(1),), onnx, opset_version=17, dynamo=False)
    peers = {}
    for peer in arguments.peers:
        if forward := PEERS[peer](model):
            batches = (inputs(batch).cuda() for batch in arguments.batch)
            images = (x.half().contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in batches)
            peers[peer] = [peer_milliseconds(forward, x) for x in images]
            print(f"| {name} | {peer} fp16 | {' | '.join(f'{ms:.3f}' for ms in peers[peer])} |", flush=True)
    fastest = [min(column) for column in zip(*peers.values(), strict=True)]
    for precision in arguments.precision:
        engine = build(onnx, precision, arguments.batch, inputs)
        own = own_milliseconds(engine, arguments.batch, profile=arguments.profile)
        cells = [f"{ms:.3f}" + (f" ({fastest[i] / ms:.2f}x)" if fastest else "") for i, ms in enumerate(own)]
        print(f"| {name} | anybatch {precision} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet50"])
    parser.add_argument("--precision", nargs="+", default=["fp16", "int8"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--profile", action="store_true", help="also print the time of each of anybatch's kernels")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print("ms per batch (speed against the faster peer)\n")
    print(f"| Model | Run by | {' | '.join(f'Batch {batch}' for batch in arguments.batch)} |")
    print("| --- " * (2 + len(arguments.batch)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            compare(name, arguments, Path(folder))


if __name__ == "__main__":
    main()
