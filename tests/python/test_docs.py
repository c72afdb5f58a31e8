"""Runs the manual. A page's `sh`, `python` and `cpp` blocks run in order, in a folder with the files that they name."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import COMMAND, ROOT, classifier, constant_detector, random_array, write_photographs, yolov8_head

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.fixture
def run(tmp_path):
    x = random_array(16, 3, 224, 224) + random_array(16, 3, 1, 1)
    np.save(tmp_path / "batch.npy", x)
    x.tofile(tmp_path / "calibration_data.bin")
    photos = write_photographs(tmp_path / "photos", 16)
    (tmp_path / "truth.csv").write_text("".join(f"{file.name},{i % 10}\n" for i, file in enumerate(photos)))
    (tmp_path / "labels.txt").write_text("".join(f"class {i}\n" for i in range(10)))
    onnx.save(classifier(size=224), tmp_path / "model.onnx")
    onnx.save(constant_detector(head=yolov8_head({5: (20, 30, 16, 8, 0.1, 0.8)})), tmp_path / "yolo.onnx")
    search_paths = {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}", "PYTHONPATH": str(COMMAND.parents[2])}

    def in_folder(*command):
        subprocess.run(command, cwd=tmp_path, env=os.environ | search_paths, check=True)

    in_folder("anybatch", "build", "model.onnx", "--preprocess", "imagenet")
    return in_folder


@pages_with("sh")
def test_commands(page, run):
    run("bash", "-exc", blocks(page, "sh"))


@pages_with("python")
def test_python(page, run):
    run(sys.executable, "-c", blocks(page, "python"))


@pytest.mark.parametrize("name", ["README.md", "docs/cpp.md"])
def test_cpp(name, run, prefix, tmp_path):
    source = f"#include <anybatch/anybatch.hpp>\n#include <iostream>\nint main() {{\n{blocks(ROOT / name, 'cpp')}}}"
    (tmp_path / "main.cpp").write_text(source)
    run(
        "c++",
        "-std=c++20",
        "main.cpp",
        f"-I{prefix}/include",
        f"-L{prefix}/lib",
        f"-Wl,-rpath,{prefix}/lib",
        "-lanybatch",
    )
    run("./a.out")


def test_links_lead_somewhere():
    for page in PAGES:
        for file, section in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if section:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert section in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
