"""Times anybatch beside its peers on one GPU, and prints the table of docs/performance.md.

Every side replays a CUDA graph on inputs that are already on the device; the figure is the median. The models are
exported at batch 1. The peers compile side by side, and then each has the GPU to itself to tune and be timed. Needs
PyTorch and torchvision (and transformers for bert_base).
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from threading import Barrier, Lock

import numpy as np
import torch

import anybatch
from gpu_models import MODELS, Product, products_of
from gpu_peers import PEERS, SECONDS, dtype_for, milliseconds, peak_rates

ROWS = [f"resnet50:{precision}" for precision in ("fp16", "int8", "tf32", "fp32")]
ROWS += [f"{name}:fp16" for name in MODELS if name != "resnet50"]
ROWS += [f"{name}:{precision}" for name in ("vit_b_16", "bert_base") for precision in ("int8", "fp8")]
ELEMENT_BYTES = {"int8": 1, "fp8": 1, "fp16": 2, "tf32": 4, "fp32": 4}


def peer_mode(precision: str) -> str:
    return "fp16" if ELEMENT_BYTES[precision] == 1 else precision


@torch.no_grad()
def time_peer(name: str, mode: str, peer: str, batch: int, all_ready: Barrier, gpu: Lock) -> float:
    @cache
    def take_turn() -> None:
        all_ready.wait()
        gpu.acquire()

    try:
        torch.set_num_threads(1)
        model, inputs = MODELS[name]()
        # Without the tensor cores, cuDNN is faster with channels first.
        dtype, layout = dtype_for(mode), torch.contiguous_format if mode == "fp32" else torch.channels_last
        x = inputs(batch).cuda()
        x = x.to(dtype, memory_format=layout) if x.ndim == 4 else x
        forward = PEERS[peer](model, dtype, layout, take_turn)
        return milliseconds(lambda: forward(x))
    finally:
        take_turn()
        torch.cuda.empty_cache()
        gpu.release()


def export(name: str, folder: Path) -> list[Product]:
    """Leaves NAME.onnx in the folder, and some inputs in NAME.npy."""
    model, inputs = MODELS[name]()
    torch.onnx.export(model, (inputs(1),), folder / f"{name}.onnx", opset_version=17, dynamo=False)
    np.save(folder / f"{name}.npy", inputs(16))
    return products_of(model, inputs(1))


def build(model: Path, precision: str, batches: list[int]) -> Path:
    # Random weights have no accuracy to guard, so every layer is left in 8 bits.
    options = {"calib": model.with_suffix(".npy"), "min_similarity": 0} if ELEMENT_BYTES[precision] == 1 else {}
    path = model.with_suffix(f".{precision}.engine")
    start = time.perf_counter()
    engine = anybatch.build(model, device="cuda", precision=precision, tune_batch=batches, **options)
    built = time.perf_counter() - start
    engine.save(path)
    start = time.perf_counter()
    anybatch.load(path)
    print(f"{path.name}: built in {built:.1f} s, loaded in {time.perf_counter() - start:.2f} s", file=sys.stderr)
    return path


def own_milliseconds(engine: Path, batches: list[int], *, profile: bool) -> list[float]:
    command = [sys.executable, "-m", "anybatch", "bench", str(engine), "--batch", ",".join(map(str, batches))]
    command += ["--seconds", str(SECONDS), "--json", *["--profile"] * profile]
    results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["batches"]
    for layers in zip(*(result["layers"] for result in results), strict=True):
        times = "".join(f"{1e3 * layer['ms']:8.1f} us {layer['kernel']:28}" for layer in layers)
        print(f"{layers[0]['operation']:36}{times}", file=sys.stderr)
    return [result["on_device"]["median_ms"] for result in results]


def roofline_milliseconds(products: list[Product], batch: int, size: int, peak: float, bandwidth: float) -> float:
    """Each layer takes the longer of its arithmetic and of moving its input, weights and result once."""
    return sum(
        max(batch * layer.multiply_adds / peak, (batch * layer.activations + layer.weights) * size / bandwidth)
        for layer in products
    )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    rows, batches = [tuple(row.split(":")) for row in arguments.rows], arguments.batch
    names = {name for name, _ in rows}
    peers = {
        (name, peer_mode(precision), peer, batch)
        for name, precision in rows
        for peer in arguments.peers
        for batch in batches
        if peer != "cuDNN" or name == "resnet50"
    }
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(peers) + len(names), spawn) as pool:
        all_ready, gpu = manager.Barrier(len(peers) + 1), manager.Lock()
        peer_times = {peer: pool.submit(time_peer, *peer, all_ready, gpu) for peer in peers}
        exports = {name: pool.submit(export, name, folder) for name in names}
        for job in exports.values():
            job.exception()
        all_ready.wait()

    peaks, bandwidth = peak_rates()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(*(f"{mode} {2e-9 * peak:.0f} TFLOP/s" for mode, peak in peaks.items()), f"{1e-9 * bandwidth:.2f} TB/s")
    print_row("Model", "Run by", *(f"Batch {batch}" for batch in batches), "Roofline")
    print_row(*["---"] * (len(batches) + 3))
    for name, precision in rows:
        mode, columns = peer_mode(precision), []
        for peer in (peer for peer in PEERS if (name, mode, peer, batches[0]) in peers):
            columns.append([peer_times[name, mode, peer, batch].result() for batch in batches])
            if mode == precision:
                print_row(name, f"{peer} {mode}", *(f"{ms:.3f}" for ms in columns[-1]), "")
        own = own_milliseconds(build(folder / f"{name}.onnx", precision, batches), batches, profile=arguments.profile)
        ratios = [f" ({min(column[i] for column in columns) / ms:.2f}x)" if columns else "" for i, ms in enumerate(own)]
        limits = ELEMENT_BYTES[precision], peaks[precision], bandwidth
        floors = [roofline_milliseconds(exports[name].result(), batch, *limits) for batch in batches]
        cells = (f"{ms:.3f}{ratio}" for ms, ratio in zip(own, ratios, strict=True))
        shares = " / ".join(f"{floor / ms:.0%}" for floor, ms in zip(floors, own, strict=True))
        print_row(name, f"anybatch {precision}", *cells, shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"of {' '.join(ROWS)}")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--profile", action="store_true", help="also print the time of each of anybatch's kernels")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANYBATCH_CACHE_DIR"] = folder  # Builds start from an empty cache.
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
