import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

# Otherwise ONNX Runtime reports to its makers over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

import anybatch
from helpers import CLASSIFIER_SAMPLES, build_examples, classifier, parse_model

# ONNX Runtime 1.23, the last for Python 3.10, refuses these tests' models or answers otherwise than later releases.
HAS_OLD_ONNX_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) <= (1, 23)
NEED_LATER_ONNX_RUNTIME = {
    "test_blocked_weights_stay_small_and_keep_the_batch_rule",
    "test_deformable_convolutions",
    "test_gather_of_packed_rows",
    "test_grouped_attention",
    "test_grouped_attention_of_padded_prompts",
    "test_nearest_resize_at_exact_halves",
    "test_pooling",
    "test_random_graphs_at_any_height_and_width",
    "test_random_graphs_in_low_precision",
    "test_random_graphs_match_onnx_runtime",
    "test_resampling_and_frames_share_a_plan",
    "test_weights_of_few_bits",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are too slow for CI")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("runs under --full")
    if HAS_OLD_ONNX_RUNTIME and item.originalname in NEED_LATER_ONNX_RUNTIME:
        pytest.skip("needs a later ONNX Runtime than Python 3.10 has")


@cache
def usable_devices():
    try:
        anybatch.build(parse_model("probe (float[1] x) => (float[1] y) { y = Relu(x) }"), device="cuda")
    except anybatch.Error as error:
        if error.kind != "device":
            raise
        return ["cpu"]
    return ["cpu", "cuda"]


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on the CPU, and again on the GPU where one is usable."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", usable_devices(), scope="session")


@pytest.fixture(scope="session")
def gpu():
    if "cuda" not in usable_devices():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["own passes", "GPU's passes"])
def either_passes(request, device, monkeypatch):
    """Runs a test on the CPU a second time, with the plans that a GPU would get."""
    if request.param == "GPU's passes":
        if device != "cpu":
            pytest.skip("they are its own")
        monkeypatch.setenv("ANYBATCH_GPU_PASSES", "1")


@pytest.fixture
def in_folder_with_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")
    np.save("x.npy", CLASSIFIER_SAMPLES)


def pytest_report_header():
    return f"anybatch: {Path(anybatch.__file__).parent}"


@pytest.fixture(scope="session")
def shared():
    """The folder of models and photographs that cannot be committed: ../shared, or what ANYBATCH_SHARED names."""
    folder = Path(os.environ.get("ANYBATCH_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip(f"needs the test data in {folder}; set ANYBATCH_SHARED if it is elsewhere")
    return folder


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where the C++ library is installed: a wheel's own folder, or a fresh install of the build tree."""
    if not (shutil.which("cmake") and shutil.which("c++")):
        pytest.skip("needs CMake and a C++ compiler")
    package = Path(anybatch.__file__).parent
    if (package / "include").is_dir():
        return package
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", package.parents[1], "--prefix", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def cpp_example(prefix, tmp_path_factory):
    """examples/detect.cpp, built as a project of its own."""
    return build_examples(prefix, tmp_path_factory.mktemp("examples"))
