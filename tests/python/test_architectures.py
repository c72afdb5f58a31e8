"""The kernels compile for each GPU that people own."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

PROGRAM = ROOT / "build" / "dev" / "tests" / "cpp" / "anybatch_tests"
pytestmark = [pytest.mark.full, pytest.mark.skipif(not PROGRAM.exists(), reason="needs the C++ tests built")]


def compile_for(architecture, **environment):
    environment = os.environ | environment | {"ANYBATCH_TEST_ARCHITECTURE": str(architecture)}
    command = [PROGRAM, "--gtest_filter=*ArchitectureAskedFor*:*WhatMovesCallersTensors"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert "SKIPPED" not in done.stdout


@pytest.mark.parametrize("architecture", [70, 75, 80, 86, 87, 89, 90, 100, 110, 120, 121])
def test_kernels_compile(architecture):
    compile_for(architecture)


def test_kernels_compile_for_a_jetson_xavier_with_cuda_11(tmp_path):
    # In a folder of its own, since it has the same path as the CUDA 12 package.
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", tmp_path, "nvidia-cuda-nvrtc-cu11"], check=True)
    compile_for(72, ANYBATCH_NVRTC_DIR=str(tmp_path / "nvidia" / "cuda_nvrtc" / "lib"))
