"""Times anybatch on the CPU beside ONNX Runtime, and OpenVINO if it is installed, and prints a Markdown table.

    .venv/bin/python bench/cpu.py                                  # all rows; MiniLM comes from Hugging Face
    .venv/bin/python bench/cpu.py --only ResNet --threads 1
    .venv/bin/python bench/cpu.py --only yolox --model yolox_nano.onnx

The runtimes take turns, so that a noisy machine slows them alike. Each figure is the median over the turns of a
turn's fastest run, from NumPy arrays to NumPy arrays.
"""

import argparse
import importlib.util
import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this when it is imported.

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import quantization

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet import resnet

Inputs = dict[str, NDArray[Any]]
Run = Callable[[Inputs], NDArray[Any]]

TOKENS = 128
SECONDS_A_TURN = 0.2
LARGEST_ERROR = 1e-4  # In FP32.


@dataclass(frozen=True)
class Row:
    name: str
    model: Callable[[], onnx.ModelProto]
    precision: str = "fp32"


def mobilenet_v2() -> onnx.ModelProto:
    """With seeded weights, into which the batch norms count as folded."""
    generator = np.random.default_rng(0)
    nodes, weights = [], []

    def node(op: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"w{len(weights)}")
            if not isinstance(value, str):
                weights.append(onnx.numpy_helper.from_array(value.astype(np.float32), names[-1]))
        nodes.append(onnx.helper.make_node(op, names, [f"x{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, before: int, after: int, size: int = 1, stride: int = 1, group: int = 1) -> str:
        filters = generator.normal(0, np.sqrt(group / before) / size, (after, before // group, size, size))
        bias = generator.normal(0, 0.1, after)
        return node("Conv", x, filters, bias, strides=[stride] * 2, pads=[size // 2] * 4, group=group)

    def relu6(x: str) -> str:
        return node("Clip", x, np.array(0), np.array(6))

    x, channels = relu6(conv("images", 3, 32, 3, 2)), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            wide = 6 * channels if stage else channels
            y = relu6(conv(x, channels, wide)) if stage else x
            y = conv(relu6(conv(y, wide, wide, 3, 1 if block else stride, wide)), wide, width)
            x, channels = node("Add", x, y) if block else y, width
    features = node("Flatten", node("GlobalAveragePool", relu6(conv(x, channels, 1280))))
    logits = node("Gemm", features, generator.normal(0, 0.03, (1280, 1000)))

    tensor = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    ends = [tensor("images", shape=["batch", 3, 224, 224])], [tensor(logits, shape=["batch", 1000])]
    graph = onnx.helper.make_graph(nodes, "mobilenet_v2", *ends, weights)
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


def minilm() -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


ROWS = [
    Row("ResNet-50", partial(resnet, 50, batch="batch")),
    Row("ResNet-50", partial(resnet, 50, batch="batch"), "bf16"),  # The peers stay in FP32.
    Row("ResNet-50", partial(resnet, 50, batch="batch"), "int8"),
    Row("MobileNetV2", mobilenet_v2),
    Row(f"MiniLM-L6, {TOKENS} tokens", minilm),
    Row(f"MiniLM-L6, {TOKENS} tokens", minilm, "bf16"),
]


def random_inputs(model: onnx.ModelProto, batch: int) -> Inputs:
    """Free sizes besides the batch are taken to count tokens."""
    generator = np.random.default_rng(batch)
    weights = {weight.name for weight in model.graph.initializer}
    inputs = {}
    for info in model.graph.input:
        if info.name not in weights:
            tensor = info.type.tensor_type
            shape = [batch] + [dim.dim_value or TOKENS for dim in tensor.shape.dim[1:]]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = generator.standard_normal(shape) if dtype.kind == "f" else generator.integers(0, 2, shape)
            inputs[info.name] = values.astype(dtype)
    return inputs


def samples_of(inputs: Inputs) -> list[Inputs]:
    batch = len(next(iter(inputs.values())))
    return [{name: x[i : i + 1] for name, x in inputs.items()} for i in range(batch)]


def quantized_for_peers(model: onnx.ModelProto, calib: Inputs) -> onnx.ModelProto:
    """By ONNX Runtime's own tools, in the form that VNNI takes: unsigned activations and signed weights."""

    class Reader(quantization.CalibrationDataReader):
        samples = iter(samples_of(calib))

        def get_next(self) -> Inputs | None:
            return next(self.samples, None)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.onnx"
        onnx.save(model, file)
        quantization.quant_pre_process(file, file, skip_symbolic_shape=True)  # Folds the batch norms.
        quantization.quantize_static(
            file, file, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
        return onnx.load(file)


def start_peers(model: onnx.ModelProto, threads: int, *, openvino: bool = True) -> dict[str, Run]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow whoever comes next.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    peers: dict[str, Run] = {"ONNX Runtime": lambda inputs: session.run(None, inputs)[0]}
    if openvino and importlib.util.find_spec("openvino"):
        peers["OpenVINO"] = start_openvino(model, threads)

    def one_by_one(run: Run, inputs: Inputs) -> NDArray[Any]:
        results = [run(sample) for sample in samples_of(inputs)]
        return np.concatenate(results) if len(results) > 1 else results[0]

    is_fixed_at_one = model.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 1
    return {name: partial(one_by_one, run) for name, run in peers.items()} if is_fixed_at_one else peers


def start_openvino(model: onnx.ModelProto, threads: int) -> Run:
    """Compiles for each shape when it is first met, since fixed shapes are its fastest."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model.SerializeToString())
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    requests = {}

    def run(inputs: Inputs) -> NDArray[Any]:
        shapes = tuple(x.shape for x in inputs.values())
        if shapes not in requests:
            graph.reshape({name: x.shape for name, x in inputs.items()})
            requests[shapes] = core.compile_model(graph, "CPU", settings).create_infer_request()
        return requests[shapes].infer(inputs, share_inputs=True)[0]

    return run


def start_anybatch(model: onnx.ModelProto, **options: Any) -> Run:
    engine = anybatch.build(model, device="cpu", **options)
    first = engine.outputs[0].name
    return lambda inputs: engine.run(inputs)[first]


def fastest_run(run: Run, inputs: Inputs, clock: Callable[[], float]) -> float:
    seconds: list[float] = []
    while sum(seconds) < SECONDS_A_TURN:
        start = clock()
        run(inputs)
        seconds.append(clock() - start)
    return min(seconds)


def error_of(runs: dict[str, Run], inputs: Inputs) -> float:
    """The relative L2 distance from ONNX Runtime's result. This also warms each runtime up."""
    results = {name: run(inputs) for name, run in runs.items()}
    expected = results["ONNX Runtime"]
    return float(np.linalg.norm(results["anybatch"] - expected) / np.linalg.norm(expected))


def timed_in_turns(
    runs: dict[str, Run], inputs: Inputs, turns: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    times = [{name: fastest_run(run, inputs, clock) for name, run in runs.items()} for _ in range(turns)]
    return {name: 1000 * statistics.median(turn[name] for turn in times) for name in runs}


def milliseconds(runs: dict[str, Run], inputs: Inputs, turns: int, tolerance: float) -> dict[str, float]:
    if not (error := error_of(runs, inputs)) < tolerance:
        print(f"warning: anybatch is {error:.1e} (relative L2) from ONNX Runtime", file=sys.stderr)
    return timed_in_turns(runs, inputs, turns)


def compare(cases: Iterable[tuple[str, onnx.ModelProto, Inputs]], threads: int, turns: int) -> dict[str, float]:
    """Prints a table of FP32 models, and gives each one's speed against the faster peer. Exits if a result is wrong.

    One thread is timed by the process's CPU time, which leaves out what other processes take of a busy machine.
    """
    clock = time.process_time if threads == 1 else time.perf_counter
    ratios: dict[str, float] = {}
    for name, model, inputs in cases:
        runs = {"anybatch": start_anybatch(model, precision="fp32", threads=threads)} | start_peers(model, threads)
        if not (error := error_of(runs, inputs)) < LARGEST_ERROR:
            sys.exit(f"{name}: anybatch is {error:.1e} (relative L2) from ONNX Runtime")
        if not ratios:
            print(f"| ms, threads: {threads} | Error | {' | '.join(runs)} | Against the faster |")
            print("| --- |" + " ---: |" * (len(runs) + 2))
        ours, *peers = timed_in_turns(runs, inputs, turns, clock).values()
        ratios[name] = min(peers) / ours
        cells = " | ".join(f"{ms:.{0 if ours > 100 else 1 if ours > 10 else 3}f}" for ms in (ours, *peers))
        print(f"| {name} | {error:.0e} | {cells} | {ratios[name]:.2f}x |", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, action="append", default=[], help="a further ONNX file to time in FP32")
    parser.add_argument("--only", default="", help="time only the rows whose name and precision contain this text")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizer's advice.

    rows = ROWS + [Row(file.stem, partial(onnx.load, file)) for file in arguments.model]
    has_heading = False
    for row in rows:
        title = f"{row.name} {row.precision.upper()}"
        if arguments.only.lower() not in title.lower():
            continue
        model = row.model()
        calib = random_inputs(model, 16) if row.precision == "int8" else None
        # With the accuracy guard off, every layer is in the precision that the peers' are in.
        options = {"calib": calib, "calib_method": "minmax", "min_similarity": 0} if calib else {}
        runs = {"anybatch": start_anybatch(model, precision=row.precision, threads=arguments.threads, **options)}
        runs |= start_peers(quantized_for_peers(model, calib) if calib else model, arguments.threads)
        if not has_heading:
            print(f"| ms per batch, threads: {arguments.threads} | Batch | {' | '.join(runs)} | Against the faster |")
            print("| --- |" + " ---: |" * (len(runs) + 2))
            has_heading = True
        for batch in arguments.batch:
            ours, *peers = milliseconds(
                runs, random_inputs(model, batch), arguments.turns, LARGEST_ERROR if row.precision == "fp32" else 0.1
            ).values()
            cells = " | ".join(f"{ms:.1f}" for ms in (ours, *peers))
            print(f"| {title} | {batch} | {cells} | {min(peers) / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
