"""The peak memory of a model with 3 GB of external weights, as a multiple of those: python bench/large_model.py

It writes the model and its engine to a temporary folder. Each step's peak is of the whole process, on the CPU.
"""

import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

import anybatch

WIDTH, LAYERS = 4096, 45
LAYER_BYTES = 4 * WIDTH**2
X = np.ones((2, 8, WIDTH), np.float32)


def write_model(folder: Path) -> None:
    nodes = "\n".join(f"y{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(y{i})" for i in range(LAYERS))
    rows = f"float[batch, length, {WIDTH}]"
    graph = f"m ({rows} x0) => ({rows} x{LAYERS}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    generator = np.random.default_rng(0)
    with (folder / "weights").open("wb") as file:
        for i in range(LAYERS):
            weights = model.graph.initializer.add(name=f"w{i}", dims=[WIDTH, WIDTH], data_type=onnx.TensorProto.FLOAT)
            weights.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell(), "length": LAYER_BYTES}.items():
                weights.external_data.add(key=key, value=str(value))
            ((generator.random((WIDTH, WIDTH), np.float32) - 0.5) / 16).tofile(file)
    (folder / "m.onnx").write_bytes(model.SerializeToString())


def report(step: str) -> None:
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(f"{step}: {peak / (LAYERS * LAYER_BYTES):.2f}", flush=True)
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to the present size.


def build_and_save(folder: Path) -> None:
    engine = anybatch.build(folder / "m.onnx", device="cpu", shapes={"x0": (1, 8, WIDTH)})
    report("build")
    engine.save(folder / "m.engine")
    report("save")


def load_and_run(folder: Path) -> None:
    engine = anybatch.load(folder / "m.engine", device="cpu")
    report("load")
    for length in (8, 3):
        engine.run(X[:, :length])
    report("run")


def main() -> None:
    steps: list[Callable[[Path], None]] = [write_model, build_and_save, load_and_run]
    with tempfile.TemporaryDirectory() as folder:
        for step in steps:
            process = multiprocessing.get_context("spawn").Process(target=step, args=(Path(folder),))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
