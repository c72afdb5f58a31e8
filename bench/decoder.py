"""Times one step of a decoder on the CPU beside ONNX Runtime: python bench/decoder.py MODEL [THREADS]

MODEL has the inputs that ONNX Runtime's model builder gives it; tests/exporters/runtime_tools.py writes one.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

from cpu import Inputs, milliseconds, start_anybatch, start_peers

PAST = 64


def step_inputs(model: onnx.ModelProto, batch: int) -> Inputs:
    generator = np.random.default_rng(batch)
    inputs: Inputs = {
        "input_ids": generator.integers(100, 1000, (batch, 1)),
        "attention_mask": np.ones((batch, PAST + 1), np.int64),
    }
    for info in model.graph.input:
        if info.name.startswith("past"):
            _, heads, _, size = (dim.dim_value for dim in info.type.tensor_type.shape.dim)
            inputs[info.name] = generator.standard_normal((batch, heads, PAST, size or 64), np.float32)
    return inputs


def main(file: str, threads: str = "1") -> None:
    model = onnx.load(Path(file))
    runs = {"anybatch": start_anybatch(model, threads=int(threads))} | start_peers(model, int(threads), openvino=False)
    for batch in (1, 8):
        ours, theirs = milliseconds(runs, step_inputs(model, batch), 7, 1e-4).values()
        print(f"batch {batch}: anybatch {ours:.1f} ms, ONNX Runtime {theirs:.1f} ms, {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
