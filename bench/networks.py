"""Times anybatch in FP16 beside torch.compile on many networks, at batch 1 and at a large batch, on one GPU.

The peer replays a CUDA graph, and anybatch takes calls from Python that are queued on a stream. Each result is first
checked against PyTorch's in FP32. Compiling the peer takes minutes for a network, so its times are kept in a file, by
card and version. Needs PyTorch, torchvision, timm, transformers and onnxscript.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier, Lock

import numpy as np
import torch

import anybatch
from gpu import own_milliseconds, print_row
from gpu_peers import compiled, dtype_for, median_milliseconds, milliseconds
from network_zoo import NETWORKS, SET_ASIDE, STUDIED

LARGEST_ERROR = 0.02
SPAWN = multiprocessing.get_context("spawn")


def batches_of(name: str) -> list[int]:
    return [1, NETWORKS[name].large_batch]


@torch.no_grad()
def peer_milliseconds(name: str, all_ready: Barrier, gpu: Lock) -> list[float]:
    """At each batch. The peers compile side by side, and then each has the GPU to itself."""
    try:
        torch.set_num_threads(1)
        network, dtype = NETWORKS[name], dtype_for("fp16")
        layout = torch.channels_last_3d if len(network.shape) == 4 else torch.channels_last
        forward, works = compiled(network.model(), dtype, layout, lambda: None), []
        for batch in batches_of(name):
            x = network.inputs(batch).cuda()
            if x.is_floating_point():
                x = x.to(dtype, memory_format=layout if x.ndim > 3 else torch.preserve_format)
            forward(x)
            torch.cuda.empty_cache()
            works.append(partial(forward, x))
    finally:
        all_ready.wait()
    with gpu:
        return [milliseconds(work) for work in works]


def peer_times(names: list[str], again: list[str], path: Path) -> dict[str, list[float]]:
    kept = json.loads(path.read_text()) if path.exists() else {}
    times = kept.setdefault(setting(), {})
    missing = [name for name in names if name not in times or name in again]
    with SPAWN.Manager() as manager, ProcessPoolExecutor(len(missing) or 1, SPAWN) as pool:
        turns = manager.Barrier(len(missing)), manager.Lock()
        for name, job in {name: pool.submit(peer_milliseconds, name, *turns) for name in missing}.items():
            if name in times:
                print(f"{name}: the peer took {times[name]} ms, and now {job.result()}", file=sys.stderr)
            times[name] = job.result()
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(kept, indent=1))
    return times


def setting() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


@torch.no_grad()
def export(name: str, folder: Path) -> None:
    """Leaves NAME.onnx in the folder, and in NAME.npz two samples with PyTorch's results."""
    torch.set_num_threads(1)
    network = NETWORKS[name]
    model, x = network.model(), network.inputs(2)
    options = {"opset_version": 18 if network.needs_dynamo else 17, "dynamo": network.needs_dynamo, "verbose": False}
    torch.onnx.export(model, (x[:1],), folder / f"{name}.onnx", **options)
    torch.backends.cudnn.allow_tf32 = False
    np.savez(folder / f"{name}.npz", x=x, y=model.cuda()(x.cuda()).cpu())


def build(name: str, folder: Path) -> tuple[float, float]:
    """Leaves NAME.engine. Gives the seconds that it took, and the L2 norm of its error over that of the result."""
    start = time.perf_counter()
    engine = anybatch.build(folder / f"{name}.onnx", device="cuda", precision="fp16", tune_batch=batches_of(name))
    seconds = time.perf_counter() - start
    engine.save(folder / f"{name}.engine")
    samples = np.load(folder / f"{name}.npz")
    error = engine.run(samples["x"])[engine.outputs[0].name] - samples["y"]
    return seconds, float(np.linalg.norm(error) / np.linalg.norm(samples["y"]))


def queued_milliseconds(engine: anybatch.Engine, x: torch.Tensor) -> float:
    run = partial(engine.run, x.cuda(), stream=torch.cuda.current_stream().cuda_stream)
    for _ in range(3):
        run()
    return median_milliseconds(run)


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    names = arguments.names
    peers = {} if arguments.alone else peer_times(names, arguments.again, arguments.peer_times)
    with ProcessPoolExecutor(mp_context=SPAWN) as pool:
        list(pool.map(partial(export, folder=folder), names))
    with ProcessPoolExecutor(arguments.builds, SPAWN) as pool:
        builds = list(pool.map(partial(build, folder=folder), names))

    print(setting())
    print_row("Network", "Batch 1, ms", "Large batch", "ms", "Error", "Build, s")
    print_row(*["---"] * 6)
    ratios, wrong = {}, []
    for name, (seconds, error) in zip(names, builds, strict=True):
        engine = anybatch.load(folder / f"{name}.engine")
        own = [queued_milliseconds(engine, NETWORKS[name].inputs(batch)) for batch in batches_of(name)]
        if arguments.profile:
            own_milliseconds(folder / f"{name}.engine", batches_of(name), profile=True)
        cells = [f"{ms:.3f}" for ms in own]
        if not error <= LARGEST_ERROR:
            wrong.append(name)
        elif name in peers:
            ratios[name] = [theirs / ours for theirs, ours in zip(peers[name], own, strict=True)]
            cells = [f"{cell} ({ratio:.2f}x)" for cell, ratio in zip(cells, ratios[name], strict=True)]
        print_row(name, cells[0], str(batches_of(name)[1]), cells[1], f"{error:.2%}", f"{seconds:.0f}")

    for title, group in {"All": NETWORKS, "Studied": STUDIED, "Set aside": SET_ASIDE}.items():
        columns = zip(*(ratios[name] for name in group if name in ratios), strict=True)
        for batch, column in zip(("batch 1", "the large batch"), columns, strict=False):
            print(f"{title}, {batch}: {statistics.geometric_mean(column):.2f}x, {min(column):.2f} to {max(column):.2f}")
    if wrong:
        sys.exit(f"results differ from PyTorch's by over {LARGEST_ERROR:.0%}: {', '.join(wrong)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), help=f"of {' '.join(NETWORKS)}")
    parser.add_argument("--alone", action="store_true", help="time anybatch only")
    parser.add_argument("--profile", action="store_true", help="also print the time of each of anybatch's kernels")
    parser.add_argument("--peer-times", type=Path, default=Path("build/peer_times.json"))
    parser.add_argument("--again", nargs="*", default=[], help="networks whose peer is timed anew, as a control")
    parser.add_argument("--builds", type=int, default=1, help="engines built at once; they disturb each other's tuning")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
