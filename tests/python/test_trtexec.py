"""Command lines written for TensorRT's trtexec, and the output that their scripts parse."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import anybatch
from helpers import COMMAND, classifier, cosines, ort_per_sample, parse_model, random_array, run_command

BRIEFLY = ["--duration=0", "--warmUp=0"]
STAMP = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] "


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")


def trtexec(flags, status=0):
    done = run_command("trtexec", *BRIEFLY, *flags.split(), status=status)
    assert done.stdout.splitlines()[-1].startswith("&&&& FAILED" if status else "&&&& PASSED")
    return done


def exported(file):
    return json.loads(Path(file).read_text())


def test_the_log_has_trtexecs_form_under_trtexecs_name(device):
    Path("trtexec").symlink_to(COMMAND)
    command = ["./trtexec", "--onnx=m.onnx", f"--device={device}", "--percentile=50,99.9", "--workspace=1024", *BRIEFLY]
    first, *lines, last = subprocess.check_output(command, text=True).splitlines()
    for line, state in [(first, "RUNNING"), (last, "PASSED")]:
        assert re.fullmatch(rf"&&&& {state} TensorRT.trtexec \[TensorRT v\d+\] \[b\d+\] # {' '.join(command)}", line)
    assert all(re.match(STAMP + r"\[I\] ", line) for line in lines)
    log = re.sub(STAMP + r"\[I\] ", "", "\n".join(lines))
    assert "--workspace=1024 has no meaning" in log
    x = r"[\d.e+-]+"
    figures = ["min", "max", "mean", "median", r"percentile\(50%\)", r"percentile\(99.9%\)"]
    times = ", ".join(f"{figure} = {x} ms" for figure in figures)
    parts = [
        f"{part}: {times}" for part in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency")
    ]
    summary = [f"Throughput: {x} qps", *parts, f"Total Host Walltime: {x} s", f"Total GPU Compute Time: {x} s"]
    assert re.search(f"Engine built in {x} sec.*=== Performance summary ===\n" + "\n".join(summary), log, re.DOTALL)


def test_a_saved_engine_runs_given_inputs_and_exports_json(device):
    x = random_array(4, 3, 32, 32)
    x.tofile("x.bin")
    trtexec(f"--onnx=m.onnx --noTF32 --saveEngine=m.engine --optShapes=images:4x3x32x32 --buildOnly --device={device}")
    exports = "--exportOutput=o.json --exportTimes=t.json --exportProfile=p.json --exportLayerInfo=l.json"
    done = trtexec(
        f"--loadEngine=m.engine --loadInputs=images:x.bin --iterations=7 --dumpOutput {exports} --device={device}"
    )
    assert "logits: (4x10)" in done.stdout
    [output] = exported("o.json")
    assert (output["name"], output["dimensions"]) == ("logits", "4x10")
    np.testing.assert_allclose(output["values"], ort_per_sample("m.onnx", x)["logits"].ravel(), atol=1e-4)
    assert len(exported("t.json")) == 7
    for run in exported("t.json"):
        assert run["latencyMs"] == pytest.approx(run["h2dMs"] + run["computeMs"] + run["d2hMs"])
    _, *layers = exported("p.json")
    assert sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    assert [layer["name"] for layer in layers] == exported("l.json")["Layers"]


@pytest.mark.parametrize("name", ["input:0", "'input:0'", "in*"])
def test_names_may_hold_colons_quotes_and_wildcards(name):
    onnx.save(parse_model('neg (float[N,T] "input:0") => (float[N,T] y) { y = Neg("input:0") }'), "m.onnx")
    trtexec(
        f"--onnx=m.onnx --minShapes={name}:1x1 --optShapes={name}:2x5 --maxShapes={name}:4x9 "
        f"--shapes={name}:3x7 --exportOutput=o.json"
    )
    assert {output["name"]: output["dimensions"] for output in exported("o.json")}["y"] == "3x7"


@pytest.mark.parametrize(
    ("flags", "precision"), [("", "tf32"), ("--noTF32", "fp32"), ("--fp16=0", "fp16"), ("--best", "fp16")]
)
def test_flags_choose_the_precision(flags, precision):
    trtexec(f"--onnx=m.onnx --saveEngine=m.engine --skipInference --inputIOFormats=fp32:chw {flags}")
    assert anybatch.load("m.engine").report["precision"] == precision


def test_wildcards_and_flags_of_other_releases():
    x = random_array(1, 3, 32, 32)
    x.tofile("x.bin")
    trtexec("--onnx=m.onnx --noTF32 --saveEngine=m.engine --nativeInstanceNorm --skipInference")
    trtexec("--onnx=absent.onnx --loadEngine=m.engine --timeDeserialize --loadInputs=*:x.bin --exportOutput=o.json")
    np.testing.assert_allclose(exported("o.json")[0]["values"], ort_per_sample("m.onnx", x)["logits"][0], atol=1e-4)
    assert "the model itself" in trtexec("--loadEngine=m.engine --saveEngine=m.engine", status=1).stderr


@pytest.mark.parametrize("pins", ["conv:fp32,*:fp16,active:fp32", "*:fp16,active:fp32,conv:fp32,flat:int64"])
def test_an_exact_name_beats_a_wildcard_and_any_layer_may_be_named(pins):
    done = trtexec(f"--onnx=m.onnx --fp16 --precisionConstraints=obey --layerPrecisions={pins} --saveEngine=m.engine")
    assert "'active' is ignored" in done.stderr
    layers = anybatch.load("m.engine").report["layers"]
    assert [layer["precision"] for layer in layers if layer["multiply_adds"]] == ["fp32", "fp16"]


@pytest.mark.parametrize("flag", ["shapes", "optShapes"])
def test_the_shape_of_a_shape_tensor_is_its_values(flag):
    text = "g (float[1,3,4,4] x, int64[4] sizes) => (float[1,3,H,W] y) { y = Resize(x, , , sizes) }"
    onnx.save(parse_model(text), "m.onnx")
    trtexec(f"--onnx=m.onnx --{flag}=sizes:1x3x8x6 --exportOutput=o.json")
    assert exported("o.json")[0]["dimensions"].endswith("1x3x8x6")


def test_raw_floats_as_calib_give_an_accurate_int8_engine(device):
    onnx.save(classifier(batch=5, channels=1, size=224), "m.onnx")
    brightness = np.float32([*np.linspace(-2, 2, 23), *np.linspace(-1.9, 1.9, 7)])
    x = random_array(30, 1, 224, 224) + brightness[:, None, None, None]
    x[:23].tofile("calibration_data.bin")
    trtexec(f"--onnx=m.onnx --int8 --saveEngine=m.engine --verbose --calib=calibration_data.bin --device={device}")
    engine = anybatch.load("m.engine", device=device)
    assert "int8" in {layer["precision"] for layer in engine.report["layers"]}
    got = engine.run(x[23:])["logits"]
    expected = ort_per_sample(classifier(channels=1, size=224), x[23:])["logits"]
    assert cosines(got, expected).min() > 0.999


def test_int8_without_scales_is_timed_but_never_saved():
    assert re.search(STAMP + r"\[W\] .*outputs mean nothing", trtexec("--onnx=m.onnx --int8").stderr)
    assert "calib" in trtexec("--onnx=m.onnx --int8 --saveEngine=m.engine", status=1).stderr
    assert not Path("m.engine").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fp16", "--onnx"),
        ("--onnx m.onnx", "a space does not attach"),
        ("--onnx=m.onnx --fp61", "Unknown option: --fp61"),
        ("--onnx=m.onnx --useDLACore=0", "DLA"),
        ("--onnx=m.onnx --plugins=libmine.so", "plugin"),
        ("--onnx=m.onnx --inputIOFormats=fp16:chw", "'images' is fp32:chw"),
        ("--onnx=m.onnx --shapes=input:1x3x32x32", "'images'"),
        ("--onnx=m.onnx --loadInputs=images:m.onnx", "12288 bytes"),
        ("--onnx=m.onnx --int8 --calib=absent.cache", "absent.cache"),
        ("--loadEngine=tensorrt.plan", "ONNX model that it was built from"),
    ],
)
def test_what_cannot_be_honoured_fails(flags, cause):
    Path("tensorrt.plan").write_bytes(b"ftrt" + bytes(100))
    errors = trtexec(flags, status=1).stderr
    assert re.match(STAMP + r"\[E\] ", errors)
    assert cause in errors
