"""Times anybatch in FP16 beside torch.compile on many networks, at batch 1 and at a large batch, on one GPU.

The method is that of bench/gpu.py. Each result is first checked against PyTorch's in FP32. Compiling the peer takes
minutes for a network, so its times are kept in a file, by card and version. Needs PyTorch, torchvision, timm,
transformers and onnxscript.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import anybatch
from gpu import own_milliseconds, print_row
from gpu_peers import compiled, dtype_for, milliseconds
from network_zoo import NETWORKS, SET_ASIDE, STUDIED

LARGEST_ERROR = 0.02


@torch.no_grad()
def peer_milliseconds(name: str, batch: int) -> float:
    torch.compiler.reset()
    network, dtype = NETWORKS[name], dtype_for("fp16")
    layout = torch.channels_last_3d if len(network.shape) == 4 else torch.channels_last
    x = network.inputs(batch).cuda()
    if x.is_floating_point():
        x = x.to(dtype, memory_format=layout if x.ndim > 3 else torch.preserve_format)
    forward = compiled(network.model(), dtype, layout, lambda: None)
    return milliseconds(lambda: forward(x))


@torch.no_grad()
def checked_engine(name: str, batches: list[int], folder: Path) -> tuple[Path, float]:
    """The engine's file, and the L2 norm of its error over that of PyTorch's result."""
    network, path = NETWORKS[name], folder / f"{name}.onnx"
    model, x = network.model(), network.inputs(2)
    torch.onnx.export(
        model,
        (x[:1],),
        path,
        opset_version=18 if network.needs_dynamo else 17,
        dynamo=network.needs_dynamo,
        verbose=False,
    )
    engine = anybatch.build(path, device="cuda", precision="fp16", tune_batch=batches)
    engine.save(path.with_suffix(".engine"))
    dtype_for("fp32")
    expected = model.cuda()(x.cuda()).cpu().numpy()
    error = np.linalg.norm(engine.run(x.numpy())[engine.outputs[0].name] - expected) / np.linalg.norm(expected)
    return path.with_suffix(".engine"), float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), help=f"of {' '.join(NETWORKS)}")
    parser.add_argument("--alone", action="store_true", help="time anybatch only")
    parser.add_argument("--profile", action="store_true", help="also print the time of each of anybatch's kernels")
    parser.add_argument("--peer-times", type=Path, default=Path("build/peer_times.json"))
    parser.add_argument("--again", nargs="*", default=[], help="networks whose peer is timed anew, as a control")
    arguments = parser.parse_args()
    kept = json.loads(arguments.peer_times.read_text()) if arguments.peer_times.exists() else {}
    setting = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"

    def peer(name: str, batch: int) -> float:
        times, key = kept.setdefault(setting, {}), f"{name} {batch}"
        if key not in times or name in arguments.again:
            before, times[key] = times.get(key), peer_milliseconds(name, batch)
            if before:
                print(f"{key}: the peer took {before:.3f} ms, and now {times[key]:.3f}", file=sys.stderr)
            arguments.peer_times.parent.mkdir(exist_ok=True)
            arguments.peer_times.write_text(json.dumps(kept, indent=1))
        return times[key]

    print(setting)
    print_row("Network", "Error", "Batch 1, ms", "Large batch", "ms")
    print_row(*["---"] * 5)
    ratios, wrong = {}, []
    for name in arguments.names:
        batches = [1, NETWORKS[name].large_batch]
        with tempfile.TemporaryDirectory() as folder:
            engine, error = checked_engine(name, batches, Path(folder))
            own = own_milliseconds(engine, batches, profile=arguments.profile)
        cells = [f"{ms:.3f}" for ms in own]
        if not error <= LARGEST_ERROR:
            wrong.append(name)
        elif not arguments.alone:
            ratios[name] = [peer(name, batch) / ms for batch, ms in zip(batches, own, strict=True)]
            cells = [f"{cell} ({ratio:.2f}x)" for cell, ratio in zip(cells, ratios[name], strict=True)]
        print_row(name, f"{error:.2%}", cells[0], str(batches[1]), cells[1])

    for title, names in {"All": NETWORKS, "Studied": STUDIED, "Set aside": SET_ASIDE}.items():
        columns = zip(*(ratios[name] for name in names if name in ratios), strict=True)
        for batch, column in zip(("batch 1", "the large batch"), columns, strict=False):
            print(f"{title}, {batch}: {statistics.geometric_mean(column):.2f}x, {min(column):.2f} to {max(column):.2f}")
    if wrong:
        sys.exit(f"results differ from PyTorch's by over {LARGEST_ERROR:.0%}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
