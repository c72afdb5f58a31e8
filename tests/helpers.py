"""Small models, distinct samples, and ONNX Runtime as the judge."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import PIL.Image

import anybatch
from resnet import resnet

ROOT = Path(__file__).parents[1]
TENSORFLOW_PYTHON = ROOT / "build" / "tensorflow" / "bin" / "python"  # Made by `./dev test --full`.
EXPORTS = Path(os.environ.get("ANYBATCH_EXPORTS", ROOT / "build" / "exports"))  # Models that take long to export.
COMMAND = Path(anybatch.__file__).parent / "bin" / "anybatch"


def parse_model(text, opset=17, **weights):
    """A model from a graph in ONNX's text syntax. Keyword arguments become its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def random_array(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ort_session(model, *, unsigned_weights=False):
    """ONNX Runtime on the CPU, running the graph as it is written.

    Without VNNI its sums of unsigned by signed bytes saturate. Its cure, `unsigned_weights`, needs the optimizer on.
    """
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if unsigned_weights else levels.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1" if unsigned_weights else "0")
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


def run_script(script):
    """In a process of its own, in a folder from `in_folder_with_classifier`."""
    start = "import anybatch, numpy as np, os, resource\nx = np.load('x.npy')\n"
    subprocess.run([sys.executable, "-c", start + textwrap.dedent(script)], check=True, timeout=600)


def cosines(got, expected):
    """The cosine of each row with its like."""
    a, b = (x.reshape(len(x), -1).astype(np.float64) for x in (got, expected))
    return (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))


def photographs(folder, count, size):
    """The first photographs of a folder, stretched to (width, height): float32 [count, H, W, RGB], 0 to 255."""
    files = sorted(folder.glob("*.jpg"))[:count]
    return np.stack([np.asarray(PIL.Image.open(file).convert("RGB").resize(size), np.float32) for file in files])


def assert_batch_rule(engine, inputs, batches=(2, 3, 7, 16, 33, 129)):
    """Draws batches from the samples of `inputs`, and checks each row against its sample run alone, bit for bit."""
    if not isinstance(inputs, dict):
        inputs = {engine.inputs[0].name: inputs}
    axes = {info.name: 0 if info.batch_axis == "new" else info.batch_axis for info in engine.inputs + engine.outputs}

    def rows(picks):
        outputs = engine.run({k: x if axes[k] == "none" else x.take(picks, axes[k]) for k, x in inputs.items()})
        for i in range(len(picks)):
            row = {info.name: outputs[info.name].take(i, axes[info.name]) for info in engine.outputs}
            for name in row:
                if f"{name}.shape" in outputs:
                    row[name] = row[name][tuple(map(slice, outputs[f"{name}.shape"][i]))]
            yield {name: (value.shape, value.tobytes()) for name, value in row.items()}

    count = next(x.shape[axes[name]] for name, x in inputs.items() if axes[name] != "none")
    alone = [next(rows([i])) for i in range(count)]
    for batch in batches:
        picks = np.random.default_rng(batch).permutation(max(batch, count))[:batch] % count
        wrong = [place for place, row in enumerate(rows(picks)) if row != alone[picks[place]]]
        assert not wrong, f"at batch {batch}, these rows differ from their samples alone"


def random_pixels(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def write_photographs(folder, count):
    """Smooth pictures of different sizes and colours, as PNG files in the order of their names."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{i:03}.png" for i in range(count)]
    for i, file in enumerate(files):
        PIL.Image.fromarray(random_pixels(3, 3, seed=i)).resize((40 + i % 30, 64 - i % 20)).save(file)
    return files


def classifier(batch=1, channels=3, size=32, classes=10):
    """A small network whose Reshape names its batch, as exporters write it."""
    return parse_model(
        f"""classifier (float[{batch},{channels},{size},{size}] images) => (float[{batch},{classes}] logits) {{
            conv = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(images, filters)
            active = Relu(conv)
            pooled = GlobalAveragePool(active)
            flat = Reshape(pooled, rows)
            logits = MatMul(flat, weights)
        }}""",
        filters=random_array(16, channels, 3, 3, seed=1) / 4,
        rows=[batch, -1],
        weights=random_array(16, classes, seed=2),
    )


CLASSIFIER_SAMPLES = random_array(40, 3, 32, 32)
TABLE = random_array(50, 8)
LOOKUP = parse_model(
    """lookup (int64[batch,length] ids) => (float[batch,length,8] rows, float[batch,8] mean) {
        rows = Gather(table, ids)
        mean = ReduceMean<axes = [1], keepdims = 0>(rows)
    }""",
    table=TABLE,
)


def tokens(i, samples=1):
    return np.random.default_rng(i).integers(0, 50, (samples, 2 + i % 4))


def trained_resnet(depth):
    """Where there is no network, ANYBATCH_RESNET18 and ANYBATCH_RESNET50 may name the models' ONNX files."""
    file = os.environ.get(f"ANYBATCH_RESNET{depth}")
    return onnx.load(file) if file else resnet(depth, trained=True)


def constant_detector(**outputs):
    """A model that takes 64 x 64 images and gives these outputs, whatever it sees."""
    types = {"float32": "float", "int32": "int32", "int64": "int64"}
    declared = ", ".join(f"{types[x.dtype.name]}{list(x.shape)} {name}" for name, x in outputs.items())
    nodes = " ".join(f"{name} = Identity({name}_value)" for name in outputs)
    values = {f"{name}_value": x for name, x in outputs.items()}
    return parse_model(f"detector (float[1,3,64,64] images) => ({declared}) {{ {nodes} }}", **values)


def with_metadata(model, **metadata):
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def coco_scores(annotations, results, kind="bbox"):
    """AP and AP50 by pycocotools, of a list of results or of their file."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(annotations)
    evaluation = COCOeval(truth, truth.loadRes(results if isinstance(results, list) else str(results)), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return tuple(evaluation.stats[:2])


def yolov8_head(objects):
    """For 64 x 64 images and two classes. `objects` gives some anchors their centre, size and scores."""
    table = np.zeros((1, 6, 8 * 8 + 4 * 4 + 2 * 2), np.float32)
    for anchor, fields in objects.items():
        table[0, :, anchor] = fields
    return table


def build_examples(prefix, folder):
    subprocess.run(["cmake", "-S", ROOT / "examples", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}"], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "detect"
