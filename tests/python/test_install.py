"""The ways to install: CMake's, a wheel, and pip from a git URL."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import (
    ROOT,
    build_examples,
    classifier,
    constant_detector,
    ort_per_sample,
    random_array,
    relative_error,
    write_photographs,
    yolov8_head,
)


def check_example(example, folder):
    onnx.save(constant_detector(head=yolov8_head({5: (20, 30, 16, 8, 0.1, 0.8)})), folder / "detector.onnx")
    files = write_photographs(folder, 5)
    lines = subprocess.check_output([example, folder / "detector.onnx", "yolo", *files], text=True).splitlines()
    assert [line.partition(", box")[0] for line in lines] == [f"{file}: class 1, score 0.80" for file in files]


def test_a_separate_project_builds_against_the_installed_library(prefix, cpp_example, tmp_path):
    check_example(cpp_example, tmp_path)
    subprocess.run([prefix / "bin" / "anybatch", "inspect", tmp_path / "detector.onnx"], check=True)


def install_and_run(requirement, folder):
    """Gives the installed package's folder."""

    def run(*command):
        subprocess.run(command, cwd=folder, check=True, env={k: v for k, v in os.environ.items() if k != "PYTHONPATH"})

    x = random_array(5, 3, 32, 32)
    np.save(folder / "x.npy", x)
    onnx.save(classifier(), folder / "m.onnx")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", requirement)
    run("env/bin/anybatch", "run", "m.onnx", "x.npy", "-o", "command.npy")
    script = "import anybatch, numpy as np; np.save('module', anybatch.build('m.onnx').run(np.load('x.npy'))['logits'])"
    run("env/bin/python", "-c", script)
    for file in ("command.npy", "module.npy"):
        assert relative_error(np.load(folder / file), ort_per_sample(classifier(), x)["logits"]) < 1e-5
    return next(folder.glob("env/lib/*/site-packages/anybatch"))


@pytest.mark.full
def test_the_wheel_holds_everything(tmp_path):
    subprocess.run([ROOT / "dev", "wheel"], check=True, env=os.environ | {"PYTHON": sys.executable})
    [wheel] = (ROOT / "dist").glob("*.whl")
    assert wheel.stat().st_size < 25e6
    package = install_and_run(wheel, tmp_path)
    assert (package / "py.typed").exists()
    check_example(build_examples(package, tmp_path / "examples"), tmp_path)


@pytest.mark.full
def test_pip_installs_from_a_git_url(tmp_path):
    install_and_run(f"git+file://{ROOT}", tmp_path)
