"""Peak memory of models with 3 GB of external weights, as a multiple of those: python bench/large_model.py [KIND...]

It writes each model and its engine to a temporary folder. Each step's peak is of the whole process, on the CPU.
"""

import math
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import anybatch

WEIGHT_BYTES = 3e9


@dataclass
class Kind:
    layer: str
    weights: tuple[int, ...]
    sample: tuple[int, ...]
    free_axis: int
    dtype: type = np.float32
    stored_as: type | None = None  # If the weights have another type than the samples.

    def inputs(self, batch: int, length: int) -> np.ndarray:
        return np.ones((batch, *self.sample), self.dtype).take(range(length), 1 + self.free_axis)


MATRICES = "y{0} = MatMul(x{0}, w{0})", (4096, 4096), (16, 4096), 0
FILTERS = "y{0} = Conv<pads = [1, 1, 1, 1]>(x{0}, w{0})", (1024, 1024, 3, 3), (1024, 16, 16), 2
INTEGERS = """q{0}, scale{0}, zero{0} = DynamicQuantizeLinear(x{0})
    p{0} = MatMulInteger(q{0}, w{0}, zero{0})
    y{0} = Cast<to = 1>(p{0})"""
KINDS = {
    "matrices": Kind(*MATRICES),
    "matrices-fp16": Kind(*MATRICES, np.float16),
    "matrices-int8": Kind(INTEGERS, *MATRICES[1:], stored_as=np.int8),
    "filters": Kind(*FILTERS),
    "filters-fp16": Kind(*FILTERS, np.float16),
}


def write_model(kind: Kind, folder: Path) -> None:
    spread = 255 if kind.stored_as is np.int8 else 1 / 16
    values = ((np.random.default_rng(0).random(kind.weights, np.float32) - 0.5) * spread).astype(
        kind.stored_as or kind.dtype
    )
    layers = math.ceil(WEIGHT_BYTES / values.nbytes)
    nodes = "\n".join(f"{kind.layer.format(i)} x{i + 1} = Tanh(y{i})" for i in range(layers))
    sizes = ", ".join("length" if axis == kind.free_axis else str(size) for axis, size in enumerate(kind.sample))
    rows = f"{'float16' if kind.dtype is np.float16 else 'float'}[batch, {sizes}]"
    graph = f"m ({rows} x0) => ({rows} x{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    data_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    with (folder / "weights").open("wb") as file:
        for i in range(layers):
            weights = model.graph.initializer.add(name=f"w{i}", dims=kind.weights, data_type=data_type)
            weights.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell(), "length": values.nbytes}.items():
                weights.external_data.add(key=key, value=str(value))
            np.roll(values, i).tofile(file)  # Equal layers could share their memory.
    (folder / "m.onnx").write_bytes(model.SerializeToString())


def report(step: str, folder: Path) -> None:
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(f"  {step}: {peak / (folder / 'weights').stat().st_size:.2f}", flush=True)
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to the present size.


def build_and_save(kind: Kind, folder: Path) -> None:
    warnings.filterwarnings("ignore", ".*quantization scale")
    engine = anybatch.build(folder / "m.onnx", device="cpu", shapes={"x0": (1, *kind.sample)})
    report("build", folder)
    engine.save(folder / "m.engine")
    report("save", folder)


def load_and_run(kind: Kind, folder: Path) -> None:
    engine = anybatch.load(folder / "m.engine", device="cpu")
    report("load", folder)
    for length in (16, 3, 1):
        engine.run(kind.inputs(2, length))
    report("run", folder)


def main() -> None:
    steps: list[Callable[[Kind, Path], None]] = [write_model, build_and_save, load_and_run]
    for name in sys.argv[1:] or KINDS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for step in steps:
                process = multiprocessing.get_context("spawn").Process(target=step, args=(KINDS[name], Path(folder)))
                process.start()
                process.join()


if __name__ == "__main__":
    main()
