"""`anybatch build`, `inspect` and `bench`, and what all commands share."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import anybatch
from helpers import classifier, ort_per_sample, random_array, relative_error, run_command


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")


def test_a_built_engine_runs_without_its_model(device):
    x = random_array(16, 3, 32, 32)
    np.save("x.npy", x)
    expected = ort_per_sample("model.onnx", x)["logits"]
    run_command("build", "model.onnx", "--device", device)
    Path("model.onnx").unlink()
    assert run_command("run", "model.engine", "x.npy", "-o", "y.npy", "--device", device, "-q").stderr == ""
    assert relative_error(np.load("y.npy"), expected) < 1e-5


def test_inspect_shows_tensors_layers_and_memory(device):
    run_command("build", "model.onnx", "-o", "e", "--precision", "fp16", "--preprocess", "yolo", "--device", device)
    text = run_command("inspect", "e", "--device", device).stdout
    for fact in ["images", "[1, 3, 32, 32]", "batch_axis", "logits", "conv", "fp16", "letterbox", "per sample"]:
        assert fact in text
    report = json.loads(run_command("inspect", "e", "--json", "--device", device).stdout)
    assert report == anybatch.load("e", device=device).report


def test_bench_times_each_batch_and_layer(device):
    arguments = ["bench", "--batch", "1,3", "model.onnx", "--seconds", "0.01", "--profile", "--device", device]
    batches = json.loads(run_command(*arguments, "--json").stdout)["batches"]
    assert [result["batch"] for result in batches] == [1, 3]
    for result in batches:
        assert any("conv" in layer["operation"] for layer in result["layers"])
        for times in (result["on_device"], result["with_transfers"]):
            assert 0 < times["min_ms"] <= times["median_ms"] <= times["p90_ms"] <= times["p99_ms"]
            assert times["samples_per_second"] == pytest.approx(1e3 * result["batch"] / times["median_ms"])
    assert "p99 ms" in run_command(*arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no command"),
        ("compile model.onnx", "compile"),
        ("build", "MODEL"),
        ("build model.onnx --fp16", "--fp16"),
        ("build model.onnx --precision fp17", "fp32|tf32|fp16|bf16|int8|fp8"),
        ("build model.onnx --ignore-cached-kernels=perhaps", "true|false"),
        ("run model.onnx", "DATA"),
        ("run model.onnx x.npy -o result.csv", ".npz"),
        ("run model.onnx x.npy --labels names.txt", "--top"),
        ("run model.onnx x.npy --draw pictures", "--detect"),
        ("bench model.onnx --batch 0", "--batch"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, cause):
    done = run_command(*arguments.split(), status=2)
    assert done.stdout == ""
    assert done.stderr.startswith("error: ")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("build absent.onnx", "'absent.onnx': No such file"),
        ("build .", "is a directory"),
        ("build model.onnx -o model.onnx", "the model itself"),
        ("build model.onnx -o absent/model.engine", "folder does not exist"),
        ("build model.onnx --precision int8", "calib"),
        ("build model.onnx --device cuda:99", "cuda"),
    ],
)
def test_a_refusal_exits_with_1_and_writes_nothing(arguments, cause):
    done = run_command(*arguments.split(), "--quiet", status=1)
    assert done.stderr.startswith("error: ")
    assert cause.lower() in done.stderr.lower()
    assert [file.name for file in Path().iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("value", ["", "=true", "=false"])
def test_a_switch_may_have_a_value_but_never_takes_the_next_word(value):
    assert "logits" in run_command("inspect", f"--ignore-cached-kernels{value}", "model.onnx").stdout


def test_a_tensorflow_model_gets_the_command_that_converts_it():
    Path("exported").mkdir()
    for file in ("exported/saved_model.pb", "frozen.pb"):
        Path(file).write_bytes(b"\n\x0e\n\x05input\x12\x05Const")
    assert f"tf2onnx.convert --saved-model '{Path.cwd()}/exported'" in run_command("build", "exported", status=1).stderr
    assert "tf2onnx.convert --graphdef" in run_command("build", "frozen.pb", status=1).stderr


def test_python_and_the_command_have_the_same_version_and_options():
    assert run_command("--version").stdout.split() == ["anybatch", anybatch.__version__]
    lines = run_command("build", "--help").stdout.partition("Engine options:")[2].splitlines()
    flags = {line.split()[0] for line in lines if line.startswith("  --")}
    assert flags == {"--" + name.replace("_", "-") for name in anybatch.Options.__annotations__}
