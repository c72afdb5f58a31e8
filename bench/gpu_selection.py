"""Times TopK, scatters, CumSum and NMS on a GPU, beside PyTorch and torchvision. Prints a Markdown table.

The tensors lie on the GPU, and the figures are the GPU's least time for a batch. torchvision's NMS takes one class of
one sample at a time, waits for each, and does not stop at a limit.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

import anybatch

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "examples")]
from onnx_helpers import one_node


@dataclass
class Case:
    name: str
    operator: str
    inputs: Callable[[int], list[torch.Tensor]]
    """For a batch."""
    peer: Callable[..., object]
    constants: tuple[Any, ...] = ()
    attributes: dict[str, Any] | None = None
    batch: int = 256

    def engine(self) -> anybatch.Engine:
        sample = [x[0].cpu().numpy() for x in self.inputs(1)]
        varying = range(len(sample))
        model, _ = one_node(self.operator, *sample, *self.constants, varying=varying, **self.attributes or {})
        return anybatch.build(model, device="cuda", batch_axis="new")


def uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda")


def top_k(k: int, width: int, batch: int = 256) -> Case:
    def inputs(samples: int) -> list[torch.Tensor]:
        return [torch.randn(samples, width, device="cuda")]

    peer = (lambda x: x.sort(descending=True, stable=True)) if k == width else (lambda x: x.topk(k))
    return Case(f"TopK, {k:,} of {width:,}", "TopK", inputs, peer, (np.int64([k]),), {"outputs": 2}, batch)


def scatter(count: int, rows: int, width: int, batch: int = 256) -> Case:
    def inputs(samples: int) -> list[torch.Tensor]:
        indices = torch.randint(rows, (samples, count, 1), device="cuda")
        return [uniform(samples, rows, width), indices, uniform(samples, count, width)]

    def peer(data: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
        """With the sums in a fixed order, which `scatter_add` does not have."""
        samples = torch.arange(len(data), device="cuda")[:, None]
        return data.index_put((samples, indices[..., 0]), updates, accumulate=True)

    name = f"ScatterND, adding {count:,} rows to {rows:,} x {width}"
    return Case(name, "ScatterND", inputs, peer, (), {"reduction": "add"}, batch)


def cumulative_sum(width: int, batch: int = 256) -> Case:
    name = f"CumSum of {width:,}"
    return Case(name, "CumSum", lambda n: [uniform(n, width)], lambda x: x.cumsum(1), (np.int64(0),), None, batch)


def nms(limit: int, count: int, classes: int, side: int, batch: int = 256) -> Case:
    """Boxes of one to two times `side` in a picture of 1,000 pixels."""

    def inputs(samples: int) -> list[torch.Tensor]:
        corners = 1000 * uniform(samples, 1, count, 2)
        boxes = torch.cat([corners, corners + side * (1 + uniform(samples, 1, count, 2))], -1)
        return [boxes, uniform(samples, 1, count, classes)]

    def peer(boxes: torch.Tensor, scores: torch.Tensor) -> object:
        pairs = zip(boxes[:, 0], scores[:, 0], strict=True)
        return [torchvision.ops.nms(corners, each, 0.5) for corners, by_box in pairs for each in by_box.T]

    name = f"NMS, {limit:,} of {count:,} boxes" + (f" in {classes} classes" if classes > 1 else "")
    rule = {"keep_topk": limit, "iou_threshold": 0.5, "score_threshold": 0.0, "outputs": 2}
    return Case(name, "TRTBatchedNMS", inputs, peer, (), rule, batch)


CASES = [
    top_k(5, 1000),
    top_k(50, 150_000),
    top_k(1000, 160_000),
    top_k(6000, 160_000),
    top_k(1000, 10_000_000, 16),
    top_k(1000, 1000),
    top_k(100_000, 100_000),
    top_k(10_000_000, 10_000_000, 4),
    scatter(10_000, 1000, 64),
    scatter(1_000_000, 100_000, 1, 16),
    scatter(1_000_000, 100, 1, 16),
    cumulative_sum(150_000),
    nms(100, 100, 1, 100),
    nms(1000, 5000, 1, 50),
    nms(100, 100_000, 1, 50, 16),
    nms(100_000, 100_000, 1, 50, 16),
    nms(100, 2000, 90, 100, 16),
]


def microseconds(work: Callable[[], object], repeats: int = 4) -> float:
    work()
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(500_000)  # The host queues the work meanwhile.
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return min(times)


def compare(case: Case, engine: anybatch.Engine, batch: int) -> str:
    inputs = case.inputs(batch)
    named = {f"in{i}": x for i, x in enumerate(inputs)}
    ours, theirs = microseconds(lambda: engine.run(named, stream=0)), microseconds(lambda: case.peer(*inputs))
    return f"{ours:,.0f} | {theirs / ours:.1f}x"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| On {torch.cuda.get_device_name()} | One sample, us | Against PyTorch | Batch | us | Against PyTorch |")
    print("| --- |" + " ---: |" * 5)
    for case in CASES:
        engine = case.engine()
        print(f"| {case.name} | {compare(case, engine, 1)} | {case.batch} | {compare(case, engine, case.batch)} |")


if __name__ == "__main__":
    main()
