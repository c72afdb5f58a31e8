"""The CPU back end's C++ tests, cross-compiled for Arm and run under an emulator."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
GOOGLETEST = Path("/usr/src/googletest/googletest")
FLAGS = ["-std=c++20", "-ffp-contract=off", "-DFMT_HEADER_ONLY", "-DXXH_INLINE_ALL"]


def sources():
    layers = [ROOT / "src" / name for name in ("base", "graph", "interpreter", "builder", "plan", "passes", "cpu")]
    library = [file for layer in layers for file in layer.rglob("*.cpp") if file.name != "threads.cpp"]
    tests = [
        ROOT / f"tests/cpp/{name}.cpp" for name in ("cpu_test", "interpreter_test", "strip_test", "aarch64/one_thread")
    ]
    return [*library, *tests, GOOGLETEST / "src/gtest-all.cc", GOOGLETEST / "src/gtest_main.cc"]


@pytest.mark.full
@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="needs g++-aarch64-linux-gnu and qemu-user"
)
def test_kernels_pass_their_tests_on_arm(tmp_path):
    includes = [f"-I{folder}" for folder in (ROOT / "include", ROOT / "src", GOOGLETEST)]

    def compile_one(source):
        has_vector_code = "foreach_target" in source.read_text()
        result = tmp_path / f"{source.parent.name}_{source.stem}.o"
        level = "-O3" if has_vector_code else "-O0"
        subprocess.run(["ccache", COMPILER, *FLAGS, level, *includes, "-c", source, "-o", result], check=True)
        return result

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sources()))
    subprocess.run([COMPILER, "-static", *objects, "-o", tmp_path / "tests"], check=True)
    for processor in ("cortex-a53", "cortex-a76"):  # Without the dot-product instructions, and with them.
        subprocess.run([EMULATOR, "-cpu", processor, tmp_path / "tests"], check=True)
