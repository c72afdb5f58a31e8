"""Small models, distinct samples, and ONNX Runtime as the judge."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import anybatch

COMMAND = Path(anybatch.__file__).parent / "bin" / "anybatch"


def parse_model(text, opset=17, **weights):
    """A model from a graph in ONNX's text syntax. Keyword arguments become its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def random_array(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ort_session(model):
    """ONNX Runtime on the CPU, running the graph as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # Otherwise its INT8 sums saturate on AVX2.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def ort_per_sample(model, inputs):
    """ONNX Runtime's outputs for each sample alone: joined on axis 0 where that has size 1, else stacked."""
    session = ort_session(model)
    if not isinstance(inputs, dict):
        inputs = {session.get_inputs()[0].name: inputs}
    batch = len(next(iter(inputs.values())))
    rows = [session.run(None, {name: x[i : i + 1] for name, x in inputs.items()}) for i in range(batch)]
    return {
        output.name: np.concatenate(values) if values[0].shape[:1] == (1,) else np.stack(values)
        for output, values in zip(session.get_outputs(), zip(*rows, strict=True), strict=True)
    }


def relative_error(got, expected):
    """The L2 norm of the difference, over that of `expected`."""
    assert got.shape == expected.shape
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))


def run_command(*arguments, status=0, **options):
    """Runs `anybatch` and checks its exit status."""
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stderr
    return done
